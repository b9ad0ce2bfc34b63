"""`capacity`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from servedeck.backends.measure.attainment import EXAMPLE, attainment_text
from servedeck.backends.measure.bench import benchmark, own_limits
from servedeck.backends.measure.capacity_search import search_within
from servedeck.backends.measure.export import FORMATS
from servedeck.backends.measure.progress import BenchProgress
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.choosing import Selection
from servedeck.profiles.errors import InputError
from servedeck.tui.cli.export_option import export_option_for
from servedeck.tui.cli.measuring import (
    confirm_saturating,
    narrator,
    report_benchmark,
    server_to_measure,
    vllm_export_option,
)
from servedeck.tui.cli.printing import SayIfNew
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import json_option, node_argument, port_option, profile_option, yes_option
from servedeck.tui.cli.workload_options import AskedWorkload, chosen_limits, slo_option, target_option, workload_options
from servedeck.tui.render.text import figure


def _narrator() -> Callable[[BenchProgress], None]:
    """A search takes minutes, so each level's outcome is told as it comes."""
    narrate = narrator()
    outcomes = SayIfNew()

    def on_progress(progress: BenchProgress) -> None:
        for level in progress.levels:
            met = f"{attainment_text(level)} of {level.requests} met the limits"
            outcomes(f"  {level.label}: {figure(level.total_tok_s)} tok/s, {met}", key=level.label)
        narrate(progress)

    return on_progress


@click.command(short_help="Find the highest load that a server takes within latency limits.")
@node_argument
@port_option
@profile_option
@slo_option("[default: the profile's [slo]]")
@target_option
@click.option("--no-rate", is_flag=True, help="Find only the streams, and not the rate of random arrivals.")
@yes_option
@export_option_for(FORMATS)
@vllm_export_option
@json_option
@workload_options("The most streams to try.", "Requests for each level.  [default: enough for a confidence interval]")
@with_fleet
async def capacity(
    fleet: Fleet,
    node: str | None,
    port: int | None,
    profile: str | None,
    slo: str | None,
    target: float | None,
    no_rate: bool,
    yes: bool,
    asked: AskedWorkload,
    export: Path | None,
    export_vllm: Path | None,
    as_json: bool,
) -> int:
    """Find the most streams at which the server on NODE meets the limits, and then the rate of random arrivals.
    Nothing is restarted, but the server is overloaded on the way. Exits 1 if even one stream misses them.

    \b
      servedeck capacity box1 --slo ttft=500ms --input-tokens 2000 --output-tokens 300 --spread 30
      servedeck capacity --profile big --like-run this
    """
    server = await server_to_measure(fleet, Selection(node, port, profile))
    limits = chosen_limits(slo, target, own_limits(fleet, server))
    if limits is None:
        raise InputError("Capacity needs limits, and this server has no [slo].", f"Give --slo with any of {EXAMPLE}.")
    workload, _ = await asked.for_server(fleet, server)
    await confirm_saturating(fleet, server, yes)
    search = replace(search_within(limits, workload, asked.options.concurrency), finds_rate=not no_rate)
    result = await benchmark(fleet, server, workload, _narrator(), search=search)
    await report_benchmark(fleet.node(server.node), result, as_json, export, export_vllm)
    return 0 if result.level_at_capacity else 1
