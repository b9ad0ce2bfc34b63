"""Runs a benchmark, level by level. The node generates and times the load."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace

from servedeck.backends.measure import arrivals, storing
from servedeck.backends.measure.answer_prompts import AnswerPrompts
from servedeck.backends.measure.answers import stored_fingerprint, take_fingerprint
from servedeck.backends.measure.attainment import limits_of_file, limits_of_slo, with_attainment
from servedeck.backends.measure.capacity import search_capacity
from servedeck.backends.measure.capacity_search import SearchOptions
from servedeck.backends.measure.loader import LevelPlan, Loader
from servedeck.backends.measure.progress import BenchProgress, marked_as_benchmark
from servedeck.backends.measure.workload import Workload
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.operations.deployments import deployment_of
from servedeck.backends.protocol.operations.watching import Refresh
from servedeck.backends.protocol.results import BenchResult
from servedeck.backends.protocol.timings import LatencyLimits
from servedeck.backends.serving.using import require_no_harmful_sleep, server_to_use
from servedeck.profiles.errors import InputError, ServedeckError, UnreachableError

FAILURE_S = 3
"""How long the node may take to judge a server that has crashed."""
MOST_WARM_UP_STREAMS = 32
MOST_KEPT_TIMINGS = 200_000
"""The timings of more requests would not fit into one message to the node."""


class TakenOverError(ServedeckError):
    """Somebody else has stopped, restarted or held the server, so we must neither measure nor restore it."""


def _level_plans(workload: Workload) -> list[LevelPlan]:
    plans = []
    for streams in workload.concurrency:
        plans.append(LevelPlan(workload.conversations(streams), arrivals.at_once(streams)))
    for rate in workload.rates:
        conversations = workload.conversations_at_rate(rate)
        starts_s = arrivals.poisson(rate / workload.requests_each, conversations, workload.seed)
        plans.append(LevelPlan(conversations, starts_s, rate))
    return plans


async def _run_levels(loader: Loader) -> BenchResult:
    for plan in _level_plans(loader.workload):
        if plan.conversations < (plan.streams or 0):
            loader.note(f"There were too few requests to reach {plan}.")
        warm_up_streams = plan.streams or min(MOST_WARM_UP_STREAMS, math.ceil(plan.rate or 1))
        level = await loader.warm_up(min(warm_up_streams, plan.conversations))
        if loader.has_stalled:
            level = with_attainment(loader.limits, replace(level, concurrency=plan.streams, rate=plan.rate))
        else:
            level = await loader.measure(plan)
        loader.levels += (level,)
        if loader.has_stalled:
            loader.note("Every request stalled, so the benchmark was ended.")
            break
    return loader.result()


async def _require_not_stopped(node: Node, server: Server) -> None:
    """Raises if somebody stopped the server, which spoils the figures. A crash under load is a valid result."""
    if not server.run:
        return
    await node.follow_runs([server.run])
    await node.ask(Refresh())
    now = node.state.server(server.id)
    if now and now.stop and not now.stop.failed:
        raise TakenOverError(
            f"{now.stop.user} stopped or restarted the server while it was measured, so those figures are not kept.",
            "Run it again; a comparison resumes with that launch.",
        )


async def _require_not_failed(node: Node, server: Server, error: ServedeckError) -> None:
    """Raises with the server's own failure if it has crashed, which says more than a refused connection."""

    def once_failed(state: NodeState) -> Server | None:
        now = state.server(server.id)
        return now if now and now.state == "failed" else None

    with contextlib.suppress(TimeoutError):
        failure = (await node.until(once_failed, FAILURE_S)).report.failure
        raise ServedeckError(
            f"{error.problem.rstrip('.')}. {server.label} has failed. {failure.summary if failure else ''}"
        )


async def _with_answers_recorded(loader: Loader, prompts: AnswerPrompts, result: BenchResult) -> BenchResult:
    server = loader.server
    if loader.has_stalled or not server.run or await stored_fingerprint(loader.node, server.run, prompts):
        return result
    began = time.monotonic()
    try:
        await take_fingerprint(
            loader.node, server, prompts, lambda step: loader.progress(replace(step, levels=loader.levels))
        )
    except UnreachableError:
        raise
    except ServedeckError as error:
        note = f"The answers of run {server.run} could not be recorded: {error.problem.rstrip('.')}."
        return storing.with_note(result, note)
    return replace(result, answers_s=time.monotonic() - began)


async def _store(node: Node, result: BenchResult) -> BenchResult:
    if sum(level.requests for level in result.levels) > MOST_KEPT_TIMINGS:
        result = storing.with_note(
            result.without_timings(), "There are too many requests to store the timings of each."
        )
    what = f'bench "{result.workload.preset}"'
    if result.capacity:
        what = "a capacity search"
    elif result.levels[0].rate:
        what = "an open loop"
    where = f"run {result.run}" if result.run else node.name
    return await storing.store(node, result, f"ran {what} on {where}")


async def benchmark(
    fleet: Fleet,
    server: Server,
    workload: Workload,
    progress: Callable[[BenchProgress], None],
    answer_prompts: AnswerPrompts | None = None,
    seed: str | None = None,
    limits: LatencyLimits | None = None,
    search: SearchOptions | None = None,
) -> BenchResult:
    """Measure a server, or its deployment through the server that takes requests. Cancelling ends the load.

    A `search` for its capacity takes the place of the workload's own levels. With `answer_prompts`, a run that has no
    fingerprint gets one after the timed part. With a `seed`, the prompts are the same each time, and so would hit the
    prefix cache of a server that has had them before.
    """
    lead = await server_to_use(fleet, server)
    require_no_harmful_sleep(lead)
    servers = await deployment_of(fleet, [server])
    loader = Loader(fleet, servers, workload, search.limits if search else limits, progress, seed)
    async with marked_as_benchmark(fleet, servers):
        try:
            await loader.begin()
            result = await (search_capacity(loader, search) if search else _run_levels(loader))
        except UnreachableError:
            raise
        except ServedeckError as error:
            await _require_not_stopped(loader.node, lead)
            await _require_not_failed(loader.node, lead, error)
            raise
        if answer_prompts:
            result = await _with_answers_recorded(loader, answer_prompts, result)
    await _require_not_stopped(loader.node, lead)
    return await _store(loader.node, result)


def own_limits(fleet: Fleet, server: Server) -> LatencyLimits | None:
    """The [slo] in the server's profile file now, or else the limits that its keeper was given."""
    if server.name:
        with contextlib.suppress(InputError):
            return limits_of_file(fleet.profiles.load(server.record.path or server.name))
    return limits_of_slo(server.serving.limits) if server.serving and server.serving.limits else None
