"""What follows from a change on the nodes: alerts, loading, and telling other operators. Drawing does none of it."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from servedeck.backends.nodes.server import Address, Server, ServerId
from servedeck.backends.operations.choosing import Selection, choose_server
from servedeck.backends.operations.last_shown import last_shown, remember_shown
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.panes import preload_panes

if TYPE_CHECKING:
    from servedeck.tui.app import Console

PRELOAD_AFTER_S = 1


class Following:
    def __init__(self, app: "Console", names: list[str]) -> None:
        self.app = app
        self.session = app.session
        self.has_been_used = False
        """Once it has, the view is the operator's."""
        self._names = names
        self._remembered: Address | None = None
        self._filled: set[ServerId] = set()
        self._announced: set[str] = set()
        self._has_opened = False
        if self.session.fleet.simulated or app.options.selection.names_a_server:
            return
        self._remembered = last_shown(names)
        if self._remembered:
            self.session.show(self.session.fleet.node(self._remembered.node), self._remembered.port)
        elif len(names) > 1:
            app.main.pane_name = "Servers"

    async def open_first_view(self) -> None:
        """The server that was named, or else the one that was last shown. Of several, the operator chooses."""
        try:
            if self.app.options.selection.names_a_server:
                await self._open_selected(self.app.options.selection)
            else:
                await self._open_likeliest()
        finally:
            self._has_opened = True
            self.app.start(self._preload())

    async def _open_likeliest(self) -> None:
        session = self.session
        with contextlib.suppress(ServedeckError):
            await session.node.until(lambda state: state.age_s is not None or state.error is not None)
        is_remembered = self._remembered is not None and (session.server is not None or session.node.error is not None)
        if self.has_been_used or is_remembered or session.fleet.simulated or self.app.main.pane_name == "Servers":
            return
        session.show_whole_node(session.node)
        if len(session.nodes) > 1 or len({server.launch_id for server in session.node.state.shown_servers}) > 1:
            await self.app.main.show_pane("Servers")

    async def _open_selected(self, selection: Selection) -> None:
        session = self.session
        if selection.port:
            session.show(session.node, selection.port)
        for connecting in asyncio.as_completed([self._find(node.name, selection) for node in session.nodes]):
            if (server := await connecting) and not self.has_been_used:
                session.show_server(server)
                if server.present:
                    return
        if self.has_been_used or (session.server and selection.profile in (None, session.server.name)):
            return
        if selection.profile:
            from servedeck.tui.actions.profiles import open_saved

            open_saved(self.app, selection.profile)

    async def _find(self, node: str, selection: Selection) -> Server | None:
        from servedeck.backends.operations.choosing import selected_servers

        with contextlib.suppress(ServedeckError):
            return choose_server(
                await selected_servers(self.session.fleet, Selection(node, selection.port, selection.profile))
            )
        return None

    async def _preload(self) -> None:
        """After the first frame, so that neither it nor a later key waits for imports."""
        await asyncio.sleep(PRELOAD_AFTER_S)
        await asyncio.to_thread(preload_panes)

    def act_on_changes(self) -> None:
        session = self.session
        if self._has_opened or self.has_been_used:
            job = self.app.jobs.current
            is_replacing = job is not None and (job.node, job.port) == (session.node.name, session.port)
            if successor := session.pin(is_replacing):
                self.app.say(
                    f"{successor.record.user} has replaced it with {successor.name}. Press s to show that server.",
                    "warn",
                )
            self._remember()
            self._notice_saved_edits()
        if self.app.jobs.current is None:  # this console's own restart takes its edits with it
            session.drafts.follow_restarts()
        self.app.alerts.look_for_changes()
        self._announce_edits()
        server = session.server
        archive = session.archive
        if archive.claim_reading():
            self.app.start(session.read_archive(archive, server))
        if server and session.node.state.stale:
            self._filled.discard(server.full_id)
        elif server and server.state == "ready" and server.full_id not in self._filled:
            self._filled.add(server.full_id)
            self.app.start(self._fill_charts(server))
        if pane := self.app.main.mounted_pane:
            pane.load()

    def _notice_saved_edits(self) -> None:
        """The edits that a server was launched with may have been saved since, which only its file tells."""
        session = self.session
        with contextlib.suppress(ServedeckError):
            if session.unsaved_count and (draft := session.draft):
                session.follow_file(draft)

    async def _fill_charts(self, server: Server) -> None:
        from servedeck.backends.serving.recent import fill_recent

        with contextlib.suppress(ServedeckError):
            await fill_recent(self.session.fleet.node(server.node), server)

    def _announce_edits(self) -> None:
        presences = self.session.drafts.presences()
        for name in presences.keys() | self._announced:
            self.session.fleet.node(name).announce(presences.get(name, ()))
        self._announced = set(presences)

    def _remember(self) -> None:
        server = self.session.server
        is_chosen = self.has_been_used or self.app.main.pane_name != "Servers"
        if server and is_chosen and not self.session.fleet.simulated and server.address != self._remembered:
            self._remembered = server.address
            remember_shown(self._names, server.address)
