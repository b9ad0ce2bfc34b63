"""An experiment's plan, as lines for a pane or a terminal."""

from servedeck.backends.measure.other_traffic import traffic_warning
from servedeck.backends.measure.schedule import Schedule
from servedeck.backends.measure.tune_plan import NothingToTry
from servedeck.backends.measure.tuner import FEWEST_LAUNCHES, Tuner, least_budget_text
from servedeck.backends.protocol.results import MeasuredLaunch
from servedeck.profiles.values import counted
from servedeck.tui.render.comparisons import skipped_lines, stored_launches_text
from servedeck.tui.render.plans import label, plan_note_lines, problem_lines
from servedeck.tui.render.runs import changes_text
from servedeck.tui.render.text import Line, duration, figure, rough_duration, wrapped


def _side_names(planned: Schedule) -> list[str]:
    count = len(planned.experiment.sides)
    return ["A", "B"] if count == 2 else ["A", *(f"trial {side}" for side in range(1, count))]


def _baseline_text(planned: Schedule) -> str:
    first = next(iter(planned.result.launches), None)
    if planned.running:
        return f"It is running, as run {planned.running.run}, and is measured first."
    if isinstance(first, MeasuredLaunch) and first.pooled_values and planned.is_trying:
        return f"It is not measured again: it has {figure(first.value)} from {stored_launches_text(first)}."
    return ""


def _time_text(planned: Schedule) -> str:
    if not planned.expected_s:
        return ""
    return f", about {rough_duration(planned.expected_s)}"


def _budget_text(planned: Schedule, tuner: Tuner) -> str:
    budget_s = tuner.budget_s or 0
    budget = duration(budget_s) if budget_s % 60 else rough_duration(budget_s)
    sentences = []
    if not planned.trial_s:
        sentences.append("The time is not known, since this profile has not been launched here.")
    elif not planned.is_timed:
        sentences.append("The time to launch is from this node's earlier runs. The time to measure is a guess.")
    if budget_s and (planned.expected_s is None or planned.expected_s <= budget_s):
        sentences.append(f"It keeps to a budget of {budget}.")
    elif budget_s and planned.trial_s and budget_s < FEWEST_LAUNCHES * planned.trial_s:
        least = least_budget_text(planned.trial_s)
        sentences.append(f"A budget of {budget} may be too short for any result; {least} would do.")
    elif budget_s:
        sentences.append(f"To keep to a budget of {budget}, it leaves out the last trials.")
    return " ".join(sentences)


def _resuming_text(planned: Schedule) -> str:
    result = planned.result
    if planned.is_trying:
        return f"It is resuming after {counted(max(0, len(result.launches) - 1), 'trial')}."
    done = f"{len(result.launches)} of {len(result.order)}"
    if result.sweep is None:
        return f"It is resuming after {done} launches."
    trials = counted(len(result.sweep.launches) - 1, "trial")
    return f"It is resuming after {done} confirming launches, which follow {trials}."


def _launches_text(planned: Schedule) -> str:
    parts = []
    is_tuning = planned.experiment.tuner is not None
    if planned.trial_launches:
        trials = sum(side > 0 for side in planned.result.remaining)
        with_baseline = "A and " if planned.trial_launches > trials else ""
        is_only_b = len(planned.result.sides) == 2 and not is_tuning
        parts.append(with_baseline + ("B" if is_only_b else counted(trials, "trial")))
    if planned.may_combine:
        parts.append("the best edits combined")
    if planned.confirming_order:
        order = "".join("AB"[side] for side in planned.confirming_order)
        has_choice = planned.is_trying and (is_tuning or len(planned.result.sides) > 2)
        parts.append(f"the best as B against A: {order}" if has_choice else order)
    if planned.goes_back:
        parts.append("back to what ran before")
    at_most = "At most " if is_tuning else ""
    text = f"{at_most}{counted(planned.launches, 'launch')}{_time_text(planned)}: {', then '.join(parts)}."
    if is_tuning and len(planned.result.remaining) > 2 and planned.is_trying and not planned.result.launches:
        text += " Once A is measured, the likeliest trials go first."
    if planned.is_resumed:
        text += f" {_resuming_text(planned)}"
    return f"{text} {planned.why_afresh}"


