"""Judges a comparison from its launches: which trial is best, whether it may win, and by how much."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from servedeck.backends.measure import stats
from servedeck.backends.protocol.answers import AnswersComparison
from servedeck.backends.protocol.results import AbResult, Capacity, Level, MeasuredLaunch, Metric, Verdict
from servedeck.backends.runs.speeds import value_of
from servedeck.profiles.values import counted

HIGHER_IS_BETTER: dict[Metric, bool] = {"decode_tok_s": True, "total_tok_s": True, "ttft_ms": False}
NOT_COMPARED = AnswersComparison("unknown", "The answers were not compared.")


@dataclass(frozen=True)
class Responses:
    """How many responses a set-up gave, and how many of them are suspect."""

    total: int
    suspect: int
    loops: int

    @classmethod
    def of(cls, measured: Sequence[Level | MeasuredLaunch]) -> "Responses":
        return cls(
            total=sum(one.requests or 0 for one in measured),
            suspect=sum(one.suspect for one in measured),
            loops=sum(one.loops or 0 for one in measured),
        )

    def has_excess_over(self, other: "Responses") -> bool:
        """Whether it has more suspect responses than chance explains.

        A healthy model loops now and then, so loops need a significant excess. Any other fault counts at once.
        """
        if self.suspect > self.loops and other.suspect == other.loops:
            return True
        return stats.is_more_frequent(self.suspect, self.total, other.suspect, other.total)


def measured_launch(side: int, run: int | None, levels: Sequence[Level], result: AbResult) -> MeasuredLaunch:
    """One launch's figures. `levels` is empty if it had no capacity within the limits."""
    last = levels[-1] if levels else None
    judged = next((level for level in levels if level.concurrency == result.concurrency), last)
    responses = Responses.of(levels)
    return MeasuredLaunch(
        side=side,
        run=run,
        value=value_of(judged, result.metric) if judged else None,
        accept_length=judged.accept_length if judged else None,
        errors=sum(level.errors for level in levels),
        suspect=responses.suspect,
        requests=responses.total,
        loops=responses.loops,
    )


def _measured(result: AbResult, side: int) -> list[MeasuredLaunch]:
    return [launch for launch in result.launches if launch.side == side and isinstance(launch, MeasuredLaunch)]


def _flaws(result: AbResult, side: int, other: int) -> list[str]:
    launches = _measured(result, side)
    own = Responses.of(launches)
    others = Responses.of(_measured(result, other))
    flaws = []
    # At capacity, failed requests have counted against a launch already.
    if errors := sum(launch.errors for launch in launches if not launch.capacity):
        flaws.append(f"it had {counted(errors, 'failed request')}")
    if own.has_excess_over(others):
        flaws.append(f"it had {counted(own.suspect, 'suspect response')} against {others.suspect}")
    if missing := sum(not (launch.value or launch.capacity) for launch in launches):
        flaws.append(f"it had {counted(missing, 'launch')} with no figure")
    return flaws


def why_no_capacity(capacity: Capacity | None) -> str:
    if capacity is None or capacity.concurrency:
        return ""
    if capacity.concurrency == 0:
        return "it missed the limits even with one stream"
    return "it was dropped as clearly slower"


def answers_of(result: AbResult, side: int) -> AnswersComparison:
    answers = result.side_answers[side] if result.side_answers else None
    return answers or NOT_COMPARED


def objections_to(result: AbResult, side: int) -> list[str]:
    """Why a trial cannot win."""
    objections = _flaws(result, side, 0)
    objections += dict.fromkeys(filter(None, (why_no_capacity(one.capacity) for one in _measured(result, side))))
    if answers_of(result, side).verdict == "changed" and not result.allows_changed_answers:
        objections.append("its answers changed")
    return objections


def best_trial(result: AbResult) -> int | None:
    """The fastest trial that may win, or else the fastest of all that have a figure."""
    values = result.values_by_side()
    measured = [side for side in range(1, len(values)) if values[side]]
    sound = [side for side in measured if not objections_to(result, side)]
    best_of = max if HIGHER_IS_BETTER[result.metric] else min
    return best_of(sound or measured, key=lambda side: statistics.fmean(values[side]), default=None)


