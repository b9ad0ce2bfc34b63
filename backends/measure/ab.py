"""Plans and judges comparisons of set-ups by whole launches: A against B, or a sweep over several values."""

import hashlib
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.measure import results, stats
from servedeck.backends.measure.workload import Workload
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.state import Server
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.importing import without_secrets
from servedeck.backends.operations.plans import Plan, plan_launch
from servedeck.backends.operations.rollback import turned_off
from servedeck.profiles.edits import changes
from servedeck.profiles.values import change_text

Json = dict[str, Any]
METRICS = {"decode_tok_s": True, "total_tok_s": True, "ttft_ms": False}
"""Each with whether more is better."""


@dataclass(frozen=True)
class Experiment:
    sides: list[Draft]
    """The first is the baseline."""
    workload: Workload
    launches: int = 4
    chosen_metric: str | None = None
    running: Server | None = None
    """A server that is the first side already, and is measured without a restart."""

    @property
    def concurrency(self) -> int:
        return max(self.workload.concurrency)

    @property
    def metric(self) -> str:
        return self.chosen_metric or ("decode_tok_s" if self.concurrency == 1 else "total_tok_s")

    @property
    def order(self) -> list[int]:
        return stats.abba(self.launches) if len(self.sides) == 2 else list(range(len(self.sides)))

    @property
    def key(self) -> str:
        """The same for a comparison that is asked for again, which then resumes."""
        profiles = [without_secrets(side.profile).document() for side in self.sides]
        parts = [
            profiles,
            self.workload.document()["id"],
            self.workload.concurrency,
            self.workload.requests,
            self.order,
            self.metric,
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]

    @property
    def is_a_a(self) -> bool:
        a, b = (without_secrets(side.profile) for side in self.sides[:2])
        return not changes(a, b, self.sides[0].canonical) and (a.command, a.gpus) == (b.command, b.gpus)

    def labels(self, describe: Callable[[str, Any, Any], str] = change_text) -> list[str]:
        first = without_secrets(self.sides[0].profile)
        labels = [self.sides[0].name or "as it runs"]
        for side in self.sides[1:]:
            edits = changes(first, without_secrets(side.profile), side.canonical)
            text = ", ".join(describe(edit.key, old, edit.value) for edit, old in edits)
            labels.append(side.name if side.name != self.sides[0].name else text or "the same (A/A)")
        return labels


@dataclass(frozen=True)
class Schedule:
    experiment: Experiment
    plans: list[Plan]
    """One for each side, made before anything is stopped."""
    result: Json
    """With the launches of an interrupted attempt."""

    @property
    def remaining(self) -> list[int]:
        return self.experiment.order[len(self.result["launches"]) :]

    @property
    def dropped_changes(self) -> list[tuple[str, Any, Any]]:
        """How side A differs from the server that runs now, as after `up --set`."""
        plan = self.plans[0]
        if self.experiment.running or not any(server.alive for server in plan.stops):
            return []
        return [change for launch in plan.launches for change in launch.changes]

    def without_rollback(self) -> "Schedule":
        return replace(self, plans=[turned_off(plan) for plan in self.plans])

    @property
    def restarts(self) -> int:
        return len(self.remaining) - bool(self.experiment.running and not self.result["launches"])

    @property
    def expected_s(self) -> float | None:
        each = max((launch.expected_s or 0 for plan in self.plans for launch in plan.launches), default=0)
        return (
            each * self.restarts + 20 * len(self.remaining) * len(self.experiment.workload.concurrency)
            if each
            else None
        )


async def schedule(fleet: Fleet, experiment: Experiment) -> Schedule:
    plans = [await plan_launch(fleet, side) for side in experiment.sides]
    node = fleet.node(plans[0].launches[0].member.node)
    here = results.stamp(node, None)
    earlier = await results.stored(
        node, "ab", hardware=here["hardware"], metric=experiment.metric, concurrency=experiment.concurrency
    )
    fresh = {
        **here,
        "key": experiment.key,
        "metric": experiment.metric,
        "concurrency": experiment.concurrency,
        "workload": experiment.workload.document(),
        "sides": experiment.labels(),
        "order": experiment.order,
        "launches": [],
        "finished": False,
    }
    last = next((result for result in earlier if result.get("key") == experiment.key), None)
    resumed = last if last and not last["finished"] and not experiment.running else None
    alike = [result for result in earlier if not results.comparable(result, fresh)]
    noise = stats.launch_spread_pct(
        [values for result in alike if result is not resumed for values in values_of(result)]
    )
    return Schedule(experiment, plans, {**(resumed or fresh), "noise_pct": noise})


def values_of(result: Json) -> list[list[float]]:
    launches = result["launches"]
    return [
        [one["value"] for one in launches if one["side"] == side and one["value"]]
        for side in range(len(result["sides"]))
    ]


def flaws_of(result: Json, side: int) -> str:
    own = [launch for launch in result["launches"] if launch["side"] == side]
    counts = {"failed requests": sum(o["errors"] for o in own), "suspect responses": sum(o["suspect"] for o in own)}
    counts["launches with no figure"] = sum(not launch["value"] for launch in own)
    return " and ".join(f"{count} {what}" for what, count in counts.items() if count)


def judge(result: Json) -> Json:
    """The verdict and its sentence. Of a sweep, B is the best side with clean output."""
    values, better = values_of(result), 1 if METRICS[result["metric"]] else -1
    clean = [side for side in range(1, len(values)) if values[side] and not flaws_of(result, side)]
    b = max(clean, key=lambda side: better * statistics.fmean(values[side]), default=1)
    blank = {"verdict": "invalid", "change_pct": None, "interval_pct": None, "best": b}
    if result.get("failure") or not (values[0] and values[b]):
        return {**blank, "best": None, "sentence": result.get("failure") or "No verdict: a side gave no figure."}
    change = stats.compare(values[0], values[b], METRICS[result["metric"]])
    size = f"{change.percent:+.1f}% {result['metric']} at concurrency {result['concurrency']}"
    size += f" (95% interval {change.interval[0]:+.1f}% to {change.interval[1]:+.1f}%)" if change.interval else ""
    noise = (
        f"launches here differ by about {result['noise_pct']:.1f}%"
        if result.get("noise_pct")
        else "launch noise is not measured"
    )
    sentences = {
        "faster": f"B is faster: {size}.",
        "slower": f"B is slower: {size}.",
        "equivalent": f"No detectable difference: {size}, within {stats.EQUIVALENT_PCT:.0f}%.",
        "inconclusive": f"No detectable difference: {size}; more launches would narrow it.",
        "provisional": f"Provisional: B shows {size}, from one launch each; {noise}.",
    }
    figures = {"change_pct": change.percent, "interval_pct": change.interval and list(change.interval)}
    flawed = [
        f"{name} cannot win: it had {flaws}" for name, side in (("A", 0), ("B", b)) if (flaws := flaws_of(result, side))
    ]
    if flawed:
        return {**blank, **figures, "sentence": f"{'. '.join(flawed)}. B showed {size}."}
    return {**blank, **figures, "verdict": change.verdict, "sentence": sentences[change.verdict]}
