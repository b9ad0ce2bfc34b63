"""Restarts whose outcome, fault and moment are drawn by lot."""

import collections
import random

import pytest

from tests.support.fault_node import SCRIPTED_FAULTS, FaultNode
from tests.support.faults import FAULTS, STEPS, strike

NEED_A_KEEPER = ("keeper", "keeper-and-console", "disk-stays-full")


def draw_moment(lots, fault, outcome):
    """A step that is held open, or some time after the restart has passed it."""
    steps = [step for step in STEPS if outcome != "good" or step not in ("cleanup", "rollback")]
    if fault == "disk-stays-full" or lots.random() < 0.4:
        return lots.choice(steps), None
    if fault not in NEED_A_KEEPER and lots.random() < 0.2:
        return "plan", lots.uniform(0, 1)
    return lots.choice(steps), lots.uniform(0, 0.5)


@pytest.mark.timeout(3600)
def test_100_restarts_with_random_faults(box):
    node = FaultNode(box, small_disk=True)
    lots = random.Random(14)
    counts = collections.Counter()
    for number in range(1, 101):
        fault = lots.choice(list(FAULTS))
        outcome = lots.choice(list(SCRIPTED_FAULTS))
        step, lag_s = draw_moment(lots, fault, outcome)
        print(number, fault, outcome, step, lag_s, flush=True)
        strike(node, fault, step, outcome, lag_s)
        counts[fault] += 1
    print(dict(counts))
    assert counts.keys() == FAULTS.keys()
    box.run("down", "--profile=llm", "--yes")
    box.wait_until_empty(but=[process.pid for process in node.bystanders])
