"""Benchmarking the server in view, and finding its capacity."""

import asyncio
from typing import TYPE_CHECKING

from servedeck.backends.measure.answer_prompts import built_in_prompts
from servedeck.backends.measure.bench import benchmark
from servedeck.backends.measure.capacity_search import search_within
from servedeck.backends.measure.other_traffic import OVERLOAD_WARNING, traffic_warning, watch_for_traffic
from servedeck.backends.measure.progress import BenchProgress
from servedeck.backends.measure.typed_workload import parse_rates, parse_streams
from servedeck.backends.measure.workload import DURATION_S, PRESETS, Workload, WorkloadOptions, make_workload
from servedeck.backends.nodes.server import Server
from servedeck.backends.serving.using import server_to_use
from servedeck.profiles.durations import parse_duration
from servedeck.profiles.errors import InputError, ServedeckError
from servedeck.profiles.values import counted
from servedeck.tui.actions.workloads import ask_limits, limits_in_use, workload_in_use, workload_text
from servedeck.tui.render.text import Line, wrapped

if TYPE_CHECKING:
    from servedeck.tui.app import Console


async def _may_load(app: "Console", server: Server, saturates: bool) -> bool:
    """Asks the operator first if the server has other traffic."""
    lead = app.session.lead_server or server
    if saturates:
        with app.working("looking for other traffic on", cancellable=True):
            warning = await watch_for_traffic(app.session.fleet, await server_to_use(app.session.fleet, server))
        effect = OVERLOAD_WARNING
    else:
        warning = traffic_warning(lead)
        effect = "A benchmark slows down its users, and their requests skew the results."
    question = "Benchmark a server that is in use?"
    return not warning or bool(await app.confirm(question, f"{warning} {effect}", {"y": "benchmark it"}))


async def run(app: "Console", chosen: Workload | None = None, finds_capacity: bool = False) -> None:
    session = app.session
    server = session.require_server()
    app.jobs.require_idle()
    bench = session.bench
    archive = await session.loaded_lead_archive()
    workload = chosen or workload_in_use(session)
    limits = limits_in_use(session)
    if finds_capacity and limits is None:
        limits = await ask_limits(app, may_be_empty=False)
        if limits is None:
            return
    if not await _may_load(app, server, saturates=finds_capacity or bool(workload.rates)):
        return

    def on_progress(progress: BenchProgress) -> None:
        bench.levels_so_far = progress.levels
        app.jobs.show_progress(progress)

    search = search_within(limits, workload) if limits and finds_capacity else None
    with app.working("finding the capacity of" if search else "benchmarking", cancellable=True):
        bench.levels_so_far = ()
        bench.unfinished_levels = ()
        try:
            bench.latest = await benchmark(
                session.fleet, server, workload, on_progress, built_in_prompts(), limits=limits, search=search
            )
        except (ServedeckError, asyncio.CancelledError):
            bench.unfinished_levels = bench.levels_so_far
            raise
        finally:
            bench.levels_so_far = None
    if not workload.rates:  # an open loop makes no row of the table
        bench.measures_with(workload)
        bench.run_to_highlight = bench.latest.run
    archive.mark_outdated()


async def choose_rates(app: "Console") -> None:
    app.session.require_server()
    app.jobs.require_idle()
    bench = app.session.bench
    current = workload_in_use(app.session)
    sent = workload_text(current)

    def at_rates(text: str) -> Workload:
        rates, has_duration, duration = text.partition("for")
        seconds = parse_duration(duration) if has_duration else DURATION_S
        if not seconds:
            raise InputError("Write the time with its unit, as in 2,4,8 for 60s.")
        return current.at_rates(parse_rates(rates), seconds)

    def advise(text: str, width: int) -> list[Line]:
        workload = at_rates(text)
        requests = counted(sum(map(workload.conversations_at_rate, workload.rates)) * workload.requests_each, "request")
        return wrapped(f"{requests} at random times, without waiting for answers: {sent}.", width, "dim")

    if typed := await app.ask_text("Requests a second", bench.rates_text, advise):
        bench.rates_text = typed
        await run(app, at_rates(typed))


async def choose_preset(app: "Console") -> None:
    app.session.require_server()
    app.jobs.require_idle()
    choices = {name: f"{name:<8} {preset.description}" for name, preset in PRESETS.items()}
    if preset := await app.choose("Benchmark", choices):
        await run(app, make_workload(WorkloadOptions(preset)))


async def choose_concurrency(app: "Console") -> None:
    app.session.require_server()
    app.jobs.require_idle()
    current = workload_in_use(app.session)

    def with_levels(text: str) -> Workload:
        if not (streams := parse_streams(text)):
            raise InputError("Give one or more numbers of streams, such as 1,8,32.")
        return current.at(streams)

    def advise(text: str, width: int) -> list[Line]:
        workload = with_levels(text)
        requests = counted(sum(map(workload.requests_at, workload.concurrency)), "request")
        warm_up = sum(workload.concurrency)
        return wrapped(f"{requests} of up to {workload.longest_answer} tokens, and {warm_up} to warm up.", width, "dim")

    if typed := await app.ask_text("Concurrency", ",".join(map(str, current.concurrency)), advise):
        await run(app, with_levels(typed))
