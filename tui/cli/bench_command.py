"""`bench` and `ab`."""

import asyncio
import contextlib
import functools
import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from servedeck.backends.measure import ab as comparing
from servedeck.backends.measure.bench import BenchProgress, benchmark
from servedeck.backends.measure.bench_figures import compare_to_baseline
from servedeck.backends.measure.comparison import Comparison, TakenOverError
from servedeck.backends.measure.export import FORMATS, write_export
from servedeck.backends.measure.workload import PRESETS, PROMPT_SETS, Workload, make_workload
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.operations.choosing import Selection, selected_server
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.execution import require_no_errors
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.results import AbResult, Metric
from servedeck.backends.runs.history import RunList, list_runs
from servedeck.profiles.edits import parse_edit
from servedeck.profiles.errors import InputError, InterruptError, RefusedError, ServedeckError
from servedeck.tui.cli import common
from servedeck.tui.cli.common import emit, say, show, with_fleet
from servedeck.tui.cli.export_option import export_option_for
from servedeck.tui.cli.numbers import FiniteRange
from servedeck.tui.render.bench_lines import bench_lines, comparison_lines
from servedeck.tui.render.plans import schedule_lines

MOST_SWEEP_VALUES = 24
FIRST_ANSWER_S = 15


def workload_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The benchmark's options, which reach the command as one `workload`."""

    @click.option("--preset", type=click.Choice(list(PRESETS)), default="quick", show_default=True)
    @click.option("--concurrency", metavar="1,8", default="", help="Streams at once; a level for each.")
    @click.option("--requests", type=click.IntRange(1), help="Requests for each level.  [default: 4 a stream]")
    @click.option("--max-tokens", type=click.IntRange(1), help="The longest answer.")
    @click.option("--prompts", metavar="SET|FILE", help=f"{', '.join(PROMPT_SETS)}, or a JSONL or text file.")
    @click.option("--ignore-eos", is_flag=True, help="Always generate --max-tokens. Loops are then not suspect.")
    @functools.wraps(command)
    def with_workload(
        preset: str,
        concurrency: str,
        requests: int | None,
        max_tokens: int | None,
        prompts: str | None,
        ignore_eos: bool,
        **options: Any,
    ) -> Any:
        words = concurrency.replace(",", " ").split()
        if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
            raise InputError(f"--concurrency {concurrency}: not numbers.", "Write it as 1,8,32.")
        workload = make_workload(preset, tuple(map(int, words)), requests, max_tokens, prompts, ignore_eos)
        return command(workload=workload, **options)

    return with_workload


def _narrator() -> Callable[[BenchProgress], None]:
    changing = common.ChangingLine()
    return lambda progress: changing(re.sub(r", \d+/\d+$", "", progress.text))


async def _after_first_answer(node: Node, server: Server) -> Server:
    """A server that was started by hand is first asked for one answer."""

    def once_known(state: NodeState) -> Server | None:
        for current in state.servers:
            if current.id == server.id and current.state not in ("unknown", "starting"):
                return current
        return None

    try:
        return await node.until(once_known, FIRST_ANSWER_S)
    except TimeoutError:
        return server


@click.command(short_help="Benchmark a server with streaming requests.")
@click.argument("node", required=False)
@common.port_option
@common.profile_option
@click.option(
    "--fail-below", type=FiniteRange(0), metavar="TOK_S", help="Exit 1 if the last level's total tok/s is lower."
)
@export_option_for(FORMATS)
@common.json_option
@workload_options
@with_fleet
async def bench(
    fleet: Fleet,
    node: str | None,
    port: int | None,
    profile: str | None,
    workload: Workload,
    fail_below: float | None,
    export: Path | None,
    as_json: bool,
) -> int:
    """Benchmark the server on NODE, timed on the node. Exits 1 if any request failed.

    \b
      servedeck bench box1 --concurrency 1,8,32
      servedeck bench http://10.0.0.5:8000 --preset agents --export agents.csv
    """
    server = await selected_server(fleet, Selection(node, port, profile))
    source = fleet.node(server.node)
    server = await _after_first_answer(source, server)
    result = await benchmark(fleet, server, workload, _narrator())
    past = RunList() if source.spec.url else await list_runs(source, 1)
    against_baseline = compare_to_baseline(result, past.benchmarks, past.baseline)
    document = {**encode(result), "against_baseline": against_baseline}
    emit(as_json, document, lambda width: bench_lines(result, against_baseline, width))
    write_export(export, result, document)
    if fail_below is not None and (result.levels[-1].total_tok_s or 0) < fail_below:
        say(f"servedeck: total tok/s is below {fail_below:g}.")
        return 1
    return 1 if any(level.errors for level in result.levels) else 0


