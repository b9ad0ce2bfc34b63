"""Finds the owner of a running server: a container engine, Compose, systemd, or one that there is no launcher for.

Being inside a container or a unit is not being owned by it. The server must be what that is there to run.
"""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import replace
from typing import Iterable, Iterator

from servedeck.backends.agent.containers import compose_files, inside, rebuilding
from servedeck.backends.agent.containers.compose_files import LABEL
from servedeck.backends.agent.containers.details import Container, Image, container_id_of
from servedeck.backends.agent.containers.runtime import Runtime
from servedeck.backends.agent.launchers.kinds.registry import launcher_for
from servedeck.backends.agent.processes import procs, supervisors, wrappers
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.units.systemctl import Scope, Systemctl, Unit
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import FoundLaunch, LauncherKind, LauncherSettings
from servedeck.backends.protocol.variables import LOGIN_VARIABLES

_SCHEDULERS = {"io.kubernetes.": "Kubernetes", "com.docker.swarm.": "Docker Swarm", "com.hashicorp.nomad": "Nomad"}
_CHOSEN = re.compile(r"XDG_(CACHE|CONFIG|DATA|STATE)_HOME|LC_\w+|USER")
"""A login has these too, but an owner does not pass them on."""
_SCOPES: tuple[Scope, ...] = ("user", "system")


def container_of(pid: int) -> Container | None:
    """Raises where the process is in one, and its engine does not answer."""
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
        return container if _run_line(container) else Runtime("docker").container(container_id)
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


def owner_of(pid: int, engine: EngineTraits, records: Records, other_engines: Iterable[int]) -> Found:
    found = Found.of_process(pid)
    try:
        container = container_of(pid)
        if container:
            return _in_container(pid, found, container, engine, records, other_engines)
        return _outside_containers(pid, found, engine, records)
    except AgentError as error:
        supervisor = supervisors.supervisor_of(pid) or "systemd"
        return replace(found, supervisor=f"{supervisor} ({str(error).rstrip('.')})")


def _own_variables(env: dict[str, str], inherited: dict[str, str]) -> list[str]:
    """Those that somebody gave it. Every login and every container gets the others by itself."""

    def is_automatic(name: str, value: str) -> bool:
        if name == "HOME":
            return value in ("/", "/root", os.path.expanduser("~"))
        return name in ("HOSTNAME", "container") or bool(
            LOGIN_VARIABLES.fullmatch(name) and not _CHOSEN.fullmatch(name)
        )

    return [name for name, value in env.items() if inherited.get(name) != value and not is_automatic(name, value)]


def _in_container(
    pid: int, found: Found, container: Container, engine: EngineTraits, records: Records, other_engines: Iterable[int]
) -> Found:
    found = _with_container(pid, found, container)
    scheduler = [name for label, name in _SCHEDULERS.items() if any(key.startswith(label) for key in container.labels)]
    supervisor = supervisors.program_inside(pid)
    if scheduler or supervisor:
        return replace(found, supervisor=supervisor or scheduler[0])
    root = container.status.pid or 0
    chain = wrappers.chain_to(pid, root)
    has_company = any(other != pid and wrappers.chain_to(other, root) is not None for other in other_engines)
    if chain is None or (chain and has_company) or not wrappers.is_own_command(pid, chain):
        return _as_guest(pid, found, container, engine)
    return _unit_behind(found, container, engine, records) or of_container(found, container, engine, records)


def _kind_of(container: Container) -> LauncherKind:
    return "podman" if container.runtime == "podman" else "docker"


def _as_guest(pid: int, found: Found, container: Container, engine: EngineTraits) -> Found:
    user = inside.user_of(container.network, pid)
    options = [] if user == "0:0" and not container.user else [f"--user={user}"]
    command = wrappers.command_for(found.argv, found.argv, engine)
    env = found.env or {}
    variables = _own_variables(env, container.env)
    launch = FoundLaunch(command.command, command.words, variables, found.cwd)
    settings = LauncherSettings(_kind_of(container), container=container.name, options=options)
    return replace(found, settings=settings, launch=launch)


