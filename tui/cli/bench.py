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
from servedeck.backends.measure.bench import BenchProgress, against, baseline_result, benchmark
from servedeck.backends.measure.comparison import Comparison, TakenOverError
from servedeck.backends.measure.workload import PRESETS, PROMPT_SETS, Workload, make_workload
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.deploy import require_sound
from servedeck.backends.operations.draft import Draft
from servedeck.backends.runs.history import History, read_history
from servedeck.profiles.edits import parse_edit
from servedeck.profiles.errors import InputError, InterruptError, RefusedError, ServedeckError
from servedeck.tui.cli import common
from servedeck.tui.cli.common import emit, say, show, with_fleet
from servedeck.tui.cli.exporting import export_option, write_export
from servedeck.tui.cli.numbers import FiniteRange
from servedeck.tui.views.bench import bench_lines, comparison_lines
from servedeck.tui.views.plans import schedule_lines

MOST_SWEEP_VALUES = 24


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
        return command(
            workload=make_workload(preset, tuple(map(int, words)), requests, max_tokens, prompts, ignore_eos), **options
        )

    return with_workload


def _narrator() -> Callable[[BenchProgress], None]:
    changing = common.Changing()
    return lambda progress: changing(re.sub(r", \d+/\d+$", "", progress.text))


@click.command(short_help="Benchmark a server with streaming requests.")
@click.argument("node", required=False)
@common.port_option
@common.profile_option
@click.option(
    "--fail-below", type=FiniteRange(0), metavar="TOK_S", help="Exit 1 if the last level's total tok/s is lower."
)
@export_option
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
    server = await common.chosen_server(fleet, node, port, profile)
    source = fleet.node(server.node)
    with contextlib.suppress(TimeoutError):  # a server that was started by hand is first asked for one answer
        server = await source.until(
            lambda state: next(
                (s for s in state.servers if s.id == server.id and s.state not in ("unknown", "starting")), None
            ),
            15,
        )
    result = await benchmark(fleet, server, workload, _narrator())
    past = History() if source.spec.url else await read_history(source, 1)
    result["against_baseline"] = against(result, baseline_result(past.benchmarks, past.baseline, result))
    emit(as_json, result, lambda width: bench_lines(result, result["against_baseline"], width))
    write_export(export, result)
    too_slow = fail_below is not None and (result["levels"][-1]["total_tok_s"] or 0) < fail_below
    if too_slow:
        say(f"servedeck: total tok/s is below {fail_below:g}.")
    return int(too_slow or any(level["errors"] for level in result["levels"]))


def _sweep_sides(base: Draft, sweep: str) -> list[Draft]:
    name, _, values = sweep.partition("=")
    if not 1 < len(values.split(",")) <= MOST_SWEEP_VALUES:
        raise InputError(f"--sweep takes 2 to {MOST_SWEEP_VALUES} values.", "Write it as FLAG=1,2,4.")
    sides = [base.copy() for _ in values.split(",")]
    for side, value in zip(sides, values.split(","), strict=True):
        side.stage([parse_edit(f"{name}={value}")])
    return sides


async def _compare(comparison: Comparison) -> dict[str, Any]:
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
    type=click.Choice(list(comparing.METRICS)),
    help="[default: decode_tok_s for one stream, else total_tok_s]",
)
@common.on_option
@click.option("--replace", "may_replace", is_flag=True, help="Stop another engine server that is on the port.")
@click.option("--no-rollback", is_flag=True, help="If it ends badly or is interrupted, leave the server as it is.")
@common.force_option
@common.yes_option
@export_option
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
    metric: str | None,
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
    planned = await comparing.schedule(
        fleet, comparing.Experiment([a, *(_sweep_sides(b, sweep) if sweep else [b])], workload, launches, metric)
    )
    if no_rollback:
        planned = planned.without_rollback()
    show(lambda width: schedule_lines(planned, width), err=True)
    strangers = [server for plan in planned.plans for server in plan.strangers if server.name not in (a.name, b.name)]
    if strangers and yes and not may_replace:
        raise RefusedError(f"{strangers[0].label} is on that port and is neither side's.", "Add --replace to stop it.")
    for plan in planned.plans:
        require_sound(plan, force)
    await common.confirm("Compare?", yes)
    result = await _compare(Comparison(fleet, planned, _narrator(), force))
    emit(as_json, result, lambda width: comparison_lines(result, width))
    write_export(export, result)
    return int(result["verdict"] == "invalid")
