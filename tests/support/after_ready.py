"""What must hold for a real engine once it is ready. Each check returns a sentence with what it has seen.

No console or command is attached while a load runs or an alert is awaited, so the keeper alone does the work.
"""

import contextlib
import json
import os
import re
import signal
import time

import pytest

from servedeck.backends.agent.processes import procs
from tests.support.load import Client
from tests.support.waiting import wait_for

TOLERANCE = 0.1
STALLED_WITHIN_S = 35
KEY = "a-key-for-every-request"


class Pager:
    """An on_alert that keeps what it is given."""

    def __init__(self, box):
        self.path = box.write("pages", "")
        self.command = ["sh", "-c", 'cat >> "$0"', str(self.path)]

    def events(self, kind=None):
        lines = self.path.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if kind in (None, event["kind"])]

    def wait_for(self, kind, seconds=60):
        return wait_for(lambda: self.events(kind), seconds, self.path.read_text)[-1]


def server_of(box):
    (server,) = box.servers()
    return server


def limit_of_kind(box, *kinds):
    limit = server_of(box)["limited_by"]
    return limit if limit and limit["kind"] in kinds else None


def worker_of(server):
    """The process that makes the tokens."""
    table = procs.table()
    family = sorted(procs.descendants([server["pid"]], table))
    return next((pid for pid in family if re.match("sglang::sched|VLLM::Engine", table[pid].name)), server["pid"])


@contextlib.contextmanager
def suspended(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield time.time()
    finally:
        os.kill(pid, signal.SIGCONT)


def history_since(box, moment, requests):
    """An engine can count a response two seconds after it has ended."""

    def complete():
        history = box.json("history", f"--since={moment:.2f}")
        return history if (history["summary"]["requests"] or 0) >= requests else None

    return wait_for(complete, 30)


def recorded_figures_agree_with_a_client(box, streams, tokens, words=0, seconds=30, has_queue_in_ttft=True):
    client = Client(box.port, KEY)
    with client.load(streams, tokens, words) as measured:
        wait_for(lambda: time.time() - measured.began > seconds or measured.failures, seconds + 10)
    assert not measured.failures
    whole = history_since(box, measured.began, len(measured.ttfts_ms))
    summary = box.json("history", f"--since={measured.began:.2f}", f"--until={measured.ended:.2f}")["summary"]
    seen = (
        f"Decode {summary['decode_tok_s']} tok/s against the client's {measured.tok_s:.2f}; mean TTFT "
        f"{summary['ttft_ms']['mean']:.1f} ms against {measured.mean_ttft_ms:.1f}; {len(measured.ttfts_ms)} requests."
    )
    assert summary["decode_tok_s"] == pytest.approx(measured.tok_s, rel=TOLERANCE), seen
    if has_queue_in_ttft:
        assert summary["ttft_ms"]["mean"] == pytest.approx(measured.mean_ttft_ms, rel=TOLERANCE), seen
    assert (whole["summary"]["requests"], whole["summary"]["errors"]) == (len(measured.ttfts_ms), 0), seen
    busy = [sample["window_s"] for sample in whole["samples"] if sample["decode_tok_s"]]
    assert len(busy) >= seconds // 15 and max(busy) < 20, busy
    return seen


def refusals_are_counted_exactly(box, too_long_words):
    began = time.time()
    client = Client(box.port, KEY)
    statuses = [client.status_of(client.body(4, too_long_words)) for _ in range(7)]
    statuses += [client.status_of({"model": client.model}) for _ in range(4)]
    statuses += [client.status_of(client.body(4), headers={"Authorization": "Bearer wrong"}) for _ in range(2)]
    assert all(status >= 400 for status in statuses), statuses
    assert client.http.get("/no-such-route").status_code == 404  # which is no traffic
    summary = history_since(box, began, len(statuses))["summary"]
    assert summary["errors"] == len(statuses)
    return f"{summary['errors']} errors for the statuses {statuses}."


def a_frozen_scheduler_is_stalled_and_recovers(box, pager, streams, tokens):
    worker = worker_of(server_of(box))
    with Client(box.port, KEY).load(streams, tokens) as measured:
        wait_for(lambda: measured.ttfts_ms, 120)
        with suspended(worker) as frozen_at:
            stalled = pager.wait_for("stalled")
            checked = box.run("status", "--check", status=1)
            assert "is stalled" in checked.stderr and "READY" not in checked.stdout
            assert "is stalled" in box.run("wait", status=1).stderr
        recovered = pager.wait_for("recovered")
        assert recovered["recovered_from"] == "stalled"
        assert server_of(box)["health"] in ("ok", "degraded")
    took_s = stalled["time"] - frozen_at
    assert took_s < STALLED_WITHIN_S and len(pager.events("stalled")) == 1 and not measured.failures
    return f"Stalled after {took_s:.0f} s: {stalled['message']}"


def a_crash_runs_the_hook_once(box, pager):
    os.kill(worker_of(server_of(box)), signal.SIGKILL)
    killed_at = time.time()
    failed = pager.wait_for("failed")
    assert "has failed" in box.run("status", "--check", status=1).stderr
    box.run("down", "--yes")
    box.wait_until_empty(but=[child.pid for child in box.children])
    assert len(pager.events("failed")) == 1
    assert [event["kind"] for event in box.json("history")["events"]].count("failed") == 1
    assert KEY not in pager.path.read_text()
    return f"One alert, after {failed['time'] - killed_at:.1f} s: {failed['message']}"
