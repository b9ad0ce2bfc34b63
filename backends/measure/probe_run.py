"""Runs a planned allreduce probe, with its variants and pairs."""

import asyncio
import contextlib
import itertools
import math
from dataclasses import replace

from servedeck.backends.measure import probe_report, storing
from servedeck.backends.measure.probe_plan import MIB, ProbePlan
from servedeck.backends.measure.probe_variants import variant_text
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations.execution import Say
from servedeck.backends.operations.orders import address_of
from servedeck.backends.protocol.operations.measuring import (
    FindFreePort,
    FindProbes,
    ProbeJob,
    ProbePhase,
    RankPhase,
    RanksOutcome,
    RanksStarted,
    RunRanks,
)
from servedeck.backends.protocol.probe_results import PairSpeed, ProbeResult, Variant, Versions, sums_are_right

PHASE_TEXTS: dict[ProbePhase, str] = {
    "import": "importing torch",
    "init": "the ranks are joining",
    "measure": "timing {:,} bytes",
    "graph": "timing {:,} bytes in a CUDA graph",
    "done": "done",
}
REPEATS = 7
PAIR_BYTES = 16 * MIB
WINNING_MARGIN = 0.9
"""A variant wins if its latency is below this share of the latency with the server's own settings."""


def _say_nothing(text: str) -> None:
    pass


async def _job(plan: ProbePlan) -> ProbeJob:
    rendezvous = ""
    if len(plan.parts) > 1:
        first = plan.parts[0].node
        rendezvous = f"tcp://{await address_of(first)}:{await first.ask(FindFreePort())}"
    timeout_s = plan.options.start_s + plan.options.size_s
    return ProbeJob(plan.backend, plan.world, tuple(plan.sizes), REPEATS, rendezvous, timeout_s)


async def _run_ranks(plan: ProbePlan, extra_env: dict[str, str], say: Say) -> dict[str, RanksOutcome]:
    """Runs the ranks on every node. Returns each node's outcome, in the order in which they ended."""

    def on_progress(update: RanksStarted | RankPhase) -> None:
        if isinstance(update, RanksStarted):
            say(f"ranks started: {list(update.pids)}")
        else:
            say(PHASE_TEXTS[update.phase].format(update.bytes))

    async def ask(node: Node, request: RunRanks) -> tuple[str, RanksOutcome]:
        return node.name, await node.ask(request, on_progress)

    job = await _job(plan)
    tasks = []
    first_rank = 0
    for part in plan.parts:
        request = RunRanks(
            job=job,
            python=part.python,
            env=part.env | extra_env,
            first_rank=first_rank,
            ranks=part.ranks,
            gpu_uuids=tuple(gpu.uuid or "" for gpu in part.gpus),
            start_s=plan.options.start_s,
            size_s=plan.options.size_s,
            launcher=part.launcher,
        )
        tasks.append(asyncio.create_task(ask(part.node, request)))
        first_rank += part.ranks
    outcomes = {}
    try:
        for finished in asyncio.as_completed(tasks):
            name, outcome = await finished
            outcomes[name] = outcome
            if outcome.failure:  # the other nodes' ranks would only wait for their deadline
                break
    finally:
        for task in tasks:
            task.cancel()
    return outcomes


def _problems(outcome: RanksOutcome, several_nodes: bool) -> list[str]:
    problems = []
    if outcome.failure:
        problems.append(probe_report.explain_failure(outcome.failure, several_nodes))
        if outcome.nccl_warning and "Last error:" not in problems[0]:
            problems.append(f"NCCL warned: {outcome.nccl_warning.rstrip('.')}.")
    if outcome.surviving_pids:
        problems.append(f"Processes {list(outcome.surviving_pids)} could not be ended.")
    if outcome.stuck_gpus:
        problems.append(f"GPUs {list(outcome.stuck_gpus)} did not return to idle and may need a reset.")
    return problems


async def _measure(plan: ProbePlan, extra_env: dict[str, str], say: Say = _say_nothing) -> Variant:
    """Measures once, with fresh processes on every node and `extra_env` added to their variables."""
    by_node = await _run_ranks(plan, extra_env, say)
    outcomes = by_node.values()
    messages = [message for outcome in outcomes for message in outcome.messages]
    problems = [problem for outcome in outcomes for problem in _problems(outcome, len(plan.parts) > 1)]
    graph_errors = sorted({message.graph_error for message in messages if message.graph_error is not None})
    return Variant(
        env=extra_env,
        label=variant_text(extra_env),
        sizes=probe_report.reduce_sizes(messages, plan.world, plan.sizes),
        error=" ".join(problems) or None,
        unsafe=any(outcome.surviving_pids or outcome.stuck_gpus for outcome in outcomes),
        transports=tuple(transport for outcome in outcomes for transport in outcome.transports),
        versions=next((Versions(message.torch, message.nccl) for message in messages if message.torch), None),
        notes=tuple(f"Graph capture failed, so there are eager times only: {error}" for error in graph_errors),
        logs=tuple(f"{name}:{outcome.log}" for name, outcome in by_node.items() if outcome.log),
    )


