"""The Live pane's panels for a server that serves."""

from typing import TYPE_CHECKING

from textual.app import ComposeResult

from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.recent import STEP_S, TrafficPoint
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.tui.render import live
from servedeck.tui.render.headlines import Headline, headline_lines, mean_rate_text
from servedeck.tui.render.text import Line, dim
from servedeck.tui.render.traffic_charts import first_token_limit_ms, recent_charts
from servedeck.tui.widgets.chart import ChartView
from servedeck.tui.widgets.reused_lines import Row
from servedeck.tui.widgets.text_view import TailView, TextView
from servedeck.tui.widgets.tile import Tile

if TYPE_CHECKING:
    from servedeck.tui.app import Console

TILES = 5
REFRESHES_A_CHART = 6
"""With --refresh, the charts move on only once in this many, since each move sends all of them."""


class Tiles(Row):
    def __init__(self) -> None:
        self._tiles = [Tile() for _ in range(TILES)]
        super().__init__(*self._tiles)

    def show_headlines(self, headlines: list[Headline]) -> None:
        for tile, headline in zip(self._tiles, headlines, strict=True):
            tile.show_headline(headline)


def _figure_lines(headlines: list[Headline], facts: Line, width: int) -> list[Line]:
    return [*headline_lines(headlines, width), *([facts] if facts else [])]


class TrafficPanels(Row):
    """Two charts. Where there is no room for tiles, their figures take the place of one."""

    app: "Console"

    def __init__(self) -> None:
        super().__init__()
        self._figures = TextView("Traffic", id="figures")
        self._rate = ChartView(id="rate-chart")
        self._first_token = ChartView(id="first-token-chart")
        self._plotted: object = None
        self._recent: tuple[TrafficPoint, ...] = ()

    def compose(self) -> ComposeResult:
        yield self._figures
        yield self._rate
        yield self._first_token

    def redraw(self, node: NodeState, server: Server, headlines: list[Headline] | None) -> None:
        self._figures.display = headlines is not None
        if headlines:
            mean = "" if node.stale else mean_rate_text(server)
            self._figures.set_titles("Traffic", [dim(f"decode, {mean} tok/s")] if mean else None)
            self._figures.show(_figure_lines, headlines, [] if node.stale else live.decoding_facts(server))
        limit_ms = first_token_limit_ms(server)
        pause_s = max(STEP_S, REFRESHES_A_CHART * (self.app.options.refresh_s or 0))
        plotted = (server.full_id, node.now // pause_s, limit_ms, self.app.theme)
        new_points = len(set(server.recent) - set(self._recent)) if server.recent is not self._recent else 0
        if plotted != self._plotted or new_points >= pause_s / STEP_S:
            self._plotted = plotted
            self._recent = server.recent
            rate, first_token = recent_charts(server.recent, node.now, node.utc_offset, limit_ms)
            self._rate.plot(rate)
            self._first_token.plot(first_token)


class RecentPanels(Row):
    """Warnings and activity, where the start-up log was."""

    def __init__(self) -> None:
        super().__init__()
        self._warnings = TailView("Warnings", id="warnings")
        self._activity = TailView("Activity", id="activity")

    def compose(self) -> ComposeResult:
        yield self._warnings
        yield self._activity

    def redraw(self, node: Node, server: Server) -> None:
        utc_offset = node.hello.utc_offset
        alerts = tuple(event for event in node.snapshot.node.alerts if server.run and event.run == server.run)
        logged = node.watches[server.id].rows.warnings()
        self._warnings.show(live.warning_lines, server.report.hints, alerts, logged, utc_offset)
        self._activity.set_titles(f"Activity on {node.name}")
        self._activity.show(live.activity_lines, node.snapshot.node.activity, utc_offset)
