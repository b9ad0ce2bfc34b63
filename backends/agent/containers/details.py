"""What `inspect` says of a container or an image. Docker and Podman use the same names."""

from __future__ import annotations

import functools
import re
import time
from dataclasses import dataclass
from typing import Any

from servedeck.backends.agent.logs.sources import NANOSECONDS, nanoseconds
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.supervisors import MONITORS
from servedeck.backends.protocol.launchers import Instance, Network, OwnerStatus, PublishedPort

COMPOSE_LABEL = "com.docker.compose."
START_NOTED_NS = 5 * NANOSECONDS
"""How long after a container has really started the engine may record that start."""
BETWEEN_TRIES_NS = 10 * NANOSECONDS
"""How long Podman may take, on a busy node, to start a failed container again."""
_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
_CONTAINER_GROUP = re.compile(r"(?:docker[-/]|libpod-)([0-9a-f]{64})")


def container_id_of(pid: int) -> str | None:
    """The id of the container that a process is in, unless the agent is in it too.

    A rootless container may have no control group of its own, and then only its monitor's command line names it.
    """
    in_groups = _CONTAINER_GROUP.findall(procs.read(f"/proc/{pid}/cgroup"))
    if in_groups:
        return None if in_groups[-1] in procs.read("/proc/self/cgroup") else str(in_groups[-1])
    namespace = _pid_namespace_depth(pid)
    for ancestor in procs.ancestors(pid):
        if ancestor.name in MONITORS:
            found = _ID.search(" ".join(procs.argv(ancestor.pid)))
            return found[0] if found else None
        if _pid_namespace_depth(ancestor.pid) < namespace:
            return None
    return None


def _pid_namespace_depth(pid: int) -> int:
    return len(procs.namespace_pids(pid))


def words_of(value: Any) -> list[str]:
    """A command as a list. Podman 4 gives an entry point as one string."""
    words = value.split() if isinstance(value, str) else value or []
    return [] if words == [""] else list(words)


@dataclass(frozen=True)
class _Configured:
    """The settings that an image and a container both have."""

    document: dict[str, Any]

    @property
    def config(self) -> dict[str, Any]:
        return self.document.get("Config") or {}

    @property
    def env(self) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in self.config.get("Env") or [])
        return {name: value for name, equals, value in pairs if equals}

    @property
    def labels(self) -> dict[str, str]:
        return self.config.get("Labels") or {}

    @property
    def entry_point(self) -> list[str]:
        return words_of(self.config.get("Entrypoint"))

    @property
    def cwd(self) -> str:
        return self.config.get("WorkingDir") or "/"

    @property
    def user(self) -> str:
        return self.config.get("User") or ""


class Image(_Configured):
    """An image, as `inspect` describes it."""

    @property
    def id(self) -> str:
        return _as_digest(self.document["Id"])

    @property
    def digest(self) -> str:
        """Its digest in the registry, or its id if it has never been in a registry."""
        named = self.document.get("RepoDigests") or [self.id]
        return str(min(named).rpartition("@")[2])


def _as_digest(image_id: str) -> str:
    return image_id if ":" in image_id else f"sha256:{image_id}"


