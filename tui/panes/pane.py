from typing import TYPE_CHECKING

from servedeck.tui.host import Host
from servedeck.tui.render.text import Line, dim, ends, rule, selected, window, wrapped

if TYPE_CHECKING:
    from servedeck.backends.protocol.results import StoredResult

REPORT_WIDTH = 120


class Pane:
    """Draws itself from the session's state at whatever size it is given, so a resize loses nothing."""

    def __init__(self, host: Host) -> None:
        self.host, self.session = host, host.session
        self.cursor = self.top = 0
        self._list_starts = 0

    def draw(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def move(self, rows: int) -> None:
        self.cursor = max(0, self.cursor + rows)

    def shift(self, columns: int) -> None:
        """Only the log moves sideways."""

    def click(self, x: int, y: int) -> None:
        if y >= self._list_starts:
            self.cursor = self.top + y - self._list_starts

    def report(self) -> "tuple[list[Line], StoredResult | None]":
        """What `c` saves: lines, and the result behind them if there is one."""
        return self.draw(REPORT_WIDTH, 60), None

    def listed(self, rows: list[Line], width: int, height: int, starts_at: int) -> list[Line]:
        """The visible part of a list with a cursor."""
        self.cursor, self._list_starts = max(0, min(self.cursor, len(rows) - 1)), starts_at
        self.top = window(self.cursor, min(self.top, max(0, len(rows) - height)), max(1, height))
        visible = enumerate(rows[self.top : self.top + max(1, height)], self.top)
        return [selected(row, width) if number == self.cursor else row for number, row in visible]

    def scrolled(self, rows: list[Line], width: int, height: int) -> list[Line]:
        """The visible part of a page."""
        self.cursor = max(0, min(self.cursor, len(rows) - height))
        visible = rows[self.cursor : self.cursor + height]
        if visible and self.cursor + height < len(rows):
            visible[-1] = ends([], [dim(f"j for {len(rows) - self.cursor - height + 1} more lines ")], width)
        return visible

    def job_lines(self, heading: str, titles: tuple[str, ...], width: int) -> list[Line]:
        """In place of the last result, while this pane's own job runs on the node in view."""
        job = self.host.job
        if not job or job.title not in titles or job.node != self.session.node.name:
            return []
        return [rule(heading, width, dim(job.title)), *wrapped(job.text, width, "accent")]

    def empty(self, text: str, width: int) -> list[Line]:
        return [[], *wrapped(text, width - 2, "dim", "  ")]
