"""The benchmark and the A/B through the real agent, against scripted servers of known behaviour."""

import csv
import json
import signal

import httpx
import pytest

from servedeck.backends.measure import bench, loader
from servedeck.backends.measure.workload import WorkloadOptions, make_workload
from tests.support.waiting import wait_for

# Long enough for a busy machine not to blur the rates that the verdicts rest on.
TIMED = ["--requests=2", "--max-tokens=120"]
SMALL = ["--requests=2", "--max-tokens=40"]


def running_requests(box):
    return int(httpx.get(f"http://127.0.0.1:{box.port}/metrics", trust_env=False).text.split()[1])


def test_tokens_come_from_usage_and_results_are_stored_exported_and_gated(box):
    box.profile()
    box.up()
    result = box.json("bench", "--concurrency=1,256", "--max-tokens=40", "--export=out.csv")
    assert [(level["requests"], level["errors"], level["output_tokens"]) for level in result["levels"]] == [
        (4, 0, 160),
        (1024, 0, 40960),
    ]
    assert [row["output_tokens"] for row in csv.DictReader((box.root / "out.csv").open())] == ["160", "40960"]
    box.run("runs", "--baseline=1")
    box.up()
    assert "against baseline run 1" in box.json("bench", "--max-tokens=40")["against_baseline"]
    assert "Not comparable" in box.json("bench", "--max-tokens=44")["against_baseline"]
    box.run("bench", *SMALL, "--fail-below=1")
    box.run("bench", *SMALL, "--fail-below=1e9", status=1)


@pytest.mark.parametrize(("fault", "words"), [("cut", "no finish reason"), ("error-in-200", "the scheduler gave up")])
def test_a_broken_stream_is_an_error(box, fault, words):
    box.profile(flags={"faults": fault})
    box.up()
    (level,) = box.json("bench", *SMALL, status=1)["levels"]
    assert (level["errors"], level["output_tokens"]) == (2, 0) and words in "".join(level["error_messages"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_cancelling_or_losing_the_console_ends_the_load(box, number):
    box.profile(flags={"tok-s": 40, "enable-metrics": True})
    box.up()
    load = box.start("bench", "--concurrency=8", "--max-tokens=100000")
    next(line for line in load.stderr if "measuring" in line)
    wait_for(lambda: running_requests(box) == 8)
    load.send_signal(number)
    wait_for(lambda: running_requests(box) == 0)


@pytest.mark.outside_ci
def test_a_comparison_runs_in_abba_order_and_resumes_after_an_interruption(box):
    box.profile(flags={"tok-s": 100})
    words = ["ab", "llm", "--b=tok-s=400", "--launches=3", *TIMED, "--yes"]
    first = box.start(*words)
    next(line for line in first.stderr if "launch 3 of 6 (B): local: started" in line)
    first.kill()
    result = box.json(*words)
    assert [(launch["side"], launch["run"]) for launch in result["launches"]] == [
        (0, 1),
        (1, 2),
        (1, 4),
        (0, 5),
        (0, 6),
        (1, 7),
    ]
    low, high = result["interval_pct"]
    assert (result["verdict"], result["metric"]) == ("faster", "decode_tok_s") and 0 < low < result["change_pct"] < high


def test_fast_garbage_loses_and_the_sound_side_is_left_up(box):
    box.profile(flags={"tok-s": 100})
    workload = ["--concurrency=80", "--requests=80", "--max-tokens=240"]
    edits = ["--b=tok-s=200", "--b=faults=corrupt"]
    result = box.json("ab", "llm", *edits, "--launches=1", *workload, "--yes", status=1)
    assert result["verdict"] == "invalid" and result["change_pct"] > 0 and "B cannot win" in result["sentence"]
    assert box.servers()[0]["flags"]["faults"] == []


def test_a_side_that_fails_to_launch_is_named_and_a_working_server_restored(box):
    box.profile()
    result = box.json("ab", "llm", "--b=faults=crash", *SMALL, "--yes", status=1)
    assert "B failed to launch: Out of GPU memory while loading the weights" in result["sentence"]
    assert result["verdict"] == "invalid"
    assert [(server["state"], server["run"]) for server in box.servers()] == [("ready", 3)]


@pytest.mark.outside_ci
def test_other_traffic_and_throttling_are_noted(box):
    box.env |= box.gpu_env(1)
    box.profile(flags={"enable-metrics": True, "tok-s": 100})
    box.gpu_state(f"0 proc {box.up()['pid']} 100", "0 throttle 64")
    assert box.json("bench", *SMALL)["notes"] == ["A GPU was throttled during the run: thermal."]
    other = box.start("bench", "--max-tokens=8", "--requests=10000")
    next(line for line in other.stderr if "measuring" in line)
    assert "The server had other traffic during the run." in box.json("bench", *SMALL)["notes"]


async def test_a_stalled_stream_is_an_error(box, open_fleet, monkeypatch):
    box.profile(flags={"tok-s": 0.001})
    box.up()
    monkeypatch.setattr(loader, "STALL_S", 1)
    fleet = open_fleet()
    server = (await fleet.connect("local")).state.servers[0]
    result = await bench.benchmark(fleet, server, make_workload(WorkloadOptions(requests=1)), print)
    assert result.levels[0].error_messages == {"stalled for 1 s": 1}


def test_any_openai_compatible_url(box, tmux):
    box.profile(flags={"owned-by": "somebody"})
    box.up()
    result = box.json("bench", f"http://127.0.0.1:{box.port}/v1", *SMALL)
    assert (result["engine"], result["levels"][0]["output_tokens"]) == ("other", 80)
    tmux.open(f"http://127.0.0.1:{box.port}")
    tmux.see("(?s)READY.*b bench")
    assert "R restart" not in tmux.screen()


def test_the_users_own_prompts(box):
    box.profile()
    box.up()
    box.write("mine.jsonl", json.dumps({"messages": [{"role": "user", "content": "Hello"}]}))
    assert box.json("bench", "--prompts=mine.jsonl", *SMALL)["workload"]["prompts"] == "mine.jsonl"


def test_tokens_that_come_without_text_are_suspect(box):
    box.profile(flags={"faults": "mute"})
    box.up()
    (level,) = box.json("bench", *SMALL)["levels"]
    assert level["suspect"] == level["requests"] and level["excerpts"][0]["reason"] == "no output"


def test_a_buffered_stream_has_no_rate_of_its_own(box):
    box.profile(flags={"faults": "buffered", "tok-s": 60})
    box.up()
    result = box.json("bench", "--requests=3", "--max-tokens=32")
    (level,) = result["levels"]
    assert level["decode_tok_s"] is None and level["total_tok_s"] < 61 and "all at once" in result["notes"][0]


def test_an_endless_answer_is_cut_off(box):
    box.profile(flags={"faults": "endless-answer"})
    box.up()
    (level,) = box.json("bench", *SMALL, status=1)["levels"]
    assert level["error_messages"] == {"the response does not end": 2}


def test_a_long_file_of_prompts_is_sampled_and_its_rows_set_their_own_length(box):
    box.profile()
    box.up()
    box.write("mine.csv", "prompt,max_tokens\n" + "".join(f"Question {number},12\n" for number in range(1000)))
    result = box.json("bench", "--prompts=mine.csv")
    (level,) = result["levels"]
    assert (result["workload"]["prompts_available"], level["prompts_sent"], level["output_tokens"]) == (1000, 4, 48)
