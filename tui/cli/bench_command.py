"""`bench`."""

from pathlib import Path

import click

from servedeck.backends.measure.answer_prompts import built_in_prompts
from servedeck.backends.measure.attainment import with_other_limits
from servedeck.backends.measure.bench import benchmark, own_limits
from servedeck.backends.measure.export import FORMATS
from servedeck.backends.measure.storing import newest_benchmark
from servedeck.backends.measure.typed_workload import parse_rates
from servedeck.backends.measure.workload import DURATION_S, WorkloadOptions
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.choosing import Selection
from servedeck.backends.protocol.results import BenchResult
from servedeck.backends.runs.lookup import server_of
from servedeck.profiles.errors import InputError
from servedeck.tui.cli.export_option import export_option_for
from servedeck.tui.cli.measuring import (
    confirm_saturating,
    narrator,
    report_benchmark,
    server_to_measure,
    vllm_export_option,
)
from servedeck.tui.cli.numbers import FiniteRange
from servedeck.tui.cli.printing import say
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import json_option, node_argument, port_option, profile_option
from servedeck.tui.cli.workload_options import (
    OWN_LIMITS,
    AskedWorkload,
    chosen_limits,
    seconds_of,
    slo_option,
    target_option,
    workload_options,
)


async def _last_benchmark(fleet: Fleet, server: Server, slo: str | None, target: float | None) -> BenchResult:
    result = await newest_benchmark(fleet.node(server.node), server_of(server))
    if result is None:
        raise InputError(f"No benchmark of {server.label} is stored.", "Run one first.")
    if not (slo or target):
        return result
    own = own_limits(fleet, server)
    return with_other_limits(result, chosen_limits(slo, target, own if slo == OWN_LIMITS else result.slo or own))


def _require_consistent(asked: AskedWorkload, rates: tuple[float, ...], duration: float | None, last: bool) -> None:
    options = asked.options
    if last and (rates or duration or asked.like_run or options != WorkloadOptions()):
        raise InputError("--last sends nothing, so it takes no options about the workload.")
    if rates and options.concurrency:
        raise InputError("--rate sends without waiting for answers, so it takes no --concurrency.", "Keep one of them.")
    if duration and options.requests:
        raise InputError("--duration and --requests both say how long a level is.", "Keep one of them.")
    if duration and not (rates or (asked.like_run and not asked.has_own_streams)):
        raise InputError("--duration is the length of an open loop.", "Give --rate too, or use --requests.")


@click.command(short_help="Benchmark a server with streaming requests.")
@node_argument
@port_option
@profile_option
@click.option(
    "--rate", metavar="2,8", help="Requests a second, at random times (an open loop); each rate is one level."
)
@click.option(
    "--duration", metavar="DURATION", callback=seconds_of, help=f"How long each rate runs.  [default: {DURATION_S}s]"
)
@slo_option("Reports how many requests meet them.  [default: the profile's [slo]]")
@target_option
@click.option("--last", is_flag=True, help="Send nothing: show the server's last benchmark, under --slo if given.")
@click.option(
    "--fail-below", type=FiniteRange(0), metavar="TOK_S", help="Exit 1 if the last level's total tok/s is lower."
)
@click.option(
    "--answers", "records_answers", is_flag=True, help="Afterwards record the server's answers, for comparing."
)
@click.option("--yes", "-y", is_flag=True, help="Send an open loop although the server has other traffic.")
@export_option_for(FORMATS)
@vllm_export_option
@json_option
@workload_options()
@with_fleet
async def bench(
    fleet: Fleet,
    node: str | None,
    port: int | None,
    profile: str | None,
    asked: AskedWorkload,
    rate: str | None,
    duration: float | None,
    slo: str | None,
    target: float | None,
    last: bool,
    fail_below: float | None,
    records_answers: bool,
    yes: bool,
    export: Path | None,
    export_vllm: Path | None,
    as_json: bool,
) -> int:
    """Benchmark the server on NODE, timed on the node. Exits 1 if any request failed.

    \b
      servedeck bench box1 --concurrency 1,8,32
      servedeck bench box1 --rate 2,4,8 --duration 60s --slo ttft=500ms,tpot=40ms
      servedeck bench http://10.0.0.5:8000 --preset agents --export agents.csv
    """
    rates = () if rate is None else parse_rates(rate)
    _require_consistent(asked, rates, duration, last)
    server = await server_to_measure(fleet, Selection(node, port, profile))
    source = fleet.node(server.node)
    if last:
        result = await _last_benchmark(fleet, server, slo, target)
    else:
        limits = chosen_limits(slo, target, own_limits(fleet, server))
        workload, traffic = await asked.for_server(fleet, server)
        if traffic and not (rates or asked.has_own_streams):
            rates = (traffic.rate,)
        if rates:
            workload = workload.at_rates(rates, duration or DURATION_S)
            await confirm_saturating(fleet, server, yes)
        answer_prompts = built_in_prompts() if records_answers else None
        result = await benchmark(fleet, server, workload, narrator(), answer_prompts, limits=limits)
    await report_benchmark(source, result, as_json, export, export_vllm)
    if fail_below is not None and (result.levels[-1].total_tok_s or 0) < fail_below:
        say(f"servedeck: total tok/s is below {fail_below:g}.")
        return 1
    return 1 if any(level.errors for level in result.levels) and not last else 0
