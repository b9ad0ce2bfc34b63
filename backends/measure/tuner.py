"""Steers an experiment whose trials servedeck has chosen: which comes next, which are dropped, and what won."""

import itertools
import statistics
from dataclasses import dataclass, field, replace

from servedeck.backends.engines.tuning import Candidate
from servedeck.backends.measure import stats, verdicts
from servedeck.backends.measure.budget import Budget
from servedeck.backends.protocol.results import AbResult, FailedLaunch, MeasuredLaunch, SkippedTrial
from servedeck.profiles.values import counted

WORTH_CONFIRMING = 1 + stats.EQUIVALENT_PCT / 100
CLEARLY_SLOWER = 0.9
FEWEST_CONFIRMING = 2
"""Launches of each side. Fewer give no interval."""
FEWEST_LAUNCHES = 3 + 2 * FEWEST_CONFIRMING
"""The profile, one trial, its confirmation, and the relaunch of the original server."""
FEWEST_TRIALS = 3
"""Under a budget, the confirmation is shortened to leave room for this many trials."""
NO_TIME = "the budget has no time left for it"
NOTHING_WON = "Nothing beat your profile."


@dataclass(frozen=True)
class Tuner:
    """Decides which candidate is tried next. Side N is candidate N; one further side may combine the gains."""

    candidates: tuple[Candidate, ...]
    confirming_launches: int
    """Launches of each side in the confirmation, if the budget has room."""
    ruled_out: tuple[SkippedTrial, ...] = ()
    budget_s: float | None = None
    earlier_failures: dict[int, str] = field(default_factory=dict)
    """By side, why the node's records show that it would fail."""

    @property
    def can_combine(self) -> bool:
        return any(not _flags(a) & _flags(b) for a, b in itertools.combinations(self.candidates, 2))

    def has_combined_side(self, sides: int) -> bool:
        """Whether an experiment with this many sides has the extra one that combines the gains."""
        return sides > len(self.candidates) + 1

    def _step_before(self, side: int) -> int:
        """The side with the previous step of the same knob, or 0 (the profile) for its first step."""
        knob = self.candidates[side - 1].knob
        return next((earlier for earlier in range(side - 1, 0, -1) if self.candidates[earlier - 1].knob == knob), 0)

    def _why_skipped(self, side: int, result: AbResult, skipped: set[int]) -> str:
        """Why a trial is pointless, after those that have run."""
        before = self._step_before(side)
        if side in self.earlier_failures:
            return self.earlier_failures[side]
        if before in skipped:
            return "the step before it was skipped"
        launch = _launch_of(result, before)
        if isinstance(launch, FailedLaunch):
            return f"{result.sides[before]} failed, and this goes further"
        if launch is None:
            return ""
        if before and _is_behind(launch, _launch_of(result, self._step_before(before))):
            return f"{result.sides[before]} gained nothing, and this goes further"
        streams = launch.capacity.fails_at if launch.capacity else result.concurrency
        needed = self.candidates[side - 1].needs_streams
        if streams and streams <= needed:
            reached = f"{result.sides[before]} did not get beyond {streams}"
            return f"it helps only above {counted(needed, 'stream')}, and {reached}"
        return ""

    def _priority(self, side: int, baseline: FailedLaunch | MeasuredLaunch | None) -> int:
        """Higher goes first. Easing the server's reported bottleneck outranks easing the limit that it missed."""
        if not isinstance(baseline, MeasuredLaunch):
            return 0
        eases = self.candidates[side - 1].eases
        priority = 0
        if baseline.bottleneck in eases:
            priority += 2
        if baseline.capacity and baseline.capacity.limited_by in eases:
            priority += 1
        return priority

    def with_next_trials(self, result: AbResult) -> AbResult:
        """Drops what has become pointless, and puts first what eases the profile's limit."""
        done = [launch.side for launch in result.launches]
        reasons: dict[int, str] = {}
        waiting = []
        for side in range(1, len(self.candidates) + 1):
            if side in done:
                continue
            if reason := self._why_skipped(side, result, set(reasons)):
                reasons[side] = reason
            else:
                waiting.append(side)
        baseline = _launch_of(result, 0)
        waiting.sort(key=lambda side: -self._priority(side, baseline))
        first = [] if baseline else [0]
        together = [side for side in result.remaining if side > len(self.candidates)]
        if self.has_combined_side(len(result.sides)):  # it comes last, so the others ran out of time
            reasons |= dict.fromkeys(waiting, NO_TIME)
            waiting = []
        skipped = [SkippedTrial(result.sides[side], reason) for side, reason in reasons.items()]
        return replace(result, order=(*done, *first, *waiting, *together), skipped=(*self.ruled_out, *skipped))

    def _combined_edits(self, result: AbResult) -> tuple[str, ...]:
        """The edits of the trials that gained and share no flag, if there are several and that has not been tried."""
        if self.has_combined_side(len(result.sides)):
            return ()
        chosen: list[Candidate] = []
        for side in _sides_ahead(result):
            candidate = self.candidates[side - 1]
            if not any(_flags(candidate) & _flags(other) for other in chosen):
                chosen.append(candidate)
        return tuple(edit for candidate in chosen for edit in candidate.edits) if len(chosen) > 1 else ()

    def launches_to_confirm(self, trial_s: float | None) -> int:
        """Launches of each side that fit the budget. `trial_s` is the time of one launch with its measurement."""
        if not (self.budget_s and trial_s):
            return self.confirming_launches
        baseline_and_relaunch = 2
        room = int(self.budget_s / trial_s) - baseline_and_relaunch - min(FEWEST_TRIALS, len(self.candidates))
        return min(self.confirming_launches, max(FEWEST_CONFIRMING, room // 2))

    def steered(self, result: AbResult, budget: Budget) -> AbResult:
        """The result with its remaining launches reordered or dropped, given the launches so far."""
        if result.sweep:
            to_finish_pair = 1 if len(result.launches) % 2 else 2
            continues = budget.has_room_for(confirming=to_finish_pair) and not _is_losing(result)
            return result if continues else _without_remaining(result)
        result = self.with_next_trials(result)
        # The first trial gets its chance wherever the shortest confirmation would still fit.
        confirming = self.launches_to_confirm(budget.trial_s) if len(result.launches) > 1 else FEWEST_CONFIRMING
        trials = 2 if self._combined_edits(result) else 1
        has_room = budget.has_room_for(trials, 2 * confirming) if result.launches else budget.has_room_for()
        return result if has_room else _without_remaining(result)

    def to_try_together(self, result: AbResult, budget: Budget) -> tuple[str, ...]:
        """The edits of the combined trial, once the others have run. Empty if there is to be none."""
        if result.sweep or result.remaining or not budget.has_room_for(1, 2 * FEWEST_CONFIRMING):
            return ()
        return self._combined_edits(result)


def with_side(result: AbResult, label: str, edits: tuple[str, ...]) -> AbResult:
    return replace(
        result,
        sides=(*result.sides, label),
        side_edits=(*(result.side_edits or ()), edits),
        side_answers=(*(result.side_answers or ()), None),
        order=(*result.order, len(result.sides)),
    )


def _flags(candidate: Candidate) -> set[str]:
    return {edit.partition("=")[0] for edit in candidate.edits}


def _launch_of(result: AbResult, side: int) -> FailedLaunch | MeasuredLaunch | None:
    return next((launch for launch in result.launches if launch.side == side), None)


def _is_behind(launch: MeasuredLaunch, before: FailedLaunch | MeasuredLaunch | None) -> bool:
    return before is not None and (launch.value or 0) < (before.value or 0)


def _sides_ahead(trials: AbResult) -> list[int]:
    """The trials that may win and lead the profile by more than the usual noise, the best first."""
    values = [side[0] if side else 0 for side in trials.values_by_side()]
    ahead = [side for side in range(1, len(values)) if values[side] > values[0] * WORTH_CONFIRMING]
    return sorted((side for side in ahead if not verdicts.objections_to(trials, side)), key=lambda side: -values[side])


def has_a_trial_ahead(trials: AbResult) -> bool:
    return bool(_sides_ahead(trials))


def _without_remaining(result: AbResult) -> AbResult:
    """Drops the remaining launches, and lists any trials among them as skipped for lack of time."""
    order = result.order[: len(result.launches)]
    if result.sweep:
        return replace(result, order=order)
    dropped = [SkippedTrial(result.sides[side], NO_TIME) for side in result.remaining if side]
    return replace(result, order=order, skipped=(*(result.skipped or ()), *dropped))


def _is_losing(confirmation: AbResult) -> bool:
    """Whether the trial is behind after two or more pairs.

    Stopping then saves launches, and cannot cause a false win.
    """
    a, b = confirmation.values_by_side()
    return len(a) == len(b) >= FEWEST_CONFIRMING and statistics.fmean(b) < statistics.fmean(a)


def least_budget_text(trial_s: float) -> str:
    return f"{FEWEST_LAUNCHES * trial_s // 60 + 1:.0f}m"


def _lacked_time(trials: AbResult) -> bool:
    return trials.sweep is None and any(skipped.why == NO_TIME for skipped in trials.skipped or ())


def with_conclusion(result: AbResult, trial_s: float | None = None) -> AbResult:
    """Words the final verdict. Only a confirmed gain wins; otherwise the profile stands, which is not a failure."""
    if result.verdict == "faster" or (result.failure and result.sweep is None):
        return result
    if not _launch_of(result.sweep or result, 0) or (len(result.launches) == 1 and _lacked_time(result)):
        sentence = "The budget was too short for a trial and its confirmation, so nothing was compared."
        if trial_s:
            sentence += f" Give it {least_budget_text(trial_s)} or more."
        return replace(result, verdict="invalid", sentence=sentence)
    if verdicts.has_no_capacity_anywhere(result):
        return result
    was_cut_short = result.sweep is not None and len(result.launches) < 2 * FEWEST_CONFIRMING and not result.failure
    if was_cut_short:
        sentence = "The budget ran out before the best trial was confirmed, so it has not beaten your profile."
        return replace(result, verdict="provisional", sentence=sentence, edits=(), best=1)
    if result.verdict == "invalid" and (result.sweep or has_a_trial_ahead(result)):
        return replace(result, sentence=f"The best trial could not be confirmed. {result.sentence}")
    if result.sweep is None:
        trials = counted(len(result.launches) - 1, "trial")
        sentence = f"{NOTHING_WON} After {trials}, none was both sound and over {stats.EQUIVALENT_PCT:.0f}% faster."
        no_winner = replace(result, change_pct=None, best=None, edits=(), answers=verdicts.NOT_COMPARED)
        return replace(no_winner, verdict="inconclusive", sentence=sentence)
    return replace(result, sentence=f"{NOTHING_WON} {result.sentence}", edits=())
