"""An experiment's plan and its result, as lines for a pane or a terminal."""

import re
from collections.abc import Sequence

from servedeck.backends.measure import verdicts
from servedeck.backends.measure.other_traffic import traffic_warning
from servedeck.backends.measure.schedule import Schedule
from servedeck.backends.measure.tune_plan import NothingToTry
from servedeck.backends.measure.tuner import FEWEST_LAUNCHES, least_budget_text
from servedeck.backends.protocol.results import (
    AbResult,
    FailedLaunch,
    MeasuredLaunch,
    SkippedTrial,
    Verdict,
)
from servedeck.profiles.values import counted
from servedeck.tui.render.answers import answers_lines, verdict_lines
from servedeck.tui.render.bench_lines import note_lines
from servedeck.tui.render.plans import label, plan_note_lines, problem_lines
from servedeck.tui.render.runs import changes_text
from servedeck.tui.render.text import Cell, Line, dim, ends, figure, line, rough_duration, rule, table, wrapped

LEAST_REACH = 0.15
"""Of the chart, to each side of its middle, so that a small difference looks small."""
_VERDICT_STYLES: dict[Verdict | None, str] = {"faster": "good", "slower": "warn", "invalid": "bad"}


def _side_names(planned: Schedule) -> list[str]:
    count = len(planned.experiment.sides)
    return ["A", "B"] if count == 2 else ["A", *(f"trial {side}" for side in range(1, count))]


def _stored_launches(launch: MeasuredLaunch) -> str:
    return counted(len(launch.pooled_values or ()), "earlier launch")


def _baseline_text(planned: Schedule) -> str:
    first = next(iter(planned.result.launches), None)
    if planned.running:
        return f"It is running, as run {planned.running.run}, and is measured first."
    if isinstance(first, MeasuredLaunch) and first.pooled_values and planned.is_trying:
        return f"It is not measured again: it has {figure(first.value)} from {_stored_launches(first)}."
    return ""


def _time_text(planned: Schedule) -> str:
    if not planned.expected_s:
        return ""
    return f", about {rough_duration(planned.expected_s)}"


def _budget_text(planned: Schedule) -> str:
    tuner = planned.experiment.tuner
    if tuner is None:
        return ""
    sentences = []
    if not planned.trial_s:
        sentences.append("The time is not known, since this profile has not been launched here.")
    elif not planned.is_timed:
        sentences.append("The launches' time is from this node's records; the measuring is a guess until it has run.")
    if tuner.budget_s and (planned.expected_s is None or planned.expected_s <= tuner.budget_s):
        sentences.append(f"It keeps to a budget of {rough_duration(tuner.budget_s)}.")
    elif tuner.budget_s and planned.trial_s and tuner.budget_s < FEWEST_LAUNCHES * planned.trial_s:
        least = least_budget_text(planned.trial_s)
        sentences.append(
            f"A budget of {rough_duration(tuner.budget_s)} may be too short for any result; {least} would do."
        )
    elif tuner.budget_s:
        sentences.append(f"To keep to a budget of {rough_duration(tuner.budget_s)}, it leaves out the last trials.")
    return " ".join(sentences)


def _launches_text(planned: Schedule) -> str:
    parts = []
    is_tuning = planned.experiment.tuner is not None
    if planned.trial_launches:
        trials = sum(side > 0 for side in planned.result.remaining)
        with_baseline = "A and " if planned.trial_launches > trials else ""
        is_only_b = len(planned.result.sides) == 2 and not is_tuning
        parts.append(f"{with_baseline}{'B' if is_only_b else counted(trials, 'trial')}")
    if planned.may_combine:
        parts.append("their gains together")
    if planned.confirming_order:
        order = "".join("AB"[side] for side in planned.confirming_order)
        has_choice = planned.is_trying and (is_tuning or len(planned.result.sides) > 2)
        parts.append(f"the best as B against A: {order}" if has_choice else order)
    if planned.goes_back:
        parts.append("back")
    at_most = "At most " if is_tuning else ""
    text = f"{at_most}{counted(planned.launches, 'launch')}{_time_text(planned)}: {', then '.join(parts)}."
    if is_tuning and not planned.result.launches:
        text += " Once A is measured, the likeliest trials go first."
    if planned.is_resumed:
        result = planned.result
        if planned.is_trying:
            text += f" It is resuming after {counted(max(0, len(result.launches) - 1), 'trial')}."
        else:
            text += f" It is resuming after {len(result.launches)} of {len(result.order)}. B is {result.sides[1]}."
    return f"{text} {planned.why_afresh}"


def _before(planned: Schedule) -> str:
    return ", ".join(fallback.label for fallback in planned.whole.fallbacks) or "A"


