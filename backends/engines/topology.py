"""How an engine spreads over GPUs, nodes and roles."""

import re
from dataclasses import dataclass, field

from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.states import Role
from servedeck.profiles.errors import InputError
from servedeck.profiles.values import Flags, whole

Peers = dict[str, list[tuple[str, Settings]]]
"""By role, the URL and the settings of each server."""
GpuId = int | str
"""A GPU's position among those that the engine sees, or its UUID."""
MOST_GPUS = 4096
"""More than any node has. It bounds the work that a mistyped size can cause."""


@dataclass(frozen=True)
class Parallelism:
    """How a launch spreads over GPUs, and how large its steps are."""

    tensor_parallel: int = 1
    gpus: int | None = 1
    """On all nodes together; None where the engine takes what it finds."""
    attention_parallel: int = 1
    context: int | None = None
    draft_tokens: int = 1
    batch: int = 64
    prefill_chunk: int = 8192


@dataclass(frozen=True)
class Placement:
    """The GPUs that an engine's flags choose on one node. A launch on the CPU has none."""

    usable: list[GpuId] = field(default_factory=list)
    """All GPUs that it could use, in the order in which it would take them."""
    taken: list[GpuId] = field(default_factory=list)
    """The GPUs that it takes with its present flags."""
    needs_all: bool = True
    """Whether the launch fails if one of `taken` is missing."""
    why_unknown: str = ""


class Topology:
    """The default is one server on one node. An engine that can do more overrides these methods."""

    role_flags: re.Pattern[str] | None = None
    """Settings that differ between roles by design."""
    must_agree: re.Pattern[str] | None = None
    """Settings and variables that must be the same on prefill and decode."""

    def __init__(self, engine_title: str) -> None:
        self._engine_title = engine_title

    def parallelism(self, settings: Settings) -> Parallelism:
        return Parallelism(gpus=None)

    def collective_env(self, settings: Settings, env: dict[str, str], version: str | None) -> dict[str, str]:
        """The variables that a launch's ranks get, after the engine has set its own for NCCL."""
        return env

    def placement(self, settings: Settings, env: dict[str, str], visible: int) -> Placement:
        """`visible` is the number of GPUs that the engine sees."""
        return Placement(list(range(visible)), list(range(visible)), needs_all=False)

    def role_of(self, settings: Settings) -> Role:
        return ""

    def rank_of(self, process_title: str) -> str:
        """A worker's rank tags, such as `DP0 TP1`."""
        return " ".join(re.findall(r"(?<=_)[A-Z]+\d+", process_title))

    def across_nodes(self, rank: int, count: int, address: str, port: int) -> Flags:
        """The flags for one of `count` nodes, which meet at an address and port."""
        raise InputError(f"{self._engine_title} cannot span nodes from a profile.", "Name one node.")

    def flags_for_role(self, role: str, peers: Peers, own: Flags) -> Flags:
        """The flags that servedeck adds for a role. `own` holds those that the profile gives it."""
        raise InputError(f"servedeck cannot launch {self._engine_title} with roles.", "Remove [roles].")

    def router_command(self, command: list[str]) -> list[str]:
        return command


def parallel_size(settings: Settings, name: str) -> int:
    return max(1, whole(settings.get(name)))


def host_and_port(address: str, port: int) -> str:
    """An IPv6 address needs brackets before a port."""
    bare = address.strip("[]")
    return f"[{bare}]:{port}" if ":" in bare else f"{bare}:{port}"
