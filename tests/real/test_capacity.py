"""Open loops, capacity and tuning through the real agent, on a scripted server that batches at a known pace."""

import json
import signal

import pytest

from tests.support import golden
from tests.support.load import Client
from tests.support.waiting import wait_for

# A request holds its slot for 0.8 s. One that has to wait for another misses the limit, however busy this machine is.
SLOW = {"step-ms": 200, "enable-metrics": True}
QUICK = {"step-ms": 10, "enable-metrics": True}
SMALL = ["--concurrency=4", "--requests=4", "--max-tokens=16", "--no-answers", "--yes"]


def test_an_open_loop_sends_on_time_whatever_the_server_does_and_other_limits_apply_later(box):
    arrivals = box.root / "arrivals"
    box.profile(flags={**SLOW, "max-running-requests": 1, "arrivals-file": str(arrivals)}, slo={"ttft": "750ms"})
    box.up()
    words = [
        "--rate=50",
        "--requests=4",
        "--input-tokens=90",
        "--shared-prefix=85",
        "--output-tokens=4",
        "--yes",
        "--export-vllm=v.json",
    ]
    (level,) = box.json("bench", *words)["levels"]
    sent = [float(time) for time in arrivals.read_text().split()[-4:]]
    assert sent[-1] - sent[0] < 0.8 and level["ttft_ms"]["p95"] > 2000
    assert (level["rate"], level["concurrency"], level["attainment_pct"]) == (50, None, 25)
    assert [timing["input_tokens"] for timing in level["timings"]] == [90] * 4
    assert json.loads((box.root / "v.json").read_text())["request_goodput"] == level["goodput_rps"]

    (again,) = box.json("bench", "--last", "--slo=e2e=1m")["levels"]
    assert (again["attainment_pct"], again["timings"], len(arrivals.read_text().split())) == (100, level["timings"], 10)


def test_capacity_finds_the_slots_and_asks_first_beside_other_traffic(box):
    box.profile(flags={"step-ms": 100, "max-running-requests": 3, "enable-metrics": True})
    box.up()
    words = ["capacity", "--slo=ttft=550ms", "--max-tokens=16", "--requests=6", "--no-rate"]
    with Client(box.port).load(streams=1, tokens=8):
        wait_for(lambda: box.servers()[0]["traffic"]["requests"])
        assert "Add --yes" in box.run(*words, status=4).stderr
        plan = box.run("tune", "llm", "--slo=ttft=1s", status=2).stderr
        plan = " ".join(plan.split())
        assert plan.count("try ") > 1 and plan.count("in flight") <= 1 and "skew the figures" in plan
    result = box.json(*words, "--yes")
    assert (result["concurrency"], result["limited_by"], result["attainment_pct"]) == (3, "ttft", 100)
    assert result["total_tok_s"] == pytest.approx(30, rel=0.1)
    golden.assert_keys_kept("keys-of-capacity", {"capacity": result})
    (row,) = box.json("experiments")["rows"]
    assert (row["value"], row["concurrency"]) == (pytest.approx(result["total_tok_s"]), 3)


@pytest.mark.outside_ci
def test_capacity_confirms_a_rate(box):
    box.profile(flags={"step-ms": 10, "max-running-requests": 8, "enable-metrics": True})
    box.up()
    assert "0 requests on record" in box.run("bench", "--like-run=this", status=2).stderr
    result = box.json("capacity", "--slo=ttft=60ms", "--max-tokens=30", "--requests=60")
    assert 7 <= result["concurrency"] <= 9 and 8 < result["rate"] < 8 / 0.3
    assert next(level for level in result["levels"] if level["rate"] == result["rate"])["attainment_pct"] >= 95


@pytest.mark.outside_ci
def test_a_files_own_lengths_set_the_ramp_and_a_queue_that_no_limit_notices_is_named(box):
    box.profile(flags={"step-ms": 40, "max-running-requests": 4})
    box.up()
    box.write("short.jsonl", '{"prompt": "Hi", "max_tokens": 5}')
    words = ["capacity", "--slo=tpot=1s", "--prompts=short.jsonl", "--requests=16", "--no-rate", "--yes"]
    assert "4 streams gave as many tok/s" in box.run(*words).stdout
    levels = box.json("bench", "--last")["levels"]
    assert [level["total_tok_s"] for level in levels] == pytest.approx([100] * len(levels), rel=0.1)


