"""What the tuner launches, drops and declares the winner, on launches of known speed."""

import random
from dataclasses import replace

import pytest

from servedeck.backends.engines.tuning import Candidate
from servedeck.backends.measure import tuner, verdicts
from servedeck.backends.measure.budget import Budget
from servedeck.backends.measure.workload import make_workload
from servedeck.backends.protocol.results import AbResult, Capacity, FailedLaunch, MeasuredLaunch
from servedeck.tui.render.comparisons import comparison_lines

WORKLOAD = make_workload().summary()
TRIAL_S = 100


def knobs(*edits):
    return tuple(Candidate(edit.partition("=")[0], (edit,), "") for edit in edits)


def tuned(candidates, speed_of, budget_s=None, **figures):
    """As the runner does it. Returns the result, and the edits of each launch. A speed of None is a failed launch."""
    steering = tuner.Tuner(candidates, 4, budget_s=budget_s)
    launched = []
    budget = Budget(budget_s, 30, now=lambda: 1 + TRIAL_S * len(launched))
    side_edits = ((), *(candidate.edits for candidate in candidates))
    result = AbResult(
        *(0, "local", None, "", False, "", "total_tok_s", 64, WORKLOAD),
        sides=tuple(" ".join(edits) for edits in side_edits),
        order=tuple(range(len(side_edits))),
        side_edits=side_edits,
        side_answers=(None,) * len(side_edits),
        skipped=(),
    )

    def run_order(result):
        while True:
            result = steering.steered(result, budget)
            if edits := steering.to_try_together(result, budget):
                result = tuner.with_side(result, " ".join(edits), edits)
            if not result.remaining:
                return verdicts.with_verdict(result)
            side = result.remaining[0]
            launched.append(result.sides[side])
            budget.record(30, TRIAL_S - 30, answers_s=0)
            speed = speed_of(result.side_edits[side])
            launch = MeasuredLaunch(side, None, speed or None, None, 0, 0, **figures)
            if speed == 0:
                launch = replace(launch, capacity=Capacity(0, None, None, None, "ttft", None))
            launch = FailedLaunch(side, None, None, 0, 0) if speed is None else launch
            result = replace(result, launches=(*result.launches, launch))

    result = run_order(result)
    if tuner.has_a_trial_ahead(result):
        result = run_order(verdicts.confirmation_of(result, steering.launches_to_confirm(TRIAL_S)))
    return tuner.with_conclusion(result), launched


def product_of(factors, noise=None):
    def speed_of(edits):
        speed = 100 * (noise.gauss(1, 0.02) if noise else 1)
        for edit in edits:
            if factors.get(edit, 1) is None:
                return None
            speed *= factors.get(edit, 1)
        return speed

    return speed_of


def test_of_16_identical_setups_few_win_and_a_tenth_more_is_found():
    candidates = knobs(*(f"flag{number}=1" for number in range(16)))
    noise = random.Random(1)
    false_wins = sum(bool(tuned(candidates, product_of({}, noise))[0].edits) for _ in range(300)) / 300
    found = sum("flag7=1" in tuned(candidates, product_of({"flag7=1": 1.1}, noise))[0].edits for _ in range(150)) / 150
    print(f"false wins {false_wins:.1%}, found {found:.1%}")
    assert false_wins <= 0.05 and found >= 0.9


def test_a_failure_or_a_loss_ends_its_knob_and_independent_gains_are_tried_together():
    candidates = knobs("a=1", "a=2", "a=3", "b=1", "b=2", "c=1", "c=2", "c=3")
    result, launched = tuned(
        candidates, product_of({"a=1": 1.2, "a=2": None, "b=1": 0.9, "c=1": 1.1, "c=2": 1.3, "c=3": 1.25})
    )
    assert launched[:8] == ["", "a=1", "a=2", "b=1", "c=1", "c=2", "c=3", "c=2 a=1"]
    assert [(one.label, one.why) for one in result.skipped] == [
        ("a=3", "a=2 failed, and this goes further"),
        ("b=2", "b=1 gained nothing, and this goes further"),
    ]
    assert (result.verdict, result.edits, result.change_pct) == ("faster", ("c=2", "a=1"), pytest.approx(56))