def _is_usable(measured: Variant | ProbeResult) -> bool:
    return bool(measured.sizes) and not measured.error and sums_are_right(measured.sizes)


def _first_latency_us(measured: Variant | ProbeResult) -> float:
    """Infinite for a measurement that failed, so that it loses to any other."""
    return measured.sizes[0].serving_latency_us if _is_usable(measured) else math.inf


async def _with_variants(result: ProbeResult, plan: ProbePlan, say: Say) -> ProbeResult:
    tried = []
    for env in plan.variants:
        say(f"variant {variant_text(env)}")
        tried.append(await _measure(plan, env))
        if tried[-1].unsafe:
            break
    result = replace(result, variants=tuple(tried))
    if plan.backend == "gloo":
        return storing.with_note(result, "gloo does not use NCCL's settings, so no variant can win.")
    best = min(tried, key=_first_latency_us)
    if _first_latency_us(best) < WINNING_MARGIN * _first_latency_us(result):
        return replace(result, winner=best.env)
    return result


async def _with_pairs(result: ProbeResult, plan: ProbePlan, say: Say) -> ProbeResult:
    part = plan.parts[0]
    pairs: list[PairSpeed] = []
    for a, b in itertools.combinations(part.gpus, 2):
        say(f"pair {a.index}-{b.index}")
        pair_plan = replace(plan, parts=[replace(part, gpus=[a, b], ranks=2)], sizes={PAIR_BYTES: ""})
        measured = await _measure(pair_plan, {})
        if not _is_usable(measured):
            failure = f"Pair {a.index}-{b.index} failed: {measured.error or 'WRONG SUMS.'}"
            logs = (*(result.logs or ()), *(measured.logs or ()))
            return replace(result, pairs=tuple(pairs), pairs_sentence=failure, logs=logs)
        pairs.append(PairSpeed((a.index, b.index), measured.sizes[0].busbw_gb_s))
    return replace(result, pairs=tuple(pairs), pairs_sentence=probe_report.slow_pairs(pairs, result.topology))


async def run_probe(plan: ProbePlan, say: Say) -> ProbeResult:
    with contextlib.ExitStack() as announced:
        for part in plan.parts:
            announced.enter_context(part.node.measuring("a probe"))
        return await _probe(plan, say)


async def _probe(plan: ProbePlan, say: Say) -> ProbeResult:
    first = plan.parts[0]
    node = first.node
    measured = await _measure(plan, {}, say)
    gpus = tuple(gpu.index for gpu in first.gpus)
    interpretation = probe_report.interpret(
        plan.backend,
        measured.sizes,
        plan.step,
        probe_report.slowest_memory_gb_s(first.topology, gpus),
        world=plan.world,
        group_size=first.server.group_size if first.server else None,
    )
    result = ProbeResult(
        backend=plan.backend,
        world_size=plan.world,
        sizes=measured.sizes,
        error=measured.error,
        unsafe=measured.unsafe,
        transports=measured.transports,
        versions=measured.versions,
        notes=(*measured.notes, *plan.notes),
        nodes=tuple(part.node.name for part in plan.parts),
        python=first.python,
        env={name: value for name, value in first.env.items() if name.startswith("NCCL_")},
        busy=bool(plan.busy),
        topology=first.topology,
        time=node.now(),
        node=node.name,
        run=first.server.run.number if first.server else None,
        hardware=storing.hardware_id(node),
        simulated=node.spec.simulated,
        interpretation=interpretation,
        gpus=gpus,
        logs=measured.logs,
    )
    if plan.variants and not result.unsafe:
        result = await _with_variants(result, plan, say)
    if plan.options.pairs and not result.unsafe:
        result = await _with_pairs(result, plan, say)
    if plan.busy:
        result = storing.with_note(result, f"Measured beside a running process, with sizes capped. {plan.busy}")
    earlier = await node.ask(FindProbes(hardware=result.hardware, backend=plan.backend, world_size=plan.world))
    if change := probe_report.compare_to_earlier(result, earlier):
        result = storing.with_note(result, change)
    return await storing.store(node, result, f"ran the allreduce probe ({plan.backend}, {plan.world} ranks)")
