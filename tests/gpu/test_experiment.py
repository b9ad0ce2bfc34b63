"""A whole experiment whose result is known: without CUDA graphs, one stream decodes more slowly."""

import pytest

from tests.gpu.launches import GRAPHS_OFF, PROFILE
from tests.gpu.steps import ON_ONE_GPU

pytestmark = ON_ONE_GPU
LAUNCHES_A_SIDE = 2


@pytest.fixture(scope="module")
def result(commands, launcher):
    workload = ["--concurrency=1", "--requests=3", "--max-tokens=128", "--ignore-eos"]
    return commands.json("ab", PROFILE, f"--b={GRAPHS_OFF}", f"--launches={LAUNCHES_A_SIDE}", *workload, "--yes")


def test_graphs_off_is_slower_with_the_same_answers(result, note):
    note(result["sentence"])
    assert result["verdict"] == "slower"
    assert result["answers"]["verdict"] == "same"
    assert result["edits"] == []


def test_the_table_has_both_sides_as_they_were_launched(result, commands, launcher, note):
    profile, graphs_off = commands.json("experiments")["rows"]
    note(f"{profile['value']} tok/s with graphs, {graphs_off['value']} without.")
    assert (profile["edits"], graphs_off["edits"]) == ([], [GRAPHS_OFF])
    assert profile["launches"] == graphs_off["launches"] == LAUNCHES_A_SIDE
    assert "Capturing batches" in launcher.save_log("graphs-on", profile["runs"][0])
    assert "Capturing batches" not in launcher.save_log("graphs-off", graphs_off["runs"][0])


def test_the_profile_is_left_serving(result, commands, note):
    note(result["left_running"])
    (server,) = commands.json("status")["nodes"][0]["servers"]
    assert (server["state"], result["running_side"]) == ("ready", 0)
    assert server["graph_capture"]
