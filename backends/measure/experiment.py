"""What an operator asks to compare: trials against a baseline, and how to measure them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from servedeck.backends.measure.answer_prompts import AnswerPrompts
from servedeck.backends.measure.capacity_search import SearchOptions
from servedeck.backends.measure.tuner import Tuner
from servedeck.backends.measure.workload import Workload
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.setups import Setup
from servedeck.backends.protocol.engines import Settings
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
    """Set-ups to compare, in two stages that are both optional.

    With `tries_first`, each trial gets one launch. With `launches`, the best trial and the baseline are then launched
    alternately, to confirm the difference.
    """

    sides: list[Draft]
    """The first is the baseline, and the others are the trials."""
    workload: Workload
    answer_prompts: AnswerPrompts | None
    tries_first: bool = True
    launches: int = CONFIRMING_LAUNCHES
    """Launches of each side in the confirmation. 0 skips it."""
    chosen_metric: Metric | None = None
    allows_changed_answers: bool = False
    is_beside: bool = False
    search: SearchOptions | None = None
    """If set, each launch is measured at its own capacity, and not at a fixed concurrency."""
    tuner: Tuner | None = None
    """Only for `tune`, which chooses the trials itself."""
    engine_defaults: Settings = field(default_factory=dict)
    """What the engine chose for the flags that the baseline leaves unset. The labels show it."""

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
        """A label for each side: the baseline's name, and how each trial differs from it."""
        baseline = self.sides[0]

        def text_of(edit: Edit, old: object) -> str:
            default = self.engine_defaults.get(baseline.engine.flags.field(edit.key))
            return describe(FlagChange(edit.key, old, edit.value, default))

        def name_with_edits(side: Draft, name: str) -> str:
            edits = ", ".join(text_of(edit, old) for edit, old in side.staged)
            return f"{name} with {edits}" if edits else name

        labels = [name_with_edits(baseline, baseline.name or "as it was started")]
        for side in self.sides[1:]:
            if side.name == baseline.name:
                texts = [text_of(edit, old) for edit, old in self._changes(side)]
                texts += [f"other {key}" for key in _setup(side).launch_differences(_setup(baseline))]
                labels.append(", ".join(texts) or "the same (A/A)")
            else:
                labels.append(name_with_edits(side, side.name))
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
    """The trials, without those that repeat the baseline or an earlier trial."""
    kept = [baseline]
    for trial in trials:
        if not any(are_launched_alike(trial, other) for other in kept):
            kept.append(trial)
    if len(kept) == 1:
        raise InputError("There is nothing to try: the profile has those values already.")
    if len(kept) - 1 > MOST_TRIALS:
        raise InputError(f"That makes {len(kept) - 1} trials, and {MOST_TRIALS} is the most.")
    return kept[1:]
