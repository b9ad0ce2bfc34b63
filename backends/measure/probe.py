"""The allreduce probe: what it would run, whether that is safe, and running it."""

import asyncio
import contextlib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from servedeck.backends.measure import probe_report, results
from servedeck.backends.measure.probe_report import Step
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import Gpu
from servedeck.backends.operations.plans import address_of, require_shell
from servedeck.backends.protocol.variables import ENGINE_VARIABLES
from servedeck.backends.runs.history import PAGE, Run, find_runs, open_run
from servedeck.profiles.errors import InputError, RefusedError, ServedeckError

Json = dict[str, Any]
Say = Callable[[str], None]
KIB, MIB = 1 << 10, 1 << 20
SWEEPS = {
    "nccl": (16 * KIB, 256 * KIB, MIB, 16 * MIB, 256 * MIB, 1024 * MIB),
    "gloo": (14 * KIB, 256 * KIB, MIB, 16 * MIB),
}
LARGEST_BYTES, BUSY_CAP_BYTES, CONTEXT_MIB, MAX_RANKS = 8192 * MIB, 16 * MIB, 2048, 64
VARIANTS = ({"NCCL_P2P_LEVEL": "SYS"}, {"NCCL_P2P_DISABLE": "1"}, {"NCCL_PROTO": "LL"}, {"NCCL_MIN_NCHANNELS": "8"})
RISKS = {
    ("NCCL_P2P_LEVEL", "SYS"): "NCCL_P2P_LEVEL=SYS hangs some machines, whose GPUs may then need a reset.",
    ("NCCL_PROTO", "LL128"): "Forcing NCCL_PROTO=LL128 over PCIe can corrupt data.",
}
PHASES = {
    "import": "importing torch",
    "init": "the ranks are joining",
    "measure": "timing {:,} bytes",
    "graph": "timing {:,} bytes in a CUDA graph",
    "done": "done",
}
WINNING_MARGIN = 0.9


class BusyError(RefusedError):
    """The GPUs are serving, or lack free memory."""


@dataclass(frozen=True)
class Options:
    python: str | None = None
    backend: str | None = None
    ranks: int | None = None
    sizes: tuple[int, ...] = ()
    variants: tuple[dict[str, str], ...] = ()
    pairs: bool = False
    beside_server: bool = False
    start_s: float = 120
    size_s: float = 30


@dataclass(frozen=True)
class Part:
    """One node's share of a probe."""

    node: Node
    python: str
    env: dict[str, str]
    gpus: list[Gpu]
    ranks: int


@dataclass(frozen=True)
class ProbePlan:
    options: Options
    backend: str
    parts: list[Part]
    sizes: dict[int, str]
    step: Step | None = None
    run: int | None = None
    busy: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def world(self) -> int:
        return sum(part.ranks for part in self.parts)


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(?:([KMG])(i?)B?|B)?", text.strip(), re.IGNORECASE)
    decimal = bool(found and found[2] and not found[3] and text.strip().lower().endswith("b"))
    size = int(float(found[1]) * (1000 if decimal else 1024) ** " KMG".index((found[2] or " ").upper())) if found else 0
    if not 2 <= size <= LARGEST_BYTES or size % 2:
        raise InputError(f"{text!r} is not a size.", "Give an even number of bytes up to 8GiB, such as 14KiB or 1MiB.")
    return size


def parse_variant(text: str) -> dict[str, str]:
    pairs = re.findall(
        r"(?:^|[ ,])(?:env\.)?([A-Z_][A-Z0-9_]*)=(\S*?)(?=$|[ ,]+(?:env\.)?[A-Z_][A-Z0-9_]*=)", text.strip()
    )
    if not pairs:
        raise InputError(f"{text!r} is not a variant.", "Write NAME=VALUE, or several with spaces between.")
    return dict(pairs)


