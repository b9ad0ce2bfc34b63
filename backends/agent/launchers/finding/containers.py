"""Servers in containers: as their command, as a Compose service, or started inside one."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import Iterable

from servedeck.backends.agent.containers import compose_files, inside, rebuilding
from servedeck.backends.agent.containers.details import Container, Image, container_id_of
from servedeck.backends.agent.containers.runtime import Runtime
from servedeck.backends.agent.launchers.finding.clients import unit_behind
from servedeck.backends.agent.launchers.finding.variables import own_variables
from servedeck.backends.agent.launchers.kinds.registry import launcher_for
from servedeck.backends.agent.processes import procs, supervisors, wrappers
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import FoundLaunch, LauncherKind, LauncherSettings

_SCHEDULERS = {"io.kubernetes.": "Kubernetes", "com.docker.swarm.": "Docker Swarm", "com.hashicorp.nomad": "Nomad"}
_PODMAN_EXTRA_KEYS = (
    *("Config.Annotations", "Config.CreateCommand", "Config.Umask", "Config.Passwd", "Config.sdNotifyMode"),
    *("HostConfig.Cgroups", "HostConfig.CgroupMode", "HostConfig.CgroupManager", "HostConfig.Annotations"),
    "Config.HealthcheckOnFailureAction",
)
"""Keys of `podman inspect` that only repeat other settings. Podman's Docker interface does not have them."""


def container_of(pid: int) -> Container | None:
    """The container that a process is in, or None. Raises if the container engine does not answer."""
    container_id = container_id_of(pid)
    if container_id is None:
        return None
    is_podmans = "libpod" in procs.read(f"/proc/{pid}/cgroup") or any(a.name == "conmon" for a in procs.ancestors(pid))
    if not is_podmans:
        return Runtime("docker").container(container_id)
    try:
        container = Runtime("podman").container(container_id)
    except AgentError as error:
        return _through_docker(container_id, error)
    with contextlib.suppress(AgentError):  # one that Docker's client made over Podman's socket stays that client's
        return container if container.run_line else Runtime("docker").container(container_id)
    return container


def _through_docker(container_id: str, podmans_error: AgentError) -> Container:
    try:
        return Runtime("docker").container(container_id)
    except AgentError:
        raise podmans_error from None


def seen_from_inside(pid: int) -> Found:
    """A process with its container's network and variables, where it is in one."""
    found = Found.of_process(pid)
    with contextlib.suppress(AgentError):
        container = container_of(pid)
        return _with_container(pid, found, container) if container else found
    return found


def _with_container(pid: int, found: Found, container: Container) -> Found:
    network = container.network
    env = inside.environ(network, pid) or container.env
    return replace(found, env=env, cwd=inside.cwd(network, pid) or container.cwd, network=network)


def in_container(
    pid: int, found: Found, container: Container, engine: EngineTraits, records: Records, other_engines: Iterable[int]
) -> Found:
    """Works out the owner of a server that runs in a container."""
    found = _with_container(pid, found, container)
    scheduler = [name for label, name in _SCHEDULERS.items() if any(key.startswith(label) for key in container.labels)]
    supervisor = supervisors.program_inside(pid)
    if scheduler or supervisor:
        return replace(found, supervisor=supervisor or scheduler[0])
    root = container.status.pid or 0
    chain = wrappers.chain_to(pid, root)
    has_other_engine = wrappers.has_other_engine(pid, root, other_engines)
    if chain is None or (chain and has_other_engine) or not wrappers.is_own_command(pid, chain):
        return _as_guest(pid, found, container, engine)
    return unit_behind(found, container, engine, records) or of_container(found, container, engine, records)


def _kind_of(container: Container) -> LauncherKind:
    return "podman" if container.runtime == "podman" else "docker"


def _as_guest(pid: int, found: Found, container: Container, engine: EngineTraits) -> Found:
    user = inside.user_of(container.network, pid)
    options = []
    if user != "0:0" or container.user:
        options.append(f"--user={inside.user_name(container.network, pid) or user}")
    command = wrappers.command_for(found.argv, found.argv, engine)
    env = found.env or {}
    variables = own_variables(env, container.env)
    launch = FoundLaunch(command.command, command.words, variables, found.cwd)
    settings = LauncherSettings(_kind_of(container), container=container.name, options=options)
    return replace(found, settings=settings, launch=launch)


def _compose_settings(container: Container) -> LauncherSettings | None:
    files = container.compose_files
    service = container.compose_label("service")
    if not (files[0] and service) or container.compose_label("oneoff") == "True":
        return None
    folder = container.compose_label("project.working_dir")
    files = [os.path.join(folder, path) for path in files if not path.endswith(compose_files.OVERRIDE_SUFFIX)]
    options = [f"--env-file={path}" for path in container.compose_label("project.environment_file").split(",") if path]
    if folder != os.path.dirname(files[0]):
        options.append(f"--project-directory={folder}")
    project = container.compose_label("project")
    return LauncherSettings("compose", files=files, service=service, project=project, options=options)


def of_container(found: Found, container: Container, engine: EngineTraits, records: Records) -> Found:
    """Describes a server that is its container's own command, under Docker, Podman or Compose."""
    image = Runtime(container.runtime).find_image(container.image_id) or Image({"Id": container.image_id})
    command = wrappers.command_for(container.argv, found.argv, engine)
    # A wrapper that is left out no longer sets its variables, nor changes the folder.
    env = found.env if command.skipped_wrapper and found.env else container.env
    cwd = found.cwd if command.skipped_wrapper else container.cwd
    launch = FoundLaunch(command.command, command.words, skipped_wrapper=command.skipped_wrapper)
    settings = _compose_settings(container)
    inherited = image.env
    usual_cwd = image.cwd
    if settings:
        with contextlib.suppress(AgentError):  # a restart says why its files cannot be read
            site = launcher_for(records, settings).site()
            inherited = site.env
            usual_cwd = site.cwd
    else:
        rebuilt = rebuilding.rebuild(container, image)
        keeps_entry_point = command.command[: len(image.entry_point)] == image.entry_point
        options = rebuilt.options if keeps_entry_point else [*rebuilt.options, "--entrypoint="]
        name = container.config.get("Image") or image.id
        settings = LauncherSettings(_kind_of(container), image=name, name=container.name, options=options)
        if container.run_line:
            launch = replace(launch, run_line=container.run_line)
        else:
            ignored = _PODMAN_EXTRA_KEYS if container.runtime == "podman" else ()
            launch = replace(launch, not_understood=[key for key in rebuilt.not_understood if key not in ignored])
    return replace(
        found,
        env={**(found.env or {}), **env},
        settings=settings,
        launch=replace(launch, variables=own_variables(env, inherited), cwd="" if cwd == usual_cwd else cwd),
        instance=container.instance(image),
        network=container.network,
        restarts=container.status.restarts,
    )
