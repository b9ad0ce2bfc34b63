"""The options and steps that the measuring commands share."""

import contextlib
import re
import sys
from collections.abc import Callable
from pathlib import Path

import click

from servedeck.backends.measure.answer_prompts import AnswerPrompts, built_in_prompts, own_prompts
from servedeck.backends.measure.bench_figures import compare_to_baseline
from servedeck.backends.measure.export import write_export
from servedeck.backends.measure.other_traffic import OVERLOAD_WARNING, watch_for_traffic
from servedeck.backends.measure.progress import BenchProgress
from servedeck.backends.measure.vllm_export import vllm_json
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.operations.choosing import Selection, selected_server
from servedeck.backends.operations.exports import write_text_export
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.results import BenchResult
from servedeck.backends.runs.lookup import RunList, list_runs
from servedeck.backends.serving.using import server_to_use
from servedeck.profiles.errors import RefusedError
from servedeck.tui.cli.export_option import export_option_for
from servedeck.tui.cli.printing import SayIfNew, emit, say
from servedeck.tui.cli.prompts import confirm
from servedeck.tui.render.bench_lines import bench_lines

FIRST_ANSWER_S = 15

answer_prompts_option = click.option(
    "--answer-prompts",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Compare the answers to your own prompts, in place of the built-in ones.",
)


vllm_export_option = export_option_for(
    (".json", ".jsonl"), "--export-vllm", "Also write the JSON of `vllm bench serve`, one level a line."
)


def answer_prompts_from(path: Path | None) -> AnswerPrompts:
    return own_prompts(path) if path else built_in_prompts()


def narrator() -> Callable[[BenchProgress], None]:
    """Says each step once, without the count at its end that changes with every request."""
    say_if_new = SayIfNew()
    return lambda progress: say_if_new(re.sub(r", \d+/\d+$", "", progress.text))


async def server_to_measure(fleet: Fleet, selection: Selection) -> Server:
    """Waits a little for its state to be known: a server that was started by hand is first asked for an answer."""
    server = await selected_server(fleet, selection)

    def once_known(state: NodeState) -> Server | None:
        for current in state.servers:
            if current.id == server.id and current.state not in ("unknown", "starting"):
                return current
        return None

    node = fleet.node(server.node)
    with contextlib.suppress(TimeoutError):
        server = await node.until(once_known, FIRST_ANSWER_S)
    return await node.with_current_load(server)  # the poll also brings the limits that its keeper has


async def confirm_saturating(fleet: Fleet, server: Server, yes: bool) -> None:
    """Asks before overloading a server that has other traffic."""
    if yes:
        return
    warning = await watch_for_traffic(fleet, await server_to_use(fleet, server))
    if not warning:
        return
    warning += f" {OVERLOAD_WARNING}"
    if not sys.stdin.isatty():
        raise RefusedError(warning, "Add --yes to send it anyway.")
    say(warning)
    await confirm("Send it anyway?", yes)


async def report_benchmark(
    node: Node, result: BenchResult, as_json: bool, export: Path | None, export_vllm: Path | None
) -> None:
    past = RunList() if node.spec.url else await list_runs(node, 1)
    against_baseline = compare_to_baseline(result, past.benchmarks, past.baseline)
    document = {**encode(result.capacity or {}), **encode(result), "against_baseline": against_baseline}
    emit(as_json, document, lambda width: bench_lines(result, against_baseline, width))
    write_export(export, result, document)
    if export_vllm:
        write_text_export(export_vllm, vllm_json(result))