async def _reference(node: Node) -> tuple[Run | None, float | None]:
    """The run whose set-up is measured, and its time for one step on one stream."""
    alive = [server for server in node.state.servers if server.alive and server.role != "router"]
    number = max((server.run for server in alive if server.run), default=None)
    latest = [run for run in await find_runs(node, 3) if run.engine and run.record.get("role") != "router"]
    number = number or (latest[0].number if latest else None)
    if number is None:
        return None, None
    run = await open_run(node, number)
    alike = {other.number for other in await find_runs(node, PAGE, command=run.record["argv"])}
    benchmarks = await node.call("results", kind="bench", where={"run": sorted(alike)}, limit=None, distinct=True)
    levels = [level for result in benchmarks for level in result["levels"]]
    single = next((level for level in levels if level["concurrency"] == 1 and level["tpot_ms"]), None)
    return run, single and single["tpot_ms"] * (single.get("accept_length") or 1)


async def _part(node: Node, run: Run | None, options: Options, backend: str, alone: bool) -> Part:
    recorded = (run.process.get("env") or {}) if run else {}
    env = {name: value for name, value in recorded.items() if ENGINE_VARIABLES.fullmatch(name)}
    env = {**(run.engine.topology.collective_env if run and run.engine and backend == "nccl" else {}), **env}
    if alone and backend == "gloo":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    known = options.python or (run and (run.facts.get("code") or {}).get("python"))
    found = await node.call("torch", env=env, candidates=[known] if known else [], search=not options.python)
    if not found["python"]:
        kind = InputError if options.python else ServedeckError
        raise kind(
            f"{node.name}: no Python with torch: {'; '.join(found['rejected'])}.",
            "Give the server's interpreter to `servedeck probe --python`.",
        )
    if backend == "gloo":
        return Part(node, found["python"], env, [], options.ranks or (2 if alone else 1))
    gpus, visible = list(node.state.gpus), env.get("CUDA_VISIBLE_DEVICES", "").split(",")
    held = [
        gpu for server in node.state.servers if run and server.run == run.number for gpu in node.state.gpus_of(server)
    ]
    own = held or [gpu for gpu in gpus if str(gpu.index) in visible or gpu.uuid in visible]
    gpus = own if len(own) >= (options.ranks or (2 if alone else 1)) else gpus
    if not gpus or len(gpus) < (options.ranks or 0):
        raise ServedeckError(
            f"{node.name} has {len(gpus)} GPUs. {node.state.gpu_note or ''}".strip(), "--backend gloo runs on CPUs."
        )
    return Part(node, found["python"], env, gpus[: options.ranks], options.ranks or len(gpus))


def _busy(parts: list[Part], largest: int) -> str:
    for part in parts:
        for gpu in (part.node.state.gpus[planned.index] for planned in part.gpus):
            if gpu.holders:
                return f"GPU {gpu.index} of {part.node.name} is in use by {gpu.holders[0]}."
            if gpu.free_mib is not None and gpu.free_mib < CONTEXT_MIB + largest // MIB:
                return f"GPU {gpu.index} of {part.node.name} has only {gpu.free_mib} MiB free."
    return ""


async def plan_probe(fleet: Fleet, names: list[str], options: Options) -> ProbePlan:
    return guarded(await plan_unguarded(fleet, names, options))


async def plan_unguarded(fleet: Fleet, names: list[str], options: Options) -> ProbePlan:
    """What would run, whether or not the GPUs are free now."""
    nodes = [require_shell(node) for node in await fleet.connect_all(names)]
    backend = options.backend or ("nccl" if all(node.state.gpus for node in nodes) else "gloo")
    references = [await _reference(node) for node in nodes]
    parts = [
        await _part(node, run, options, backend, len(nodes) == 1)
        for node, (run, _) in zip(nodes, references, strict=True)
    ]
    run, step_ms = references[0]
    step = None
    if run and run.engine and run.report:
        shape = run.engine.topology.parallelism({**run.engine.flags.settings(run.requested), **run.report.effective})
        step = Step.of((run.facts.get("models") or {}).get("model"), shape, step_ms)
    own = step.sizes() if step else {}
    sizes = {size: own.get(size, "") for size in options.sizes} or {
        **own,
        **{size: "" for size in SWEEPS[backend] if size not in own},
    }
    if not options.sizes and backend == "gloo":
        sizes = {size: label for size, label in sizes.items() if size <= SWEEPS["gloo"][-1]}
    plan = ProbePlan(options, backend, parts, sizes, step, run.number if run else None)
    if not 2 <= plan.world <= MAX_RANKS * len(nodes):
        raise (InputError if options.ranks else ServedeckError)(
            f"An allreduce takes 2 to {MAX_RANKS} ranks a node, and this has "
            f"{plan.world}. One GPU has nobody to talk to."
        )
    if options.pairs and (len(nodes) > 1 or backend != "nccl"):
        raise InputError("The pairwise mode compares the GPUs of one node.")
    return replace(plan, warnings=_risks(options) if backend == "nccl" else [])


