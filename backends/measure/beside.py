"""Finds a port and spare GPUs, so that trials can run beside the live server instead of in its place."""

from dataclasses import dataclass

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import IDLE_MIB, Gpu
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.orders import resolve_specs
from servedeck.backends.operations.server_specs import ServerSpec, port_of
from servedeck.backends.protocol.operations.measuring import FindFreePort
from servedeck.backends.protocol.operations.runs import trial_server_name
from servedeck.profiles.edits import Edit
from servedeck.profiles.errors import RefusedError
from servedeck.profiles.values import counted


@dataclass(frozen=True)
class Place:
    """The port and GPUs on which trials run beside the live server."""

    node: str
    name: str
    """The name of the trials' own server."""
    port: int
    gpus: list[int]
    live_runs: list[int]
    """The live server's runs, from which the trials get their secrets."""

    def moved(self, draft: Draft) -> Draft:
        """The draft moved to this place. The copy has no file, so it cannot change the profile or the live server."""
        moved = Draft(self.name, draft.profile, on=self.node)
        moved.become(draft.profile.model_copy(update={"gpus": self.gpus}))
        moved.secrets_from = [*draft.secrets_from, *self.live_runs]
        moved.stage([Edit("flags", "port", self.port), Edit("flags", "base-gpu-id", None)])
        return moved

    @property
    def warning(self) -> str:
        return (
            "The trials share this host's CPUs, memory and PCIe with whatever serves on it. "
            "They can slow its users, and its load blurs their figures."
        )


def _is_spare(gpu: Gpu, leaving: set[str]) -> bool:
    if gpu.trouble or gpu.mig or any(holder.server not in leaving for holder in gpu.holders):
        return False
    return bool(gpu.holders) or (gpu.used_mib is not None and gpu.used_mib < IDLE_MIB)


def _gpus_needed(spec: ServerSpec, live_gpus: list[Gpu]) -> int:
    by_flags = spec.engine.topology.parallelism(spec.settings).gpus
    if by_flags is not None:
        return by_flags
    return len(spec.gpus) or len(live_gpus) or 1


def _spare_gpus(node: Node, specs: list[ServerSpec], name: str) -> list[int]:
    state = node.state
    leaving = {server.id for server in state.servers if server.name == name}
    live = [server for server in state.servers if server.alive and server.port == specs[0].port]
    live_gpus = [gpu for server in live for gpu in state.gpus_of(server)]
    needed = max(_gpus_needed(spec, live_gpus) for spec in specs) if state.gpus else 0
    kinds = {gpu.name for gpu in live_gpus}
    spare = [gpu.index for gpu in state.gpus if _is_spare(gpu, leaving) and (not kinds or gpu.name in kinds)]
    if len(spare) < needed:
        raise RefusedError(
            f"Trials beside the server need {counted(needed, 'spare GPU')}, and {node.name} has {len(spare)}."
        )
    return spare[len(spare) - needed :]  # the last ones, since a server without `gpus` takes the first


async def find_place(fleet: Fleet, sides: list[Draft]) -> Place:
    specs = []
    for side in sides:
        resolved = await resolve_specs(fleet, side)
        if len(resolved) > 1 or side.profile.stop_command or side.profile.launcher:
            raise RefusedError(
                "Only a profile of one server, with no [launcher] or stop_command, can run beside itself."
            )
        specs += resolved
    if len({spec.node for spec in specs}) > 1:
        raise RefusedError("Trials beside a server must all be on its node.")
    node = fleet.node(specs[0].node)
    name = trial_server_name(sides[0].name, port_of(sides[0].profile))
    live = [server.run for server in node.state.servers if server.run and server.port == specs[0].port]
    return Place(node.name, name, await node.ask(FindFreePort()), _spare_gpus(node, specs, name), live)
