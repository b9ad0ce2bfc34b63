"""How to connect to a server, with its port forwarded on request, and a prompt to try it with."""

from typing import TYPE_CHECKING

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import Input

from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.operations.serving import AnswerPiece, ModelAnswer
from servedeck.backends.serving.using import Connection, Question, ask_model
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.dialogs.base import Dialog, Field
from servedeck.tui.render.connection import answer_figures, connection_lines
from servedeck.tui.render.text import Line, Span, dim, wrapped
from servedeck.tui.widgets.key_bar import Hint, KeyBar
from servedeck.tui.widgets.text_view import TextView

if TYPE_CHECKING:
    from servedeck.tui.app import Console

MOST_TOKENS = 512
"""Answers are kept short, since others may be using the server."""
REDRAW_S = 0.1


class ConnectDialog(Dialog):
    """Closing it ends the answer. A forwarded port stays."""

    BINDINGS = [
        Binding("f", "forward", "forward"),
        Binding("c", "copy", "copy"),
        Binding("enter", "type_prompt", "prompt"),
        Binding("q", "cancel", "close"),
    ]
    app: "Console"

    def __init__(self, server: Server, connection: Connection) -> None:
        super().__init__(f"Connect to {server.label}")
        self._server = server
        self._connection = connection
        self._details = TextView(id="details")
        self._answer_view = TextView(id="answer", focusable=True)
        self._field = Field(placeholder="Press enter to try a prompt")
        self._pieces: list[AnswerPiece] = []
        self._followed_to = 0.0
        self._ending: Span = ("", "")
        """Under the answer: its timing, or what went wrong."""
        self._remark: Span = ("", "")

    def compose(self) -> ComposeResult:
        with self.frame():
            yield self._details
            yield self._field
            yield self._answer_view
            yield KeyBar()

    def on_mount(self) -> None:
        self.set_interval(REDRAW_S, self._draw_answer)
        self.redraw()

    def first_focus(self) -> TextView:
        return self._answer_view

    def on_descendant_focus(self) -> None:
        self.redraw()

    @property
    def _reachable(self) -> Connection:
        port = self.app.forwards.port_of(self._server)
        return self._connection.through(port) if port else self._connection

    def redraw(self) -> None:
        is_forwarded = self.app.forwards.port_of(self._server) is not None
        hints = [
            Hint("enter", "try a prompt"),
            Hint("f", "stop forwarding" if is_forwarded else "forward the port"),
            Hint("c", "copy the curl line"),
        ]
        self._field.placeholder = "Type a prompt" if self.focused is self._field else "Press enter to try a prompt"
        if self.focused is self._field:
            hints = [Hint("enter", "send")]
        self.query_one(KeyBar).show_hints(*hints, Hint("escape", "close", is_essential=True))
        self._details.show(self._detail_lines, self._reachable, is_forwarded, self._remark)

    def _detail_lines(self, connection: Connection, is_forwarded: bool, remark: Span, width: int) -> list[Line]:
        rows = [*connection_lines(connection), *wrapped(connection.curl, width, lead=dim(" curl      "))]
        if is_forwarded:
            rows += wrapped("It is forwarded to this machine until you press f again, or quit.", width, "good")
        elif connection.only_on_node:
            rows += wrapped(
                f"This address works only on {connection.only_on_node}. Press f to forward the port.", width, "warn"
            )
        return rows + wrapped(remark[0], width, remark[1])

    def _answer_lines(self, count: int, ending: Span, width: int) -> list[Line]:
        pieces = self._pieces[:count]
        reasoning = wrapped("".join(piece.reasoning for piece in pieces), width, "dim")
        answer = wrapped("".join(piece.text for piece in pieces), width)
        return reasoning + answer + wrapped(ending[0], width, ending[1])

    def _draw_answer(self) -> None:
        view = self._answer_view
        view.show(self._answer_lines, len(self._pieces), self._ending)
        has_scrolled_back = view.scroll_y < min(self._followed_to, view.max_scroll_y)
        if not has_scrolled_back:
            if not view.is_vertical_scroll_end:
                view.scroll_to(y=view.max_scroll_y, animate=False, immediate=True)
            self._followed_to = view.scroll_y

    def _say(self, text: str, style: str) -> None:
        self._remark = (text, style)
        self.redraw()

    @work(exclusive=True, group="forward")
    async def action_forward(self) -> None:
        try:
            await self.app.forwards.toggle(self._server)
        except ServedeckError as error:
            self._say(str(error), "bad")
        else:
            self._say("", "")

    async def action_copy(self) -> None:
        await self.app.offer_to_clipboard(self._reachable.curl)
        self._say("The curl line was offered to the clipboard.", "dim")

    def action_type_prompt(self) -> None:
        self.set_focus(self._field)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.set_focus(self._answer_view)
        if event.value.strip():
            self._ask(event.value)

    @work(exclusive=True, group="ask")
    async def _ask(self, prompt: str) -> None:
        self._pieces = []
        self._ending = ("Waiting for the answer…", "dim")
        fleet = self.app.session.fleet
        try:
            answer = await ask_model(fleet, self._server, Question(prompt, max_tokens=MOST_TOKENS), self._take)
        except ServedeckError as error:
            self._ending = (str(error), "bad")
        else:
            self._ending = self._ending_of(answer)

    def _take(self, piece: AnswerPiece) -> None:
        self._pieces.append(piece)
        self._ending = ("", "")

    def _ending_of(self, answer: ModelAnswer) -> Span:
        return (answer.error, "bad") if answer.error else (answer_figures(answer), "accent")
