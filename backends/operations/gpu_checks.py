"""Whether a launch's GPUs are there, healthy and free, and whether its model can be split over them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from servedeck.backends.engines.checks import GpuMemory, Problem, assuming, config_assumption
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.operations.gpu_choice import GpuChoice, choose_gpus
from servedeck.backends.operations.install import Install
from servedeck.backends.operations.launch_env import VISIBLE_DEVICES, launch_env
from servedeck.backends.operations.launch_gpus import GpuRoom, launch_gpus
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.readings import DRIVER_MISMATCH
from servedeck.profiles.values import whole

TOLERATED_MIB = 2048
"""Other processes may hold this much of a GPU without a warning."""


@dataclass(frozen=True)
class GpuChecks:
    """The checks of the GPUs that one server would use."""

    spec: ServerSpec
    node: NodeState
    install: Install
    replaced: list[Server]

    @cached_property
    def _choice(self) -> GpuChoice:
        return choose_gpus(self.spec, self.node, self.install, self.replaced)

    def _failure(self, problem: Problem) -> Problem:
        """Lowers the problem to a warning unless the launch is certain to need these GPUs."""
        problem = assuming(problem, self._choice.assumption)
        return problem if self._choice.needed else replace(problem, severity="warning")

    def gpu_problems(self) -> Iterator[Problem]:
        listed = ",".join(map(str, self.spec.gpus))
        if listed and str(self.spec.env.get(VISIBLE_DEVICES, listed)) != listed:
            message = f"env.{VISIBLE_DEVICES} has no effect, since `gpus` in the profile chooses {listed}."
            yield Problem("warning", None, f"{message} Change or remove that key.")
        if self.spec.engine.topology.parallelism(self.install.settings).gpus == 0:
            return
        if self.node.gpu_note == DRIVER_MISMATCH:
            message = f"{DRIVER_MISMATCH} Running servers go on, but a new one cannot use the GPUs."
            yield self._failure(Problem("error", "broken_install", message))
        elif not self.node.gpus or self._choice.why_unknown:
            reason = self._choice.why_unknown if self.node.gpus else self.node.gpu_note
            yield Problem("warning", None, f"The GPUs could not be checked. {reason or 'The node reports none.'}")
        else:
            yield from self._count()
            yield from self._faults()
            yield from self._memory()

    def _count(self) -> Iterator[Problem]:
        choice = self._choice
        absent = ", ".join(choice.absent_from_container or choice.absent)
        no_such_gpu = f"There is no GPU {absent}; the node has {len(self.node.gpus)}." if absent else ""
        if choice.absent_from_container:
            yield Problem("error", "parallelism_mismatch", no_such_gpu)
        elif len(choice.taken) < choice.needed:
            needs = f"It needs {choice.needed} GPUs here" if choice.needed > 1 else "It needs a GPU"
            chooser = "`gpus` in its profile leaves" if self.spec.gpus else "its flags and variables leave"
            message = f"{needs}, and {chooser} it {len(choice.taken)}. {no_such_gpu}"
            problem = Problem("error", "parallelism_mismatch", message.strip())
            if self.spec.engine.checks.may_use_other_nodes(self.install.settings, self.install.engine(self.spec)):
                problem = assuming(problem, "no Ray cluster has the others")
            yield self._failure(problem)
        elif absent:
            message = f"{no_such_gpu} CUDA ignores it, and any that are listed after it."
            yield Problem("warning", "parallelism_mismatch", message)

    def _faults(self) -> Iterator[Problem]:
        for gpu in self._choice.taken:
            message = f"GPU {gpu.index}: {gpu.trouble}."
            if gpu.is_unusable:
                yield self._failure(Problem("error", "cuda_fault", message))
            elif gpu.problem or gpu.age_s or gpu.open_xids or gpu.ecc_errors:
                # A driver can be slow while it works, and an Xid can be no more than the last server's own fault.
                yield Problem("warning", "cuda_fault", message)

    def _memory(self) -> Iterator[Problem]:
        """Reports memory that others hold. Whether the model fits into the rest is checked in memory_checks.py."""
        gpus = launch_gpus(self.spec, self.node, self.install, self.replaced)
        if not gpus.used:
            return
        memory = [GpuMemory(room.index, room.free_mib, room.free_mib + room.held_mib) for room in gpus.used]
        env = launch_env(self.spec, self.install).variables
        refusal = self.spec.engine.checks.check_memory(
            self.install.settings, env, memory, self.install.engine(self.spec)
        )
        held = _held_by_others(gpus.used)
        if refusal:
            yield assuming(replace(refusal, message=" ".join([refusal.message, *held])), gpus.assumption)
        else:
            yield from (assuming(Problem("warning", "gpu_occupied", text), gpus.assumption) for text in held)

    def split_problems(self) -> Iterator[Problem]:
        settings = self.install.settings
        parallelism = self.spec.engine.topology.parallelism(settings)
        if parallelism.gpus and parallelism.gpus % self.spec.ranks:
            message = f"{parallelism.gpus} GPUs cannot be split evenly over {self.spec.ranks} nodes."
            problem = Problem("error", "parallelism_mismatch", message)
            yield assuming(problem, "" if self.install.knows_all_flags else "its command sets no parallel size")
        if parallelism.gpus == 0:  # on a CPU, SGLang pads the heads
            return
        models = self.install.inspection.models
        config = self.spec.engine.checks.model_config(settings, models)
        heads = whole(config.get("num_attention_heads"))
        kv_heads = whole(config.get("num_key_value_heads"))
        ranks = parallelism.attention_parallel
        if heads and not _divides(ranks, heads, kv_heads):
            fitting = [count for count in range(1, 17) if _divides(count, heads, kv_heads)]
            message = f"{ranks} ranks do not divide {heads} attention and {kv_heads or heads} KV heads."
            problem = Problem("error", "parallelism_mismatch", f"{message} These do: {fitting}.")
            yield assuming(problem, config_assumption(settings, models))


def _held_by_others(rooms: list[GpuRoom]) -> list[str]:
    """A sentence for each group of GPUs that the same other processes hold."""
    groups: dict[str, list[GpuRoom]] = {}
    for room in rooms:
        if room.held_mib > TOLERATED_MIB and (room.holders or not room.is_unified):
            groups.setdefault(", ".join(map(str, room.holders)) or "no process that can be seen", []).append(room)
    sentences = []
    for holders, group in groups.items():
        indexes = ", ".join(str(room.index) for room in group)
        most_gib = max(room.held_mib for room in group) / 1024
        sentences.append(f"GPU {indexes}: up to {most_gib:.1f} GiB are held by {holders}.")
    return sentences


def _divides(ranks: int, heads: int, kv_heads: int) -> bool:
    """Whether the heads split over the ranks. With more ranks than KV heads, each KV head is copied to several."""
    return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)
