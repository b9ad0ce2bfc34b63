"""The server that a probe measures for: its GPUs, its NCCL settings and its decode step."""

import re
from dataclasses import dataclass
from functools import cached_property

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.topology import Parallelism
from servedeck.backends.measure.probe_report import DecodeStep
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import Gpu, Holder
from servedeck.backends.operations.choosing import Selection, selected_server, selected_servers
from servedeck.backends.operations.gpu_choice import gpus_at, visible_gpus
from servedeck.backends.operations.launch_env import VISIBLE_DEVICES
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.operations.measuring import FindBenchmarks
from servedeck.backends.protocol.operations.runs import RunFilter
from servedeck.backends.protocol.variables import ENGINE_VARIABLES
from servedeck.backends.runs.lookup import PAGE, find_runs, open_run
from servedeck.backends.runs.run import Run

_RANK_ORDER = ("PP", "DP", "PCP", "TP")
"""Sorted by these tags, the ranks of one tensor-parallel group stand together."""


def _rank_numbers(holder: Holder) -> list[int]:
    matches = [re.search(rf"\b{tag}(\d+)", holder.rank) for tag in _RANK_ORDER]
    return [int(match[1]) if match else 0 for match in matches]


def gpus_by_rank(gpus: list[Gpu], server_id: str) -> list[Gpu]:
    """The server's GPUs in the order of the ranks in its workers' titles.

    A worker can also hold a small context on another GPU, so each counts where it holds the most.
    """
    held = [(holder, gpu) for gpu in gpus for holder in gpu.holders if holder.server == server_id and holder.rank]
    held.sort(key=lambda pair: (_rank_numbers(pair[0]), -(pair[0].mib or 0)))
    by_worker: dict[int, Gpu] = {}
    for holder, gpu in held:
        if gpu not in by_worker.values():
            by_worker.setdefault(holder.pid, gpu)
    return list(by_worker.values())


def assigned_gpus(gpus: list[Gpu], engine: Engine, settings: Settings, env: dict[str, str]) -> list[Gpu]:
    """The GPUs that a launch's variables and flags select."""
    if env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":  # CUDA then puts the fastest first, and size stands in for speed
        gpus = sorted(gpus, key=lambda gpu: -round((gpu.total_mib or 0) / 1024))
    visible, _ = visible_gpus(gpus, env.get(VISIBLE_DEVICES))
    return gpus_at(visible, engine.topology.placement(settings, env, len(visible)).taken)


@dataclass(frozen=True)
class ProbedServer:
    """A running server, or an earlier run, on one node."""

    node: Node
    run: Run
    engine: Engine

    @property
    def running(self) -> Server | None:
        return next((one for one in self.node.state.servers if one.run == self.run.number and one.alive), None)

    @cached_property
    def settings(self) -> Settings:
        effective = self.run.report.effective if self.run.report else {}
        return {**self.engine.flags.settings(self.run.requested), **effective}

    @cached_property
    def parallelism(self) -> Parallelism:
        return self.engine.topology.parallelism(self.settings)

    @property
    def group_size(self) -> int | None:
        """How many GPUs take part in one of its allreduces."""
        if self.settings.get("split_mode") in ("row", "tensor"):  # llama.cpp then splits over all that it has
            return len(self.gpus) or None
        return self.parallelism.tensor_parallel

    @cached_property
    def env(self) -> dict[str, str]:
        recorded = self.run.process.env or {}
        return {name: value for name, value in recorded.items() if ENGINE_VARIABLES.fullmatch(name)}

    def ranks_env(self, added: dict[str, str]) -> dict[str, str]:
        """The variables that its ranks would have after a launch with these added."""
        version = self.run.versions.get(self.engine.name)
        return self.engine.topology.collective_env(self.settings, self.env | added, version)

    @cached_property
    def gpus(self) -> list[Gpu]:
        """Its GPUs on this node in the order of its ranks, so that the first are one tensor-parallel group."""
        running = self.running
        held = self.node.state.gpus_of(running) if running else []
        ranked = gpus_by_rank(held, running.id) if running else []
        if len(ranked) > 1:
            return ranked
        assigned = assigned_gpus(list(self.node.state.gpus), self.engine, self.settings, self.env)
        is_confirmed = bool(assigned) and all(gpu in held for gpu in assigned)
        return assigned if is_confirmed or not held else held

    async def decode_step(self) -> DecodeStep | None:
        return DecodeStep.of(self.run.facts.models.get("model"), self.parallelism, await self._step_ms())

    async def _step_ms(self) -> float | None:
        """The time of one decode step on one stream, from the newest benchmark of the same command."""
        alike = await find_runs(self.node, RunFilter(command=self.run.record.argv), limit=PAGE)
        for result in await self.node.ask(FindBenchmarks(runs=tuple(run.number for run in alike), newest_only=True)):
            for level in result.levels:
                if level.concurrency == 1 and level.tpot_ms:
                    return level.tpot_ms * (level.accept_length or 1)
        return None


async def _newest_run(node: Node) -> int | None:
    """The newest run that is alive, or else the newest of all. Routers do not count."""
    alive = [server.run for server in node.state.servers if server.alive and server.run and server.role != "router"]
    if alive:
        return max(alive)
    runs = await find_runs(node, limit=3)
    return next((run.number for run in runs if run.engine and run.record.role != "router"), None)


async def probed_nodes(fleet: Fleet, names: list[str], profile: str | None) -> list[str]:
    """The nodes that were named, or else those of the profile's server."""
    if profile and not names:
        servers = await selected_servers(fleet, Selection(profile=profile))
        names = list(dict.fromkeys(server.node for server in servers if server.role != "router"))
    return fleet.expand(names or ["local"])


async def find_server(fleet: Fleet, selection: Selection) -> ProbedServer | None:
    node = fleet.node(selection.node or "local")
    chosen = await selected_server(fleet, selection) if selection.names_a_server else None
    number = chosen.run if chosen and chosen.role != "router" else await _newest_run(node)
    run = await open_run(node, number) if number else None
    return ProbedServer(node, run, run.engine) if run and run.engine else None
