"""Tells the operator when a server becomes ready, fails or raises an alert, and runs the configured command."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from servedeck.backends.nodes.server import Address, Server
from servedeck.backends.nodes.transitions import Transitions
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.serving.alert_inbox import AlertInbox, NewAlerts
from servedeck.profiles.values import counted
from servedeck.tui.render.events import EVENT_STYLES, event_lines, event_text
from servedeck.tui.render.predicted import predicted_text
from servedeck.tui.render.text import Line, Span, clock, line, wrapped

if TYPE_CHECKING:
    from servedeck.tui.app import Console

MISSED_SHOWN_S = 60
NEWS_S = 12
MOST_NEWS = 3


def _server_of(node: str, event: ServerEvent) -> str:
    return f"{event.profile} on {node}" if event.profile else f"{node}:{event.port}"


@dataclass(frozen=True)
class _News:
    """A badge in the header about a server that is not in view."""

    span: Span
    until: float
    healthy_at: Address | None = None
    """Good news is withdrawn as soon as no healthy server is at this address."""


class Alerts:
    """News of the server in view goes to the status line, and news of any other to the header."""

    def __init__(self, app: "Console") -> None:
        self.app = app
        self._news: list[_News] = []
        self._transitions = Transitions(app.session.fleet)
        self._inbox = AlertInbox()
        self._missed: list[tuple[str, ServerEvent]] = []
        self._missed_until = 0.0

    def look_for_changes(self) -> None:
        for server in self._transitions.newly_ready_or_failed():
            self._announce(server)
        for node in self.app.session.nodes:
            if alerts := self._inbox.take(node):
                self._pass_on(alerts)
        self._news = [news for news in self._news if self._is_current(news)]

    def _pass_on(self, alerts: NewAlerts) -> None:
        if alerts.were_missed:
            self._missed += [(alerts.node, event) for event in alerts.events]
            self._missed_until = time.monotonic() + MISSED_SHOWN_S
            return
        for event in alerts.events:
            if event.kind != "failed":  # the server's new state has been announced
                self.app.bell()
                self._tell(alerts.node, event)

    def _is_in_view(self, node: str, port: int | None) -> bool:
        return any(server.address == (node, port) for server in self.app.session.deployment_servers)

    def _tell(self, node: str, event: ServerEvent) -> None:
        if self._is_in_view(node, event.port):
            self.app.say(f"{_server_of(node, event)} {event_text(event)}", EVENT_STYLES[event.kind])
        elif event.kind == "recovered":
            self._add_news(f"{event.profile or node} RECOVERED", "good", Address(node, event.port or 0))
        elif event.kind == "alert_failed":
            self._add_news(f"{event.profile or node} ALERT FAILED", "warn")

    def _add_news(self, text: str, style: str, healthy_at: Address | None = None) -> None:
        earlier = [news for news in self._news if news.span != (text, style)]
        self._news = [*earlier, _News((text, style), time.monotonic() + NEWS_S, healthy_at)][-MOST_NEWS:]

    def _is_current(self, news: _News) -> bool:
        if time.monotonic() >= news.until:
            return False
        if news.healthy_at is None:
            return True
        servers = self.app.session.fleet.node(news.healthy_at.node).servers
        return any(one.address == news.healthy_at and one.state == "ready" and not one.is_in_trouble for one in servers)

    def news(self) -> list[Span]:
        """The newest first."""
        return [news.span for news in reversed(self._news)]

    def missed_line(self) -> Line:
        """Counts the alerts from before this console connected, and quotes the latest that was not a recovery."""
        if not self._missed or time.monotonic() > self._missed_until:
            return []
        node, event = max(self._missed, key=lambda missed: (missed[1].kind != "recovered", missed[1].time))
        when = clock(event.time, self.app.session.fleet.node(node).hello.utc_offset, "%a %H:%M")
        count = counted(len(self._missed), "alert")
        return line(
            (f" Missed {count} (press !). ", "warn"),
            f"{when} {_server_of(node, event)} {event_text(event)}",
        )

    async def show_all(self) -> None:
        self._missed = []
        await self.app.show("Alerts of the last week", self._all_lines)

    def _all_lines(self, width: int) -> list[Line]:
        alerts = [(node, event) for node in self.app.session.nodes for event in node.snapshot.node.alerts]
        rows = []
        for node, event in sorted(alerts, key=lambda alert: -alert[1].time):
            when = clock(event.time, node.hello.utc_offset, "%a %H:%M")
            rows += event_lines(event, when, width, f"{_server_of(node.name, event)} ")
        if not rows:
            return wrapped("There have been none.", width, "dim")
        return [*rows, [], *wrapped("The History pane shows the traffic around them.", width, "dim")]

    def _announce(self, server: Server) -> None:
        self.app.bell()
        failure = server.report.failure
        if not self._is_in_view(server.node, server.port):
            if server.state == "ready":
                self._add_news(f"{server.name or server.node} READY", "good", server.address)
        elif server.state == "ready":
            memory = predicted_text(server.record.predicted, server.report)
            name = server.name if memory and server.name else server.label  # both must fit in 80 columns
            self.app.say(f"{name} is ready. {memory}".strip(), "good")
        else:
            self.app.say(f"{server.label} failed. {failure.summary if failure else ''}", "bad")
        if self.app.session.fleet.config:
            self.app.start(self._run_hook(server))

    async def _run_hook(self, server: Server) -> None:
        from servedeck.backends.operations.hooks import run_hook

        if problem := await run_hook(self.app.session.fleet, server):
            self.app.say(problem, "warn")