def _compose_settings(container: Container) -> LauncherSettings | None:
    labels = container.labels
    files = labels.get(f"{LABEL}project.config_files", "").split(",")
    if not (files[0] and f"{LABEL}service" in labels) or labels.get(f"{LABEL}oneoff") == "True":
        return None
    folder = labels.get(f"{LABEL}project.working_dir", "")
    files = [os.path.join(folder, path) for path in files if not path.endswith(compose_files.OVERRIDE_SUFFIX)]
    options = [f"--env-file={path}" for path in labels.get(f"{LABEL}project.environment_file", "").split(",") if path]
    if folder != os.path.dirname(files[0]):
        options.append(f"--project-directory={folder}")
    service = labels[f"{LABEL}service"]
    return LauncherSettings("compose", files=files, service=service, project=labels[f"{LABEL}project"], options=options)


def of_container(found: Found, container: Container, engine: EngineTraits, records: Records) -> Found:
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
        run_line = _run_line(container)
        launch = replace(launch, run_line=run_line, not_understood=[] if run_line else _unknown(container, rebuilt))
    return replace(
        found,
        env={**(found.env or {}), **env},
        settings=settings,
        launch=replace(launch, variables=_own_variables(env, inherited), cwd="" if cwd == usual_cwd else cwd),
        instance=container.instance(image),
        network=container.network,
        restarts=container.status.restarts,
    )


def _run_line(container: Container) -> list[str]:
    """Podman keeps the command that made a container. Over its socket, that is the service's own."""
    words: list[str] = container.config.get("CreateCommand") or []
    verbs = [number for number, word in enumerate(words) if word in ("run", "create")]
    return ["podman", "run", *words[verbs[0] + 1 :]] if verbs else []


def _unknown(container: Container, rebuilt: rebuilding.RunOptions) -> list[str]:
    """Podman's own account has keys that only repeat others. That of its Docker interface has not."""
    if container.runtime != "podman":
        return rebuilt.not_understood
    repeats = ("Config.Annotations", "Config.CreateCommand", "Config.Umask", "Config.Passwd", "Config.sdNotifyMode")
    more = ("HostConfig.Cgroups", "HostConfig.CgroupMode", "HostConfig.CgroupManager", "HostConfig.Annotations")
    return [
        name for name in rebuilt.not_understood if name not in (*repeats, *more, "Config.HealthcheckOnFailureAction")
    ]


def _unit_running(pid: int) -> Unit | None:
    """The service whose main process is this one, or an ancestor of it."""
    named = supervisors.unit_in_cgroup(procs.read(f"/proc/{pid}/cgroup"))
    if named and named != supervisors.unit_in_cgroup(procs.read("/proc/self/cgroup")):
        is_anothers = named.user_id is not None and named.user_id != os.getuid()
        if is_anothers:
            raise AgentError(f"it is a user unit of {procs.user_name(named.user_id or 0)}")
        return Systemctl("system" if named.user_id is None else "user").unit(named.name)
    # A control group may be hidden, as it is inside a container that runs systemd.
    invocation = (procs.environ(pid) or {}).get("INVOCATION_ID")
    if invocation and invocation != os.environ.get("INVOCATION_ID"):
        return next(
            (unit for unit in _units_of(map(Systemctl, _SCOPES)) if unit.get("InvocationID") == invocation), None
        )
    return None


def _managers() -> list[Systemctl]:
    return [Systemctl(scope) for scope in _SCOPES if supervisors.has_systemd(scope)]


def _units_of(managers: Iterable[Systemctl]) -> Iterator[Unit]:
    for systemctl in managers:
        with contextlib.suppress(AgentError):
            yield from systemctl.units("*.service")


def _outside_containers(pid: int, found: Found, engine: EngineTraits, records: Records) -> Found:
    supervisor = supervisors.supervisor_of(pid)
    unit = None if supervisor and not supervisor.startswith("systemd") else _unit_running(pid)
    if unit is None:
        return replace(found, supervisor=supervisor)
    chain = wrappers.chain_to(pid, unit.main_pid)
    if chain is not None and wrappers.is_own_command(pid, chain):
        return of_unit(found, unit, procs.argv(unit.main_pid), engine, records)
    main = procs.process(unit.main_pid)
    if main and any(map(wrappers.is_workplace, [main, *(chain or [])])):
        return found
    return replace(found, supervisor=f"systemd ({unit.name})")


