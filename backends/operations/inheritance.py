"""Variables that a launch would lose or gain without its profile saying so."""

from collections.abc import Iterable, Iterator

from servedeck.backends.engines.checks import Problem
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.operations.wording import first_few
from servedeck.backends.protocol.masking import MASK
from servedeck.backends.protocol.variables import ENGINE_VARIABLES

MOST_NAMED = 6
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH")


def _listed(texts: dict[str, str]) -> str:
    """Lists the first few texts, those of the engine's own variables first."""
    names = sorted(texts, key=lambda name: (not ENGINE_VARIABLES.fullmatch(name), name))
    return first_few([texts[name] for name in names], MOST_NAMED)


def _setting(name: str, value: str) -> str:
    return f"{name}={value}" if value != MASK and len(value) <= 30 else name


def problems(spec: ServerSpec, env: dict[str, str], replaced: list[Server]) -> Iterator[Problem]:
    """`env` is what the new server would get."""
    if spec.launcher:  # nothing comes from the login
        yield from _lost_container_variables(env, replaced)
        return
    own = spec.variables()
    inherited = {name: value for name, value in env.items() if name not in own}
    # With no running server to compare with, only the engine's own variables are worth a warning.
    gained = {name: value for name, value in inherited.items() if _tunes_engine(name)}
    for server in replaced:
        if not _is_succeeded_by(server, spec):
            continue
        same_command = server.record.argv[: len(spec.command)] == spec.masked_command
        old_env = server.record.env if same_command else server.env
        if old_env is None:
            continue
        changed = {name for name, source in (server.record.hidden or {}).items() if source != "login"}
        gained = {name: value for name, value in inherited.items() if old_env.get(name) != value or name in changed}
        if same_command or spec.is_direct:
            yield from _lacking(old_env, env)
    if gained:
        settings = {name: _setting(name, value) for name, value in gained.items()}
        message = f"The new server would gain variables from the login or your shell: {_listed(settings)}."
        yield Problem("warning", None, message)


def _lost_container_variables(env: dict[str, str], replaced: list[Server]) -> Iterator[Problem]:
    for server in replaced:
        found = server.record.found_launch
        if found and server.alive:
            yield from _lacking(found.variables, env)


def _lacking(old_names: Iterable[str], env: dict[str, str]) -> Iterator[Problem]:
    lacking = {name: name for name in old_names if name not in env}
    if lacking:
        message = f"The running server has variables that the new one would lack: {_listed(lacking)}."
        yield Problem("warning", None, message)


def _tunes_engine(name: str) -> bool:
    return bool(ENGINE_VARIABLES.fullmatch(name)) and name not in _SEARCH_PATHS


def _is_succeeded_by(server: Server, spec: ServerSpec) -> bool:
    """Whether `spec` replaces this running server, and not another role on the same node."""
    return server.alive and (not spec.role or server.record.role in ("", spec.role))