def _sweep_sides(base: Draft, sweep: str) -> list[Draft]:
    name, _, listed = sweep.partition("=")
    values = listed.split(",")
    if not 1 < len(values) <= MOST_SWEEP_VALUES:
        raise InputError(f"--sweep takes 2 to {MOST_SWEEP_VALUES} values.", "Write it as FLAG=1,2,4.")
    sides = []
    for value in values:
        side = base.copy()
        side.stage([parse_edit(f"{name}={value}")])
        sides.append(side)
    return sides


async def _compare(comparison: Comparison) -> AbResult:
    """Ctrl-C, TERM and a closed terminal all end it in order. A second Ctrl-C only stops the waiting."""
    common.cancel_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    try:
        return await comparison.run()
    except TakenOverError:
        raise
    except (ServedeckError, asyncio.CancelledError) as error:
        with contextlib.suppress(ServedeckError, asyncio.CancelledError):
            await asyncio.create_task(comparison.follow_rollback())
        say(comparison.closing_words)
        if isinstance(error, asyncio.CancelledError):
            raise InterruptError("Interrupted.", "Run the same comparison again to resume it.") from None
        raise


@click.command(short_help="Compare two set-ups over several launches each.")
@common.profile_argument()
@common.profile_argument("profile_b", required=False)
@click.option("--a", "edits_a", metavar="EDIT", multiple=True, help="An edit for side A.")
@click.option(
    "--b", "edits_b", metavar="EDIT", multiple=True, help="An edit for side B. With none, it measures launch noise."
)
@click.option("--sweep", metavar="FLAG=1,2,4", help="One launch for each value; the best is then compared with A.")
@click.option("--launches", type=click.IntRange(1, 100), default=4, show_default=True, help="Launches a side.")
@click.option(
    "--metric",
    type=click.Choice(list(comparing.HIGHER_IS_BETTER)),
    help="[default: decode_tok_s for one stream, else total_tok_s]",
)
@common.on_option
@click.option("--replace", "may_replace", is_flag=True, help="Stop another engine server that is on the port.")
@click.option("--no-rollback", is_flag=True, help="If it ends badly or is interrupted, leave the server as it is.")
@common.force_option
@common.yes_option
@export_option_for(FORMATS)
@common.json_option
@workload_options
@with_fleet
async def ab(
    fleet: Fleet,
    profile: str,
    profile_b: str | None,
    edits_a: tuple[str, ...],
    edits_b: tuple[str, ...],
    sweep: str | None,
    launches: int,
    metric: Metric | None,
    on: str | None,
    may_replace: bool,
    no_rollback: bool,
    force: bool,
    yes: bool,
    workload: Workload,
    export: Path | None,
    as_json: bool,
) -> int:
    """Compare B with A in the order ABBA, restarting for every launch. An interrupted comparison resumes.

    \b
      servedeck ab big --b cuda-graph-max-bs-decode=128
      servedeck ab on-sglang on-vllm --concurrency 16
    """
    a = Draft.of_file(fleet.profiles.load(profile), on, list(edits_a))
    b = Draft.of_file(fleet.profiles.load(profile_b or profile), on, list(edits_b))
    challengers = _sweep_sides(b, sweep) if sweep else [b]
    planned = await comparing.schedule(fleet, comparing.Experiment([a, *challengers], workload, launches, metric))
    if no_rollback:
        planned = planned.without_rollback()
    show(lambda width: schedule_lines(planned, width), err=True)
    others = [server for plan in planned.plans for server in plan.other_servers if server.name not in (a.name, b.name)]
    if others and yes and not may_replace:
        raise RefusedError(f"{others[0].label} is on that port and is neither side's.", "Add --replace to stop it.")
    for plan in planned.plans:
        require_no_errors(plan, force)
    await common.confirm("Compare?", yes)
    result = await _compare(Comparison(fleet, planned, _narrator(), force))
    emit(as_json, encode(result), lambda width: comparison_lines(result, width))
    write_export(export, result)
    return 1 if result.verdict == "invalid" else 0
