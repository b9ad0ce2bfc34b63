"""Run records on the node."""

import base64
import hashlib
import json
import shutil
import stat
import subprocess

import pytest

from tests.support import rigs
from tests.support.box import SCRIPTED
from tests.support.waiting import wait_for


def test_a_record_is_complete_and_private(box):
    box.env |= box.gpu_env()
    box.profile(env={"NCCL_DEBUG": "WARN"})
    box.up()
    wait_for((box.record(1) / "facts.json").exists)
    parts = {path.stem: json.loads(path.read_text()) for path in box.record(1).glob("*.json")}
    assert (parts["run"]["user"], parts["run"]["env"]["NCCL_DEBUG"], parts["run"]["format"]) == ("ops", "WARN", 1)
    assert parts["effective"]["flags"]["mem_fraction_static"] == 0.85
    assert [phase["name"] for phase in parts["status"]["phases"]][:2] == ["init", "weights"]
    assert all(gpu["uuid"].startswith("GPU-") for gpu in parts["facts"]["hardware"]["gpus"])
    assert parts["facts"]["hardware"]["driver"] and parts["facts"]["code"]["versions"]["python"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (box.record(1), *box.record(1).iterdir())} == {0o700, 0o600}


def edited_between_two_runs(box):
    box.profile()
    box.up()
    wait_for((box.record(1) / "facts.json").exists)
    box.write("site/sglang/__init__.py", "# a debug print")
    box.up()
    diff = box.json("diff", "1", "2")
    return [(difference["section"], difference["name"]) for difference in diff["differences"]], diff["same"]


def test_a_file_that_differs_from_its_wheel_is_the_only_difference(box):
    empty = base64.urlsafe_b64encode(hashlib.sha256().digest()).decode().rstrip("=")
    box.write("site/sglang-9.9.dist-info/RECORD", f"sglang/__init__.py,sha256={empty},0\n")
    assert edited_between_two_runs(box) == (
        [("code", "edited sglang/__init__.py")],
        ["flags", "env", "model", "hardware"],
    )


def test_a_file_that_differs_from_its_checkout_is_the_only_difference(box):
    git = [rigs.program("git"), "-C", box.root / "site", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], check=True)
    assert edited_between_two_runs(box)[0] == [("code", "edited sglang/__init__.py")]


def test_a_damaged_record_hides_no_other_and_pruning_keeps_what_matters(box):
    box.profile()
    for _ in range(2):
        box.up()
    for _ in range(3):
        box.up("faults=crash", options=["--no-rollback"], status=1)
    (box.record(3) / "run.json").write_text('{"engine": "sgl')
    (box.record(4) / "status.json").write_text("[]")
    runs = box.json("runs", "--note", "1", "keep me")["runs"]
    assert [(run["run"], run["state"]) for run in runs] == [
        (5, "failed"),
        (4, "failed"),
        (3, "unknown"),
        (2, "stopped"),
        (1, "stopped"),
    ]
    assert "damaged" in box.run("diff", "3", "5", status=2).stderr
    box.run("prune", "--keep=1", status=2)
    assert box.json("prune", "--keep=1", "--yes")["removed"] == [3, 4]
    assert box.up()["run"] == 6


def test_a_cap_frees_the_middle_of_a_log_and_keeps_the_launch_and_the_end(box):
    box.profile()
    box.up()
    log = box.record(1) / "log"
    with log.open("a") as file:
        file.write("an ordinary line of a long day\n" * 1_000_000 + "the last line\n")
    box.run("runs", "--cap-log", "1", "1")
    assert log.stat().st_blocks * 512 < 6 << 20
    text = box.run("logs").stdout
    assert "server_args" in text and "the last line" in text and "\0" not in text
    assert text.count("MB of the log are missing here]") == 1
    assert box.servers()[0]["state"] == "ready"


def test_what_format_1_stored_still_opens_whole(box):
    stored = rigs.FIXTURES / "stored-1"
    shutil.copytree(stored / "machine", box.record(1).parents[1])
    shutil.copytree(stored / "config", box.root / "config" / "servedeck")
    runs = box.json("runs")["runs"]
    assert [(run["run"], run["state"], run["cause"], run["note"], run["baseline"]) for run in runs] == [
        (2, "failed", "oom_weights", None, False),
        (1, "stopped", None, "first", True),
    ]
    assert runs[1]["bench_tok_s"] > 0 and runs[1]["flags"]["max_running_requests"] == 8
    assert [d["name"] for d in box.json("diff", "1", "2")["differences"]] == ["faults"]
    assert "fired up" in box.run("logs", "--run=1").stdout
    variant = box.json("profile", "show", "variant")
    assert (variant["gpus"], variant["flags"]["tp-size"], variant["env"]) == ([0, 1], 2, {"HF_TOKEN": {"env": "TOKEN"}})


@pytest.mark.parametrize(
    ("then", "outcome"),
    [("nothing", "oom_runtime"), ("appended", "oom_runtime"), ("overwritten", None)],
)
def test_a_server_started_by_hand_that_ends_unwatched_keeps_the_end_of_its_log(box, then, outcome):
    log = box.root / "hand.log"
    with log.open("a") as file:
        server = box.spawn([*SCRIPTED, "--port", box.port], stdout=file, stderr=file)
    wait_for(lambda: [found["state"] for found in box.servers()] == ["ready"])
    launch = log.read_text()
    server.kill()
    server.wait()
    crash = (
        "Scheduler hit an exception: Traceback (most recent call last):\ntorch.OutOfMemoryError: CUDA out of memory\n"
    )
    other = launch.replace("ServerArgs(", "ServerArgs(tp_size=2, ")
    log.write_text({"nothing": launch + crash, "appended": launch + crash + other, "overwritten": other + crash}[then])
    assert [found["cause"] for found in box.servers()] == [outcome] * bool(outcome)
    (run,) = box.json("runs")["runs"]
    assert (run["state"], run["cause"]) == ("failed" if outcome else "stopped", outcome)
