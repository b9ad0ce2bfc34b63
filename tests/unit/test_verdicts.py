"""Which trial wins, and how often one wins by chance."""

import random
from dataclasses import replace

import pytest

from servedeck.backends.measure import verdicts
from servedeck.backends.measure.experiment import parse_trial
from servedeck.backends.measure.workload import make_workload
from servedeck.backends.protocol.answers import AnswersComparison
from servedeck.backends.protocol.results import AbResult, MeasuredLaunch

WORKLOAD = make_workload().summary()
CHANGED = AnswersComparison("changed", "The answers changed.")


def launch(side, value, suspect=0, loops=0, requests=4):
    return MeasuredLaunch(side, None, value, None, errors=0, suspect=suspect, requests=requests, loops=loops)


def judged(launches, **fields):
    sides = range(1 + max(one.side for one in launches))
    result = AbResult(
        *(0, "local", None, "", False, "", "decode_tok_s", 1, WORKLOAD),
        sides=tuple(map(str, sides)),
        order=tuple(one.side for one in launches),
        launches=tuple(launches),
        side_edits=tuple((f"flag={side}",) for side in sides),
        side_answers=(None,) * len(sides),
    )
    return verdicts.with_verdict(replace(result, **fields))


def winner_of(speeds, noise):
    """One launch for each, with 2% between launches, and then the best against the first."""

    def measure(side):
        return speeds[side] * noise.gauss(1, 0.02)

    trials = judged([launch(side, measure(side)) for side in range(len(speeds))])
    confirming = verdicts.confirmation_of(trials, 4)
    launches = tuple(launch(side, measure(confirming.side_in_experiment(side))) for side in confirming.order)
    result = verdicts.with_verdict(replace(confirming, launches=launches))
    return result.edits if result.verdict == "faster" else None


def test_the_best_of_16_identical_setups_rarely_wins_and_a_real_gain_is_found():
    noise = random.Random(1)
    false_wins = sum(winner_of([100] * 17, noise) is not None for _ in range(600)) / 600
    found = sum(winner_of([100] * 16 + [110], noise) == ("flag=16",) for _ in range(300)) / 300
    print("false wins", false_wins, "found", found)
    assert false_wins <= 0.05 and found >= 0.9


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ({"suspect": 1, "loops": 1}, {}, "provisional"),
        ({}, {"suspect": 1, "loops": 1}, "provisional"),
        ({"suspect": 4, "loops": 4}, {"suspect": 4, "loops": 4}, "provisional"),
        ({}, {"suspect": 4, "loops": 4}, "invalid"),
        ({"requests": 300}, {"suspect": 1, "requests": 300}, "invalid"),
    ],
)
def test_only_an_excess_of_suspect_responses_on_one_side_counts(a, b, verdict):
    assert judged([launch(0, 100, **a), launch(1, 120, **b)]).verdict == verdict


def test_the_fastest_trial_is_passed_over_while_its_answers_changed():
    launches = [launch(0, 100), launch(1, 150), launch(2, 110)]
    assert judged(launches, side_answers=(None, CHANGED, None)).edits == ("flag=2",)
    assert judged(launches, side_answers=(None, CHANGED, None), allows_changed_answers=True).edits == ("flag=1",)
    none_may_win = judged(launches, side_answers=(None, CHANGED, CHANGED))
    assert (none_may_win.verdict, none_may_win.edits, round(none_may_win.change_pct)) == ("invalid", (), 50)


def test_a_trial_that_is_behind_gives_no_edits():
    assert judged([launch(0, 100), launch(1, 90)]).edits == ()
    assert judged([launch(0, 100), launch(1, 90)], metric="ttft_ms").edits == ("flag=1",)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("a=1 env.B=2  c=", ["a", "env.B", "c"]),
        ("name=two words", ["name"]),
        ('config={"a": "x y=1"}', ["config"]),
    ],
)
def test_a_trial_can_have_several_edits(text, keys):
    assert [edit.key for edit in parse_trial(text)] == keys