def _risks(options: Options) -> list[str]:
    return [risk for (name, value), risk in RISKS.items() if any(v.get(name) == value for v in options.variants)]


def guarded(plan: ProbePlan) -> ProbePlan:
    busy = _busy(plan.parts, max(plan.sizes))
    if not busy:
        return plan
    if not plan.options.beside_server:
        raise BusyError(
            busy, "Stop the server first (--restart does, and starts it again), or add --force to measure beside it."
        )
    tight = [gpu.index for part in plan.parts for gpu in part.gpus if (gpu.free_mib or 0) < CONTEXT_MIB + 16]
    if tight:
        raise RefusedError(
            f"GPUs {tight} have under {CONTEXT_MIB // 1024} GiB free: a probe could make the server run out."
        )
    sizes = {size: label for size, label in plan.sizes.items() if size <= BUSY_CAP_BYTES} or {BUSY_CAP_BYTES: ""}
    return replace(plan, sizes=sizes, busy=busy)


async def _measure(plan: ProbePlan, extra_env: dict[str, str], say: Say) -> Json:
    """One set of fresh processes on every node."""
    first, several = plan.parts[0].node, len(plan.parts) > 1
    rendezvous = f"tcp://{await address_of(first)}:{await first.call('free_port')}" if several else ""
    timeout = plan.options.start_s + plan.options.size_s
    job = {
        "backend": plan.backend,
        "world": plan.world,
        "sizes": list(plan.sizes),
        "repeats": 7,
        "rendezvous": rendezvous,
        "timeout_s": timeout,
    }

    def tell(update: Json) -> None:
        if "pids" in update:
            say(f"ranks started: {update['pids']}")
        else:
            say(PHASES[update["phase"]].format(update.get("bytes")))

    def call(part: Part, first_rank: int) -> Any:
        limits = {"start_s": plan.options.start_s, "size_s": plan.options.size_s}
        place = {"ranks": part.ranks, "first_rank": first_rank, "uuids": [gpu.uuid for gpu in part.gpus]}
        return part.node.call("probe", tell, job=job, python=part.python, env=part.env | extra_env, **limits, **place)

    offsets = itertools.accumulate((part.ranks for part in plan.parts), initial=0)
    tasks = [asyncio.create_task(call(part, offset)) for part, offset in zip(plan.parts, offsets, strict=False)]
    answers = []
    try:
        for finished in asyncio.as_completed(tasks):
            answers.append(await finished)
            if answers[-1]["failure"]:  # the other nodes' ranks would only wait for their deadline
                break
    finally:
        for task in tasks:
            task.cancel()
    messages = [message for answer in answers for message in answer["messages"]]
    problems = [probe_report.explain_failure(answer["failure"], several) for answer in answers if answer["failure"]]
    problems += [f"Processes {answer['left']} could not be ended." for answer in answers if answer["left"]]
    problems += [
        f"GPUs {answer['stuck_gpus']} did not return to idle and may need a reset."
        for answer in answers
        if answer["stuck_gpus"]
    ]
    return {
        "sizes": probe_report.reduce_sizes(messages, plan.world, plan.sizes),
        "error": " ".join(problems) or None,
        "unsafe": any(answer["left"] or answer["stuck_gpus"] for answer in answers),
        "transports": [transport for answer in answers for transport in answer["transports"]],
        "versions": next(({key: m[key] for key in ("torch", "nccl")} for m in messages if "torch" in m), None),
        "notes": sorted(
            {
                f"Graph capture failed, so there are eager times only: {m['graph_error']}"
                for m in messages
                if "graph_error" in m
            }
        ),
    }


