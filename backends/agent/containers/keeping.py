"""Sets an old container aside while a new one has its name, so that a rollback can start that very one again."""

from __future__ import annotations

import contextlib
import re
import time
from typing import Callable

from servedeck.backends.agent.containers.details import Container
from servedeck.backends.agent.containers.runtime import Runtime
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import RUN_LABEL

STOP_MARGIN_S = 120
MOST_STOPS = 20
NEXT_TRY_S = 1.5
_INFIX = "-servedeck-run"
_RECREATED_PATHS = re.compile(
    r"/(tmp|var/tmp|dev|proc|sys|run|var/run|var/cache|etc/nvidia|etc/ld\.so\.conf\.d)(/|$)"
    r"|/etc(/(hosts|hostname|resolv\.conf|mtab|passwd|group|ld\.so\.cache))?$"
    r"|/(usr/)?(lib[^/]*|bin|share)(/.*)?/(libnv|libcuda|lib\w+_nvidia|nvidia[-_]|\d+_nvidia|gsp_)[^/]*$"
    r"|.*/(__pycache__|\.triton|\.nv|\.cupy|\.config/vllm|\.cache/(vllm|sglang|flashinfer|torch\w*|pip|uv|matplotlib))(/|$)"
)
"""Files that the container engine, the GPU driver or a server's compilers write again at each start."""


def name_aside(name: str, run: int) -> str:
    return f"{name}{_INFIX}{run}"


def written_paths(container: Container) -> list[str] | None:
    """The files that were added to a container or changed in it, and that a new one would lack. None if unknown."""
    try:
        lines = Runtime(container.runtime).run("diff", container.id).splitlines()
    except AgentError:
        return None
    changed = {line[2:] for line in lines if line.startswith(("A ", "C "))}
    folders = {path.rpartition("/")[0] for path in changed}
    mounts = [mount["Destination"] for mount in container.mounts]
    return sorted(
        path
        for path in changed - folders
        if not _RECREATED_PATHS.match(path) and not any(f"{mount}/".startswith(f"{path}/") for mount in mounts)
    )


def _set_restart_policy(container: Container, policy: str) -> None:
    """A failure is ignored, since Podman 4 cannot change the policy."""
    with contextlib.suppress(AgentError):
        Runtime(container.runtime).run("update", f"--restart={policy}", container.id)


def keep_from_restarting(container: Container) -> None:
    """Turns its restart policy off. With `always`, it would start beside the new container at the next boot."""
    if container.restart_policy != "no":
        _set_restart_policy(container, "no")


def set_aside(container: Container, run: int) -> None:
    Runtime(container.runtime).run("rename", container.id, name_aside(container.name, run))
    keep_from_restarting(container)


def stop_for_good(container: Container, seconds: int) -> None:
    """Stops a container until it stays stopped.

    A stop that comes between two of Podman's restarts finds nothing to stop, and the next restart still follows.
    """
    runtime = Runtime(container.runtime)
    may_be_between_tries = container.restart_policy != "no" and container.status.restarts > 0
    for _ in range(MOST_STOPS):
        runtime.run("stop", "-t", str(seconds), container.id, timeout=seconds + STOP_MARGIN_S)
        if not may_be_between_tries:
            return
        time.sleep(NEXT_TRY_S)
        now = runtime.find_container(container.id)
        if now is None or not (now.status.is_running or now.status.will_restart or now.has_just_failed):
            return
    raise AgentError(f"The container {container.name} starts again after every stop.")


def bring_back(container: Container, name: str, policy: str) -> None:
    if container.name != name:
        Runtime(container.runtime).run("rename", container.id, name)
    if container.restart_policy != policy:
        _set_restart_policy(container, policy)


def is_worth_keeping(container: Container) -> bool:
    """Whether the user created it and may have put files into it. Such a container is never removed."""
    return RUN_LABEL not in container.labels and written_paths(container) != []


def remove_unneeded(runtime: Runtime, name: str, is_needed: Callable[[int], bool]) -> list[str]:
    """Removes the containers that were set aside for runs that are no longer needed. Returns a line for each."""
    steps = []
    for container in filter(None, map(runtime.find_container, runtime.list_containers(f"name={name}{_INFIX}"))):
        found = re.fullmatch(rf"{re.escape(name)}{_INFIX}(\d+)", container.name)
        if not found or is_needed(int(found[1])) or container.status.is_running or is_worth_keeping(container):
            continue
        runtime.run("rm", container.id, timeout=300)
        steps.append(f"removed the container of run {found[1]}")
    return steps
