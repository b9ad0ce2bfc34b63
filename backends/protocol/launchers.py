"""Who starts and stops a server in place of servedeck, and what a run is to that owner."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Iterable, Literal

from servedeck.backends.protocol.codec import unknown_keys

LauncherKind = Literal["docker", "podman", "compose", "systemd"]
RUN_LABEL = "servedeck.run"
"""The label on each container that servedeck has created. Its value is the container's first run."""
SHORT_DIGEST = len("sha256:") + 12
TITLES: dict[LauncherKind, str] = {"docker": "Docker", "podman": "Podman", "compose": "Compose", "systemd": "systemd"}


@dataclass(frozen=True)
class LauncherSettings:
    """A profile's `[launcher]` for one server. Each of a container's options is one word, as in `--ipc=host`."""

    kind: LauncherKind
    image: str = ""
    name: str = ""
    container: str = ""
    files: list[str] = field(default_factory=list)
    service: str = ""
    project: str = ""
    unit: str = ""
    scope: Literal["system", "user"] = "system"
    options: list[str] = field(default_factory=list)
    gpus: list[int] = field(default_factory=list)
    """If given, these replace the GPUs that the options or the Compose service ask for."""
    entry_words: int = 0
    """How many leading words of the command are only a placeholder for the image's entry point."""
    unknown: dict[str, Any] = unknown_keys()

    @property
    def title(self) -> str:
        return TITLES[self.kind]

    @property
    def target(self) -> str:
        """The container, service or unit, named as a message would name it."""
        if self.kind == "systemd":
            return f"user unit {self.unit}" if self.scope == "user" else f"unit {self.unit}"
        if self.kind == "compose":
            return f"service {self.service} of {self.project}" if self.project else f"service {self.service}"
        return f"container {self.container or self.name}"

    @property
    def is_guest(self) -> bool:
        """Whether the server only runs inside a container that is there for other things."""
        return bool(self.container)

    @property
    def is_container(self) -> bool:
        return self.kind != "systemd"

    def is_same_target(self, other: LauncherSettings) -> bool:
        """Whether both name one container, service or unit. Guests never match, as several can share a container."""
        return self.target == other.target and not (self.is_guest or other.is_guest)


@dataclass(frozen=True)
class PublishedPort:
    """A container's port `inner`, published on the node as `port`."""

    inner: int
    port: int
    """0 where the container engine chooses it at each start."""
    host: str = ""
    """Empty for every address of the node."""

    @classmethod
    def on(cls, host: str | None, inner: int, port: int) -> PublishedPort:
        """Takes the host as Docker writes it, where several spellings mean every address."""
        return cls(inner, port, "" if host is None or host in ("0.0.0.0", "::") else host)

    @property
    def bound_to(self) -> str:
        return self.host or "0.0.0.0"


@dataclass(frozen=True)
class Network:
    """How the node reaches a server in a container."""

    is_own: bool = False
    """False where the container uses the node's network."""
    published: list[PublishedPort] = field(default_factory=list)
    address: str = ""
    """The container's own IP address."""
    runtime: str = ""
    container: str = ""

    def publishing(self, inner_port: int) -> PublishedPort | None:
        return next((one for one in self.published if self.is_own and one.inner == inner_port), None)

    def node_port(self, inner_port: int) -> int:
        published = self.publishing(inner_port)
        return published.port if published and published.port else inner_port

    def hides(self, inner_port: int) -> bool:
        """Whether the port is unpublished. The node's port of that number is then free for other servers."""
        return self.is_own and self.publishing(inner_port) is None


@dataclass(frozen=True)
class Instance:
    """One start of a container or a unit."""

    id: str
    """The container's id, or the unit's name."""
    start: str = ""
    """When the container was started, or the unit's invocation. Empty for one that was found already failed."""
    runtime: str = ""
    image_id: str = ""
    image_digest: str = ""
    log_since_ns: int = 0
    """When this start's lines begin, since a container's log spans all of its starts."""
    has_drop_in: bool = False
    """Whether servedeck's drop-in was in force."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class OwnerStatus:
    """What the owner says of a container or a unit now."""

    start: str = ""
    is_running: bool = False
    will_restart: bool = False
    pid: int | None = None
    """The pid of its first process, if that is visible on the node."""
    exit: int | None = None
    is_oom_killed: bool = False
    restarts: int = 0
    was_asked_to_end: bool = False

    @property
    def is_retrying(self) -> bool:
        return self.will_restart or (self.is_running and self.restarts > 0)


@dataclass(frozen=True)
class FoundLaunch:
    """How to start a server that was found running again, through its owner."""

    command: list[str]
    words: list[str]
    """The engine's flags."""
    variables: list[str] = field(default_factory=list)
    """The names of the variables that its image, service or unit does not supply."""
    cwd: str = ""
    run_line: list[str] = field(default_factory=list)
    """The `podman run` command that created it, which is more exact than `podman inspect`."""
    not_understood: list[str] = field(default_factory=list)
    """Settings that a new launch would lose."""
    references: dict[str, str] = field(default_factory=dict)
    """Maps each secret flag to the unit's variable that supplies its value."""
    skipped_wrapper: str = ""
    """A program that started the engine without passing on any flags."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class Surroundings:
    """What a launcher's image, service or unit contributes to every launch."""

    network: Network = field(default_factory=Network)
    entry_point: list[str] = field(default_factory=list)
    project: str = ""
    options: list[str] = field(default_factory=list)
    """The container's GPUs, mounts and shared memory, written as options of `docker run`."""
    env: dict[str, str] = field(default_factory=dict)
    """The variables that a launch inherits, with secrets masked."""


@dataclass(frozen=True)
class WrittenFile:
    path: str
    text: str


@dataclass(frozen=True)
class Preview:
    """What a launcher would do, for a plan to show."""

    how: str = ""
    files: list[WrittenFile] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusal: str = ""
    errors: list[str] = field(default_factory=list)
    """Problems that the operator may override. A `refusal` cannot be overridden."""


def takes_flags(entry_point: list[str]) -> bool:
    """Whether an image's entry point is the server. Many images, such as NVIDIA's, have one that runs any command."""
    runs_any_command = re.compile(r"(.*/)?(nvidia_entrypoint\.sh|tini|dumb-init|env|(ba)?sh|--|-l?c)")
    return bool(entry_point) and not runs_any_command.fullmatch(entry_point[-1])


def option_name(option: str) -> str:
    """`ipc` for `--ipc=host`."""
    return option[2:].partition("=")[0]


def option_values(options: list[str], name: str) -> list[str]:
    return [option.partition("=")[2] for option in options if option.partition("=")[0] == f"--{name}"]


def is_gpu_option(option: str) -> bool:
    return option.startswith(("--gpus=", "--device=nvidia.com/"))


def gpu_devices(ids: Iterable[object]) -> str:
    """The value of `--gpus` for these GPUs. Docker reads it as CSV, so the quotes are part of it."""
    return '"device={}"'.format(",".join(map(str, ids)))


def with_gpus(options: list[str], runtime: str, gpus: list[int]) -> list[str]:
    """A container's options, giving it these GPUs and no others."""
    if not gpus:
        return options
    others = [option for option in options if not is_gpu_option(option)]
    by_device = runtime == "podman" or any(option.startswith("--device=nvidia.com/") for option in options)
    if by_device:
        return [*others, *(f"--device=nvidia.com/gpu={gpu}" for gpu in sorted(gpus))]
    return [*others, f"--gpus={gpu_devices(sorted(gpus))}"]
