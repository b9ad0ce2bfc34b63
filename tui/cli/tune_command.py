"""`tune`."""

import shlex
from pathlib import Path

import click

from servedeck.backends.measure.attainment import limits_of_file
from servedeck.backends.measure.capacity_search import search_within
from servedeck.backends.measure.experiment import CONFIRMING_LAUNCHES, Experiment
from servedeck.backends.measure.export import FORMATS, write_export
from servedeck.backends.measure.tune_plan import USUAL_STREAMS, NothingToTry, plan_tuning
from servedeck.backends.measure.tune_runner import TuneRunner
from servedeck.backends.measure.tuner import FEWEST_CONFIRMING
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.draft import Draft
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.results import AbResult
from servedeck.tui.cli.comparing import confirm_schedule, run_to_the_end, trial_options
from servedeck.tui.cli.export_option import export_option_for
from servedeck.tui.cli.measuring import answer_prompts_from, narrator
from servedeck.tui.cli.printing import emit, say
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import json_option, profile_argument, yes_option
from servedeck.tui.cli.workload_options import (
    AskedWorkload,
    chosen_limits,
    seconds_of,
    slo_option,
    target_option,
    workload_options,
)
from servedeck.tui.render.comparisons import comparison_lines
from servedeck.tui.render.schedules import nothing_to_try_lines


def _how_to_keep(result: AbResult, profile: str) -> str:
    run = next(launch.run for launch in reversed(result.launches) if launch.side == 1)
    words = ["servedeck", "experiments", result.node, "--profile", profile, "--keep", str(run)]
    return f"The profile is unchanged. To write the winner to it: {shlex.join(words)}"


@click.command(short_help="Try set-ups that servedeck chooses, and confirm the best.")
@profile_argument()
@slo_option("Compares throughput at capacity.  [default: the profile's [slo]]")
@target_option
@click.option("--budget", metavar="DURATION", callback=seconds_of, help="The most time to take, as in 90m.")
@click.option(
    "--launches",
    type=click.IntRange(FEWEST_CONFIRMING, 100),
    default=CONFIRMING_LAUNCHES,
    show_default=True,
    help="Confirming launches of the best set-up, and of the profile.",
)
@trial_options
@yes_option
@export_option_for(FORMATS)
@json_option
@workload_options(f"The streams to tune for; with limits, the most to try.  [default: {USUAL_STREAMS} with no limits]")
@with_fleet
async def tune(
    fleet: Fleet,
    profile: str,
    slo: str | None,
    target: float | None,
    budget: float | None,
    launches: int,
    no_answers: bool,
    allow_changed_answers: bool,
    answer_prompts: Path | None,
    beside: bool,
    on: str | None,
    may_replace: bool,
    force: bool,
    yes: bool,
    asked: AskedWorkload,
    export: Path | None,
    as_json: bool,
) -> int:
    """Look for flags with which PROFILE serves more, and confirm the best over fresh launches. It ends with the server
    as it was, and writes nothing to the profile. An interrupted search resumes.

    \b
      servedeck tune big --slo ttft=500ms --like-run this --budget 2h
      servedeck tune small --concurrency 8
    """
    file = fleet.profiles.load(profile)
    baseline = Draft.of_file(file, on)
    limits = chosen_limits(slo, target, limits_of_file(file))
    workload = await asked.for_profile(fleet, baseline)
    if not (asked.has_own_streams or asked.like_run):
        workload = workload.at((USUAL_STREAMS,))
    experiment = Experiment(
        [baseline],
        workload,
        None if no_answers else answer_prompts_from(answer_prompts),
        launches=launches,
        allows_changed_answers=allow_changed_answers,
        is_beside=beside,
        search=search_within(limits, workload, asked.options.concurrency) if limits else None,
    )
    planned = await plan_tuning(fleet, experiment, budget)
    if isinstance(planned, NothingToTry):
        emit(as_json, planned.document(), lambda width: nothing_to_try_lines(planned, width))
        return 0
    await confirm_schedule(planned, "Tune?", yes, may_replace, force)
    result = await run_to_the_end(TuneRunner(fleet, planned, narrator(), force))
    emit(as_json, encode(result), lambda width: comparison_lines(result, width))
    if result.edits:
        say(_how_to_keep(result, profile))
    write_export(export, result)
    return 1 if result.verdict == "invalid" else 0
