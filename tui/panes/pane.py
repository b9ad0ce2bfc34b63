"""What all panes share."""

from typing import TYPE_CHECKING

from textual.widget import Widget

from servedeck.tui.render.text import Line, wrapped
from servedeck.tui.session import Session
from servedeck.tui.widgets.reused_lines import Column
from servedeck.tui.widgets.row_list import RowList

if TYPE_CHECKING:
    from servedeck.backends.protocol.results import StoredResult
    from servedeck.tui.app import Console

REPORT_WIDTH = 120


def empty_lines(text: str, width: int) -> list[Line]:
    return [[], *wrapped(text, width - 2, "dim", "  ")]


class Pane(Column):
    """It shows the server in view. Its keys are in the keymap, and each is a method `action_...`."""

    app: "Console"
    shows_presences = False
    """Whether it shows what other operators are doing. If not, the status line does."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    @property
    def keyboard_target(self) -> Widget:
        """The widget that gets the focus, and with it the keys that move."""
        raise NotImplementedError

    @property
    def shows_activity(self) -> bool:
        """Whether it shows the node's activity log. If not, the status line has the latest entry."""
        return False

    def load(self) -> None:
        """Starts to fetch what it lacks. It is called before `redraw`, on every change."""

    def redraw(self) -> None:
        raise NotImplementedError

    def require_server_in_view(self) -> None:
        """Raises where what is highlighted is not the server in view, so that no key acts on another."""

    def can_act(self) -> dict[str, bool]:
        """By action, whether it could act now. The footer leaves out those that could not."""
        return {}

    def report(self) -> "tuple[list[Line], StoredResult | None]":
        """What `c` saves: lines, and the result behind them if there is one."""
        raise NotImplementedError

    def on_row_list_moved(self, event: RowList.Moved) -> None:
        self.app.is_frozen = False
        self.app.update_now()
