"""The Servers pane. The highlighted row is the server in view, so every key acts on it."""

import asyncio
import itertools
from dataclasses import replace
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.widget import Widget

from servedeck.backends.nodes.state import NodeState
from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.values import counted
from servedeck.tui import keymap
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane
from servedeck.tui.render import gpu_panel, launch, live, notices
from servedeck.tui.render.server_table import ORDERS, ServerRow, row_of_node, row_of_server, server_table
from servedeck.tui.render.text import Line, dim, joined, wrapped
from servedeck.tui.session import Session
from servedeck.tui.widgets.row_list import RowList
from servedeck.tui.widgets.text_view import TextView

if TYPE_CHECKING:
    from servedeck.backends.operations.saved_profiles import SavedProfile, SavedProfiles


class ServersPane(Pane):
    BINDINGS = keymap.bindings(keymap.OF_PANE["Servers"])

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._table = RowList("Servers", id="servers")
        self._details = TextView("Server", id="server-details")
        self._gpus = TextView("GPUs", id="server-gpus")
        self._orders = itertools.cycle(ORDERS)
        self._order = next(self._orders)
        self._filter = ""
        self._rows: list[ServerRow] = []
        self._drawn_rows: list[ServerRow] = []
        """The rows on screen, which are older than `_rows` while it is frozen."""
        self._saved: list[SavedProfile] = []
        self._reader: SavedProfiles | None = None
        self._is_reading = False
        self._unopened: tuple[ServerRow, str] | None = None
        """The highlighted profile and its error, where it cannot be opened."""

    def compose(self) -> ComposeResult:
        yield self._table
        yield self._details
        yield self._gpus

    @property
    def keyboard_target(self) -> Widget:
        return self._table

    # Rows

    def load(self) -> None:
        if not self._is_reading and (self._reader is None or self._reader.has_changed()):
            self._is_reading = True
            self.app.start(self._read_profiles())
        self._rows = self._all_rows()
        if (
            not self.app.first_view.has_been_used
            and self._rows
            and self._rows[0].is_server
            and self._row_in_view() != 0
        ):
            self._show(self._rows[0])  # until the first key, the highlight stays on the top row

    async def _read_profiles(self) -> None:
        try:
            self._saved = await asyncio.to_thread(self._read_in_thread)
        finally:
            self._is_reading = False

    def _read_in_thread(self) -> "list[SavedProfile]":
        from servedeck.backends.operations.saved_profiles import SavedProfiles

        self._reader = self._reader or SavedProfiles(self.session.fleet.profiles)
        return self._reader.read()

    def _server_rows(self, node: NodeState) -> list[ServerRow]:
        in_view = self.session.server
        rows: dict[int, ServerRow] = {}
        for server in node.servers:
            is_in_view = in_view is not None and server.full_id == in_view.full_id
            is_shown = server.name or server.present or server.awaits_dismissal or is_in_view
            if is_shown and server.port not in rows:  # of two servers on one port, the first gets the row
                rows[server.port] = row_of_server(node, server)
        return list(rows.values())

    def _profile_rows(self, listed: list[ServerRow]) -> list[ServerRow]:
        open_nodes = {node.name for node in self.session.nodes}
        default_node = next((node.name for node in self.session.nodes if not node.spec.url), "local")
        rows = {}
        for saved in self._saved:
            is_listed = any(row.profile == saved.name and saved.node in (None, row.node) for row in listed)
            node = saved.node or default_node
            state = dim("not running" if node in open_nodes else "node not open")
            if not is_listed:
                rows[node, saved.name] = ServerRow(
                    node,
                    ("cannot be read", "warn") if saved.problem else state,
                    saved.name,
                    port=saved.port,
                    model=saved.model,
                    note=dim(saved.problem or saved.description),
                )
        for opened in self.session.drafts.opened:
            key = (opened.node, opened.name)
            if any((row.node, row.profile) == key for row in listed):
                continue
            if key not in rows and (opened.is_unsaved or opened is self.session.opened):
                rows[key] = ServerRow(opened.node, dim("not running"), opened.name, port=opened.port)
            if opened.draft.file is None:
                rows[key] = replace(rows[key], note=("not saved", "warn"))
        return list(rows.values())

    def _all_rows(self) -> list[ServerRow]:
        rows = []
        for node in self.session.nodes:
            state = node.state
            rows += self._server_rows(state) or [row_of_node(state)]
        rows += self._profile_rows(rows)
        unsaved = {(address.node, draft.name or address.port) for address, draft in self.session.drafts.unsaved()}
        for number, row in enumerate(rows):
            if (row.node, row.profile or row.port) in unsaved and row.note[1] != "bad":
                rows[number] = replace(row, note=("staged edits", "warn"))
        return sorted((row for row in rows if row.matches(self._filter)), key=ORDERS[self._order])

    def _row_in_view(self) -> int | None:
        session = self.session
        server = session.server
        key: tuple[str, int | str] = (session.node.name, "")
        if server:
            key = (server.node, server.port)
        elif session.opened:
            key = (session.node.name, session.opened.name)
        return next((number for number, row in enumerate(self._rows) if row.key == key), None)

    def _show(self, row: ServerRow) -> None:
        session = self.session
        if row.profile and (opened := session.drafts.find_opened(row.node, row.profile)):
            session.show_opened(opened)
        elif row.is_server:
            session.show(session.fleet.node(row.node), row.port)
        elif not row.profile:
            session.show_whole_node(session.fleet.node(row.node))
        else:
            self._open_saved(row)

    def _open_saved(self, row: ServerRow) -> None:
        from servedeck.backends.operations.draft import Draft
        from servedeck.tui.actions.profiles import open_draft

        session = self.session
        try:
            session.show_opened(open_draft(session, Draft.of_file(session.fleet.profiles.load(row.profile)), row.node))
        except ServedeckError as error:
            self._unopened = (row, str(error))

    def on_row_list_moved(self, event: RowList.Moved) -> None:
        self.app.first_view.has_been_used = True
        self._unopened = None
        if moved_to := next((row for row in self._drawn_rows if row.key == event.row_key), None):
            self._show(moved_to)
        self.app.jobs.clear_message()

    async def on_row_list_opened(self) -> None:
        await self.app.run_action("open_server", self)

    # Drawing

    def redraw(self) -> None:
        rows = self._rows
        self._drawn_rows = rows
        self._table.set_row_keys([row.key for row in rows])
        in_view = self._row_in_view()
        self._table.shows_cursor = in_view is not None or self._unopened is not None
        if in_view is not None and self._unopened is None:
            self._table.highlight(in_view)
        self._table.show(server_table, rows)
        self._table.repaint_changes()
        running = counted(sum(row.is_server and row.state[0] != "STOPPED" for row in rows), "server")
        self._table.set_titles(
            "Servers", [dim(joined(running, self._order, f"filter: {self._filter}" if self._filter else ""))]
        )
        self._details.set_titles(self._unopened[0].profile if self._unopened else self.session.title)
        self._details.show(self._detail_lines)
        server = self.session.server
        view = gpu_panel.GpuView((self.session.node.state,), server.launch_id if server else None)
        self._gpus.set_titles(f"GPUs of {self.session.node.name}", gpu_panel.memory_legend(is_brief=False))
        self._gpus.show(gpu_panel.gpu_rows, view)

    def _detail_lines(self, width: int) -> list[Line]:
        session = self.session
        node = session.node.state
        server = session.server
        if self._unopened:
            return wrapped(self._unopened[1], width, "bad")
        if not self._rows:
            return wrapped("Nothing matches the filter. Press esc to clear it.", width, "dim")
        rows = notices.node_notices(node, width)
        if server is None:
            return rows + wrapped(
                notices.no_server_text(session.opened.name if session.opened else "", None), width, "dim"
            )
        rows += wrapped(self.app.options.stories.get(server.name, ""), width, "accent")
        rows += wrapped(server.report.failure.summary if server.report.failure else "", width, "bad")
        rows += notices.server_notices(server, [], node.stale, width) + notices.sharing_lines(node, server, width)
        if server.state == "starting":
            rows.append(launch.phases_of(server, width))
        return [live.address_line(node, server, self.app.forwards.port_of(server)), *rows]

    def report(self) -> tuple[list[Line], None]:
        return server_table(self._rows, REPORT_WIDTH + 20), None

    # Keys

    def require_server_in_view(self) -> None:
        if self._unopened:
            raise ServedeckError(self._unopened[1])
        if self._row_in_view() is None:
            raise ServedeckError("No row is highlighted. Press j to highlight one.")

    async def action_open_server(self) -> None:
        await self.app.main.show_pane("Profile" if self.session.opened else "Live")

    def action_sort_servers(self) -> None:
        self._order = next(self._orders)

    def action_filter_servers(self) -> None:
        self.app.start(self._ask_filter())

    async def _ask_filter(self) -> None:
        typed = await self.app.ask_text("Filter by node, profile, model, port or state", self._filter)
        self._filter = self._filter if typed is None else typed.strip()
        self._rows = self._all_rows()
        self._unopened = None
        if self._rows and self._row_in_view() is None:
            self._show(self._rows[0])

    async def action_leave_servers(self) -> None:
        if self._filter:
            self._filter = ""
        else:
            await self.app.main.show_pane("Live")