def _change_text(result: AbResult, change: stats.Change) -> str:
    text = f"{change.percent:+.1f}% {result.metric_text}"
    if change.interval:
        low, high = change.interval
        text += f" (95% interval {low:+.1f}% to {high:+.1f}%)"
    return text


def _sentence(verdict: Verdict, change: str, noise_pct: float | None) -> str:
    noise = f"launches here differ by about {noise_pct:.1f}%" if noise_pct else "launch noise is not measured"
    sentences: dict[Verdict, str] = {
        "faster": f"B is faster: {change}.",
        "slower": f"B is slower: {change}.",
        "equivalent": f"No detectable difference: {change}, within {stats.EQUIVALENT_PCT:.0f}%.",
        "inconclusive": f"No detectable difference: {change}; more launches would narrow it.",
        "provisional": f"Provisional: B shows {change}, from one launch; {noise}.",
        "invalid": f"B showed {change}.",
    }
    return sentences[verdict]


def _against_no_capacity(result: AbResult, best: int) -> AbResult:
    """The verdict where A missed the limits even with one stream, so that there is no percentage to give."""
    values = result.values_by_side()[best]
    tok_s = statistics.geometric_mean(values)
    served = f"B serves {tok_s:,.0f} tok/s within {result.slo}, which A misses even with one stream."
    verdict: Verdict = "faster" if min(len(values), len(_measured(result, 0))) > 1 else "provisional"
    edits = result.side_edits[best] if result.side_edits else ()
    if objections := objections_to(result, best):
        served = f"B cannot win: {', and '.join(objections)}. {served}"
        verdict = "invalid"
        edits = ()
    return replace(result, verdict=verdict, best=best, sentence=served, edits=edits, answers=answers_of(result, best))


def has_no_capacity_anywhere(result: AbResult) -> bool:
    capacities = [launch.capacity for launch in result.launches if isinstance(launch, MeasuredLaunch)]
    return bool(capacities) and all(capacity and capacity.concurrency == 0 for capacity in capacities)


def _why_no_verdict(result: AbResult) -> str:
    if has_no_capacity_anywhere(result):
        return f"Every set-up missed {result.slo} even with one stream. Loosen the limits, or shorten the prompts."
    return "No verdict: a side gave no figure."


def with_verdict(result: AbResult) -> AbResult:
    """Judges the best trial, as B, against the baseline."""
    values = result.values_by_side()
    best = best_trial(result)
    if best and not (result.failure or values[0]) and any(launch.capacity for launch in _measured(result, 0)):
        return _against_no_capacity(result, best)
    if result.failure or best is None or not values[0]:
        sentence = result.failure or _why_no_verdict(result)
        return replace(result, verdict="invalid", sentence=sentence, edits=(), answers=NOT_COMPARED)
    higher_is_better = HIGHER_IS_BETTER[result.metric]
    change = stats.compare(values[0], values[best], higher_is_better)
    objections = {"A": _flaws(result, 0, best), "B": objections_to(result, best)}
    sentences = [f"{name} cannot win: {', and '.join(texts)}." for name, texts in objections.items() if texts]
    verdict: Verdict = "invalid" if sentences else change.verdict
    is_ahead = verdict != "invalid" and (change.percent > 0) == higher_is_better
    return replace(
        result,
        verdict=verdict,
        change_pct=change.percent,
        interval_pct=change.interval,
        best=best,
        sentence=" ".join([*sentences, _sentence(verdict, _change_text(result, change), result.noise_pct)]),
        edits=result.side_edits[best] if is_ahead and result.side_edits else (),
        answers=answers_of(result, best),
    )


def confirmation_of(trials: AbResult, launches: int) -> AbResult:
    """A fresh comparison of the best trial with the baseline.

    The trial's first launch does not count again: it was picked for being the best, so it is partly luck.
    """
    assert trials.best and trials.side_edits and trials.side_answers
    best = trials.best
    return replace(
        trials,
        sides=(trials.sides[0], trials.sides[best]),
        side_edits=((), trials.side_edits[best]),
        side_answers=(None, trials.side_answers[best]),
        order=tuple(stats.abba(launches)),
        launches=(),
        sweep=replace(trials, finished=True),
        notes=None,
        verdict=None,
        change_pct=None,
        interval_pct=None,
        best=None,
        sentence=None,
        edits=None,
        answers=None,
    )
