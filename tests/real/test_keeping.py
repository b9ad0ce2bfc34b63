"""What a keeper records and alerts with no console open. The servers are scripted; signals and disks are real."""

import os
import signal
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from servedeck.backends.agent.processes import procs
from tests.support import after_ready, rigs
from tests.support.after_ready import Pager, server_of, suspended
from tests.support.box import is_alive
from tests.support.waiting import wait_for


def request(box, tokens=8, **options):
    url = f"http://127.0.0.1:{box.port}/v1/chat/completions"
    return httpx.post(url, json={"max_tokens": tokens}, trust_env=False, **options).status_code


def kinds(history):
    return [event["kind"] for event in history["events"]]


def keepers(box):
    return [pid for pid in box.processes() if "-I" in procs.argv(pid)]


@pytest.mark.outside_ci
def test_history_spans_a_crash_and_a_relaunch_and_the_next_console_says_what_it_missed(box, tmux):
    pager = Pager(box)
    box.profile(flags={"enable-metrics": True}, on_alert=pager.command)
    pid = box.up()["pid"]
    assert [request(box) for _ in range(3)] == [200] * 3
    traffic = server_of(box)["traffic"]
    assert (traffic["requests"], traffic["basis"]) == (3, "recorded")
    os.kill(pid, signal.SIGKILL)
    assert "SIGKILL" in pager.wait_for("failed")["text"]
    box.wait_until_empty(but=tmux.pids())
    box.up()
    assert pager.wait_for("recovered")["recovered_from"] == "failed"
    box.run("bench", "--requests=2", "--max-tokens=8")
    request(box)
    history = box.json("history", f"--export={box.root / 'night.csv'}")
    assert kinds(history) == ["launched", "ready", "failed", "launched", "ready", "recovered", "benchmark"]
    of_users = [(one["run"], one["requests"]) for one in history["samples"] if one["requests"] and not one["benchmark"]]
    assert of_users == [(1, 3), (2, 1)] and history["summary"]["requests"] > 4
    assert ",failed," in (box.root / "night.csv").read_text()
    assert box.json("history", "--run=1")["summary"]["requests"] == 3
    assert [event["kind"] for event in pager.events()] == ["failed", "recovered"]

    tmux.open()
    tmux.see("Missed 2 alerts.*llm on local failed")
    tmux.type("!")
    tmux.see("Run 2 is ready in place of run 1")
    tmux.press("Escape")
    tmux.see_no("Alerts of the last week")
    tmux.type("q")
    tmux.see("exited 0")
    tmux.open()
    tmux.see("run 2  READY")
    assert "Missed" not in tmux.screen()


@pytest.mark.outside_ci
def test_a_server_started_by_hand_gives_totals_until_it_is_watched(box):
    pager = Pager(box)
    server = box.by_hand("--enable-metrics", "--api-key", "right")
    box.run("wait")
    assert [request(box) for _ in range(4)] == [401] * 4
    found = server_of(box)
    assert (found["traffic"]["basis"], found["traffic"]["errors"], found["health"]) == ("since_launch", 4, "degraded")
    assert "4 of 4 requests failed" in box.run("status", "--check", status=1).stderr

    box.profile(on_alert=pager.command)
    assert "A keeper now records" in box.run("watch", "--profile=llm", "--test-alert").stderr
    assert [event["kind"] for event in pager.events()] == ["test"]
    assert not box.json("watch")["servers"][0]["changed"]
    request(box)
    assert (server_of(box)["traffic"]["basis"], box.json("history")["summary"]["errors"]) == ("recorded", 1)
    box.run("watch", "--stop")
    box.wait_until_empty(but=[server.pid])
    assert is_alive(server.pid) and box.json("history")["summary"]["errors"] == 1

    box.run("watch")
    server.kill()
    pager.wait_for("failed")
    box.wait_until_empty()
    assert len(pager.events("failed")) == 1


def test_a_suspended_worker_is_a_stall_with_or_without_a_keeper(box, tmux):
    pager = Pager(box)
    box.profile(flags={"faults": "fork"}, on_alert=pager.command)
    server = box.up()
    wait_for(lambda: after_ready.worker_of(server) != server["pid"])
    with suspended(after_ready.worker_of(server)):
        assert "sglang::scheduler_TP0" in pager.wait_for("stalled")["message"]
        assert server_of(box)["health"] == "stalled"
        assert "is stalled" in box.run("wait", status=1).stderr
        tmux.open()
        tmux.see("run 1  STALLED")
        tmux.type("q")
        tmux.see("exited 0")
        for keeper in keepers(box):
            os.kill(keeper, signal.SIGKILL)
        checked = box.run("status", "--check", status=1)
        assert "to see if it has stalled" in checked.stderr and "STALLED" in checked.stdout
    box.run("status", "--check")


