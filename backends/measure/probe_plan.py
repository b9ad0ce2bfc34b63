"""What an allreduce probe would run, and whether that is safe."""

import asyncio
import contextlib
import re
from dataclasses import dataclass, field, replace

from servedeck.backends.measure import probe_variants
from servedeck.backends.measure.probe_report import DecodeStep
from servedeck.backends.measure.probe_server import ProbedServer, find_server
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import IDLE_MIB, Gpu
from servedeck.backends.operations.choosing import Selection
from servedeck.backends.operations.orders import require_shell
from servedeck.backends.protocol.launchers import LauncherSettings
from servedeck.backends.protocol.masking import MASK
from servedeck.backends.protocol.operations.measuring import FindTorch, ReadNcclSettings, ReadTopology
from servedeck.backends.protocol.probe_results import Backend, Topology
from servedeck.profiles.errors import InputError, RefusedError, ServedeckError

KIB = 1 << 10
MIB = 1 << 20
SWEEPS: dict[Backend, tuple[int, ...]] = {
    "nccl": (16 * KIB, 256 * KIB, MIB, 16 * MIB, 256 * MIB, 1024 * MIB),
    "gloo": (14 * KIB, 256 * KIB, MIB, 16 * MIB),
}
LARGEST_BYTES = 8192 * MIB
BUSY_CAP_BYTES = 16 * MIB
CONTEXT_MIB = 2048
MAX_RANKS = 64
IDLE_UTIL = 10
TOPOLOGY_S = 10
_SIZE = re.compile(r"(\d{1,12}(?:\.\d+)?) ?(B?|[KMG]I?B?)", re.IGNORECASE | re.ASCII)
_POWERS = {"K": 1, "M": 2, "G": 3}


class BusyError(RefusedError):
    """The GPUs are serving, or lack free memory."""


@dataclass(frozen=True)
class ProbeOptions:
    """What the operator asked for. Whatever is left out follows the node's server."""

    port: int | None = None
    profile: str | None = None
    """`port` or `profile` chooses among a node's servers."""
    python: str | None = None
    backend: Backend | None = None
    ranks: int | None = None
    sizes: tuple[int, ...] = ()
    variants: tuple[dict[str, str], ...] = ()
    pairs: bool = False
    beside_server: bool = False
    start_s: float = 120
    size_s: float = 30


@dataclass(frozen=True)
class NodePart:
    """One node's share of a probe."""

    node: Node
    server: ProbedServer | None
    python: str
    env: dict[str, str]
    gpus: list[Gpu]
    ranks: int
    topology: Topology | None = None
    launcher: LauncherSettings | None = None
    """The server's launcher, if the ranks run in its container."""

    @property
    def gpus_now(self) -> list[Gpu]:
        return [self.node.state.gpus[gpu.index] for gpu in self.gpus]

    def why_no_effect(self, variant: dict[str, str]) -> str | None:
        after = self.env | variant
        if self.server:
            after |= self.server.ranks_env(variant)
        indexes = {gpu.index for gpu in self.gpus}
        links = self.topology.links if self.topology else ()
        p2p = {link.p2p for link in links if link.a in indexes and link.b in indexes}
        return probe_variants.why_no_effect(variant, self.env, after, has_p2p=p2p != {False})


@dataclass(frozen=True)
class ProbePlan:
    """A probe that is ready to run."""

    options: ProbeOptions
    backend: Backend
    parts: list[NodePart]
    sizes: dict[int, str]
    """In bytes, each with what the server uses it for, if anything."""
    step: DecodeStep | None = None
    variants: tuple[dict[str, str], ...] = ()
    """The requested variants, without those that would have no effect."""
    notes: list[str] = field(default_factory=list)
    busy: str = ""
    """What else holds the GPUs, for a probe beside a server."""
    warnings: list[str] = field(default_factory=list)

    @property
    def world(self) -> int:
        return sum(part.ranks for part in self.parts)


def _unit_bytes(unit: str) -> int:
    """kB is 1000 bytes; k and KiB are 1024."""
    base = 1000 if unit in ("KB", "MB", "GB") else 1024
    return int(base ** _POWERS.get(unit[:1], 0))


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    size = int(float(match[1]) * _unit_bytes(match[2].upper())) if match else 0
    if not 2 <= size <= LARGEST_BYTES or size % 2:
        raise InputError(f"{text!r} is not a size.", "Give an even number of bytes up to 8GiB, such as 14KiB or 1MiB.")
    return size


async def read_topology(node: Node) -> Topology | None:
    if node.state.gpus:
        with contextlib.suppress(TimeoutError):  # a hung GPU never answers
            return await asyncio.wait_for(node.ask(ReadTopology()), TOPOLOGY_S)
    return None