def _ending_text(planned: Schedule) -> str:
    if planned.place:
        return "The trials' server is stopped. The live one is never touched."
    rollback = planned.overall.rollback
    before = ", ".join(fallback.label for fallback in planned.overall.fallbacks) or "A"
    if planned.experiment.tuner:
        ending = "The server is stopped again" if planned.ends_stopped else f"{before} comes back"
        return f"{ending}, also if it is interrupted. Nothing is written to the profile."
    if planned.goes_back:
        ending = f"{before} comes back." if rollback.enabled else "The last trial is left running."
    elif planned.experiment.launches % 2 == 0 and planned.experiment.confirms:
        ending = "A is left running."
    else:
        ending = "B is left running."
    otherwise = f"rolls back to {before}" if rollback.enabled else rollback.why_not
    return f"{ending} If it ends badly or is interrupted: {otherwise}."


def _measure_text(planned: Schedule) -> str:
    experiment = planned.experiment
    text = f"{planned.result.metric_text}, {planned.result.workload.prompts_text}."
    if experiment.answer_prompts is None:
        return f"{text} Answers are not compared."
    if experiment.allows_changed_answers:
        return f"{text} A set-up may win even if it changes the answers."
    return f"{text} A set-up that changes the answers cannot win."


def _in_use_text(planned: Schedule) -> str:
    effect = "Each launch cuts its users off, and their requests skew the figures."
    if planned.overall.in_flight:  # which has a warning of its own
        return effect
    traffic = " ".join(filter(None, map(traffic_warning, planned.overall.stops)))
    return f"{traffic} {effect}" if traffic else ""


def _problem_lines(planned: Schedule, width: int) -> list[Line]:
    """A problem that every side has is shown once. Any other is shown with the name of its side."""
    rows = []
    said = set()
    names = ["A", *planned.experiment.labels()[1:]] if planned.experiment.tuner else _side_names(planned)
    for name, plan in zip([*names, ""], [*planned.plans, planned.overall], strict=True):
        for problem in plan.problems:
            is_of_launch = any(problem.message.startswith(f"{one.spec.label}: ") for one in plan.launches)
            is_common = not is_of_launch or all(problem in other.problems for other in planned.plans)
            if not (is_common and problem.message in said):
                rows += problem_lines([problem], width, "" if is_common or not name else f"{name}: ")
            said.add(problem.message)
    refusal = next(filter(None, (plan.refusal for plan in planned.plans)), "")
    return wrapped(refusal, width, "bad", label("REFUSED", "bad")) + rows


def nothing_to_try_lines(nothing: NothingToTry, width: int) -> list[Line]:
    advice = "Try another workload, or name your own trials with `servedeck ab --try`."
    if not nothing.has_come_up:
        advice = "Launch it first."
    return [*wrapped(f"{nothing.sentence} {advice}", width), *skipped_lines(nothing.skipped, width)]


def _candidate_lines(planned: Schedule, tuner: Tuner, width: int) -> list[Line]:
    """In the order in which they are tried, as far as that is known."""
    reasons = [candidate.why for candidate in tuner.candidates]
    rows = []
    remaining = planned.result.remaining if planned.is_trying else ()
    for side in (side for side in remaining if side > 0):
        why = reasons[side - 1] if side <= len(reasons) else "the best edits combined"
        rows += wrapped(f"{planned.result.sides[side]} ({why})", width, "accent", label("try"))
    return rows + skipped_lines(planned.result.skipped or (), width)


def schedule_lines(planned: Schedule, width: int) -> list[Line]:
    first, *trials = planned.experiment.labels()
    rows = wrapped(f"{first}. {_baseline_text(planned)}".removesuffix(". "), width, "accent", label("A"))
    tuner = planned.experiment.tuner
    if not tuner:
        for name, text in zip(_side_names(planned)[1:], trials, strict=True):
            rows += wrapped(text, width, "accent", label(name))
    if planned.result.sweep and (tuner or len(trials) > 1):
        rows += wrapped(planned.result.sides[1], width, "accent", label("B"))
    rows += wrapped(_launches_text(planned), width, "strong", label("order"))
    if tuner:
        rows += wrapped(_budget_text(planned, tuner), width, "", label("time"))
    rows += wrapped(_measure_text(planned), width, "", label("measure"))
    for server in planned.overall.stops:
        rows += wrapped(f"{server.label}, {server.state}", width, "", label("stop", "warn"))
    if tuner or planned.experiment.search:
        rows += wrapped(_in_use_text(planned), width, "warn", label("in use", "warn"))
    if dropped := planned.dropped_changes:
        text = f"the running server's differences from A: {changes_text(dropped)}"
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
    is_blocked = any(plan.errors or plan.refusal for plan in (*planned.plans, planned.overall))
    rows = problems + rows if is_blocked else rows + problems
    # A tuning's long list comes last, so that a small screen shows what is stopped.
    return rows + _candidate_lines(planned, tuner, width) if tuner else rows
