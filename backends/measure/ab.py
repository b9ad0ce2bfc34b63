"""Plans and judges comparisons of set-ups by whole launches: A against B, or a sweep over several values."""

import hashlib
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

from servedeck.backends.measure import stats, storing
from servedeck.backends.measure.workload import Workload
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.planning import plan_launch
from servedeck.backends.operations.plans import Plan
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.operations.way_back import turned_off
from servedeck.backends.protocol.operations.measuring import FindComparisons
from servedeck.backends.protocol.results import METRIC_NAMES, AbResult, Metric, Verdict
from servedeck.backends.runs.run import FlagChange
from servedeck.profiles.edits import changes

HIGHER_IS_BETTER: dict[Metric, bool] = {"decode_tok_s": True, "total_tok_s": True, "ttft_ms": False}
LEVEL_S = 20
"""About how long one level of a benchmark takes."""


@dataclass(frozen=True)
class Experiment:
    """The set-ups to compare, and how to measure them."""

    sides: list[Draft]
    """The first is the baseline."""
    workload: Workload
    launches: int = 4
    chosen_metric: Metric | None = None
    running: Server | None = None
    """A server that is the first side already, and is measured without a restart."""

    @property
    def concurrency(self) -> int:
        return max(self.workload.concurrency)

    @property
    def metric(self) -> Metric:
        if self.chosen_metric:
            return self.chosen_metric
        return "decode_tok_s" if self.concurrency == 1 else "total_tok_s"

    @property
    def order(self) -> list[int]:
        return stats.abba(self.launches) if len(self.sides) == 2 else list(range(len(self.sides)))

    @property
    def key(self) -> str:
        """The same for a comparison that is asked for again, which then resumes."""
        profiles = [without_secrets(side.profile).document() for side in self.sides]
        parts = [
            profiles,
            self.workload.summary().id,
            self.workload.concurrency,
            self.workload.requests,
            self.order,
            self.metric,
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]

    @property
    def is_a_a(self) -> bool:
        a = without_secrets(self.sides[0].profile)
        b = without_secrets(self.sides[1].profile)
        return not changes(a, b, self.sides[0].canonical) and (a.command, a.gpus) == (b.command, b.gpus)

    def labels(self, describe: Callable[[FlagChange], str] = str) -> list[str]:
        first = without_secrets(self.sides[0].profile)
        labels = [self.sides[0].name or "as it runs"]
        for side in self.sides[1:]:
            edits = changes(first, without_secrets(side.profile), side.canonical)
            text = ", ".join(describe(FlagChange(edit.key, old, edit.value)) for edit, old in edits)
            labels.append(side.name if side.name != self.sides[0].name else text or "the same (A/A)")
        return labels


@dataclass(frozen=True)
class Schedule:
    """An experiment with its plans, ready to be confirmed."""

    experiment: Experiment
    plans: list[Plan]
    """One for each side, made before anything is stopped."""
    result: AbResult
    """With the launches of an interrupted attempt."""

    @property
    def remaining(self) -> list[int]:
        return self.experiment.order[len(self.result.launches) :]

    @property
    def dropped_changes(self) -> list[FlagChange]:
        """How side A differs from the server that runs now, as after `up --set`."""
        plan = self.plans[0]
        if self.experiment.running or not any(server.alive for server in plan.stops):
            return []
        return [change for launch in plan.launches for change in launch.changes]

    def without_rollback(self) -> "Schedule":
        return replace(self, plans=[turned_off(plan) for plan in self.plans])

    @property
    def restarts(self) -> int:
        if self.experiment.running and not self.result.launches:
            return len(self.remaining) - 1
        return len(self.remaining)

    @property
    def expected_s(self) -> float | None:
        launch_s = max((launch.expected_s or 0 for plan in self.plans for launch in plan.launches), default=0)
        if not launch_s:
            return None
        levels = len(self.remaining) * len(self.experiment.workload.concurrency)
        return launch_s * self.restarts + LEVEL_S * levels


async def schedule(fleet: Fleet, experiment: Experiment) -> Schedule:
    plans = [await plan_launch(fleet, side) for side in experiment.sides]
    node = fleet.node(plans[0].launches[0].spec.node)
    result = AbResult(
        time=node.now(),
        node=node.name,
        run=None,
        hardware=storing.hardware_id(node),
        simulated=node.spec.simulated,
        key=experiment.key,
        metric=experiment.metric,
        concurrency=experiment.concurrency,
        workload=experiment.workload.summary(),
        sides=tuple(experiment.labels()),
        order=tuple(experiment.order),
    )
    earlier = await node.ask(
        FindComparisons(hardware=result.hardware, metric=result.metric, concurrency=result.concurrency)
    )
    last_attempt = next((other for other in earlier if other.key == result.key), None)
    if last_attempt and not last_attempt.finished and not experiment.running:
        result = last_attempt
    alike = [other for other in earlier if other is not result and not storing.why_not_comparable(other, result)]
    noise_pct = stats.launch_spread_pct([values for other in alike for values in other.values_by_side()])
    return Schedule(experiment, plans, replace(result, noise_pct=noise_pct))


def _flaws(result: AbResult, side: int) -> str:
    launches = [launch for launch in result.launches if launch.side == side]
    counts = {
        "failed requests": sum(launch.errors for launch in launches),
        "suspect responses": sum(launch.suspect for launch in launches),
        "launches with no figure": sum(not launch.value for launch in launches),
    }
    return " and ".join(f"{count} {what}" for what, count in counts.items() if count)


def _best_side(result: AbResult) -> int:
    """Of all but A, the best with clean output."""
    values = result.values_by_side()
    clean = [side for side in range(1, len(values)) if values[side] and not _flaws(result, side)]
    best_of = max if HIGHER_IS_BETTER[result.metric] else min
    return best_of(clean, key=lambda side: statistics.fmean(values[side]), default=1)


def _change_text(result: AbResult, change: stats.Change) -> str:
    text = f"{change.percent:+.1f}% {METRIC_NAMES[result.metric]} at concurrency {result.concurrency}"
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
        "provisional": f"Provisional: B shows {change}, from one launch each; {noise}.",
        "invalid": f"B showed {change}.",
    }
    return sentences[verdict]


def with_verdict(result: AbResult) -> AbResult:
    """Of a sweep, B is the best side with clean output."""
    values = result.values_by_side()
    best = _best_side(result)
    if result.failure or not (values[0] and values[best]):
        return replace(result, verdict="invalid", sentence=result.failure or "No verdict: a side gave no figure.")
    change = stats.compare(values[0], values[best], HIGHER_IS_BETTER[result.metric])
    flaws = {"A": _flaws(result, 0), "B": _flaws(result, best)}
    objections = [f"{name} cannot win: it had {text}." for name, text in flaws.items() if text]
    verdict: Verdict = "invalid" if objections else change.verdict
    return replace(
        result,
        verdict=verdict,
        change_pct=change.percent,
        interval_pct=change.interval,
        best=best,
        sentence=" ".join([*objections, _sentence(verdict, _change_text(result, change), result.noise_pct)]),
    )
