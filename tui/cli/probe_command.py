"""`probe`."""

from dataclasses import replace
from pathlib import Path

import click

from servedeck.backends.measure import probe_pause
from servedeck.backends.measure.export import FORMATS, write_export
from servedeck.backends.measure.probe_plan import (
    BusyError,
    ProbeOptions,
    parse_size,
    plan_probe,
)
from servedeck.backends.measure.probe_run import run_probe
from servedeck.backends.measure.probe_server import probed_nodes
from servedeck.backends.measure.probe_variants import VARIANTS, parse_variant
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.probe_results import Backend
from servedeck.tui.cli.export_option import export_option_for
from servedeck.tui.cli.numbers import LONGEST_WAIT_S, FiniteRange
from servedeck.tui.cli.printing import emit, say, show
from servedeck.tui.cli.prompts import confirm
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import json_option, port_option, profile_option, yes_option
from servedeck.tui.render.plans import pause_lines, probe_plan_lines
from servedeck.tui.render.probe_lines import probe_lines


@click.command(short_help="Time an allreduce across GPUs.")
@click.argument("nodes", nargs=-1)
@port_option
@profile_option
@click.option("--python", metavar="PATH", help="The interpreter on the node.  [default: the server's]")
@click.option(
    "--backend",
    type=click.Choice(["nccl", "gloo"]),
    help="The torch.distributed backend.  [default: nccl, or gloo where there is no GPU]",
)
@click.option("--ranks", type=click.IntRange(1), help="Ranks on each node.  [default: the server's TP group, else all]")
@click.option("--sizes", metavar="14KiB,1MiB", help="Message sizes.  [default: the model's own sizes, then a sweep]")
@click.option("--variants", "built_in", is_flag=True, help="Also try the built-in NCCL settings.")
@click.option("--variant", "own", metavar="NAME=VALUE", multiple=True, help="Also try this setting.")
@click.option("--pairs", is_flag=True, help="Also probe every pair of GPUs.")
@click.option("--restart", is_flag=True, help="Stop the server on the GPUs, probe, and start it again.")
@click.option("--force", is_flag=True, help="Probe beside a running server, with sizes capped.")
@click.option(
    "--timeout",
    type=FiniteRange(1, LONGEST_WAIT_S),
    metavar="SECONDS",
    help="The time limit of each step.  [default: 120 to start, 30 a size]",
)
@yes_option
@export_option_for(FORMATS)
@json_option
@with_fleet
async def probe(
    fleet: Fleet,
    nodes: tuple[str, ...],
    port: int | None,
    profile: str | None,
    python: str | None,
    backend: Backend | None,
    ranks: int | None,
    sizes: str | None,
    built_in: bool,
    own: tuple[str, ...],
    pairs: bool,
    restart: bool,
    force: bool,
    timeout: float | None,
    yes: bool,
    export: Path | None,
    as_json: bool,
) -> int:
    """Time and verify a torch.distributed allreduce on NODES. Exits 1 on a wrong sum, a hang or a dead rank.

    \b
      servedeck probe box1 --variants
      servedeck probe box1 box2 --sizes 14KiB,1MiB
    """
    names = await probed_nodes(fleet, list(nodes), profile)
    variants = tuple(map(parse_variant, own))
    if built_in:
        variants = (*VARIANTS, *variants)
    options = ProbeOptions(
        port=port,
        profile=profile,
        python=python,
        backend=backend,
        ranks=ranks,
        sizes=tuple(map(parse_size, sizes.split(","))) if sizes else (),
        variants=variants,
        pairs=pairs,
        beside_server=force,
    )
    if timeout:
        options = replace(options, start_s=timeout, size_s=timeout)
    try:
        plan = await plan_probe(fleet, names, options)
    except BusyError:
        if not restart:
            raise
        pause = await probe_pause.plan_pause(fleet, names, options)
        show(lambda width: pause_lines(pause, width), err=True)
        await confirm("Stop it, probe, and start it again?", yes)
        result = await probe_pause.probe_in_pause(fleet, pause, say)
    else:
        show(lambda width: probe_plan_lines(plan, width), err=True)
        if plan.warnings:
            await confirm("Probe?", yes)
        result = await run_probe(plan, say)
    emit(as_json, encode(result), lambda width: probe_lines(result, width))
    write_export(export, result)
    if result.succeeded:
        return 0
    if as_json:
        say(f"servedeck: {result.error or result.interpretation.sentence}")
    return 1
