"""A chart over time, in a panel."""

from collections.abc import Sequence
from dataclasses import dataclass

from textual import events
from textual.message import Message

from servedeck.tui.render.chart import Chart, chart_lines, legend, time_at_column
from servedeck.tui.render.text import Line
from servedeck.tui.widgets.text_view import SCROLLBAR_WIDTH, TextView


class ChartView(TextView):
    ALLOW_SELECT = False

    @dataclass
    class Clicked(Message):
        moment: float

    def __init__(self, id: str) -> None:
        super().__init__("Chart", id)
        self._chart: Chart | None = None

    def plot(self, chart: Chart) -> None:
        self._chart = chart
        self.set_titles(chart.title, legend(chart))
        self.show(self._chart_lines, chart)

    def _chart_lines(self, chart: Chart, width: int) -> Sequence[Line]:
        return chart_lines(chart, width, self.size.height)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if self._chart and offset:
            self.post_message(self.Clicked(time_at_column(self._chart, offset.x, self.size.width - SCROLLBAR_WIDTH)))