async def _nccl_variables(node: Node, server: ProbedServer | None) -> dict[str, str]:
    """The server's NCCL variables, or the login's if those are unknown, on top of NCCL's own config files."""
    knows_env = server is not None and server.run.process.env is not None
    settings = await node.ask(ReadNcclSettings(server.env if server and knows_env else None))
    login = settings.login
    if knows_env:  # the probe may span nodes although the server does not
        login = {name: value for name, value in login.items() if name == "NCCL_SOCKET_IFNAME"}
    return settings.files | login | (server.ranks_env({}) if server else {})


async def _variables(node: Node, server: ProbedServer | None, backend: Backend, is_only_node: bool) -> dict[str, str]:
    if backend == "nccl":
        return await _nccl_variables(node, server)
    env = dict(server.env) if server else {}
    if is_only_node:
        env["GLOO_SOCKET_IFNAME"] = "lo"
    return env


async def _python_in_container(
    node: Node, server: ProbedServer | None, env: dict[str, str]
) -> tuple[str, LauncherSettings] | None:
    """A Python with torch in the server's container, and the launcher for it. None if there is none."""
    launcher = server.run.record.launcher if server else None
    if not (server and launcher and launcher.is_container):
        return None
    instance = server.run.status.instance
    options = [option for option in launcher.options if MASK not in option]
    launcher = replace(launcher, options=options, image=instance.image_id if instance and launcher.image else "")
    preferred = server.run.facts.python
    with contextlib.suppress(ServedeckError):
        search = await node.ask(FindTorch(env, (preferred,) if preferred else (), True, launcher))
        return (search.python, launcher) if search.python else None
    return None


async def _python(node: Node, server: ProbedServer | None, chosen: str | None, env: dict[str, str]) -> str:
    preferred = chosen
    if server and not chosen:
        preferred = server.run.facts.python
    search = await node.ask(FindTorch(env, (preferred,) if preferred else (), also_defaults=not chosen))
    if not search.python:
        error = InputError if chosen else ServedeckError
        raise error(
            f"{node.name}: no Python with torch: {'; '.join(search.rejected)}.",
            "Give the server's interpreter to `servedeck probe --python`.",
        )
    return search.python


def widen_gpus(own: list[Gpu], all_gpus: list[Gpu], fewest: int) -> list[Gpu]:
    """Adds the node's other GPUs. Much smaller ones, such as a display card, count only where there are too few."""
    others = [gpu for gpu in all_gpus if gpu not in own]
    largest_mib = max((gpu.total_mib or 0 for gpu in own or all_gpus), default=0)
    small = [gpu for gpu in others if gpu.total_mib and gpu.total_mib < largest_mib / 2]
    alike = [*own, *(gpu for gpu in others if gpu not in small)]
    return alike if len(alike) >= fewest else [*alike, *small]


def _gpus(node: Node, server: ProbedServer | None, options: ProbeOptions, fewest: int) -> list[Gpu]:
    """The server's first tensor-parallel group, unless that is too few or more were asked for."""
    own = server.gpus if server else []
    if server and server.group_size != 1 and not (options.ranks or options.pairs):
        own = own[: server.group_size]
    gpus = own if len(own) >= fewest else widen_gpus(own, list(node.state.gpus), fewest)
    if not gpus or len(gpus) < (options.ranks or 0):
        raise ServedeckError(
            f"{node.name} has {len(gpus)} GPUs. {node.state.gpu_note or ''}".strip(), "--backend gloo runs on CPUs."
        )
    return gpus[: options.ranks]


async def _plan_part(fleet: Fleet, node: Node, options: ProbeOptions, backend: Backend, is_only_node: bool) -> NodePart:
    server = await find_server(fleet, Selection(node.name, options.port, options.profile))
    env = await _variables(node, server, backend, is_only_node)
    in_container = None if options.python else await _python_in_container(node, server, env)
    python, launcher = in_container or (await _python(node, server, options.python, env), None)
    fewest_ranks = options.ranks or (2 if is_only_node else 1)
    if backend == "gloo":
        return NodePart(node, server, python, env, [], fewest_ranks, launcher=launcher)
    gpus = _gpus(node, server, options, fewest_ranks)
    return NodePart(node, server, python, env, gpus, len(gpus), await read_topology(node), launcher)


def _sizes(chosen: tuple[int, ...], backend: Backend, step: DecodeStep | None) -> dict[int, str]:
    labels = step.sizes() if step else {}
    sizes = list(chosen or (*labels, *SWEEPS[backend]))
    if not chosen and backend == "gloo":
        sizes = [size for size in sizes if size <= max(SWEEPS["gloo"])]
    return {size: labels.get(size, "") for size in sizes}


