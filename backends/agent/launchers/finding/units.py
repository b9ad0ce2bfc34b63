"""Servers that systemd runs."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import replace
from typing import Iterable, Iterator

from servedeck.backends.agent.launchers.finding.variables import own_variables
from servedeck.backends.agent.launchers.kinds.registry import launcher_for
from servedeck.backends.agent.processes import procs, supervisors, wrappers
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.units.systemctl import Scope, Systemctl, Unit
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import FoundLaunch, LauncherSettings

_SCOPES: tuple[Scope, ...] = ("user", "system")
_SET_BY_SYSTEMD = re.compile(r"USER|NOTIFY_SOCKET|MANAGERPID|MEMORY_PRESSURE_\w+|\w+_DIRECTORY|PYTHONUNBUFFERED")


def _unit_running(pid: int) -> Unit | None:
    """The service whose main process is this one, or an ancestor of it."""
    named = supervisors.unit_in_cgroup(procs.read(f"/proc/{pid}/cgroup"))
    if named and named != supervisors.unit_in_cgroup(procs.read("/proc/self/cgroup")):
        if named.user_id is not None and named.user_id != os.getuid():
            raise AgentError(f"it is a user unit of {procs.user_name(named.user_id)}")
        return Systemctl("system" if named.user_id is None else "user").unit(named.name)
    # A control group may be hidden, as it is inside a container that runs systemd.
    invocation = (procs.environ(pid) or {}).get("INVOCATION_ID")
    if invocation and invocation != os.environ.get("INVOCATION_ID"):
        for unit in units_of(map(Systemctl, _SCOPES)):
            if unit.get("InvocationID") == invocation:
                return unit
    return None


def managers() -> list[Systemctl]:
    return [Systemctl(scope) for scope in _SCOPES if supervisors.has_systemd(scope)]


def units_of(managers: Iterable[Systemctl]) -> Iterator[Unit]:
    for systemctl in managers:
        with contextlib.suppress(AgentError):
            yield from systemctl.units("*.service")


def in_shared_unit(found: Found, unit: Unit) -> Found:
    """The server gets no launcher, since stopping its unit could stop other things too."""
    return replace(found, supervisor=f"systemd ({unit.name}, which may run more than this server)")


def outside_containers(pid: int, found: Found, engine: EngineTraits, records: Records, engine_pids: list[int]) -> Found:
    """Works out the owner of a server that runs directly on the node."""
    supervisor = supervisors.supervisor_of(pid)
    unit = None if supervisor and not supervisor.startswith("systemd") else _unit_running(pid)
    if unit is None:
        return replace(found, supervisor=supervisor)
    chain = wrappers.chain_to(pid, unit.main_pid)
    has_other_engine = wrappers.has_other_engine(pid, unit.main_pid, engine_pids)
    if chain is not None and not has_other_engine and wrappers.is_own_command(pid, chain):
        return of_unit(found, unit, procs.argv(unit.main_pid), engine, records)
    main = procs.process(unit.main_pid)
    if main and any(map(wrappers.is_interactive, [main, *(chain or [])])):
        return found
    return in_shared_unit(found, unit)


def _variables_behind_secrets(unit: Unit, words: list[str]) -> dict[str, str]:
    """Maps each secret flag to the unit's variable that holds the same value."""
    names_by_value = {value: name for name, value in unit.own_env.items()}
    _, secrets = masking.split_argv(words)
    return {flag: names_by_value[value] for flag, value in secrets.items() if value in names_by_value}


def of_unit(found: Found, unit: Unit, main_argv: list[str], engine: EngineTraits, records: Records) -> Found:
    """Describes a server that is its unit's own command."""
    settings = LauncherSettings("systemd", unit=unit.name, scope=unit.scope)
    site = launcher_for(records, settings).site()
    written = unit.command
    # A wrapper that ends in `exec` has left no process, and only the unit still names it.
    passes_words_on = len(written) > 1 and main_argv[1 - len(written) :] == written[1:]
    command = wrappers.command_for(written if passes_words_on else main_argv, found.argv, engine)
    has_lost_wrapper = (
        written and not passes_words_on and os.path.basename(written[0]) not in map(os.path.basename, main_argv)
    )
    if has_lost_wrapper:
        command = replace(command, skipped_wrapper=os.path.basename(written[0]))
    env = site.env if found.env is None else found.env
    launch = FoundLaunch(
        command.command,
        command.words,
        references=_variables_behind_secrets(unit, command.words),
        skipped_wrapper=command.skipped_wrapper,
    )
    if command.skipped_wrapper or unit.instance.has_drop_in:  # the unit's own file does not give it all that it has
        variables = [name for name in own_variables(env, site.env) if not _SET_BY_SYSTEMD.fullmatch(name)]
        is_usual_folder = found.cwd in ("", site.folder("")) and not unit.instance.has_drop_in
        launch = replace(launch, variables=variables, cwd="" if is_usual_folder else found.cwd)
    if not unit.has_file:
        launch = replace(launch, not_understood=["the user and limits of a transient unit, which end with it"])
    return replace(
        found, env=env, settings=settings, launch=launch, instance=unit.instance, restarts=unit.status.restarts
    )