def test_what_eases_the_profiles_limit_comes_first_and_what_cannot_matter_is_skipped():
    plain, kv, latency, large = knobs("plain=1", "kv=1", "latency=1", "large=1")
    candidates = (plain, replace(latency, eases=("tpot",)), replace(kv, eases=("kv",)), replace(large, needs_streams=9))
    result, launched = tuned(candidates, product_of({}), bottleneck="kv", capacity=Capacity(8, None, 1, 100, "tpot", 9))
    assert launched == ["", "kv=1", "latency=1", "plain=1"]
    assert (result.edits, result.sentence[:26], result.skipped[0].label) == ((), tuner.NOTHING_WON, "large=1")


def test_trials_that_set_the_same_flag_are_not_planned_together():
    longer, shorter = (Candidate(knob, (f"steps={steps}",), "") for knob, steps in (("longer", 3), ("shorter", 1)))
    assert not tuner.Tuner((longer, shorter), 4).can_combine
    assert tuner.Tuner((longer, *knobs("a=1")), 4).can_combine


def test_a_narrow_screen_cuts_a_trials_remark_before_its_value():
    result, _ = tuned(knobs("max-running-requests=4", "max-running-requests=16"), product_of({}))
    failed = FailedLaunch(2, None, None, 0, 0, "failed to launch: " + "out of memory " * 10)
    lines = comparison_lines(replace(result, launches=(*result.launches[:2], failed)), 56)
    assert any("max-running-requests=16" in "".join(text for text, _ in row) for row in lines)


def test_a_lucky_trial_is_dropped_after_two_launches_a_side():
    speeds = iter([100, 110, 100, 99, 98, 101])
    result, launched = tuned(knobs("a=1"), lambda edits: next(speeds))
    assert (len(launched), result.edits, result.sentence[:26]) == (6, (), tuner.NOTHING_WON)


def test_trials_that_all_fail_leave_the_profile_standing():
    result, _ = tuned(knobs("a=1", "b=1"), product_of({"a=1": None, "b=1": None}))
    assert (result.verdict, result.sentence[:26]) == ("inconclusive", tuner.NOTHING_WON)


def test_a_profile_with_failed_requests_is_not_said_to_be_unbeaten():
    result, _ = tuned(knobs("a=1"), product_of({"a=1": 2}))
    failing = [replace(launch, errors=1 - launch.side) for launch in result.launches]
    result = tuner.with_conclusion(verdicts.with_verdict(replace(result, launches=tuple(failing))))
    assert (result.verdict, result.edits) == ("invalid", ())
    assert result.sentence.startswith("The best trial could not be confirmed. A cannot win: it had 4 failed requests")
    at_capacity = [replace(launch, capacity=Capacity(8, None, 1, 99, "errors", 9)) for launch in failing]
    assert verdicts.with_verdict(replace(result, launches=tuple(at_capacity))).verdict == "faster"


def test_limits_that_nothing_meets_are_named():
    result, _ = tuned(knobs("a=1"), lambda edits: 0)
    assert result.verdict == "invalid" and "even with one stream" in result.sentence


def test_any_confirmed_capacity_beats_a_profile_that_has_none():
    result, _ = tuned(knobs("a=1", "a=2"), lambda edits: 50 if edits == ("a=2",) else 0)
    assert (result.verdict, result.edits, result.change_pct) == ("faster", ("a=2",), None)


@pytest.mark.parametrize("budget_s", range(50, 2600, 170))
def test_it_keeps_to_any_budget_and_claims_no_win_that_it_has_not_confirmed(budget_s):
    edits = [f"flag{number}=1" for number in range(12)]
    result, launched = tuned(knobs(*edits), product_of(dict.fromkeys(edits, 1.1)), budget_s)
    assert len(launched) == 1 or TRIAL_S * len(launched) + 30 <= budget_s
    assert bool(result.edits) == (budget_s > 630) == (result.verdict == "faster")
    assert len(result.launches) >= 4 if result.edits else "budget" in result.sentence