def _choose_variants(plan: ProbePlan) -> ProbePlan:
    """Leaves out those that would change nothing on any node, since noise alone could make one win."""
    variants = []
    left_out = []
    for variant in plan.options.variants:
        reasons = [part.why_no_effect(variant) for part in plan.parts]
        if all(reasons):
            left_out.append(f"{probe_variants.variant_text(variant)} was left out: {reasons[0]}.")
        else:
            variants.append(variant)
    return replace(plan, variants=tuple(variants), notes=left_out, warnings=probe_variants.risks(tuple(variants)))


async def plan_for_free_gpus(fleet: Fleet, names: list[str], options: ProbeOptions) -> ProbePlan:
    """What would run, whether or not the GPUs are free now."""
    nodes = [require_shell(node) for node in await fleet.connect_all(names)]
    all_have_gpus = all(node.state.gpus for node in nodes)
    backend: Backend = options.backend or ("nccl" if all_have_gpus else "gloo")
    parts = [await _plan_part(fleet, node, options, backend, is_only_node=len(nodes) == 1) for node in nodes]
    server = parts[0].server
    step = await server.decode_step() if server and server.group_size != 1 else None
    plan = ProbePlan(options, backend, parts, _sizes(options.sizes, backend, step), step, options.variants)
    if not 2 <= plan.world <= MAX_RANKS * len(nodes):
        error = InputError if options.ranks else ServedeckError
        raise error(f"An allreduce takes at least 2 ranks, and at most {MAX_RANKS} a node. This one has {plan.world}.")
    if options.pairs and (len(nodes) > 1 or backend != "nccl"):
        raise InputError("The pairwise mode compares the GPUs of one node.")
    return _choose_variants(plan) if backend == "nccl" else plan


def _why_gpu_is_busy(part: NodePart, gpu: Gpu, needed_mib: int) -> str | None:
    """Also looks at memory and utilisation, since the driver hides processes in containers, WSL2 and MIG."""
    name = f"GPU {gpu.index} of {part.node.name}"
    server = part.server
    used_mib = None if gpu.unified else gpu.used_mib  # unified memory is the host's, which is never empty
    if gpu.holders:
        return f"{name} is in use by {gpu.holders[0]}."
    if server and server.running and any(own.index == gpu.index for own in server.gpus):
        return f"{name} is in use by {server.running.label}."
    if used_mib and used_mib > IDLE_MIB:
        return f"{name} has {used_mib} MiB in use, by a process that the driver does not list."
    if gpu.util and gpu.util > IDLE_UTIL:
        return f"{name} is {gpu.util}% busy, with a process that the driver does not list."
    if gpu.processes is None and used_mib is None:
        return f"The driver does not tell whether {name} is in use."
    if gpu.free_mib is not None and gpu.free_mib < needed_mib:
        return f"{name} has only {gpu.free_mib} MiB free."
    return None


def why_part_is_busy(plan: ProbePlan, part: NodePart) -> str | None:
    needed_mib = CONTEXT_MIB + max(plan.sizes) // MIB
    return next(filter(None, (_why_gpu_is_busy(part, gpu, needed_mib) for gpu in part.gpus_now)), None)


def refuse_or_cap_if_busy(plan: ProbePlan) -> ProbePlan:
    busy = next(filter(None, (why_part_is_busy(plan, part) for part in plan.parts)), None)
    if not busy:
        return plan
    if not plan.options.beside_server:
        raise BusyError(
            busy, "If a server holds it, --restart stops that and starts it again. --force measures beside the load."
        )
    needed_mib = CONTEXT_MIB + BUSY_CAP_BYTES // MIB
    gpus = [gpu for part in plan.parts for gpu in part.gpus_now]
    if unknown := [gpu.index for gpu in gpus if gpu.free_mib is None]:
        raise RefusedError(f"The free memory of GPUs {unknown} is unknown: a probe could make the server run out.")
    tight = [gpu.index for gpu in gpus if (gpu.free_mib or 0) < needed_mib]
    if tight:
        raise RefusedError(
            f"GPUs {tight} have under {CONTEXT_MIB // 1024} GiB free: a probe could make the server run out."
        )
    sizes = {size: label for size, label in plan.sizes.items() if size <= BUSY_CAP_BYTES}
    return replace(plan, sizes=sizes or {BUSY_CAP_BYTES: ""}, busy=busy)


async def plan_probe(fleet: Fleet, names: list[str], options: ProbeOptions) -> ProbePlan:
    return refuse_or_cap_if_busy(await plan_for_free_gpus(fleet, names, options))
