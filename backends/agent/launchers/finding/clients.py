"""Finds the unit whose `docker run` or `compose up` made a container. That unit would start it again."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Iterator

from servedeck.backends.agent.containers.details import COMPOSE_LABEL, Container
from servedeck.backends.agent.launchers.finding.units import in_shared_unit, managers, of_unit, units_of
from servedeck.backends.agent.logs.sources import NANOSECONDS, nanoseconds
from servedeck.backends.agent.processes import procs, wrappers
from servedeck.backends.agent.processes.command_lines import flag_values
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.units.systemctl import Unit
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.launchers import FoundLaunch, LauncherSettings

CREATED_S = 20
"""A client creates its container within this time, unless it has to pull the image."""
_CLIENTS = ("docker", "podman", "docker-compose", "podman-compose")
_VERBS = ("run", "start", "up", "logs", "exec", "attach", "wait", "events", "stats", "build", "pull")


@dataclass(frozen=True)
class UnitClient:
    """A `docker` or `podman` process that a unit started itself, and not a person logged in under that unit."""

    unit: Unit
    process: procs.Process
    argv: list[str]

    @property
    def verb(self) -> str:
        return next((word for word in self.argv if word in _VERBS), "")

    @property
    def is_compose(self) -> bool:
        return any(word.endswith("compose") for word in self.argv[:2])

    def values(self, short: str, long: str) -> list[str]:
        return [after for word, after in zip(self.argv, self.argv[1:]) if word == short] + flag_values(self.argv, long)


def _clients(units: list[Unit]) -> Iterator[UnitClient]:
    table = procs.table()
    for unit in units:
        for pid in sorted(procs.descendants([unit.main_pid], table)):
            argv = procs.argv(pid)
            if not argv or os.path.basename(argv[0]) not in _CLIENTS:
                continue
            chain = wrappers.chain_to(pid, unit.main_pid) or []
            is_below_client = any(link.name in _CLIENTS for link in chain)  # Podman and Compose run a second process
            if not is_below_client and not any(map(wrappers.is_interactive, chain)):
                yield UnitClient(unit, table[pid], argv)


def _is_its_project(client: UnitClient, container: Container) -> bool:
    named = client.values("-p", "project-name")
    if named:
        return container.labels.get(f"{COMPOSE_LABEL}project") in named
    cwd = procs.link(f"/proc/{client.process.pid}/cwd") or client.unit.cwd
    files = [os.path.normpath(os.path.join(cwd, path)) for path in client.values("-f", "file")]
    if files:
        return files[0] in container.compose_files
    return cwd == container.compose_label("project.working_dir")


def has_made(client: UnitClient, container: Container) -> bool | None:
    """Whether a client created or started a container. None if it may have, but nothing proves it."""
    if client.is_compose:
        return client.verb == "up" and _is_its_project(client, container)
    if client.verb == "start":
        return any(word in (container.name, container.id, container.id[:12]) for word in client.argv[1:])
    if client.verb != "run":
        return False
    names = flag_values(client.argv, "name")
    if names:
        return names[0] == container.name
    if container.run_line:
        return client.argv[client.argv.index("run") :] == container.run_line[1:]
    command = container.config.get("Cmd") or []
    variables = [word.partition("=") for word in client.values("-e", "env")]
    ports = [port.split(":")[-2] for port in client.values("-p", "publish") if ":" in port]
    published = {str(port.port) for port in container.network.published} | {""}
    created_at = (nanoseconds(container.document.get("Created") or "") or 0) / NANOSECONDS
    created_after_s = created_at - procs.started_at(client.process.start)
    agrees = (
        (not command or client.argv[-len(command) :] == command)
        and all(container.env.get(name) == value for name, equals, value in variables if equals)
        and set(ports) <= published
        and created_after_s > -2
    )
    if not agrees:
        return False
    return True if created_after_s < CREATED_S else None


def _of_monitor(units: list[Unit], container: Container) -> Unit | None:
    """Finds a unit that Podman generated. Such a unit has the container's monitor as its main process."""
    named = [unit for unit in units if unit.name == container.labels.get("PODMAN_SYSTEMD_UNIT") and unit.main_pid]
    return next((unit for unit in named if container.id in procs.argv(unit.main_pid)), None)


def _only_stoppable(found: Found, unit: Unit, engine: EngineTraits) -> Found:
    """Gives the server a launcher that can stop its unit, and marks its launch as not understood."""
    command = wrappers.command_for(found.argv, found.argv, engine)
    launch = FoundLaunch(command.command, command.words, not_understood=[f"how {unit.name} starts its container"])
    settings = LauncherSettings("systemd", unit=unit.name, scope=unit.scope)
    return replace(found, settings=settings, launch=launch, instance=unit.instance)


def unit_behind(found: Found, container: Container, engine: EngineTraits, records: Records) -> Found | None:
    """The server with the unit that runs its container as its owner. None if no unit does."""
    units = [unit for unit in units_of(managers()) if unit.main_pid]
    monitored = _of_monitor(units, container)
    if monitored:
        return _only_stoppable(found, monitored, engine)
    clients = [client for client in _clients(units) if client.verb in ("run", "start", "up")]
    makers = [client for client in clients if has_made(client, container) is not False]
    if not makers:
        return None
    client = makers[0]
    unit = client.unit
    if len(makers) > 1 or has_made(client, container) is None:
        return replace(found, supervisor=f"systemd (one of its units, perhaps {unit.name})")
    chain = wrappers.chain_to(client.process.pid, unit.main_pid) or []
    runs_others = client.is_compose or sum(other.unit.name == unit.name for other in clients) > 1
    if runs_others or not wrappers.is_own_command(client.process.pid, chain):
        return in_shared_unit(found, unit)
    words = wrappers.command_for(found.argv, found.argv, engine).words
    if client.verb != "run" or not words or client.argv[-len(words) :] != words:
        return _only_stoppable(found, unit, engine)
    client_as_server = replace(Found.of_process(client.process.pid), argv=found.argv)
    of_client = of_unit(client_as_server, unit, client.argv, engine, records)
    return replace(of_client, env={**(found.env or {}), **(of_client.env or {})}, network=found.network)
