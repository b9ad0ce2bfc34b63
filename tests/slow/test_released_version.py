"""An upgrade under a running server: the first release launches it, and this version takes over."""

import json

import pytest

from tests.support import releases
from tests.support.box import SERVEDECK, is_alive
from tests.support.record_release import WORKLOAD, launch, write_profile
from tests.support.waiting import wait_for

RELEASE = "7f3b166"


def test_this_version_takes_over_a_server_whose_keeper_is_the_released_one(box):
    if not releases.is_in_history(RELEASE):
        pytest.skip(f"commit {RELEASE} is not in this checkout's git history")
    box.program = releases.unpack(RELEASE, box.root / "release")
    assert "--no-rollback" not in box.run("up", "--help").stdout, "this is not the released code"
    write_profile(box)
    launch(box)
    launch(box, "max-running-requests=8")
    speed = box.json("bench", *WORKLOAD)["levels"][0]["decode_tok_s"]
    old = json.loads((box.record(2) / "status.json").read_text())
    old_keeper = old["keeper"][0]

    box.program = SERVEDECK
    (server,) = box.servers()
    assert (server["state"], server["run"], server["profile"], server["pid"]) == ("ready", 2, "llm", old["pid"])
    runs = box.json("runs")
    assert [(run["state"], run["bench_tok_s"]) for run in runs["runs"]] == [("ready", speed), ("stopped", None)]
    assert runs["notes"] == []
    assert [difference["name"] for difference in box.json("diff", "1", "2")["differences"]] == ["max_running_requests"]
    assert is_alive(old_keeper)

    failed = box.up("faults=crash", status=1)
    restored = failed["rolled_back"]
    assert (failed["cause"], restored["state"], restored["run"]) == ("oom_weights", "ready", 4)
    assert restored["flags"]["max_running_requests"] == 8
    wait_for(lambda: not is_alive(old_keeper))
    assert box.json("bench", *WORKLOAD)["levels"][0]["errors"] == 0

    assert box.json("down", "--yes")["state"] == "stopped"
    box.wait_until_empty()
    assert [run["state"] for run in box.json("runs")["runs"]] == ["stopped", "failed", "stopped", "stopped"]
