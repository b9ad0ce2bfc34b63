"""The Log pane. Only the visible rows are drawn, and a deployment's logs are merged only when one has changed."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from textual.app import ComposeResult
from textual.binding import Binding
from textual.widget import Widget

from servedeck.backends.nodes.log_rows import Row, Rows
from servedeck.backends.nodes.logbook import Logbook
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations import logs
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.operations.watching import LogSource
from servedeck.backends.protocol.report import Report
from servedeck.backends.runs.lookup import open_run, server_of
from servedeck.backends.serving.spans import TypedSpan
from servedeck.profiles.errors import ServedeckError
from servedeck.tui import keymap
from servedeck.tui.panes.pane import Pane, empty_lines
from servedeck.tui.render.logs import NO_LOG_FILE, LogLines, merge_by_time
from servedeck.tui.render.text import Line, clock, dim, joined, wrapped
from servedeck.tui.session import Session
from servedeck.tui.widgets.log_view import LogView

if TYPE_CHECKING:
    from servedeck.tui.app import Console

SHIFT_COLUMNS = 20
LONGEST_LINE = 40_000
REPORT_ROWS = 60


@dataclass(frozen=True)
class Source:
    """One log that the pane shows."""

    node: Node
    book: Logbook
    target: LogSource
    report: Report


async def show_log_pane(app: "Console") -> "LogPane":
    return cast(LogPane, await app.main.show_pane("Log"))


class LogPane(Pane):
    BINDINGS = [
        *keymap.bindings(keymap.OF_PANE["Log"]),
        Binding("right", f"shift({SHIFT_COLUMNS})", show=False),
        Binding("left", f"shift({-SHIFT_COLUMNS})", show=False),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._view = LogView()
        self._shows_everything = False
        self._search_text = ""
        self._shifted_columns = 0
        self._past: Source | None = None
        """A past run's log, while it is shown in place of the server's."""
        self._past_server: RunsOf | None = None
        self._opening = asyncio.Lock()
        self._past_view_changes = 0
        """The session's count when that log was opened. It is closed once the view changes."""
        self._rows: dict[str, Rows] = {}
        self._merged: list[Row] = []
        self._labels: list[str] = []
        """The name of each merged row's server. Empty where there is only one."""
        self._merged_from: object = None

    def compose(self) -> ComposeResult:
        yield self._view

    @property
    def keyboard_target(self) -> Widget:
        return self._view

    # Rows

    def _sources(self) -> dict[str, Source]:
        if self._past and self._past_view_changes == self.session.view_changes:
            return {"": self._past}
        self._past = None
        sources = {}
        for name, server in self.session.logged_servers.items():
            node = self.session.fleet.node(server.node)
            sources[name] = Source(node, node.watches[server.id].book, LogSource(server.id, server.run), server.report)
        return sources

    def _current_rows(self) -> list[Row]:
        books = {name: source.book for name, source in self._sources().items()}
        is_other_log = books != {name: rows.book for name, rows in self._rows.items()}
        if is_other_log:
            self._view.is_following = True
        if is_other_log or any(rows.everything != self._shows_everything for rows in self._rows.values()):
            everything = self._shows_everything
            self._rows = {name: Rows(book, not everything, everything) for name, book in books.items()}
        parts = {name: rows.current() for name, rows in self._rows.items()}
        if len(parts) < 2:
            self._labels = []
            self._merged_from = None
            return next(iter(parts.values()), [])
        versions = [(rows, rows.book.edition, len(rows.book.pieces)) for rows in self._rows.values()]
        if versions != self._merged_from:
            ordered = merge_by_time(parts, sum(map(len, parts.values())))
            self._labels = [label for label, _ in ordered]
            self._merged = [row for _, row in ordered]
            self._merged_from = versions
        return self._merged

    def source_name_at(self, number: int) -> str:
        return self._labels[number].strip() if self._labels else next(iter(self._rows))

    # Drawing

    def redraw(self) -> None:
        view = self._view
        rows = self._current_rows()
        if not self._rows:
            view.show_rows(0, empty_lines(self._why_no_log(), view.size.width))
            view.set_titles("Log")
            return
        view.show_rows(len(rows), LogLines(rows, self._labels, self._search_text, self._shifted_columns))
        about = joined(
            "all lines" if self._shows_everything else "ranks merged, polling hidden",
            "following" if view.is_following else "paused",
            f"/{self._search_text}" if self._search_text else "",
        )
        view.set_titles(self._title(), [dim(about)])

    def _other_server(self) -> RunsOf | None:
        """Whose log is shown, if that is not the server in view."""
        own = self.session.archive.of
        past = self._past_server if self._past else None
        return past if past and own and not own.is_same_server(past) else None

    def _title(self) -> str:
        if self._past is None:
            return "Log"
        title = f"Log of run {self._past.target.run}"
        if other := self._other_server():
            name = other.name or f"the server on port {other.port}"
            return f"{title}, of {name}"
        return title

    def require_server_in_view(self) -> None:
        if self._other_server():
            raise ServedeckError(f"This log does not belong to {self.session.title}. Press esc to go back.")

    def _why_no_log(self) -> str:
        if self.session.node.spec.url:
            return "A URL has no log."
        if self.session.server:
            return NO_LOG_FILE
        return "There is no log here. Past logs open from the Runs pane."

    def report(self) -> tuple[list[Line], None]:
        lines = LogLines(self._current_rows(), self._labels, "", 0)
        end = min(len(lines), self._view.cursor + REPORT_ROWS // 2)
        return lines[max(0, end - REPORT_ROWS) : end], None

    def can_act(self) -> dict[str, bool]:
        return {
            "next_match": bool(self._search_text),
            "follow": not self._view.is_following,
            "leave_log": bool(self._search_text or self._past),
        }

    # Moving

    def _go_to(self, wanted: Callable[[Row], bool], start: int = 0, step: int = 1, name: str | None = None) -> bool:
        """Jumps to the first wanted row from `start` on, wrapping around. With `name`, only in that server's log."""
        rows = self._current_rows()
        for count in range(len(rows)):
            number = (start + step * count) % len(rows)
            if wanted(rows[number]) and name in (None, self.source_name_at(number)):
                self.redraw()
                self._view.jump_to(number)
                return True
        return False

    def open_run(self, node: Node, number: int, moment: float | None = None) -> None:
        self.app.start(self._open_run(node, number, moment))

    async def _open_run(self, node: Node, number: int, moment: float | None) -> None:
        view_changes = self.session.view_changes
        server = self.session.server
        self._search_text = ""
        self._past = None
        if not (server and (server.node, server.run) == (node.name, number) and server.has_log):
            async with self._opening:
                run = await open_run(node, number)
            assert run.book and run.report
            self._past = Source(node, run.book, LogSource(run=number), run.report)
            self._past_server = server_of(run)
            self._past_view_changes = view_changes
        if moment is not None:
            await self._go_to_moment(moment)
        elif any(source.report.failure for source in self._sources().values()):
            self.action_first_error()

    def _source_name_in_view(self) -> str:
        server = self.session.server
        sources = self._sources()
        for name, source in sources.items():
            if server and (source.node.name, source.target.run) == (server.node, server.run):
                return name
        return next(iter(sources), "")

    async def _go_to_moment(self, moment: float) -> None:
        name = self._source_name_in_view()
        source = self._sources().get(name)
        if source is None:
            raise ServedeckError("There is no log here.")
        offset = await logs.load_moment(source.node, source.target, source.book, moment)
        when = clock(moment, source.node.hello.utc_offset, "%b %d %H:%M:%S")
        self._shows_everything = True  # in normal traffic, rate lines are all that there is
        if self._go_to(lambda row: row.offset >= offset and row.kind != "gap", name=name):
            self.app.say(f"This is the first line from {when} on. Press v to hide polling and rate lines.")
        else:
            self.action_follow()
            self.app.say(f"The log has no line from {when} on.")

    def action_go_to_time(self) -> None:
        self.app.start(self._ask_time())

    async def _ask_time(self) -> None:
        node = self.session.node

        def moment_of(text: str) -> float:
            return TypedSpan(text).on_clock(node.now(), node.hello.utc_offset)[0] or 0

        def advise(text: str, width: int) -> list[Line]:
            return wrapped(clock(moment_of(text), node.hello.utc_offset, "%a %b %d %H:%M:%S"), width, "dim")

        if typed := await self.app.ask_text("Go to a time, such as 03:00 or 10m ago", "10m", advise):
            await self._go_to_moment(moment_of(typed))

    def action_shift(self, columns: int) -> None:
        self._shifted_columns = max(0, self._shifted_columns + columns)

    def action_follow(self) -> None:
        self._view.is_following = True
        self._shifted_columns = 0

    def action_leave_log(self) -> None:
        if self._search_text:
            self._search_text = ""
        else:
            self._past = None
        self.action_follow()

    def action_show_all_lines(self) -> None:
        rows = self._current_rows()
        cursor = self._view.cursor
        self._shows_everything = not self._shows_everything
        if cursor < len(rows) and not self._view.is_following:
            offset = rows[cursor].offset
            self._go_to(lambda row: row.offset >= offset, name=self.source_name_at(cursor))

    def action_first_error(self) -> None:
        failures = {name: source.report.failure for name, source in self._sources().items() if source.report.failure}
        name = next((name for name in [self._source_name_in_view(), *failures] if name in failures), "")
        failure = failures.get(name)

        def is_quoted(row: Row) -> bool:
            assert failure
            return row.line == failure.line if failure.line else failure.quote[:60] in row.text

        is_found = bool(failure and failure.quote) and self._go_to(is_quoted, name=name)
        if not is_found and not self._go_to(lambda row: row.kind == "error"):
            self.app.say("This log shows no error.")

    # Searching

    def _match(self, step: int) -> None:
        text = self._search_text.lower()
        if not text:
            raise ServedeckError("Press / to search first.")
        if self._go_to(lambda row: row.kind != "gap" and text in row.text.lower(), self._view.cursor + step, step):
            column = self._current_rows()[self._view.cursor].text.lower().find(text)
            self._shifted_columns = max(0, column - 2 * SHIFT_COLUMNS) // SHIFT_COLUMNS * SHIFT_COLUMNS
        else:
            hidden = "" if self._shows_everything else " Press v to show the hidden ones."
            self.app.say(f"No line holds {self._search_text!r}.{hidden}", "warn")

    def action_next_match(self) -> None:
        self._match(1)

    def action_previous_match(self) -> None:
        self._match(-1)

    def action_search_log(self) -> None:
        self.app.start(self._ask_search())

    async def _ask_search(self) -> None:
        typed = await self.app.ask_text("Search the log", self._search_text)
        if typed is None:
            return
        self._search_text = typed
        async with self._opening:
            sources = self._sources().values()
        if not (self._search_text and sources):
            return
        for source in sources:
            if source.book.gaps:
                with self.app.working("searching the log of", cancellable=True):
                    await logs.load_matches(source.node, source.target, source.book, self._search_text)
        self._match(1)

    def action_open_line(self) -> None:
        rows = self._current_rows()
        if not rows:
            raise ServedeckError("There is no line to open.")
        number = min(self._view.cursor, len(rows) - 1)
        self.app.start_dialog(self._open_line(rows[number], self._sources()[self.source_name_at(number)]))

    async def on_row_list_opened(self) -> None:
        await self.app.run_action("open_line", self)

    async def _open_line(self, row: Row, source: Source) -> None:
        if row.gap:
            await logs.load_gap(source.node, source.target, source.book, row.gap)
        else:
            title = f"Line {row.line or ''} {' '.join(row.ranks)}".strip()
            await self.app.show(title, lambda width: wrapped(row.text[:LONGEST_LINE], width))
