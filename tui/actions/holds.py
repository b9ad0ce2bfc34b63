"""Holding the server in view, and releasing a hold."""

from typing import TYPE_CHECKING

from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.holds import DEFAULT_HOLD_S, hold_server, release_hold
from servedeck.profiles.durations import parse_duration
from servedeck.profiles.errors import InputError, ServedeckError
from servedeck.tui.render.text import Line, wrapped

if TYPE_CHECKING:
    from servedeck.tui.app import Console


def _seconds(text: str) -> float:
    seconds = parse_duration(text.strip())
    if not seconds:
        raise InputError("Write a duration such as 30m, 8h or 2d.")
    return seconds


def _after_any_restart(app: "Console", server: Server) -> Server:
    """Somebody may restart it while the operator types."""
    servers = app.session.fleet.node(server.node).servers
    return next((one for one in servers if one.alive and (one.port, one.name) == (server.port, server.name)), server)


async def _hold(app: "Console", server: Server) -> None:
    def advise_reason(text: str, width: int) -> list[Line]:
        return wrapped("Why must it stay up? Others read this when their restart or stop is refused.", width, "dim")

    def advise_time(text: str, width: int) -> list[Line]:
        _seconds(text)
        return wrapped("It ends by itself after that. Anyone can release it earlier.", width, "dim")

    reason = await app.ask_text(f"Hold {server.label}", advise=advise_reason)
    if reason is None:
        return
    if not reason.strip():
        raise InputError("A hold needs a reason. Nothing is held.")
    if typed := await app.ask_text("For how long?", f"{DEFAULT_HOLD_S / 3600:g}h", advise_time):
        server = _after_any_restart(app, server)
        await hold_server(app.session.fleet, server, reason, _seconds(typed))
        app.say(f"Holding {server.label}. Press H to release it.", "good")


async def hold_or_release(app: "Console") -> None:
    server = app.session.require_server()
    if server.hold is None:
        if not server.alive:
            raise ServedeckError(f"{server.label} is not running, so there is nothing to hold.")
        await _hold(app, server)
        return
    node = app.session.node.state
    text = f"{server.label} is {server.hold.describe(node.now, node.utc_offset)}"
    if await app.confirm(f"Release {server.hold.user}'s hold?", text, {"y": "release it"}):
        await release_hold(app.session.fleet, server)
        app.say(f"Released the hold on {server.label}.", "good")
