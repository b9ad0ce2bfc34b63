"""Rings the bell, and runs the configured command, when a server becomes ready or fails."""

from collections.abc import Callable

from servedeck.backends.nodes.state import Server
from servedeck.tui.host import Host


class Alerts:
    def __init__(self, host: Host, bell: Callable[[], None]) -> None:
        self.host, self.bell = host, bell
        self._states: dict[tuple[str, str], str] = {}

    def look_for_changes(self) -> None:
        before, self._states = self._states, {}
        for server in self.host.session.fleet.servers():
            place = (server.node, server.id)
            # A launch that fails at once is first seen as failed; one that failed long ago is no news.
            new = server.record["started"] > self.host.session.fleet.node(
                server.node
            ).now() - 5 and not server.record.get("found")
            known = before.get(place, "starting" if new else "")
            self._states[place] = server.state if server.settled and server.state != "unknown" else known
            if known and self._states[place] != known and server.state in ("ready", "failed"):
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
