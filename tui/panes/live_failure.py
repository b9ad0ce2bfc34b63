"""The Live pane's panels for a failure: its cause, and its fixes to choose from."""

from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.containers import VerticalGroup
from textual.content import Content
from textual.widgets import OptionList

from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.cause_names import cause_name
from servedeck.backends.protocol.report import Fix, Report
from servedeck.backends.runs.failures import RolledBack
from servedeck.tui.render import launch
from servedeck.tui.render.text import Line, dim, line, wrapped
from servedeck.tui.widgets.text_view import TextView, content_of

if TYPE_CHECKING:
    from servedeck.tui.app import Console

CORNERS = 4
"""The columns of a border that its subtitle cannot use."""


def _failure_lines(server: Server, rolled_back: RolledBack | None, width: int) -> list[Line]:
    if rolled_back is None:
        return launch.cause_lines(server.report, width)
    progress = "is back" if server.state == "ready" else "is coming back"
    name = rolled_back.record.name
    failed = f"Run {rolled_back.run}" if name in ("", server.name) else f"Run {rolled_back.run}, of {name},"
    rows = wrapped(f"{failed} failed, and the server that it stopped {progress}.", width, "warn")
    if server.state == "starting":
        rows.append(launch.phases_of(server, width))
    return rows + launch.cause_lines(rolled_back.report, width)


class FailurePanels(VerticalGroup):
    app: "Console"

    def __init__(self) -> None:
        super().__init__()
        self._cause = TextView("Cause", id="cause")
        self._list = OptionList(id="fixes", classes="panel")
        self._list.can_focus = False
        self._list.border_title = "Fixes"
        self._list.border_subtitle = "best first; figures are estimates"
        self._fixes: tuple[Fix, ...] = ()
        self._listed_for: object = None

    def compose(self) -> ComposeResult:
        yield self._cause
        yield self._list

    def redraw(self, server: Server, rolled_back: RolledBack | None) -> None:
        report = rolled_back.report if rolled_back else server.report
        phases = None if rolled_back else launch.phases_of(server, self._cause.size.width - CORNERS)[1:]
        self._cause.set_titles(f"Failed: {cause_name(report.cause or 'unknown')}", phases)
        self._cause.show(_failure_lines, server, rolled_back)
        self._list.display = bool(report.fixes)
        if (report.fixes, self.app.look) != self._listed_for:
            self._listed_for = (report.fixes, self.app.look)
            chosen = self.highlighted_fix if self._list.highlighted else None  # a better fix may have come first
            self._fixes = report.fixes
            self._list.set_options(self._prompt(fix, report) for fix in report.fixes)
            self._list.highlighted = report.fixes.index(chosen) if chosen in report.fixes else 0

    def _prompt(self, fix: Fix, report: Report) -> Content:
        edits = launch.edits_text(fix, report)
        spans = line((edits, "key"), "  ", dim(fix.why)) if edits else line(fix.why)
        return content_of(spans, self.app.look)

    @property
    def highlighted_fix(self) -> Fix | None:
        return self._fixes[self._list.highlighted or 0] if self._fixes else None

    def move_highlight(self, step: int) -> bool:
        """Whether there was a fix to move to."""
        wanted = (self._list.highlighted or 0) + step
        if not 0 <= wanted < len(self._fixes):
            return False
        self._list.highlighted = wanted
        self._list.scroll_visible(animate=False, immediate=True)
        return True

    def on_option_list_option_highlighted(self) -> None:
        self.app.update_soon()