def _lead_latency(measured: Json) -> float | None:
    sound = measured["sizes"] and not measured["error"] and all(row["correct"] for row in measured["sizes"])
    return measured["sizes"][0]["graph_latency_us"] or measured["sizes"][0]["latency_us"] if sound else None


async def _variants(plan: ProbePlan, base: Json, say: Say) -> Json:
    tried: list[Json] = []
    for env in plan.options.variants:
        label = " ".join(f"{name}={value}" for name, value in env.items())
        say(f"variant {label}")
        tried.append({"env": env, "label": label, **await _measure(plan, env, lambda _: None)})
        if tried[-1]["unsafe"]:
            break
    timed = [(latency, variant["env"]) for variant in tried if (latency := _lead_latency(variant))]
    best = min(timed, key=lambda entry: entry[0], default=None)
    wins = plan.backend == "nccl" and best and best[0] < WINNING_MARGIN * (_lead_latency(base) or float("inf"))
    return {"variants": tried, "winner": best[1] if best and wins else None}


async def _pairs(plan: ProbePlan, topology: Json | None, say: Say) -> Json:
    part = plan.parts[0]
    pairs: list[Json] = []
    for a, b in itertools.combinations(part.gpus, 2):
        say(f"pair {a.index}-{b.index}")
        measured = await _measure(
            replace(plan, parts=[replace(part, gpus=[a, b], ranks=2)], sizes={BUSY_CAP_BYTES: ""}), {}, lambda _: None
        )
        if _lead_latency(measured) is None:
            return {
                "pairs": pairs,
                "pairs_sentence": f"Pair {a.index}-{b.index} failed: {measured['error'] or 'WRONG SUMS.'}",
            }
        pairs.append({"gpus": [a.index, b.index], "busbw_gb_s": measured["sizes"][0]["busbw_gb_s"]})
    return {"pairs": pairs, "pairs_sentence": probe_report.slow_pairs(pairs, topology)}


async def run_probe(plan: ProbePlan, say: Say) -> Json:
    node, part = plan.parts[0].node, plan.parts[0]
    topology = await read_topology(node) if plan.backend == "nccl" else None
    result = {
        "backend": plan.backend,
        "world_size": plan.world,
        **await _measure(plan, {}, say),
        "nodes": [part.node.name for part in plan.parts],
        "python": part.python,
        "env": {name: value for name, value in part.env.items() if name.startswith("NCCL_")},
        "busy": bool(plan.busy),
        "topology": topology,
        **results.stamp(node, plan.run),
    }
    if plan.options.variants and not result["unsafe"]:
        result |= await _variants(plan, result, say)
        result["notes"] += ["gloo does not use NCCL's settings, so no variant can win."] * (plan.backend == "gloo")
    if plan.options.pairs and not result["unsafe"]:
        result |= await _pairs(plan, topology, say)
    speeds = [speed for speed in (topology or {}).get("memory_gb_s", []) if speed]
    result["interpretation"] = probe_report.interpret(
        plan.backend, result["sizes"], plan.step, min(speeds, default=None)
    )
    alike = {key: result[key] for key in ("backend", "world_size", "hardware")}
    history = probe_report.against_history(result, await results.stored(node, "probe", **alike))
    result["notes"] += [f"Measured beside a running process, with sizes capped. {plan.busy}"] * bool(plan.busy) + [
        history
    ] * bool(history)
    await results.store(node, "probe", result, f"ran the allreduce probe ({plan.backend}, {plan.world} ranks)")
    return result


async def read_topology(node: Node) -> Json | None:
    with contextlib.suppress(TimeoutError):  # a hung GPU never answers
        return dict(await asyncio.wait_for(node.call("topology"), 10)) if node.state.gpus else None
    return None


def succeeded(result: Json) -> bool:
    return not result["error"] and all(row["correct"] for row in result["sizes"])
