"""Searches a running server for the highest load that it serves within limits."""

import math
from dataclasses import replace

from servedeck.backends.measure import arrivals
from servedeck.backends.measure.attainment import attainment_text
from servedeck.backends.measure.capacity_search import PLATEAU_FACTOR, CapacitySearch, SearchOptions, Step, mean_seconds
from servedeck.backends.measure.loader import LevelPlan, Loader
from servedeck.backends.measure.workload import Workload
from servedeck.backends.protocol.results import BenchResult, Capacity, Level
from servedeck.backends.protocol.timings import LIMIT_NAMES, LatencyLimits, time_text
from servedeck.profiles.errors import ServedeckError, UnreachableError
from servedeck.profiles.values import counted


def level_plan_for(step: Step, workload: Workload, request_s: float) -> LevelPlan:
    """Turns a step, which counts requests, into a level of conversations with their start times."""
    each = workload.requests_each
    conversations = math.ceil(step.requests / each) + 2 * step.edge
    plan = LevelPlan(conversations, (), step.rate, step.edge)
    if step.streams:
        return replace(plan, starts_s=arrivals.spread_over(request_s * each, step.streams, workload.seed))
    assert step.rate and step.queue
    queue = replace(step.queue, seconds_each=step.queue.seconds_each * each)
    starts_s = arrivals.typical_poisson(step.rate / each, conversations, workload.seed, queue, plan.measured)
    return replace(plan, starts_s=starts_s)


def _request_s(measured: tuple[Level, ...], alone: Level, step: Step) -> float:
    """A request's expected duration, from the nearest level with no more streams.

    The streams' starts are spread over this time, so that all have started when the first request ends.
    """
    lighter = [level for level in measured if level.concurrency and level.concurrency <= (step.streams or 0)]
    return mean_seconds([alone, *lighter][-1])


async def search_capacity(loader: Loader, options: SearchOptions) -> BenchResult:
    search = CapacitySearch(options)
    warm_up = await loader.warm_up(1)
    if warm_up.errors:
        raise ServedeckError(f"The first request failed: {next(iter(warm_up.error_messages))}")
    alone = await loader.time_one_conversation()
    while step := search.next_step():
        plan = level_plan_for(step, loader.workload, _request_s(search.levels, alone, step))
        try:
            search.record(step, await loader.measure(plan))
        except UnreachableError:
            raise
        except ServedeckError as error:
            so_far = search.answer().concurrency
            known = f" It had met the limits at {counted(so_far, 'stream')}." if so_far else ""
            raise ServedeckError(f"The server stopped answering under load: {error.problem}{known}") from None
        loader.levels = search.levels
        if loader.has_stalled:
            raise ServedeckError(f"Every request stalled at {plan}, so the search was ended.")
    return replace(loader.result(), capacity=search.answer())


def _limit_text(capacity: Capacity, limits: LatencyLimits) -> str:
    assert capacity.limited_by
    if capacity.limited_by == "errors":
        return "too many requests fail"
    return f"the {LIMIT_NAMES[capacity.limited_by]} too often takes over {time_text(limits.given[capacity.limited_by])}"


def _limiting_factor(levels: tuple[Level, ...], capacity: Capacity, limits: LatencyLimits) -> str:
    if capacity.fails_at and capacity.limited_by:
        return f"At {counted(capacity.fails_at, 'stream')}, {_limit_text(capacity, limits)}."
    enough_tok_s = (capacity.total_tok_s or 0) / PLATEAU_FACTOR
    fewest = next((level for level in levels if level.concurrency and (level.total_tok_s or 0) >= enough_tok_s), None)
    if fewest and fewest.concurrency != capacity.concurrency:
        return f"No limit was reached, but {fewest.label} gave as many tok/s: further ones only wait in its queue."
    return "No limit was reached, so it may take more streams than were tried."


def _met_text(level: Level) -> str:
    low, high = level.attainment_interval_pct or (0, 100)
    met = f"{attainment_text(level)} of {level.requests} requests met the limits"
    return f"{met} (95% interval {low:.1f} to {high:.1f})"


def capacity_sentences(result: BenchResult) -> list[str]:
    """A search's result in words, the capacity first. Empty for an ordinary benchmark."""
    capacity = result.capacity
    if capacity is None or result.slo is None:
        return []
    limiting_factor = _limiting_factor(result.levels, capacity, result.slo)
    best = result.level_at_capacity
    if capacity.concurrency is None:
        return [
            "The search was given up, since this launch was clearly slower than the one it was tried against.",
            limiting_factor,
        ]
    if best is None:
        return ["It misses the limits even with one stream.", limiting_factor]
    sentences = [f"It serves {best.label} at {best.total_tok_s or 0:,.0f} tok/s: {_met_text(best)}."]
    open_levels = [level for level in result.levels if level.rate]
    if confirmed := next((level for level in open_levels if level.rate == capacity.rate), None):
        speed = f"{confirmed.total_tok_s or 0:,.0f} tok/s"
        sentences.append(f"With random arrivals it serves {confirmed.label} at {speed}: {_met_text(confirmed)}.")
    elif open_levels:
        sentences.append(f"No rate of random arrivals was confirmed, down to {open_levels[0].label}.")
    return [*sentences, limiting_factor]
