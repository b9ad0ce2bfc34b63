"""Asks each kind of owner about a process, and about the servers that it is waiting to start again."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Iterator

from servedeck.backends.agent.containers.runtime import Runtime
from servedeck.backends.agent.launchers.finding.containers import container_of, in_container, of_container
from servedeck.backends.agent.launchers.finding.units import managers, of_unit, outside_containers
from servedeck.backends.agent.processes import procs, supervisors, wrappers
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError


def owner_of(pid: int, engine: EngineTraits, records: Records, other_engines: list[int]) -> Found:
    found = Found.of_process(pid)
    try:
        container = container_of(pid)
        if container:
            return in_container(pid, found, container, engine, records, other_engines)
        return outside_containers(pid, found, engine, records, other_engines)
    except AgentError as error:
        supervisor = supervisors.supervisor_of(pid) or "systemd"
        return replace(found, supervisor=f"{supervisor} ({str(error).rstrip('.')})")


def between_restarts(engines: dict[str, EngineTraits], records: Records) -> Iterator[tuple[str, Found]]:
    """The servers of crash loops that have no process at the moment, each with its engine's name."""
    if supervisors.has_docker():
        docker = Runtime("docker")
        with contextlib.suppress(AgentError):
            for container in map(docker.container, docker.list_containers("status=restarting")):
                for name, argv in _engines_in(container.argv, container.env, engines):
                    found = Found(argv, container.env, container.cwd)
                    yield name, of_container(found, container, engines[name], records)
    for systemctl in managers():
        with contextlib.suppress(AgentError):
            for unit in map(systemctl.unit, systemctl.waiting_to_restart()):
                for name, argv in _engines_in(unit.command, systemctl.manager_env(), engines):
                    yield name, of_unit(Found(argv), unit, unit.command, engines[name], records)


def _engines_in(
    argv: list[str], env: dict[str, str], engines: dict[str, EngineTraits]
) -> Iterator[tuple[str, list[str]]]:
    for name, engine in engines.items():
        engine_argv = wrappers.engine_argv_in(argv, engine)
        if engine_argv and procs.is_in_scope(env):
            yield name, engine_argv