@pytest.mark.outside_ci
def test_xids_and_a_failing_pager_are_on_record_and_a_good_restart_clears_the_gpu(box):
    box.env |= box.gpu_env()
    box.profile(on_alert=["false"])
    pid = box.up()["pid"]

    def events():
        return [(event["kind"], event["xid"]) for event in box.json("history")["events"][2:]]

    box.gpu_state(f"0 proc {pid} 900")
    wait_for(lambda: box.json("history")["summary"]["window_s"] > 3 and request(box) and server_of(box)["gpus"])
    box.gpu_state(f"0 proc {pid} 900", "0 xid 48")
    wait_for(lambda: events() == [("gpu_trouble", 48), ("alert_failed", None)], explain=events, pause=1)
    box.gpu_state(f"0 proc {pid} 900", "0 xid 45", "1 error 15", "1 xid 79")
    wait_for(lambda: {("gpu_trouble", 45), ("xid", 79)} <= set(events()), explain=events, pause=1)
    box.gpu_state(f"0 proc {pid} 900", "1 error 3 ComputeRunningProcesses")
    first, second = box.json("status")["nodes"][0]["gpus"]
    assert [xid["code"] for xid in first["xids"]] == [48, 45] and first["trouble"].startswith("Xid 48 at ")
    assert second["processes"] is None
    box.gpu_state()
    box.gpu_state(f"0 proc {box.up(options=['--force'])['pid']} 900")
    first = box.json("status")["nodes"][0]["gpus"][0]
    assert first["trouble"] is None and len(first["xids"]) == 2


def test_on_a_full_disk_health_and_alerts_go_on_and_history_catches_up(box):
    holder, folder = box.small_disk(120)
    enter = [rigs.program("nsenter"), f"--mount=/proc/{holder.pid}/ns/mnt"]
    box.configure(nodes={"local": {"command": enter, "state_dir": str(folder)}})
    filler = Path(f"/proc/{holder.pid}/root{folder}/filler")
    pager = Pager(box)
    box.profile(flags={"enable-metrics": True}, on_alert=pager.command)
    pid = box.up()["pid"]
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=1M"], capture_output=True)
    request(box)
    assert server_of(box)["traffic"]["requests"] == 1
    os.kill(pid, signal.SIGKILL)
    pager.wait_for("failed")
    filler.unlink()
    box.wait_until_empty(but=[holder.pid])
    history = box.json("history")
    assert history["summary"]["requests"] == 1 and "SIGKILL" in history["events"][-1]["message"]


def test_logs_are_cut_to_a_span(box):
    box.profile()
    box.up()
    began = time.time()
    wait_for(lambda: time.time() > began + 2)  # its lines give whole seconds
    request(box)
    later = box.run("logs", f"--since={began + 1.9:.1f}").stdout
    earlier = box.run("logs", f"--until={began:.1f}").stdout
    assert "chat/completions" in later and "server_args" not in later
    assert "server_args" in earlier and "chat/completions" not in earlier


def test_the_demo_has_a_slow_hour_at_three_in_the_morning(box):
    box.env["TZ"] = "IST-5:30"
    rows = box.run("demo", "--history").stdout.splitlines()
    assert "SIMULATED" in rows[0]
    hours = {row.split()[1][:2] for row in rows if "degraded" in row or "limit broken" in row}
    assert hours == {"03"}


@pytest.mark.outside_ci
def test_with_no_log_only_a_watched_servers_end_is_a_failure_and_its_profile_keeps_its_history(box):
    box.profile()
    box.up()
    box.run("down", "--yes")
    for run, stays_watched in ((2, False), (3, True)):
        server = box.by_hand(shell="exec {} > /dev/null 2>&1")
        box.run("wait")
        box.run("watch", "--profile=llm")
        if not stays_watched:
            box.run("watch", "--stop")
        server.kill()
        server.wait()
        box.wait_until_empty()
        box.run("status", "--check", status=int(stays_watched))
        newest = box.json("runs")["runs"][0]
        assert (newest["run"], newest["state"]) == (run, "failed" if stays_watched else "stopped")
    events = box.json("history", "--profile=llm")["events"]
    assert ({event["run"] for event in events}, events[-1]["kind"]) == ({1, 2, 3}, "failed")


def test_a_limit_on_times_that_the_server_does_not_tell_never_passes_for_kept(box):
    box.profile(slo={"ttft": "10ms"})
    assert "without the edit enable-metrics=true" in box.run("check", "llm").stdout
    box.up()
    assert "cannot be checked" in box.run("status", "--check", status=1).stderr
    box.up("enable-metrics=true")
    box.run("status", "--check")
