"""Opens the dialog that says how to connect to the server in view."""

from typing import TYPE_CHECKING

from servedeck.backends.serving.using import connection_to, server_to_use
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.dialogs.connect import ConnectDialog

if TYPE_CHECKING:
    from servedeck.tui.app import Console


async def connect(app: "Console") -> None:
    fleet = app.session.fleet
    in_view = app.session.require_server()
    if in_view.state != "ready":
        raise ServedeckError(f"{in_view.label} is not ready.")
    server = await server_to_use(fleet, in_view)
    await app.answer_to(ConnectDialog(server, await connection_to(fleet, server)))
