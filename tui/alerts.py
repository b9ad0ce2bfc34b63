"""Rings the bell, and runs the configured command, when a server becomes ready or fails; and passes on alerts."""

import time
from collections.abc import Callable

from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.transitions import Transitions
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.serving.missed import AlertInbox, NewAlerts
from servedeck.profiles.values import counted
from servedeck.tui.host import Host
from servedeck.tui.render.events import EVENT_STYLES, event_lines, event_text
from servedeck.tui.render.text import Line, clock, line, wrapped

MISSED_SHOWN_S = 60


def _server_of(node: str, event: ServerEvent) -> str:
    return f"{event.profile} on {node}" if event.profile else f"{node}:{event.port}"


class Alerts:
    def __init__(self, host: Host, bell: Callable[[], None]) -> None:
        self.host = host
        self.bell = bell
        self._transitions = Transitions(host.session.fleet)
        self._inbox = AlertInbox()
        self._missed: list[tuple[str, ServerEvent]] = []
        self._missed_until = 0.0

    def look_for_changes(self) -> None:
        for server in self._transitions.newly_ready_or_failed():
            self._announce(server)
        for node in self.host.session.nodes:
            if news := self._inbox.take(node):
                self._pass_on(news)

    def _pass_on(self, news: NewAlerts) -> None:
        if news.were_missed:
            self._missed += [(news.node, event) for event in news.events]
            self._missed_until = time.monotonic() + MISSED_SHOWN_S
            return
        for event in news.events:
            if event.kind != "failed":  # the server's new state has been announced
                self.bell()
                self.host.say(f"{_server_of(news.node, event)} {event_text(event)}", EVENT_STYLES[event.kind])

    def missed_line(self) -> Line:
        """It leads with the latest trouble, even where that is over."""
        if not self._missed or time.monotonic() > self._missed_until:
            return []
        node, event = max(self._missed, key=lambda missed: (missed[1].kind != "recovered", missed[1].time))
        when = clock(event.time, self.host.session.fleet.node(node).hello.utc_offset, "%a %H:%M")
        count = counted(len(self._missed), "alert")
        return line(
            (f" Missed {count} (! lists them). ", "warn"), f"{when} {_server_of(node, event)} {event_text(event)}"
        )

    async def show_all(self) -> None:
        self._missed = []
        await self.host.show("Alerts of the last week", self._all_lines)

    def _all_lines(self, width: int) -> list[Line]:
        alerts = [(node, event) for node in self.host.session.nodes for event in node.snapshot.node.alerts]
        rows = []
        for node, event in sorted(alerts, key=lambda alert: -alert[1].time):
            when = clock(event.time, node.hello.utc_offset, "%a %H:%M")
            rows += event_lines(event, when, width, f"{_server_of(node.name, event)} ")
        if not rows:
            return wrapped("No keeper has raised one.", width, "dim")
        return [*rows, [], *wrapped("`servedeck history NODE` shows the traffic around them.", width, "dim")]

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
