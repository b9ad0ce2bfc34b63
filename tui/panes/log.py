"""The Log pane. Only the visible rows are drawn, and a deployment's logs are merged only when one has changed."""

from collections.abc import Callable
from dataclasses import dataclass

from servedeck.backends.nodes.logbook import Logbook, Row, Rows
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations import logs
from servedeck.backends.protocol.operations.watching import LogSource
from servedeck.backends.protocol.report import Report
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.host import Host
from servedeck.tui.panes.pane import Pane
from servedeck.tui.render.logs import log_line, merged
from servedeck.tui.render.text import Line, dim, rule, selected, window, wrapped


@dataclass(frozen=True)
class Source:
    """One log that the pane shows."""

    node: Node
    book: Logbook
    target: LogSource
    report: Report


class LogPane(Pane):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.following, self.everything = True, False
        self.search_text = ""
        self.columns = 0
        self.past: Run | None = None
        self._rows: dict[str, Rows] = {}
        self._merged: list[Row] = []
        self._labels: list[str] = []
        """Whose each merged row is. Empty for one server."""
        self._merged_from: object = None
        self._list_starts = 1

    def _sources(self) -> dict[str, Source]:
        self.past = self.past if self.past and self.past.node == self.session.node.name else None
        if self.past and self.past.book and self.past.report:
            target = LogSource(run=self.past.number)
            return {"": Source(self.session.node, self.past.book, target, self.past.report)}
        sources = {}
        for name, server in self.session.logged_servers.items():
            node = self.session.fleet.node(server.node)
            target = LogSource(server.id, server.run)
            sources[name] = Source(node, node.watches[server.id].book, target, server.report)
        return sources

    def _current(self) -> list[Row]:
        books = {name: source.book for name, source in self._sources().items()}
        other_logs = books != {name: rows.book for name, rows in self._rows.items()}
        if other_logs or any(rows.everything != self.everything for rows in self._rows.values()):
            self.following = self.following or (other_logs and bool(self._rows))
            self._rows = {name: Rows(book, not self.everything, self.everything) for name, book in books.items()}
        parts = {name: rows.current() for name, rows in self._rows.items()}
        if len(parts) < 2:
            self._labels, self._merged_from = [], None
            return next(iter(parts.values()), [])
        signs = [(rows, rows.book.edition, len(rows.book.pieces)) for rows in self._rows.values()]
        if signs != self._merged_from:
            ordered = merged(parts, sum(map(len, parts.values())))
            self._labels, self._merged = [label for label, _ in ordered], [row for _, row in ordered]
            self._merged_from = signs
        return self._merged

    def _name_at(self, number: int) -> str:
        return self._labels[number].strip() if self._labels else next(iter(self._rows))

    def draw(self, width: int, height: int) -> list[Line]:
        if not self._sources():
            server = self.session.server
            return self.empty(
                "This server's output goes to no file. After a restart from here, it does."
                if server and not self.session.node.spec.url
                else "There is no log here. Past logs open from the Runs pane.",
                width,
            )
        rows, room = self._current(), max(1, height - 1)
        self.cursor = max(0, len(rows) - 1 if self.following else min(self.cursor, len(rows) - 1))
        self.top = window(self.cursor, min(self.top, max(0, len(rows) - room)), room)
        about = [
            "all lines" if self.everything else "ranks folded, polling and rate lines hidden",
            "following" if self.following else f"{self.cursor + 1}/{len(rows)}",
        ]
        lines = [
            rule(
                f"Log of run {self.past.number}" if self.past else "Log",
                width,
                dim(" · ".join(about + [f"/{self.search_text}"] * bool(self.search_text))),
            )
        ]
        for number, row in enumerate(rows[self.top : self.top + room], self.top):
            drawn = log_line(row, self._labels[number] if self._labels else "", self.search_text, self.columns, True)
            lines.append(
                selected([(text, style.partition("+")[0]) for text, style in drawn], width)
                if number == self.cursor and not self.following
                else drawn
            )
        return lines

    def move(self, rows: int) -> None:
        super().move(rows)
        self.following = self.cursor >= len(self._current())

    def click(self, x: int, y: int) -> None:
        super().click(x, y)
        self.following = False

    def shift(self, columns: int) -> None:
        self.columns = max(0, self.columns + columns)

    def follow(self) -> None:
        self.following, self.columns = True, 0

    def back(self) -> None:
        self.past, self.search_text = self.past if self.search_text else None, ""
        self.follow()

    def show_all(self) -> None:
        rows = self._current()
        number = rows[self.cursor].line if self.cursor < len(rows) and not self.following else None
        name = self._name_at(self.cursor) if number else None
        self.everything = not self.everything
        if number:
            self._go_to(lambda row: (row.line or 0) >= number, 0, 1, name)

    def show_run(self, run: Run) -> None:
        self.past, self.search_text, self.following = run, "", True
        if run.report and run.report.failure:
            self.first_error()

    def _go_to(self, wanted: Callable[[Row], bool], start: int, step: int, name: str | None = None) -> bool:
        rows = self._current()
        order = ((start + step * n) % len(rows) for n in range(len(rows)))
        found = next(
            (number for number in order if wanted(rows[number]) and name in (None, self._name_at(number))), None
        )
        if found is not None:
            self.cursor, self.top, self.following = found, max(0, found - 6), False
        return found is not None

    def first_error(self) -> None:
        failures = {name: source.report.failure for name, source in self._sources().items() if source.report.failure}
        in_view = (name for name, server in self.session.logged_servers.items() if server is self.session.server)
        name = next((name for name in [*in_view, *failures] if name in failures), "")
        failure = failures.get(name)
        quoted = (
            failure
            and failure.quote
            and self._go_to(
                lambda row: row.line == failure.line if failure.line else failure.quote[:60] in row.text, 0, 1, name
            )
        )
        if not quoted and not self._go_to(lambda row: row.kind == "error", 0, 1):
            self.host.say("This log shows no error.")

    def next_match(self, step: int = 1) -> None:
        text = self.search_text.lower()
        if not text:
            raise ServedeckError("Press / to search first.")
        if not self._go_to(lambda row: row.kind != "gap" and text in row.text.lower(), self.cursor + step, step):
            self.host.say(
                f"No line holds {self.search_text!r}." + " v shows the hidden ones." * (not self.everything), "warn"
            )
        else:
            self.columns = max(0, self._current()[self.cursor].text.lower().find(text) - 40) // 20 * 20

    def previous_match(self) -> None:
        self.next_match(-1)

    async def search(self) -> None:
        self.search_text = await self.host.ask_text("Search the log", self.search_text, rows=0) or ""
        sources = self._sources().values()
        if self.search_text and sources:
            for source in sources:
                if source.book.gaps:
                    with self.host.working("searching on the node", cancellable=True):
                        await logs.load_matches(source.node, source.target, source.book, self.search_text)
            self.next_match()

    async def open_row(self) -> None:
        rows = self._current()
        if not rows:
            return
        number = min(self.cursor, len(rows) - 1)
        row, source = rows[number], self._sources()[self._name_at(number)]
        if row.gap:
            await logs.load_gap(source.node, source.target, source.book, row.gap)
        else:
            await self.host.show(
                f"Line {row.line or ''} {' '.join(row.ranks)}", lambda width: wrapped(row.text[:40000], width)
            )