def _ending_text(planned: Schedule) -> str:
    if planned.place:
        return "The trials' server is stopped. The live one is never touched."
    way_back = planned.whole.way_back
    if planned.experiment.tuner:
        ending = "The server is stopped again" if planned.ends_stopped else f"{_before(planned)} comes back"
        return f"{ending}, also if it is interrupted. Nothing is written to the profile."
    if planned.goes_back:
        ending = f"{_before(planned)} comes back." if way_back.enabled else "The last trial stays up."
    elif planned.experiment.launches % 2 == 0 and planned.experiment.confirms:
        ending = "A stays up."
    else:
        ending = "B stays up."
    otherwise = f"rolls back to {_before(planned)}" if way_back.enabled else way_back.why_not
    return f"{ending} If it ends badly or is interrupted: {otherwise}."


def _measure_text(planned: Schedule) -> str:
    experiment = planned.experiment
    text = f"{planned.result.metric_text}, {planned.result.workload.prompts_text}."
    if experiment.answer_prompts is None:
        return f"{text} Answers are not compared."
    if experiment.allows_changed_answers:
        return f"{text} Changed answers are reported, and may win."
    return f"{text} Changed answers cannot win."


def _problem_lines(planned: Schedule, width: int) -> list[Line]:
    """One that every side has stands once. Any other names its side."""
    rows = []
    said = set()
    names = ["A", *planned.experiment.labels()[1:]] if planned.experiment.tuner else _side_names(planned)
    for name, plan in zip([*names, ""], [*planned.plans, planned.whole], strict=True):
        for problem in plan.problems:
            is_of_launch = any(problem.message.startswith(f"{one.spec.label}: ") for one in plan.launches)
            is_common = not is_of_launch or all(problem in other.problems for other in planned.plans)
            in_any_number = re.sub(
                r"\d+ requests?", "", problem.message
            )  # the traffic moves while the sides are planned
            if not (is_common and in_any_number in said):
                rows += problem_lines([problem], width, "" if is_common or not name else f"{name}: ")
            said.add(in_any_number)
    refusal = next(filter(None, (plan.refusal for plan in planned.plans)), "")
    return wrapped(refusal, width, "bad", label("REFUSED", "bad")) + rows


def _skipped_lines(skipped: Sequence[SkippedTrial], width: int) -> list[Line]:
    texts = [f"{one.label}: {one.why.rstrip('.')}." for one in skipped]
    return [row for text in texts for row in wrapped(text, width, "dim", label("skip"))]


def nothing_to_try_lines(nothing: NothingToTry, width: int) -> list[Line]:
    advice = "Another workload may give it some, and `ab --try` takes your own."
    return [*wrapped(f"{nothing.sentence} {advice}", width), *_skipped_lines(nothing.skipped, width)]


def _candidate_lines(planned: Schedule, width: int) -> list[Line]:
    """In the order in which they are tried, as far as that is known."""
    assert planned.experiment.tuner
    reasons = [candidate.why for candidate in planned.experiment.tuner.candidates]
    rows = []
    for side in filter(None, planned.result.remaining if planned.is_trying else ()):
        why = reasons[side - 1] if side <= len(reasons) else "the gains together"
        rows += wrapped(f"{planned.result.sides[side]} ({why})", width, "accent", label("try"))
    return rows + _skipped_lines(planned.result.skipped or (), width)


def schedule_lines(planned: Schedule, width: int) -> list[Line]:
    first, *trials = planned.experiment.labels()
    rows = wrapped(f"{first}. {_baseline_text(planned)}".removesuffix(". "), width, "accent", label("A"))
    if planned.experiment.tuner:
        rows += _candidate_lines(planned, width)
    else:
        for name, text in zip(_side_names(planned)[1:], trials, strict=True):
            rows += wrapped(text, width, "accent", label(name))
    rows += wrapped(_launches_text(planned), width, "strong", label("order"))
    rows += wrapped(_budget_text(planned), width, "", label("time"))
    rows += wrapped(_measure_text(planned), width, "", label("measure"))
    for server in planned.whole.stops:
        rows += wrapped(f"{server.label}, {server.state}", width, "", label("stop", "warn"))
        if planned.experiment.tuner:
            rows += wrapped(traffic_warning(server), width, "warn", label("in use", "warn"))
    if dropped := planned.dropped_changes:
        text = f"what the running server has differently from A: {changes_text(dropped)}"
        rows += wrapped(text, width, "warn", label("undoes", "warn"))
    if place := planned.place:
        gpus = f", GPU {', '.join(map(str, place.gpus))}" if place.gpus else ""
        rows += wrapped(f"as {place.name}, on port {place.port}{gpus}", width, "", label("beside"))
        rows += wrapped(place.warning, width, "", label("warning", "warn"))
    for reach in dict.fromkeys(launch.reach for plan in planned.plans for launch in plan.launches):
        rows += wrapped(reach, width, "", label("open to"))
    rows += plan_note_lines(planned.plans[0], width)
    rows += wrapped(_ending_text(planned), width, "", label("then"))
    problems = _problem_lines(planned, width)
    is_blocked = any(plan.errors or plan.refusal for plan in (*planned.plans, planned.whole))
    return problems + rows if is_blocked else rows + problems


def _dots(values: list[float], low: float, high: float, size: int) -> str:
    cells = ["╌"] * size
    for value in values:
        cells[round((value - low) / (high - low or 1) * (size - 1))] = "●"
    return "".join(cells)


