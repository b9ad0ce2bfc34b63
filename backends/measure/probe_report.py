"""From the ranks' timings to figures, and from the figures to what they mean for a decode step."""

import statistics
from dataclasses import dataclass
from typing import Any

from servedeck.backends.engines.model_config import text_config
from servedeck.backends.engines.topology import Parallelism
from servedeck.profiles.values import whole

Json = dict[str, Any]
ACTIVATION_BYTES, CALLS_PER_LAYER = 2, 2
COMMUNICATION_BOUND, MEMORY_BOUND = 0.35, 0.7
SLOW_PAIR = 0.7
HANG_CAUSES = (
    "The usual cause on PCIe machines is ACS or the IOMMU breaking P2P: try NCCL_P2P_DISABLE=1, "
    "then iommu=pt or ACS off. servedeck never changes those."
)


@dataclass(frozen=True)
class Step:
    """A model's decode step, as far as it is known."""

    hidden: int
    layers: int
    shape: Parallelism
    dense_bytes: int | None = None
    """The weights' size, for a model that reads all of them at each step."""
    step_ms: float | None = None
    """Measured on one stream."""

    @classmethod
    def of(cls, model: Json | None, shape: Parallelism, step_ms: float | None) -> "Step | None":
        config = text_config((model or {}).get("config"))
        hidden, layers = whole(config.get("hidden_size")), whole(config.get("num_hidden_layers"))
        dense = not any(value for key, value in config.items() if "expert" in key)
        return (
            cls(hidden, layers, shape, model["weight_bytes"] if dense else None, step_ms)
            if model and hidden and layers
            else None
        )

    def sizes(self) -> dict[int, str]:
        shape = self.shape
        tokens = {shape.prefill_chunk: "prefill chunk", shape.batch * shape.draft_tokens: "full batch"}
        tokens |= {shape.draft_tokens: "verify pass", 1: "one request"}
        return {count * self.hidden * ACTIVATION_BYTES: label for count, label in sorted(tokens.items())}


def bandwidths(size: int, microseconds: float, ranks: int) -> tuple[float, float]:
    """algbw and busbw in GB/s, as nccl-tests defines them."""
    algorithm = size / microseconds / 1000
    return algorithm, algorithm * 2 * (ranks - 1) / ranks


def reduce_sizes(messages: list[Json], world: int, labels: dict[int, str]) -> list[Json]:
    """Each repeat counts at its slowest rank. A size that some rank did not finish is left out."""
    rows = []
    for size, label in labels.items():
        own = [message for message in messages if message.get("size") == size]
        timings = {}
        for kind in ("eager_us", "graph_us"):
            ranks = [message[kind] for message in own if kind in message]
            timings[kind] = [max(repeat) for repeat in zip(*ranks, strict=True)] if len(ranks) == world else []
        wrong = sorted(message["rank"] for message in own if message.get("correct") is False)
        if eager := timings["eager_us"]:
            algorithm, bus = bandwidths(size, statistics.median(eager), world)
            speed = {"latency_us": statistics.median(eager), "algbw_gb_s": algorithm, "busbw_gb_s": bus}
            graph = statistics.median(timings["graph_us"]) if timings["graph_us"] else None
            more = {
                "range_us": [min(eager), max(eager)],
                "graph_latency_us": graph,
                "label": label or None,
                "wrong_ranks": wrong,
            }
            rows.append({"bytes": size, **speed, "correct": not wrong, **more})
    return rows


def explain_failure(failure: Json, several_nodes: bool) -> str:
    unreachable = "The nodes may not reach each other: check each node's `address`, the firewall and *_SOCKET_IFNAME."
    if failure["kind"] == "died":
        how = (
            f"was killed by signal {-failure['status']}"
            if (failure["status"] or 0) < 0
            else f"failed: {failure['reason']}"
        )
        joining = several_nodes and failure["phase"] == "init"
        return f"Rank {failure['rank']} {how} (during {failure['phase']}). {unreachable * joining}".strip()
    if failure["kind"] != "hang":
        return "The probe was cancelled."
    phases = {phase["phase"] for phase in failure["phases"].values()}
    where = ", ".join(
        f"rank {rank} in {p['phase']}" + f" at {p.get('bytes')} bytes" * ("bytes" in p)
        for rank, p in failure["phases"].items()
    )
    if failure["stopped"]:
        causes = f"Rank {failure['stopped'][0]} was suspended."
    elif "import" in phases:
        causes = "Importing torch is slow or stuck; a network disk is the usual reason."
    else:
        causes = unreachable if several_nodes and "init" in phases else HANG_CAUSES
    return f"The probe hung for {failure['seconds']:.0f} s: {where}. {causes}"