def of_unit(found: Found, unit: Unit, main_argv: list[str], engine: EngineTraits, records: Records) -> Found:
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
    from_systemd = re.compile(r"USER|NOTIFY_SOCKET|MANAGERPID|MEMORY_PRESSURE_\w+|\w+_DIRECTORY|PYTHONUNBUFFERED")
    variables = [name for name in _own_variables(env, site.env) if not from_systemd.fullmatch(name)]
    has_all_from_unit = not (command.skipped_wrapper or unit.instance.has_drop_in)
    if has_all_from_unit:
        variables = []
    is_usual_folder = has_all_from_unit or (found.cwd in ("", site.folder("")) and not unit.instance.has_drop_in)
    cwd = "" if is_usual_folder else found.cwd
    launch = FoundLaunch(command.command, command.words, variables, cwd, skipped_wrapper=command.skipped_wrapper)
    if not unit.has_file:  # all that it has goes with it
        launch = replace(launch, variables=[*variables, *(name for name in unit.own_env if name in env)], cwd=found.cwd)
    return replace(
        found, env=env, settings=settings, launch=launch, instance=unit.instance, restarts=unit.status.restarts
    )


def _unit_behind(found: Found, container: Container, engine: EngineTraits, records: Records) -> Found | None:
    """A unit that runs `docker run` would start the container again, so it is the unit that is stopped."""
    named = container.labels.get("PODMAN_SYSTEMD_UNIT") if f"{LABEL}service" not in container.labels else None
    for unit in _units_of(_managers()):
        argv = procs.argv(unit.main_pid) if unit.main_pid else []
        is_client = bool(argv) and os.path.basename(argv[0]) in ("docker", "podman") and "compose" not in argv
        flags = found.argv[len(wrappers.command_for(found.argv, found.argv, engine).command) :]
        is_attached = is_client and "run" in argv and bool(flags) and argv[-len(flags) :] == flags
        names_it = is_client and (container.name in argv or f"--name={container.name}" in argv)
        if is_attached and (names_it or not any(word.startswith("--name") for word in argv)):
            client = replace(Found.of_process(unit.main_pid), argv=found.argv)
            of_client = of_unit(client, unit, argv, engine, records)
            return replace(of_client, env={**(found.env or {}), **(of_client.env or {})}, network=found.network)
        if names_it or (unit.name == named and unit.main_pid):
            settings = LauncherSettings("systemd", unit=unit.name, scope=unit.scope)
            launch = FoundLaunch(found.argv[:1], flags, not_understood=[f"how {unit.name} starts its container"])
            return replace(found, settings=settings, launch=launch, instance=unit.instance)
    return None


def between_restarts(engines: dict[str, EngineTraits], records: Records) -> Iterator[tuple[str, Found]]:
    """The servers of crash loops that have no process at the moment, each with its engine's name."""
    if supervisors.has_docker():
        docker = Runtime("docker")
        with contextlib.suppress(AgentError):
            for container in map(docker.container, docker.list_containers("status=restarting")):
                for name, argv in _engines_in(container.argv, container.env, engines):
                    found = Found(argv, container.env, container.cwd)
                    yield name, of_container(found, container, engines[name], records)
    for systemctl in _managers():
        with contextlib.suppress(AgentError):
            for unit in map(systemctl.unit, systemctl.waiting_to_restart()):
                for name, argv in _engines_in(unit.command, systemctl.manager_env(), engines):
                    yield name, of_unit(Found(argv), unit, unit.command, engines[name], records)


def _engines_in(
    argv: list[str], env: dict[str, str], engines: dict[str, EngineTraits]
) -> Iterator[tuple[str, list[str]]]:
    for name, engine in engines.items():
        engine_argv = wrappers.engine_argv_in(argv, engine)
        if engine_argv and env.get(procs.SCOPE_VARIABLE, "") == os.environ.get(procs.SCOPE_VARIABLE, ""):
            yield name, engine_argv
