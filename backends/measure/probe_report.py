"""From the ranks' timings to figures, and from the figures to what they mean for a decode step."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from servedeck.backends.engines.model_config import text_config
from servedeck.backends.engines.topology import Parallelism
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.operations.measuring import RankDeath, RankHang, RankMessage, RankPhase
from servedeck.backends.protocol.probe_results import (
    Backend,
    Bound,
    Interpretation,
    PairSpeed,
    ProbeResult,
    SizeTiming,
    Topology,
)
from servedeck.profiles.values import whole

ACTIVATION_BYTES = 2
CALLS_PER_LAYER = 2
COMMUNICATION_BOUND = 0.35
MEMORY_BOUND = 0.7
SLOW_PAIR = 0.7
HANG_ADVICE = (
    "The usual cause on PCIe machines is ACS or the IOMMU breaking P2P: try NCCL_P2P_DISABLE=1, "
    "then iommu=pt or ACS off. servedeck never changes those."
)
NETWORK_ADVICE = "The nodes may not reach each other: check each node's `address`, the firewall and *_SOCKET_IFNAME."


@dataclass(frozen=True)
class DecodeStep:
    """A model's decode step, as far as it is known."""

    hidden: int
    layers: int
    parallelism: Parallelism
    dense_bytes: int | None = None
    """The weights' size, for a model that reads all of them at each step."""
    step_ms: float | None = None
    """The time of one step, measured on one stream."""

    @classmethod
    def of(cls, model: ModelFacts | None, parallelism: Parallelism, step_ms: float | None) -> "DecodeStep | None":
        if not model:
            return None
        config = text_config(model.config)
        hidden = whole(config.get("hidden_size"))
        layers = whole(config.get("num_hidden_layers"))
        if not hidden or not layers:
            return None
        has_experts = any(value for key, value in config.items() if "expert" in key)
        return cls(hidden, layers, parallelism, None if has_experts else model.weight_bytes, step_ms)

    def allreduce_bytes(self, tokens: int) -> int:
        return tokens * self.hidden * ACTIVATION_BYTES

    def sizes(self) -> dict[int, str]:
        """The sizes that the server reduces, each with its label. Of two equal sizes, the later label wins."""
        labels = {
            self.parallelism.prefill_chunk: "prefill chunk",
            self.parallelism.batch * self.parallelism.draft_tokens: "full batch",
            self.parallelism.draft_tokens: "verify pass",
            1: "one request",
        }
        return {self.allreduce_bytes(tokens): label for tokens, label in sorted(labels.items())}

    def memory_floor_ms(self, memory_gb_s: float | None) -> float | None:
        """The time that one GPU needs to read its share of the weights."""
        if not self.dense_bytes or not memory_gb_s:
            return None
        return self.dense_bytes / self.parallelism.tensor_parallel / memory_gb_s / 1e6


def bandwidths(size: int, microseconds: float, ranks: int) -> tuple[float, float]:
    """algbw and busbw in GB/s, as nccl-tests defines them."""
    algorithm = size / microseconds / 1000
    return algorithm, algorithm * 2 * (ranks - 1) / ranks


def _slowest_of_each_repeat(by_rank: list[tuple[float, ...]], world: int) -> list[float]:
    if len(by_rank) != world:
        return []
    return [max(repeat) for repeat in zip(*by_rank, strict=True)]


def reduce_sizes(messages: Sequence[RankMessage], world: int, labels: dict[int, str]) -> tuple[SizeTiming, ...]:
    """Each repeat counts at its slowest rank. A size that some rank did not finish is left out."""
    timings = []
    for size, label in labels.items():
        own = [message for message in messages if message.size == size]
        eager_us = _slowest_of_each_repeat([message.eager_us for message in own if message.eager_us], world)
        graph_us = _slowest_of_each_repeat([message.graph_us for message in own if message.graph_us], world)
        if not eager_us:
            continue
        wrong_ranks = sorted(message.rank for message in own if message.correct is False)
        latency_us = statistics.median(eager_us)
        algbw, busbw = bandwidths(size, latency_us, world)
        timings.append(
            SizeTiming(
                bytes=size,
                latency_us=latency_us,
                algbw_gb_s=algbw,
                busbw_gb_s=busbw,
                correct=not wrong_ranks,
                range_us=(min(eager_us), max(eager_us)),
                graph_latency_us=statistics.median(graph_us) if graph_us else None,
                label=label or None,
                wrong_ranks=tuple(wrong_ranks),
            )
        )
    return tuple(timings)


def _explain_death(death: RankDeath, several_nodes: bool) -> str:
    status = death.status or 0
    how = f"was killed by signal {-status}" if status < 0 else "failed"
    reason = f": {death.reason.rstrip('.')}" if death.reason else ""
    sentence = f"Rank {death.last_phase.rank} {how} during {death.last_phase.phase}{reason}."
    if several_nodes and death.last_phase.phase == "init":
        return f"{sentence} {NETWORK_ADVICE}"
    return sentence


def _where(now: RankPhase) -> str:
    text = f"rank {now.rank} in {now.phase}"
    return text if now.bytes is None else f"{text} at {now.bytes} bytes"


