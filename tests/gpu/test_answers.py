"""The noise in a GPU's answers. Other kernels must stay within it, and a real fault must stand out from it."""

import json

import pytest

from tests.gpu.launches import GRAPHS_OFF
from tests.gpu.steps import ON_ONE_GPU

pytestmark = ON_ONE_GPU
WRONG_ROPE_BASE = 1000
# transformers 5 reads the second key, and older ones the first.
WRONG_ROPE = {"rope_theta": WRONG_ROPE_BASE, "rope_parameters": {"rope_type": "default", "rope_theta": WRONG_ROPE_BASE}}


@pytest.fixture(scope="module")
def baseline_run(commands, launcher):
    launch = launcher.up("baseline", [])
    launch.require_ready()
    commands.json("answers")
    return launch.document["run"]


@pytest.fixture
def compare(baseline_run, commands, launcher, note):
    def launch_and_compare(name, edits):
        launcher.up(name, edits).require_ready()
        comparison = commands.servedeck("answers", f"--against={baseline_run}", "--json").document(status=None)
        note(comparison["sentence"])
        return comparison["verdict"]

    return launch_and_compare


def test_other_kernels_give_the_same_answers(compare):
    assert compare("harmless", [GRAPHS_OFF, "chunked-prefill-size=128", "disable-radix-cache=true"]) == "same"


def test_a_wrong_rope_base_changes_the_answers(compare):
    assert compare("wrong-rope", [f"json-model-override-args='{json.dumps(WRONG_ROPE)}'"]) == "changed"
