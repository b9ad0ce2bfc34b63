"""What an operator asks to compare: trials against a baseline, and how to measure them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from servedeck.backends.measure.answer_prompts import AnswerPrompts
from servedeck.backends.measure.capacity_search import SearchOptions
from servedeck.backends.measure.tuner import Tuner
from servedeck.backends.measure.workload import Workload
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.setups import Setup
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.results import Metric
from servedeck.backends.protocol.timings import LatencyLimits
from servedeck.backends.runs.run import FlagChange
from servedeck.backends.runs.speeds import usual_metric
from servedeck.profiles.edits import Edit, changes, parse_edit
from servedeck.profiles.errors import InputError

CONFIRMING_LAUNCHES = 4
MOST_TRIALS = 24
_BEFORE_AN_EDIT = re.compile(r"\s+(?=[\w.-]+=)")


@dataclass(frozen=True)
class Experiment:
    """First one launch for each trial, if it `tries_first`. Then the best against the baseline, if it `confirms`."""

    sides: list[Draft]
    """The first is the baseline, and the others are the trials."""
    workload: Workload
    answer_prompts: AnswerPrompts | None
    tries_first: bool = True
    launches: int = CONFIRMING_LAUNCHES
    """Of each side, in the confirmation."""
    chosen_metric: Metric | None = None
    allows_changed_answers: bool = False
    is_beside: bool = False
    search: SearchOptions | None = None
    """With it, each launch is measured at its own capacity."""
    tuner: Tuner | None = None
    """Where servedeck has chosen the trials."""

    @property
    def confirms(self) -> bool:
        return self.launches > 0

    @property
    def concurrency(self) -> int | None:
        return None if self.search else max(self.workload.concurrency)

    @property
    def slo(self) -> LatencyLimits | None:
        return self.search.limits if self.search else None

    @property
    def metric(self) -> Metric:
        return self.chosen_metric or usual_metric(self.concurrency)

    def _changes(self, side: Draft) -> list[tuple[Edit, object]]:
        return changes(_setup(self.sides[0]).profile, _setup(side).profile, side.canonical)

    def side_edits(self) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(str(edit) for edit, _ in self._changes(side)) for side in self.sides)

    def labels(self, describe: Callable[[FlagChange], str] = str) -> list[str]:
        baseline = self.sides[0]
        labels = [baseline.name or "as it was started"]
        if baseline.staged:
            labels[0] += " with " + ", ".join(
                describe(FlagChange(edit.key, old, edit.value)) for edit, old in baseline.staged
            )
        for side in self.sides[1:]:
            texts = [describe(FlagChange(edit.key, old, edit.value)) for edit, old in self._changes(side)]
            texts += [f"other {key}" for key in _setup(side).launch_differences(_setup(baseline))]
            if side.name == baseline.name:
                labels.append(", ".join(texts) or "the same (A/A)")
            else:
                own = [describe(FlagChange(edit.key, old, edit.value)) for edit, old in side.staged]
                labels.append(f"{side.name} with {', '.join(own)}" if own else side.name)
        return labels


def _setup(draft: Draft) -> Setup:
    return Setup.of_profile(draft.profile, Facts())


def are_launched_alike(a: Draft, b: Draft) -> bool:
    return _setup(a).is_launched_like(_setup(b))


def parse_trial(text: str) -> list[Edit]:
    """One edit, or several with spaces between them. Text with quotes or brackets is one value."""
    texts = [text] if re.search(r"""["'{\[]""", text) else _BEFORE_AN_EDIT.split(text.strip())
    return [parse_edit(one) for one in texts]


def parse_sweep(text: str) -> list[list[Edit]]:
    name, _, listed = text.partition("=")
    values = listed.split(",")
    if len(values) < 2:
        raise InputError(f"--sweep {text}: it takes two values or more.", "Write it as FLAG=1,2,4, or use --try.")
    return [[parse_edit(f"{name}={value}")] for value in values]


def trials_of(base: Draft, edits_of_each: Sequence[list[Edit]]) -> list[Draft]:
    trials = []
    for edits in edits_of_each:
        trial = base.copy()
        trial.stage(edits)
        trials.append(trial)
    return trials


def trial_with(base: Draft, edits: Sequence[str]) -> Draft:
    return trials_of(base, [[parse_edit(edit) for edit in edits]])[0]


def distinct_trials(baseline: Draft, trials: Sequence[Draft]) -> list[Draft]:
    """One that repeats the baseline or an earlier trial is left out."""
    kept = [baseline]
    for trial in trials:
        if not any(are_launched_alike(trial, other) for other in kept):
            kept.append(trial)
    if len(kept) == 1:
        raise InputError("There is nothing to try: the profile has those values already.")
    if len(kept) - 1 > MOST_TRIALS:
        raise InputError(f"That makes {len(kept) - 1} trials, and {MOST_TRIALS} is the most.")
    return kept[1:]
