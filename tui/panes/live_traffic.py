"""The Live pane's panels for a server that serves."""

from textual.app import ComposeResult
from textual.containers import Horizontal

from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.recent import STEP_S
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.tui.render import live
from servedeck.tui.render.headlines import Headline, headline_lines
from servedeck.tui.render.text import Line
from servedeck.tui.render.traffic_charts import first_token_limit_ms, recent_charts
from servedeck.tui.widgets.chart import ChartView
from servedeck.tui.widgets.text_view import TailView, TextView
from servedeck.tui.widgets.tile import Tile

TILES = 5


class Tiles(Horizontal):
    def __init__(self) -> None:
        self._tiles = [Tile() for _ in range(TILES)]
        super().__init__(*self._tiles)

    def show_headlines(self, headlines: list[Headline]) -> None:
        for tile, headline in zip(self._tiles, headlines, strict=True):
            tile.show_headline(headline)


def _figure_lines(headlines: list[Headline], facts: Line, width: int) -> list[Line]:
    return [*headline_lines(headlines, width), *([facts] if facts else [])]


class TrafficPanels(Horizontal):
    """Two charts. Where there is no room for tiles, their figures take the place of one."""

    def __init__(self) -> None:
        super().__init__()
        self._figures = TextView("Traffic", id="figures")
        self._rate = ChartView(id="rate-chart")
        self._first_token = ChartView(id="first-token-chart")
        self._plotted: object = None

    def compose(self) -> ComposeResult:
        yield self._figures
        yield self._rate
        yield self._first_token

    def redraw(self, node: NodeState, server: Server, headlines: list[Headline] | None) -> None:
        self._figures.display = headlines is not None
        if headlines:
            self._figures.show(_figure_lines, headlines, [] if node.stale else live.decoding_facts(server))
        limit_ms = first_token_limit_ms(server)
        plotted = (server.recent, node.now // STEP_S, limit_ms, self.app.theme)
        if plotted != self._plotted:
            self._plotted = plotted
            rate, first_token = recent_charts(server.recent, node.now, node.utc_offset, limit_ms)
            self._rate.plot(rate)
            self._first_token.plot(first_token)


class RecentPanels(Horizontal):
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
