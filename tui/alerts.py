"""Rings the bell, and runs the configured command, when a server becomes ready or fails."""

from collections.abc import Callable

from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.transitions import Transitions
from servedeck.tui.host import Host


class Alerts:
    def __init__(self, host: Host, bell: Callable[[], None]) -> None:
        self.host = host
        self.bell = bell
        self._transitions = Transitions(host.session.fleet)

    def look_for_changes(self) -> None:
        for server in self._transitions.newly_ready_or_failed():
            self._announce(server)

    def _announce(self, server: Server) -> None:
        self.bell()
        failure = server.report.failure
        if server.state == "ready":
            self.host.say(f"{server.label} is ready.", "good")
        else:
            self.host.say(f"{server.label} failed. {failure.summary if failure else ''}", "bad")
        if self.host.session.fleet.config:
            self.host.background(self._run_hook(server))

    async def _run_hook(self, server: Server) -> None:
        from servedeck.backends.operations.hooks import run_hook

        if problem := await run_hook(self.host.session.fleet, server):
            self.host.say(problem, "warn")
