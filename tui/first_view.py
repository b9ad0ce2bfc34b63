"""Chooses the server that the console opens on, and remembers the one last shown for the next time."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from servedeck.backends.nodes.server import Address, Server
from servedeck.backends.operations.choosing import Selection, choose_server
from servedeck.backends.operations.last_shown import last_shown, remember_shown
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.panes import preload_panes

if TYPE_CHECKING:
    from servedeck.tui.app import Console

PRELOAD_AFTER_S = 1


class FirstView:
    def __init__(self, app: "Console", names: list[str]) -> None:
        self.app = app
        self.session = app.session
        self.has_been_used = False
        """Whether the operator has pressed a key or moved a highlight. After that, only they change the view."""
        self._names = names
        self._remembered: Address | None = None
        self._has_opened = False
        if self.session.fleet.simulated or app.options.selection.names_a_server:
            return
        self._remembered = last_shown(names)
        if self._remembered:
            self.session.show(self.session.fleet.node(self._remembered.node), self._remembered.port)
        elif len(names) > 1:
            app.main.pane_name = "Servers"

    @property
    def is_chosen(self) -> bool:
        return self._has_opened or self.has_been_used

    async def open(self) -> None:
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
                if server.present and selection.profile in (None, server.name):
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

    def remember(self) -> None:
        server = self.session.server
        is_chosen = self.has_been_used or self.app.main.pane_name != "Servers"
        if server and is_chosen and not self.session.fleet.simulated and server.address != self._remembered:
            self._remembered = server.address
            remember_shown(self._names, server.address)
