"""`ab`."""

from pathlib import Path

import click

from servedeck.backends.measure import experiment as experiments
from servedeck.backends.measure.attainment import limits_of_file
from servedeck.backends.measure.capacity_search import search_within
from servedeck.backends.measure.experiment import CONFIRMING_LAUNCHES, Experiment
from servedeck.backends.measure.export import FORMATS, write_export
from servedeck.backends.measure.schedule import schedule
from servedeck.backends.measure.trial_runner import TrialRunner
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.draft import Draft
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.results import Metric
from servedeck.profiles.errors import InputError
from servedeck.tui.cli.comparing import confirm_schedule, metric_option, run_to_the_end, trial_options
from servedeck.tui.cli.export_option import export_option_for
from servedeck.tui.cli.measuring import answer_prompts_from, narrator
from servedeck.tui.cli.printing import emit
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import json_option, profile_argument, yes_option
from servedeck.tui.cli.workload_options import AskedWorkload, chosen_limits, slo_option, target_option, workload_options
from servedeck.tui.render.comparisons import comparison_lines


@click.command(short_help="Try flags, and compare set-ups over several launches each.")
@profile_argument()
@profile_argument("profile_b", required=False)
@click.option(
    "--try", "tries", metavar="EDIT", multiple=True, help="One trial: an edit, or several separated by spaces."
)
@click.option("--sweep", "sweeps", metavar="FLAG=1,2,4", multiple=True, help="A trial for each value.")
@click.option("--a", "edits_a", metavar="EDIT", multiple=True, help="An edit for side A.")
@click.option("--b", "edits_b", metavar="EDIT", multiple=True, help="An edit for side B, or for every trial.")
@click.option(
    "--launches",
    type=click.IntRange(0, 100),
    default=CONFIRMING_LAUNCHES,
    show_default=True,
    help="Confirming launches of each side. With 0, the best trial is not confirmed.",
)
@metric_option
@slo_option("Write `profile` for the profile's [slo]. Launches are then compared by their throughput at capacity.")
@target_option
@trial_options
@click.option("--no-rollback", is_flag=True, help="If it ends badly or is interrupted, leave the server as it is.")
@yes_option
@export_option_for(FORMATS)
@json_option
@workload_options("Concurrent streams; each number is one level. With --slo, the most to try.")
@with_fleet
async def ab(
    fleet: Fleet,
    profile: str,
    profile_b: str | None,
    tries: tuple[str, ...],
    sweeps: tuple[str, ...],
    edits_a: tuple[str, ...],
    edits_b: tuple[str, ...],
    launches: int,
    metric: Metric | None,
    slo: str | None,
    target: float | None,
    no_answers: bool,
    allow_changed_answers: bool,
    answer_prompts: Path | None,
    beside: bool,
    on: str | None,
    may_replace: bool,
    no_rollback: bool,
    force: bool,
    yes: bool,
    asked: AskedWorkload,
    export: Path | None,
    as_json: bool,
) -> int:
    """Launch each trial once, then compare the best with the profile in the order ABBA. Without trials, compare B
    with A; without B too, measure launch noise. An interrupted comparison resumes.

    \b
      servedeck ab big --try enable-torch-compile=true --sweep speculative-num-steps=2,3,4
      servedeck ab big --b cuda-graph-max-bs-decode=128
      servedeck ab big --sweep chunked-prefill-size=2048,16384 --slo ttft=500ms
      servedeck ab on-sglang on-vllm --concurrency 16
    """
    file = fleet.profiles.load(profile)
    a = Draft.of_file(file, on, list(edits_a))
    b = Draft.of_file(fleet.profiles.load(profile_b) if profile_b else file, on, list(edits_b))
    edits_of_each = [experiments.parse_trial(text) for text in tries]
    edits_of_each += [edits for text in sweeps for edits in experiments.parse_sweep(text)]
    if not (edits_of_each or launches):
        raise InputError("--launches 0 leaves nothing to do without --try or --sweep.")
    trials = experiments.distinct_trials(a, experiments.trials_of(b, edits_of_each)) if edits_of_each else [b]
    limits = chosen_limits(slo, target, limits_of_file(file) if slo else None)
    if limits and metric not in (None, "total_tok_s"):
        raise InputError("With --slo, launches are compared by their total tok/s at capacity.", "Leave --metric out.")
    workload = await asked.for_profile(fleet, a)
    experiment = Experiment(
        [a, *trials],
        workload,
        None if no_answers else answer_prompts_from(answer_prompts),
        tries_first=bool(edits_of_each),
        launches=launches,
        chosen_metric=metric,
        allows_changed_answers=allow_changed_answers,
        is_beside=beside,
        search=search_within(limits, workload, asked.options.concurrency) if limits else None,
    )
    planned = await schedule(fleet, experiment)
    if no_rollback:
        planned = planned.without_rollback()
    await confirm_schedule(planned, "Compare?", yes, may_replace, force)
    result = await run_to_the_end(TrialRunner(fleet, planned, narrator(), force))
    emit(as_json, encode(result), lambda width: comparison_lines(result, width))
    write_export(export, result)
    return 1 if result.verdict == "invalid" else 0