class Container(_Configured):
    """A container, as `inspect` described it at one moment."""

    def __init__(self, runtime: str, document: dict[str, Any]) -> None:
        super().__init__(document)
        self.runtime = runtime
        self.id: str = document["Id"]
        self.name: str = document["Name"].lstrip("/")
        self.image_id = _as_digest(document["Image"])
        self.host_config: dict[str, Any] = document.get("HostConfig") or {}
        self.mounts: list[dict[str, Any]] = document.get("Mounts") or []

    @property
    def argv(self) -> list[str]:
        """The command of its first process, without the init program that `--init` puts before it."""
        argv = [self.document.get("Path") or "", *(self.document.get("Args") or [])]
        if self.host_config.get("Init") and argv[1:2] == ["--"]:
            return argv[2:]
        return argv[:1] if argv[1:] == argv[:1] else argv  # Podman repeats a program that has no arguments

    @property
    def run_line(self) -> list[str]:
        """The `podman run` that created it.

        Empty under Docker, and for a container that was created through Podman's socket.
        """
        words: list[str] = self.config.get("CreateCommand") or []
        verbs = [number for number, word in enumerate(words) if word in ("run", "create")]
        return ["podman", "run", *words[verbs[0] + 1 :]] if verbs else []

    def compose_label(self, name: str) -> str:
        """One of the labels that Compose puts on its containers. Empty if it is not there."""
        return self.labels.get(COMPOSE_LABEL + name, "")

    @property
    def compose_files(self) -> list[str]:
        return self.compose_label("project.config_files").split(",")

    @property
    def restart_policy(self) -> str:
        policy = self.host_config.get("RestartPolicy") or {}
        name = policy.get("Name") or "no"
        return f"{name}:{policy['MaximumRetryCount']}" if policy.get("MaximumRetryCount") else name

    @functools.cached_property
    def status(self) -> OwnerStatus:
        state = self.document["State"]
        will_restart = bool(state.get("Restarting"))
        is_running = bool(state.get("Running")) and not will_restart
        pid = state.get("Pid") if is_running else None
        return OwnerStatus(
            start=state.get("StartedAt") or "",
            is_running=is_running,
            will_restart=will_restart,
            # The engine may run on another machine, or in a virtual one, where its pids mean other processes.
            pid=pid if pid and container_id_of(pid) == self.id else None,
            exit=None if is_running else state.get("ExitCode"),
            is_oom_killed=bool(state.get("OOMKilled")),
            restarts=self.document.get("RestartCount") or 0,
        )

    def _time_ns(self, key: str) -> int:
        """One of the times in its state, or 0."""
        return nanoseconds(self.document["State"].get(key) or "") or 0

    def _has_exited_within(self, age_ns: int) -> bool:
        return not self.document["State"].get("Running") and time.time_ns() - self._time_ns("FinishedAt") < age_ns

    @property
    def has_just_failed(self) -> bool:
        """Whether a restart may be about to follow. Between two restarts, Podman says only that it has exited."""
        return self.restart_policy != "no" and self._has_exited_within(NANOSECONDS)

    @property
    def is_between_tries(self) -> bool:
        """Whether it is in a crash loop that its restart policy will go on with."""
        restarts = self.status.restarts
        policy, _, most_restarts = self.restart_policy.partition(":")
        if policy == "no" or not restarts or self.document["State"].get("StoppedByUser"):
            return False
        if policy == "on-failure" and (self.status.exit == 0 or (most_restarts and restarts >= int(most_restarts))):
            return False
        return self._has_exited_within(BETWEEN_TRIES_NS)

    def was_stopped_by_hand(self, start: str) -> bool:
        """Whether somebody stopped it after the given start.

        A restart by hand shows as a new start just after the stop, which is not added to the restart count.
        """
        state = self.document["State"]
        if state.get("StartedAt") == start:
            return bool(state.get("StoppedByUser"))
        pause_ns = self._time_ns("StartedAt") - self._time_ns("FinishedAt")
        return bool(start) and not self.status.restarts and 0 <= pause_ns < START_NOTED_NS

    def instance(self, image: Image | None) -> Instance:
        digest = image.digest if image else self.image_id
        return Instance(self.id, self.status.start, self.runtime, self.image_id, digest, self._log_since_ns)

    @property
    def _log_since_ns(self) -> int:
        """When this start's log begins. The engine can record a start after its first lines were written."""
        started = self._time_ns("StartedAt")
        finished = self._time_ns("FinishedAt")
        return max(0, started - START_NOTED_NS, finished if finished < started else 0)

    @property
    def networks(self) -> dict[str, dict[str, Any]]:
        return (self.document.get("NetworkSettings") or {}).get("Networks") or {}

    @property
    def network(self) -> Network:
        ports = (self.document.get("NetworkSettings") or {}).get("Ports") or self.host_config.get("PortBindings") or {}
        published = []
        for inner, bindings in ports.items():
            inner_port, _, protocol = inner.partition("/")
            for binding in bindings or []:
                node_port = str(binding.get("HostPort") or 0)
                if protocol == "tcp" and node_port.isdigit():
                    published.append(PublishedPort.on(binding.get("HostIp"), int(inner_port), int(node_port)))
        addresses = [network.get("IPAddress") for network in self.networks.values()]
        is_own = self.host_config.get("NetworkMode") != "host"
        return Network(is_own, published, next(filter(None, addresses), ""), self.runtime, self.id)
