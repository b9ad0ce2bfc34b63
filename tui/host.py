"""What a pane may ask of the app."""

from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from servedeck.tui.render.text import Line
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.backends.protocol.results import StoredResult

Draw = Callable[[int], list[Line]]


@dataclass
class Job:
    """The one long operation that a console runs at a time."""

    title: str
    node: str
    pane: str
    """Where it began. Only there does escape cancel it."""
    cancel: Callable[[], object] | None = None
    outlives_console: bool = False
    text: str = ""
    done: int = 0
    total: int = 0


class Host(Protocol):
    session: Session
    job: Job | None

    def say(self, text: str, style: str = "") -> None: ...

    def redraw(self) -> None: ...

    def show_pane(self, name: str) -> Any: ...

    def perform(self, handler: str, *arguments: Any) -> None: ...

    def background(self, work: Coroutine[Any, Any, Any]) -> None: ...

    def working(self, title: str, cancellable: bool = False) -> AbstractContextManager[Job]: ...

    def progress(self, text: str, done: int = 0, total: int = 0) -> None: ...

    async def lend_terminal(self, work: Coroutine[Any, Any, None]) -> None: ...

    async def show(
        self, title: str, draw: Draw, keys: dict[str, str] | None = None, guarded: bool = False
    ) -> str | None: ...

    async def ask_text(self, title: str, value: str = "", **options: Any) -> str | None: ...

    async def choose(self, title: str, choices: dict[str, str]) -> str | None: ...

    async def save_report(self, title: str, lines: list[Line], result: "StoredResult | None" = None) -> None: ...
