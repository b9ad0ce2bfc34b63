"""`bench`, and the options that `ab` shares with it."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from servedeck.backends.measure.answer_prompts import AnswerPrompts, built_in_prompts, own_prompts
from servedeck.backends.measure.bench import benchmark
from servedeck.backends.measure.bench_figures import compare_to_baseline
from servedeck.backends.measure.export import FORMATS, write_export
from servedeck.backends.measure.progress import BenchProgress
from servedeck.backends.measure.workload import PRESETS, PROMPT_SETS, Workload, make_workload
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.operations.choosing import Selection, selected_server
from servedeck.backends.protocol.codec import encode
from servedeck.backends.runs.history import RunList, list_runs
from servedeck.profiles.errors import InputError
from servedeck.tui.cli import common
from servedeck.tui.cli.common import emit, say, with_fleet
from servedeck.tui.cli.export_option import export_option_for
from servedeck.tui.cli.numbers import FiniteRange
from servedeck.tui.render.bench_lines import bench_lines

FIRST_ANSWER_S = 15

answer_prompts_option = click.option(
    "--answer-prompts",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Compare the answers to your own prompts, in place of the built-in ones.",
)


def answer_prompts_from(path: Path | None) -> AnswerPrompts:
    return own_prompts(path) if path else built_in_prompts()


def workload_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The benchmark's options, which reach the command as one `workload`."""

    @click.option("--preset", type=click.Choice(list(PRESETS)), default="quick", show_default=True)
    @click.option("--concurrency", metavar="1,8", default="", help="Streams at once; a level for each.")
    @click.option("--requests", type=click.IntRange(1), help="Requests for each level.  [default: 4 a stream]")
    @click.option("--max-tokens", type=click.IntRange(1), help="The longest answer.")
    @click.option("--prompts", metavar="SET|FILE", help=f"{', '.join(PROMPT_SETS)}, or a text, JSON or CSV file.")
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


def narrator() -> Callable[[BenchProgress], None]:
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
@click.option("--answers", "records_answers", is_flag=True, help="Afterwards record its answers, as a trial does.")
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
    records_answers: bool,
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
    result = await benchmark(fleet, server, workload, narrator(), built_in_prompts() if records_answers else None)
    past = RunList() if source.spec.url else await list_runs(source, 1)
    against_baseline = compare_to_baseline(result, past.benchmarks, past.baseline)
    document = {**encode(result), "against_baseline": against_baseline}
    emit(as_json, document, lambda width: bench_lines(result, against_baseline, width))
    write_export(export, result, document)
    if fail_below is not None and (result.levels[-1].total_tok_s or 0) < fail_below:
        say(f"servedeck: total tok/s is below {fail_below:g}.")
        return 1
    return 1 if any(level.errors for level in result.levels) else 0
