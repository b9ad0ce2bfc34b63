"""No server, run, key or result is lost because others came after it, or because a file beside it is bad."""

import json
import os
import shutil
import signal
import time

import pytest

from servedeck.backends.agent.processes import procs
from tests.support.box import SCRIPTED, free_port, kill_all

BENCH = ["bench", "--requests=1", "--max-tokens=16"]
KEY = "the-imported-servers-key"


def launch_often(box, count, name="other", **flags):
    """One real launch and stop of another profile, and copies of its record for the rest."""
    box.profile(name, {"port": free_port(), **flags})
    first = box.up(name=name)["run"]
    box.run("down", f"--profile={name}", "--yes")
    box.run("runs")
    for run in range(first + 1, first + count):
        shutil.copytree(box.record(first), box.record(run))
        change(box.record(run) / "run.json", run=run)


def change(path, **fields):
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def results(box):
    return sorted((box.record(1).parents[1] / "results").glob("*.json"))


@pytest.mark.outside_ci
def test_a_crashed_server_is_listed_until_it_is_dismissed(box, tmux):
    box.profile()
    os.kill(box.up()["pid"], signal.SIGKILL)
    launch_often(box, 50)
    assert [(server["run"], server["state"]) for server in box.servers()] == [(1, "failed")]
    assert box.json("wait", "--profile=llm", status=1)["run"] == 1
    assert "fired up" in box.run("logs", "--profile=llm").stdout
    assert 1 not in box.json("prune", "--keep=45", "--yes")["removed"]
    tmux.open()
    tmux.see("llm run 1  FAILED")
    tmux.press("X")
    tmux.see("Dismissed llm")
    assert box.servers() == []


@pytest.mark.outside_ci
def test_down_dismisses_each_failure_in_turn_and_a_stopped_server_can_still_be_named(box):
    for name in ("one", "two"):
        box.profile(name, {"port": free_port(), "faults": "crash"})
        box.up(name=name, status=1)
    launch_often(box, 10)
    for left in (["one"], []):
        assert "Dismissed" in box.run("down").stderr
        assert [server["profile"] for server in box.servers()] == left
    assert "OutOfMemoryError" in box.run("logs", "--profile=one").stdout


@pytest.mark.outside_ci
def test_the_last_good_launch_is_found_behind_any_number_of_runs(box):
    box.profile()
    box.up("max-running-requests=7")
    box.run("down", "--yes")
    launch_often(box, 250, port=box.port)
    back = box.up("faults=crash", options=["--rollback"], status=1)["rolled_back"]
    assert (back["profile"], back["flags"]["max_running_requests"]) == ("llm", 7)


@pytest.mark.outside_ci
def test_an_imported_key_is_found_behind_another_profiles_launches_and_keys(box):
    box.by_hand("--api-key", KEY)
    box.run("profile", "import", "llm", "--from=local")
    box.run("down", "--yes")
    launch_often(box, 25, port=box.port, **{"api-key": "another-profiles-key"})
    box.run("prune", "--keep=1", "--yes")
    assert KEY in procs.argv(box.up()["pid"])


@pytest.mark.outside_ci
def test_pruning_keeps_each_profiles_last_good_run_and_key_and_says_so(box):
    box.profile("a", {"api-key": {"keep": True}})
    box.profile("b", {"port": free_port()})
    box.up(f"api-key={KEY}", "max-running-requests=7", name="a")
    box.run("down", "--yes")
    box.up(name="b"), box.up(name="b")
    assert box.json("prune", "--keep=1", "--yes")["removed"] == [2]
    assert "pruned 1 " in (box.record(1).parents[1] / "activity.jsonl").read_text()
    back = box.up("faults=crash", name="a", options=["--rollback"], status=1)["rolled_back"]
    assert back["flags"]["max_running_requests"] == 7 and KEY in procs.argv(back["pid"])


@pytest.mark.outside_ci
def test_the_baseline_and_an_old_runs_speed_outlast_any_number_of_benchmarks(box):
    box.profile()
    box.up()
    box.run(*BENCH)
    box.run("runs", "--baseline=1")
    box.up()
    box.run(*BENCH)
    newest = results(box)[-1]
    for number in range(120):
        shutil.copy(newest, newest.with_name(f"{newest.stem}{number:03}.json"))
    assert "against baseline run 1" in box.json(*BENCH)["against_baseline"]
    assert all(run["bench_tok_s"] for run in box.json("runs")["runs"])


WRONG_SHAPES = [
    ("result", {"format": 2, "levels": "in another form"}, "from a newer servedeck"),
    ("result", {"levels": [{"concurrency": "one"}]}, "damaged"),
    ("status.json", {"ready_at": "yesterday", "members": 5, "keeper": "x", "phases": [3]}, "damaged"),
    ("run.json", {"argv": 5}, "damaged"),
    ("stop.json", {"keeper": None}, "damaged"),
    ("facts.json", {"hardware": [], "code": 1}, "damaged"),
    ("secrets.json", {"values": ["x"]}, "damaged"),
]


@pytest.mark.outside_ci
def test_a_stored_file_of_the_wrong_shape_is_skipped_with_a_note(box):
    damage_each_file(box, launch_after=["status.json"])


def damage_each_file(box, launch_after):
    box.profile(flags={"api-key": KEY})
    box.up()
    box.run(*BENCH)
    box.up()
    box.run("down", "--yes")
    box.wait_until_empty()
    records = box.record(1).parents[1]
    intact = shutil.copytree(records, box.root / "intact")
    for name, fields, reason in WRONG_SHAPES:
        shutil.rmtree(records)
        shutil.copytree(intact, records)
        path = results(box)[0] if name == "result" else box.record(2) / name
        change(path, **fields)
        before = path.read_bytes()
        listed = box.json("runs")
        assert listed["notes"] == [f"{path} was skipped: it is {reason}."] and len(listed["runs"]) == 2
        if name in launch_after:
            assert box.up()["state"] == "ready" and box.json(*BENCH)["levels"]
        assert path.read_bytes() == before
        kill_all(box.processes())
        box.wait_until_empty()


def test_a_result_from_the_future_hides_no_later_one(box):
    box.profile(flags={"tok-s": 100})
    box.up()
    box.run(*BENCH)
    early = results(box)[0]
    change(early, time=time.time() + 1e9, levels=[{**json.loads(early.read_text())["levels"][0], "decode_tok_s": 1.5}])
    early.rename(early.with_name("bench-20990101T000000.000.json"))
    later = box.json(*BENCH)["levels"][0]["decode_tok_s"]
    assert box.json("runs")["runs"][0]["bench_tok_s"] == later


def test_each_launch_of_a_restart_loop_keeps_its_own_log(box, tmux):
    """Each dies when its gate opens, and the next one writes over the file a moment later."""
    serve = f"{' '.join(SCRIPTED)} --port {box.port} --faults crash --gate gate-$n --owned-by launch-$n"
    tmux.open()
    tmux.see("No server here")
    box.spawn(["sh", "-c", f"for n in 1 2 3 4; do {serve} > flap.log 2>&1; sleep 0.8; done"])
    for number in (1, 2, 3):
        tmux.see(f"run {number}  STARTING")
        box.write(f"gate-{number}", "")
    tmux.see("run 4  STARTING")
    assert [(run["state"], run["cause"]) for run in box.json("runs")["runs"][1:]] == [("failed", "oom_weights")] * 3
    for number in (1, 2, 3):
        text = box.run("logs", f"--run={number}").stdout
        assert f"launch-{number}" in text and "OutOfMemoryError" in text and text.count("server_args") == 1
