"""Choosing a workload, and benchmarking the server in view."""

import re
from typing import TYPE_CHECKING

from servedeck.backends.measure.answer_prompts import built_in_prompts
from servedeck.backends.measure.bench import benchmark
from servedeck.backends.measure.progress import BenchProgress
from servedeck.backends.measure.workload import PRESETS, Workload, built_in_like, make_workload
from servedeck.backends.nodes.server import Server
from servedeck.profiles.errors import InputError
from servedeck.profiles.values import counted
from servedeck.tui.render.text import Line, wrapped
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.tui.app import Console


def workload_in_use(session: Session) -> Workload:
    """That of the table on screen where it can be made again, so that a new row lands in it."""
    chosen = session.bench.workload
    load = session.bench.shown_load or session.lead_archive.run_list.load
    if load is None:
        return chosen or make_workload()
    if chosen and chosen.summary().id == load.workload_id and load.concurrency in chosen.concurrency:
        return chosen
    return built_in_like(load.workload, load.concurrency) or chosen or make_workload()


def _traffic_warning(server: Server) -> str:
    """Of requests that are there now, or that ended in the last minute and were no benchmark's."""
    throughput = server.report.throughput
    present = (throughput.running or 0) + (throughput.queued or 0) if throughput else 0
    if present:
        return f"{server.label} has {counted(present, 'request')} at this moment."
    traffic = server.traffic
    if traffic and traffic.requests and not traffic.benchmark and traffic.basis != "since_launch":
        return f"{server.label} has served {counted(traffic.requests, 'request')} in the last minute."
    return ""


async def run(app: "Console", chosen: Workload | None = None) -> None:
    session = app.session
    server = session.require_server()
    bench = session.bench
    archive = session.lead_archive
    if not archive.is_loaded:
        await archive.read(server)
    workload = chosen or workload_in_use(session)
    if warning := _traffic_warning(session.lead_server or server):
        text = f"{warning} A benchmark slows its users, and they blur its figures."
        if not await app.confirm("Benchmark a server that is in use?", text, {"y": "benchmark it"}):
            return

    def on_progress(progress: BenchProgress) -> None:
        bench.levels_so_far = progress.levels
        app.jobs.progress(progress.text, progress.done, progress.total)

    with app.working("benchmarking", cancellable=True):
        bench.workload = workload
        bench.levels_so_far = ()
        try:
            bench.latest = await benchmark(session.fleet, server, workload, on_progress, built_in_prompts())
        finally:
            bench.levels_so_far = None
    bench.shown_load = None
    bench.run_to_highlight = bench.latest.run
    archive.outdate()


async def choose_preset(app: "Console") -> None:
    app.session.require_server()
    choices = {name: f"{name:<8} {preset.description}" for name, preset in PRESETS.items()}
    if preset := await app.choose("Benchmark", choices):
        await run(app, make_workload(preset))


async def choose_concurrency(app: "Console") -> None:
    app.session.require_server()
    current = workload_in_use(app.session)

    def with_levels(text: str) -> Workload:
        if not re.fullmatch(r"[ ,]*(\d{1,6}[ ,]*)+", text[:60]):
            raise InputError("Give one or more numbers of streams, such as 1,8,32.")
        return current.at(tuple(map(int, re.findall(r"\d+", text))))

    def advise(text: str, width: int) -> list[Line]:
        workload = with_levels(text)
        requests = counted(sum(map(workload.requests_at, workload.concurrency)), "request")
        warm_up = sum(workload.concurrency)
        return wrapped(f"{requests} of up to {workload.max_tokens} tokens, and {warm_up} to warm up.", width, "dim")

    if typed := await app.ask_text("Concurrency", ",".join(map(str, current.concurrency)), advise):
        await run(app, with_levels(typed))