@pytest.mark.outside_ci
def test_a_crash_under_load_is_named_and_tuning_brings_the_server_back(box):
    box.profile(flags={"faults": "crash-under-load", "max-running-requests": 1})
    box.up()
    told = box.run("tune", "llm", "--slo=ttft=1s", "--yes", status=1).stdout
    assert "Out of GPU memory" in told and "Rolled back" in told and "Nothing was restarted" not in told


def test_tuning_confirms_a_gain_brings_the_original_back_and_writes_nothing(box):
    file = box.profile(flags={**QUICK, "max-running-requests": 1, "most-slots": 4})
    saved = file.read_text()
    box.up("chunk-tokens=2")
    result = box.json("tune", "llm", *SMALL, "--concurrency=20", "--requests=8", "--launches=2")
    assert [launch["side"] for launch in result["sweep"]["launches"]] == [0, 1, 2]
    assert "failed, and this goes further" in result["skipped"][-1]["why"]
    golden.assert_keys_kept("keys-of-tuning", {"tune": {**result, "edits": []}})
    assert result["change_pct"] > 100 and len(result["launches"]) == 4
    assert result["edits"] == (["max-running-requests=4"] if result["verdict"] == "faster" else [])
    (server,) = box.servers()
    assert (server["state"], server["flags"]["chunk_tokens"], file.read_text()) == ("ready", 2, saved)
    planned_again = box.run("tune", "llm", *SMALL[:-1], "--concurrency=20", "--requests=8", status=2).stderr
    assert "1 → 16: it ran out of memory in run 4" in planned_again


@pytest.mark.outside_ci
def test_tuning_that_is_interrupted_brings_the_original_back_and_resumes(box):
    box.profile(flags={**QUICK, "max-running-requests": 1})
    box.up("chunk-tokens=2")
    tuning = box.start("tune", "llm", *SMALL)
    next(line for line in tuning.stderr if "launch 2 of 8 (B): local: started" in line)
    tuning.send_signal(signal.SIGINT)
    assert "Rolled back" in tuning.stderr.read() and tuning.wait() == 130
    assert [(one["state"], one["flags"]["chunk_tokens"]) for one in box.servers()] == [("ready", 2)]
    assert not any(row["best"] for row in box.json("experiments")["rows"])
    resumed = box.run("tune", "llm", *SMALL)
    assert "resuming after 1 of 8 confirming launches, which follow 1 trial" in " ".join(resumed.stderr.split())
    assert "B is faster" in resumed.stdout
    assert [row["edits"] for row in box.json("experiments")["rows"] if row["best"]] == [["max-running-requests=4"]]


@pytest.mark.outside_ci
def test_tuning_beside_the_live_server_confirms_a_gain_and_never_touches_it(box):
    box.profile(flags={**QUICK, "max-running-requests": 1})
    live = box.up()
    result = box.json("tune", "llm", *SMALL, "--beside")
    assert (result["verdict"], result["edits"]) == ("faster", ["max-running-requests=4"])
    assert [(one["run"], one["pid"]) for one in box.servers() if one["state"] != "stopped"] == [(1, live["pid"])]


@pytest.mark.outside_ci
def test_tuning_a_server_that_was_not_running_leaves_it_stopped(box):
    box.profile(flags={"tok-s": 100, "max-running-requests": 1})
    result = box.json("tune", "llm", *SMALL, "--budget=10m")
    assert (result["edits"], result["sentence"][:26]) == ([], "Nothing beat your profile.")
    assert [server for server in box.servers() if server["state"] != "stopped"] == []
    assert "too short" in box.run("tune", "llm", *SMALL, "--budget=5s", status=2).stderr


@pytest.mark.outside_ci
def test_ab_with_limits_compares_at_capacity_also_against_a_profile_that_has_none(box):
    box.profile(flags={"step-ms": 50, "prefill-ms": 400, "max-running-requests": 3})
    words = ["--slo=ttft=200ms", "--max-tokens=16", "--requests=6", "--launches=2", "--no-answers", "--yes"]
    result = box.json("ab", "llm", "--b=prefill-ms=0", *words)
    assert (result["verdict"], result["concurrency"], result["change_pct"]) == ("faster", None, None)
    assert [launch["capacity"]["concurrency"] for launch in result["launches"]] == [0, 3, 3, 0]
    rows = box.json("experiments", "--profile=llm", "--slo=ttft=200ms")["rows"]
    assert [(row["best"], row["problem"]) for row in rows] == [
        (True, None),
        (False, "missed the limits even with one stream"),
    ]
