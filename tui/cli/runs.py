"""`runs`, `diff` and `prune`."""

import click

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.choosing import one_node
from servedeck.backends.operations.command_line import command_of_run
from servedeck.backends.protocol.operations.runs import CapLog, DiskUse, Prune, SetNote
from servedeck.backends.protocol.results import BenchResult
from servedeck.backends.runs import lookup
from servedeck.backends.runs.diff import diff_named
from servedeck.backends.runs.speeds import Load
from servedeck.profiles.text import json_text
from servedeck.profiles.values import counted
from servedeck.tui.cli.printing import emit, say
from servedeck.tui.cli.prompts import confirm
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import json_option, node_argument, yes_option
from servedeck.tui.render.diff import diff_lines
from servedeck.tui.render.runs import runs_table, speed_caption
from servedeck.tui.render.text import Line, dim, line, size_text, wrapped


def _benchmark_keys(result: BenchResult | None) -> dict[str, object]:
    if result is None:
        return {"bench_tok_s": None, "bench_workload": None}
    level = result.levels[0]
    load = Load.of(result.workload, level.concurrency, result.hardware)
    return {"bench_tok_s": level.decode_tok_s, "bench_workload": str(load)}


@click.command(short_help="List a node's launches.")
@node_argument
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True, help="How many, newest first.")
@click.option("--baseline", type=click.IntRange(1), metavar="RUN", help="Mark a run as the baseline.")
@click.option("--note", type=(int, str), metavar="RUN TEXT", help="Put a note on a run.")
@click.option(
    "--cap-log",
    type=(int, click.IntRange(1)),
    metavar="RUN MIB",
    help="Cut a run's log down to its launch and its latest MIB.",
)
@click.option(
    "--command", "command_of", type=click.IntRange(1), metavar="RUN", help="Print a command that launches a run."
)
@json_option
@with_fleet
async def runs(
    fleet: Fleet,
    node: str | None,
    limit: int,
    baseline: int | None,
    note: tuple[int, str] | None,
    cap_log: tuple[int, int] | None,
    command_of: int | None,
    as_json: bool,
) -> None:
    """List the launches on NODE with their outcome, their speed and what changed.

    \b
      servedeck runs box1 --baseline 41 --note 41 "before the upgrade"
    """
    source = await one_node(fleet, node)
    if baseline:
        await lookup.set_baseline(source, baseline)
    if note:
        await source.ask(SetNote(*note))
    if cap_log:
        run, mib = cap_log
        await source.ask(CapLog(run, mib << 20))
    if command_of:
        command = command_of_run(await lookup.open_run(source, command_of))
        click.echo(json_text({"node": source.name, "run": command_of, "command": command}) if as_json else command)
        return
    past = await lookup.list_runs(source, limit)
    used = await source.ask(DiskUse())
    notes = await lookup.skipped_files(source)
    documents = [
        {**run.document(), **_benchmark_keys(past.last_benchmark(run.number)), "baseline": run.number == past.baseline}
        for run in past.runs
    ]

    def draw(width: int) -> list[Line]:
        rows = runs_table(past, width, source.state.utc_offset) if past.runs else []
        rows += wrapped(speed_caption(past), width, "dim")
        rows += [row for note in notes for row in wrapped(note, width, "warn")]
        return [*rows, [dim(f" {counted(past.total, 'run')}, {size_text(used)} in {source.hello.state_dir}")]]

    emit(as_json, {"runs": documents, "total": past.total, "disk_bytes": used, "notes": notes}, draw)


@click.command(short_help="Say what differs between two launches.")
@click.argument("a")
@click.argument("b")
@json_option
@with_fleet
async def diff(fleet: Fleet, a: str, b: str, as_json: bool) -> None:
    """Compare A with B. Each is a run (41, box1/41), a node, a node's server (box1:30000) or a log file.

    \b
      servedeck diff box1/41 box1/42
      servedeck diff yesterday.log box1
    """
    found = await diff_named(fleet, a, b)
    emit(as_json, found.document(), lambda width: diff_lines(found, width))


@click.command(short_help="Remove old run records.")
@node_argument
@click.option("--keep", type=click.IntRange(0), default=20, show_default=True, help="How many of the newest runs stay.")
@yes_option
@json_option
@with_fleet
async def prune(fleet: Fleet, node: str | None, keep: int, yes: bool, as_json: bool) -> None:
    """Remove old runs and their logs. These stay: listed servers, the baseline, runs with a note, and each profile's
    last good run and the runs that hold its secrets.

    \b
      servedeck prune box1 --keep 50
    """
    source = await one_node(fleet, node)
    old = await source.ask(Prune(keep))
    if old:
        say(f"{counted(len(old), 'run')} on {source.name} would go, from {min(old)} to {max(old)}.")
        await confirm("Remove them?", yes)
        old = await source.ask(Prune(keep, confirmed=old))
    emit(as_json, {"removed": old}, lambda width: [line(f"Removed {counted(len(old), 'run')}.")])