def _explain_hang(hang: RankHang, several_nodes: bool) -> str:
    phases = {now.phase for now in hang.phases}
    if hang.suspended:
        cause = f"Rank {hang.suspended[0]} was suspended."
    elif "import" in phases:
        cause = "Importing torch is slow or stuck; a network disk is the usual reason."
    elif several_nodes and "init" in phases:
        cause = NETWORK_ADVICE
    else:
        cause = HANG_ADVICE
    return f"The probe hung for {hang.seconds:.0f} s: {', '.join(map(_where, hang.phases))}. {cause}"


def explain_failure(failure: RankDeath | RankHang | Literal["cancelled"], several_nodes: bool) -> str:
    if isinstance(failure, RankDeath):
        return _explain_death(failure, several_nodes)
    if isinstance(failure, RankHang):
        return _explain_hang(failure, several_nodes)
    return "The probe was cancelled."


def _bound(allreduce_ms: float, floor_ms: float | None, step_ms: float) -> Bound | None:
    if allreduce_ms / step_ms >= COMMUNICATION_BOUND:
        return "communication"
    if floor_ms and floor_ms / step_ms >= MEMORY_BOUND:
        return "memory bandwidth"
    return None


def slowest_memory_gb_s(topology: Topology | None, gpus: Sequence[int]) -> float | None:
    speeds = enumerate(topology.memory_gb_s if topology else ())
    return min((speed for index, speed in speeds if speed and index in gpus), default=None)


def _interpret_step(step: DecodeStep, latency_us: float, memory_gb_s: float | None) -> Interpretation:
    calls = step.layers * CALLS_PER_LAYER
    allreduce_ms = calls * latency_us / 1000
    floor_ms = step.memory_floor_ms(memory_gb_s)
    detail = f"{calls} allreduces x {latency_us:.0f} us = about {allreduce_ms:.1f} ms"
    if step.step_ms:
        share = allreduce_ms / step.step_ms
        bound = _bound(allreduce_ms, floor_ms, step.step_ms)
        verdict = f"Bound by {bound}" if bound else "Not determined"
        sentence = f"{verdict}: {detail}, {share:.0%} of the {step.step_ms:.1f} ms step."
    else:
        share = None
        bound = None
        sentence = f"Not determined: {detail} a step, but no step was measured; run a benchmark."
    if floor_ms:
        sentence += f" Reading the weights takes at least {floor_ms:.1f} ms ({1000 / floor_ms:.0f} steps/s)."
    return Interpretation(
        sentence=sentence,
        bound=bound,
        calls_per_step=calls,
        allreduce_ms=allreduce_ms,
        step_ms=step.step_ms,
        memory_floor_ms=floor_ms,
        share=share,
    )


def interpret(
    backend: Backend,
    sizes: Sequence[SizeTiming],
    step: DecodeStep | None,
    memory_gb_s: float | None,
    *,
    world: int,
    group_size: int | None,
) -> Interpretation:
    """`group_size` is the number of ranks in the server's own allreduces, where there is a server."""
    wrong = sum(not size.correct for size in sizes)
    if wrong:
        return Interpretation(
            f"WRONG SUMS at {wrong} of {len(sizes)} sizes: this set-up corrupts data. Do not serve on it."
        )
    if backend != "nccl":
        return Interpretation("Not determined: this is gloo on CPUs, which says nothing about GPUs.")
    if group_size == 1:
        return Interpretation(
            "The server has no tensor parallelism, so it does no allreduce. These figures describe the GPUs only."
        )
    if group_size and group_size != world:
        return Interpretation(
            f"Not determined: the server's tensor-parallel group has {group_size} GPUs, and this probe had {world}."
        )
    for size in sizes:
        if step and size.bytes == step.allreduce_bytes(step.parallelism.draft_tokens):
            return _interpret_step(step, size.serving_latency_us, memory_gb_s)
    return Interpretation("Not determined: without a server's model, the size of a decode step is unknown.")


def slow_pairs(pairs: Sequence[PairSpeed], topology: Topology | None) -> str:
    """Names the slow pairs.

    Each is compared only with pairs on the same kind of link, since some are slower by design.
    """
    paths = {(link.a, link.b): link.path for link in topology.links} if topology else {}

    def is_slow(pair: PairSpeed) -> bool:
        alike = [other.busbw_gb_s for other in pairs if paths.get(other.gpus) == paths.get(pair.gpus)]
        return pair.busbw_gb_s < SLOW_PAIR * max(alike)

    slow = [pair.gpus for pair in pairs if is_slow(pair)]
    if not slow:
        return "No pair is much slower than others with the same kind of link."
    in_all = set(slow[0]).intersection(*slow)
    if len(slow) > 1 and in_all:
        return f"GPU {in_all.pop()} is slow with {len(slow)} partners: suspect that GPU or its slot."
    return f"Slow links: {', '.join(f'{a}-{b}' for a, b in slow)}."


def compare_to_earlier(result: ProbeResult, stored: Sequence[ProbeResult]) -> str | None:
    """`stored` has the probes of the same hardware, backend and number of ranks, newest first."""
    for earlier in stored:
        if earlier.error or earlier.env != result.env or earlier.busy != result.busy:
            continue
        if earlier.gpus and earlier.gpus != result.gpus:
            continue
        before = {size.bytes: size.latency_us for size in earlier.sizes}
        ratios = [size.latency_us / before[size.bytes] for size in result.sizes if size.bytes in before]
        if ratios:
            return (
                f"Latency against this node's last such probe: {ratios[0] - 1:+.0%} at the "
                f"smallest size, {ratios[-1] - 1:+.0%} at the largest."
            )
    return None