def interpret(backend: str, sizes: list[Json], step: Step | None, memory_gb_s: float | None) -> Json:
    """`bound` is `communication`, `memory bandwidth` or None; every figure here is an estimate."""
    wrong = [row for row in sizes if not row["correct"]]
    if wrong:
        return {
            "bound": None,
            "sentence": f"WRONG SUMS at {len(wrong)} of {len(sizes)} sizes: this "
            "set-up corrupts data. Do not serve on it.",
        }
    if backend != "nccl":
        return {"bound": None, "sentence": "Not determined: this is gloo on CPUs, which says nothing about GPUs."}
    at_step = step and next(
        (r for r in sizes if r["bytes"] == step.hidden * step.shape.draft_tokens * ACTIVATION_BYTES), None
    )
    if not step or not at_step:
        return {
            "bound": None,
            "sentence": "Not determined: without a server's model, the size of a decode step is unknown.",
        }
    calls, latency = step.layers * CALLS_PER_LAYER, at_step["graph_latency_us"] or at_step["latency_us"]
    cost = calls * latency / 1000
    floor = (
        step.dense_bytes / step.shape.tensor_parallel / memory_gb_s / 1e6 if step.dense_bytes and memory_gb_s else None
    )
    figures = {"calls_per_step": calls, "allreduce_ms": cost, "step_ms": step.step_ms, "memory_floor_ms": floor}
    detail = f"{calls} allreduces x {latency:.0f} us = about {cost:.1f} ms"
    ceiling = f" Reading the weights takes at least {floor:.1f} ms ({1000 / floor:.0f} steps/s)." if floor else ""
    if not step.step_ms:
        return {
            **figures,
            "bound": None,
            "sentence": f"Not determined: {detail} a step, but no step was measured; run a benchmark.{ceiling}",
        }
    share = cost / step.step_ms
    bound = (
        "communication"
        if share >= COMMUNICATION_BOUND
        else "memory bandwidth"
        if (floor or 0) / step.step_ms >= MEMORY_BOUND
        else None
    )
    verdict = f"Bound by {bound}" if bound else "Not determined"
    return {
        **figures,
        "share": share,
        "bound": bound,
        "sentence": f"{verdict}: {detail}, {share:.0%} of the {step.step_ms:.1f} ms step.{ceiling}",
    }


def slow_pairs(pairs: list[Json], topology: Json | None) -> str:
    """Each pair is set against those on the same kind of path, since a path across sockets is slower by design."""
    paths = {(link["a"], link["b"]): link["path"] for link in (topology or {}).get("links", [])}

    def is_slow(pair: Json) -> bool:
        alike = [p["busbw_gb_s"] for p in pairs if paths.get(tuple(p["gpus"])) == paths.get(tuple(pair["gpus"]))]
        return bool(pair["busbw_gb_s"] < SLOW_PAIR * max(alike))

    slow = [pair["gpus"] for pair in pairs if is_slow(pair)]
    common = set.intersection(*map(set, slow)) if slow else set()
    if len(slow) > 1 and common:
        return f"GPU {common.pop()} is slow with {len(slow)} partners: suspect that GPU or its slot."
    return f"Slow links: {', '.join(f'{a}-{b}' for a, b in slow)}." if slow else "No pair is much slower than its like."


def against_history(result: Json, history: list[Json]) -> str | None:
    keys = ("backend", "world_size", "hardware", "env", "busy")
    for earlier in history:
        if not earlier.get("error") and all(earlier.get(k) == result.get(k) for k in keys):
            then = {row["bytes"]: row["latency_us"] for row in earlier["sizes"]}
            ratios = [row["latency_us"] / then[row["bytes"]] for row in result["sizes"] if row["bytes"] in then]
            if ratios:
                return (
                    f"Latency against this node's last such probe: {ratios[0] - 1:+.0%} at the "
                    f"smallest size, {ratios[-1] - 1:+.0%} at the largest."
                )
    return None