def _last_accept_length(result: AbResult, side: int) -> float | None:
    for launch in reversed(result.launches):
        if isinstance(launch, MeasuredLaunch) and launch.side == side and launch.accept_length:
            return launch.accept_length
    return None


def _launches_chart(result: AbResult, size: int) -> list[Line]:
    """A dot for each launch, with both sides on one scale."""
    a, b = result.values_by_side()
    both = a + b
    if not both:
        return []
    middle = (min(both) + max(both)) / 2
    low = min(*both, middle * (1 - LEAST_REACH))
    high = max(*both, middle * (1 + LEAST_REACH))
    rows = []
    for side, values in enumerate((a, b)):
        if not values:
            continue
        figures = " ".join(map(figure, values))
        if accept_length := _last_accept_length(result, side):
            figures += f"  accept {accept_length:.2f}"
        rows.append(line(dim(f" {'AB'[side]}   "), (_dots(values, low, high, size), "accent"), f"  {figures}"))
    scale = [(" " * 5, ""), *ends([dim(figure(low))], [dim(figure(high))], size)]
    return [*rows, scale]


def _interval_chart(result: AbResult, size: int) -> list[Line]:
    if result.interval_pct is None or result.change_pct is None:
        return []
    low, high = result.interval_pct
    reach = max(abs(low), abs(high), 3)
    cells = ["━" if low <= (n / (size - 1) * 2 - 1) * reach <= high else " " for n in range(size)]
    cells[round((result.change_pct / reach + 1) / 2 * (size - 1))] = "●"
    cells[(size - 1) // 2] = "│"
    return [line(dim(" B-A "), ("".join(cells), "accent"), f"  {low:+.1f}% to {high:+.1f}%", dim("  (│ is 0)"))]


def _trial_cells(result: AbResult, launch: MeasuredLaunch | FailedLaunch) -> list[Cell]:
    name = result.sides[launch.side]
    if isinstance(launch, FailedLaunch):
        return ["", name, "-", "", "", (launch.problem or "failed to launch", "bad")]
    streams = counted(launch.capacity.concurrency, "stream") if launch.capacity and launch.capacity.concurrency else ""
    if launch.side == 0:
        source = f"from {_stored_launches(launch)}" if launch.pooled_values else f"in run {launch.run}"
        source = verdicts.why_no_capacity(launch.capacity) or source
        return [dim("A"), name, figure(launch.value), streams, "", dim(source)]
    baseline = next(iter(result.values_by_side()[0]), None)
    change = f"{launch.value / baseline - 1:+.1%}" if launch.value and baseline else ""
    objections = ", and ".join(verdicts.objections_to(result, launch.side))
    answers = verdicts.answers_of(result, launch.side)
    verdict = "not checked" if answers == verdicts.NOT_COMPARED else answers.verdict
    remark = (objections, "bad") if objections else dim(f"answers {verdict}")
    return [dim("B" if launch.side == result.best else ""), name, figure(launch.value), streams, change, remark]


def _trials_lines(result: AbResult, width: int) -> list[Line]:
    cells = [_trial_cells(result, launch) for launch in result.launches]
    return table(cells, "<<>>><", width, shrink=[1, 5]) if cells else []


def _verdict_lines(result: AbResult, width: int) -> list[Line]:
    sentence = result.sentence or "Not finished. The same comparison resumes where it stopped."
    rows = wrapped(sentence, width, _VERDICT_STYLES.get(result.verdict, "strong"))
    if result.best or (len(result.sides) == 2 and not result.is_tuning):
        rows += wrapped(result.sides[result.best or 1], width, "accent", dim(" B is "))
    if result.answers and result.answers != verdicts.NOT_COMPARED:
        rows += verdict_lines(result.answers, width)
    return rows


def comparison_lines(result: AbResult, width: int) -> list[Line]:
    about = result.metric_text
    if result.simulated:
        about += " · SIMULATED"
    has_two_sides = len(result.sides) == 2 and (result.sweep is not None or not result.is_tuning)
    title = "A/B" if has_two_sides else "Trials"
    rows = [rule("Tuning" if result.is_tuning else title, width, dim(about)), *_verdict_lines(result, width)]
    rows += wrapped(result.left_running or "", width, "strong")
    if has_two_sides:
        chart_width = max(9, min(41, width - 42)) | 1  # odd, so that one cell is the middle
        rows += [*_launches_chart(result, chart_width), *_interval_chart(result, chart_width)]
    else:
        rows += _trials_lines(result, width)
    sweep_notes = result.sweep.notes if result.sweep else None
    rows += note_lines(list(dict.fromkeys([*(sweep_notes or ()), *(result.notes or ())])), width)
    if result.sweep and (result.is_tuning or len(result.sweep.sides) > 2):
        rows += [rule("Trials", width, dim("one launch each")), *_trials_lines(result.sweep, width)]
    rows += _skipped_lines(result.skipped or (), width)
    if result.answers and result.answers.verdict == "changed":
        rows += answers_lines(result.answers, ("A", "B"), width)[len(verdict_lines(result.answers, width)) :]
    return rows
