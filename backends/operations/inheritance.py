"""Variables that a launch would lose or gain without its profile saying so."""

from collections.abc import Iterator

from servedeck.backends.engines.checks import Problem
from servedeck.backends.nodes.state import Server
from servedeck.backends.operations.members import Member
from servedeck.backends.protocol.masking import MASK
from servedeck.backends.protocol.variables import ENGINE_VARIABLES

MOST_NAMED = 6
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH")


def _listed(texts: dict[str, str]) -> str:
    """The engine's own variables first."""
    names = sorted(texts, key=lambda name: (not ENGINE_VARIABLES.fullmatch(name), name))
    named = ", ".join(texts[name] for name in names[:MOST_NAMED])
    return f"{named} and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else named


def _setting(name: str, value: str) -> str:
    return f"{name}={value}" if value != MASK and len(value) <= 30 else name


def problems(member: Member, env: dict[str, str], replaced: list[Server]) -> Iterator[Problem]:
    """`env` is what the new server would get."""
    inherited = {name: value for name, value in env.items() if name not in member.variables()}
    # Another role on the same node has its own successor.
    running = [s for s in replaced if s.alive and (not member.role or s.record.get("role") in (None, "", member.role))]
    gained = {n: v for n, v in inherited.items() if ENGINE_VARIABLES.fullmatch(n) and n not in _SEARCH_PATHS}
    for server in running:
        same_command = list(server.record["argv"][: len(member.command)]) == member.masked_command
        old = server.record.get("env") if same_command else server.env
        if old is None:
            continue
        changed = {name for name, source in server.record.get("hidden", {}).items() if source != "login"}
        gained = {name: value for name, value in inherited.items() if old.get(name) != value or name in changed}
        lacking = {name: name for name in old if name not in env}
        if lacking and (same_command or member.is_direct):
            message = f"The running server has variables that the new one would lack: {_listed(lacking)}."
            yield Problem("warning", None, message)
    if gained:
        settings = {name: _setting(name, value) for name, value in gained.items()}
        message = f"The new server would gain variables from the login or your shell: {_listed(settings)}."
        yield Problem("warning", None, message)
