"""The judge, as a table: what the log says and what the node saw, against the state, the cause and the words."""

import signal
from dataclasses import dataclass, replace

import pytest

from servedeck.backends.agent.servers.judge import LostWorker, Observation, judge
from servedeck.backends.protocol.records import Restart, RunId, RunRecord, RunStatus, StopRecord
from servedeck.backends.protocol.report import Failure, Report

SILENT = Report("sglang")
LOADING = Report("sglang", "starting", "weights")
SERVING = Report("sglang", "ready", "serving")
LEAVING = Report("sglang", "stopping", "serving")
CRASHED = Report("sglang", "failed", "weights", failure=Failure("oom_weights", "out of memory"))
EXCEPTION_AT_THE_END = Report("sglang", "failed", "serving", failure=Failure("unknown", "KeyError", certain=False))
FAILING_REQUESTS = replace(SERVING, failure=Failure("oom_runtime", "out of memory"))

OURS = RunRecord("sglang", 30000)
RETURNING = replace(OURS, rollback_of=RunId("local", 2))
FOUND = RunRecord("sglang", 30000, adopted=True, log="/home/ops/log")
FOUND_WITHOUT_LOG = replace(FOUND, log=None)
STOP = StopRecord("ann", (1, 1), was="ready")
OWED = Restart("guarding", [2], rolls_back=True)
NOT_BACK = Restart("done", [2], rolls_back=True, problems=["Run 1 could not be brought back."])


def living(record=OURS, **status):
    return Observation(record, RunStatus(launched=1, **status), alive=True)


def ended(record=OURS, **status):
    return Observation(record, RunStatus(launched=1, ended=9, **status), alive=False)


READY = living(ready_at=5)


@dataclass(frozen=True)
class Row:
    """`words` are in the note or the failure's summary. With none, both are empty."""

    log: Report
    observed: Observation
    state: str
    cause: str | None = None
    words: str = ""


ROWS = {
    "loading": Row(LOADING, living(), "starting"),
    "a ready line proves nothing": Row(SERVING, living(), "starting"),
    "no answer yet": Row(SERVING, living(unanswered="HTTP 503"), "starting", words="no real answer yet: HTTP 503"),
    "answered": Row(SERVING, READY, "ready"),
    "answered with a silent log": Row(SILENT, READY, "ready"),
    "ready by its log": Row(SERVING, living(ready_at=5, unproved="it is shared"), "ready", words="no request is sent"),
    "failed while it lives": Row(CRASHED, living(), "failed", "oom_weights", "its processes are still there"),
    "survived an exception": Row(EXCEPTION_AT_THE_END, READY, "ready"),
    "some requests fail": Row(FAILING_REQUESTS, READY, "ready", "oom_runtime"),
    "suspended": Row(SERVING, replace(READY, suspended=True), "unknown", words="kill -CONT"),
    "a worker was killed": Row(
        SERVING,
        replace(READY, lost_worker=LostWorker("scheduler", 7, signal.SIGKILL)),
        "failed",
        "host_oom_killed",
        "scheduler (pid 7) has died: it was ended by SIGKILL",
    ),
    "a worker is gone": Row(
        SERVING, replace(READY, lost_worker=LostWorker("scheduler", 7, None)), "failed", "process_killed", "has died"
    ),
    "being stopped": Row(CRASHED, replace(READY, stop=STOP, is_being_stopped=True), "stopping", words="by ann"),
    "leaving by its log": Row(LEAVING, READY, "stopping"),
    "its stop failed": Row(
        SERVING, replace(READY, stop=replace(STOP, failed=True)), "ready", words="ann could not stop it"
    ),
    "found loading": Row(LOADING, living(FOUND), "starting"),
    "found serving": Row(SERVING, living(FOUND), "unknown", words="waiting for its answer"),
    "found with no log and not asked": Row(
        SILENT, replace(living(FOUND_WITHOUT_LOG, unproved="it is shared"), listening=True), "unknown", words="no log"
    ),
    "not started": Row(SILENT, ended(error="Held.", cause="port_in_use"), "failed", "port_in_use", "not started"),
    "crashed": Row(CRASHED, ended(exit=1), "failed", "oom_weights", "its exit status was 1"),
    "stopped": Row(CRASHED, replace(ended(), stop=STOP), "stopped", words="stopped by ann"),
    "dismissed": Row(CRASHED, replace(ended(), stop=replace(STOP, was="failed")), "failed", "oom_weights"),
    "dismissed with a failure that its log lacks": Row(
        LEAVING,
        replace(ended(ready_at=5), stop=replace(STOP, was="failed", cause="host_oom_killed", summary="It died.")),
        "failed",
        "host_oom_killed",
        "It died.",
    ),
    "ended before it was ready": Row(
        LOADING, ended(exit=-signal.SIGTERM), "failed", "process_killed", "ended by SIGTERM"
    ),
    "ended after only a ready line": Row(SERVING, ended(exit=0), "failed", "unknown", "before it was ready"),
    "its keeper never started it": Row(SILENT, Observation(OURS, RunStatus(), False), "failed", "unknown", "keeper"),
    "rebooted while loading": Row(LOADING, ended(rebooted=True), "failed", "unknown", "rebooted"),
    "rebooted while serving": Row(SERVING, ended(ready_at=5, rebooted=True), "stopped", words="rebooted"),
    "asked to end": Row(SERVING, ended(ready_at=5, exit=143), "stopped", words="from outside"),
    "killed while serving": Row(
        SERVING, ended(ready_at=5, exit=-signal.SIGKILL), "failed", "process_killed", "SIGKILL"
    ),
    "killed, and the kernel says why": Row(
        SERVING, ended(ready_at=5, exit=-signal.SIGKILL, oom_kill="It says so."), "failed", "host_oom_killed", "says so"
    ),
    "a named cause beside a kill": Row(
        CRASHED, ended(exit=1, oom_kill="It says so."), "failed", "oom_weights", "was 1"
    ),
    "found with no log and gone": Row(SILENT, ended(FOUND_WITHOUT_LOG), "stopped", words="reason is unknown"),
    "unreadable": Row(LOADING, replace(ended(), status_unreadable=True), "unknown", words="cannot be read"),
    "another user's": Row(SILENT, replace(READY, withheld=True), "ready", words="its log is withheld"),
    "its keeper will roll back": Row(CRASHED, replace(ended(restart=OWED), has_keeper=True), "failed", "oom_weights"),
    "its keeper was lost": Row(LOADING, living(restart=OWED), "starting", words="will not roll it back"),
    "nobody rolled back": Row(CRASHED, ended(restart=OWED), "failed", "oom_weights", "did not roll it back; G in"),
    "the rollback broke off": Row(CRASHED, ended(restart=NOT_BACK), "failed", "oom_weights", "brought back; G in"),
    "stopped on a full disk": Row(
        SERVING, replace(ended(ready_at=5, exit=143), is_disk_full=True), "stopped", words="the disk is full"
    ),
    "coming back": Row(LOADING, living(RETURNING), "starting", words="coming back in place of run 2"),
    "brought back": Row(SERVING, living(RETURNING, ready_at=5), "ready", words="brought back in place of run 2"),
    "a rollback that failed": Row(CRASHED, ended(RETURNING), "failed", "oom_weights", "has failed too; G in"),
    "a missed rollback was dismissed": Row(
        CRASHED, replace(ended(restart=OWED), stop=replace(STOP, was="failed", done=True)), "failed", "oom_weights"
    ),
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_verdict(row):
    verdict = judge(row.log, row.observed)
    report = verdict.report
    assert (report.state, report.cause) == (row.state, row.cause)
    words = verdict.note + (report.failure.summary if report.failure else "")
    assert row.words in words
    assert bool(words) == bool(row.words)


def test_only_an_answer_makes_the_phase_of_our_own_launch_serving():
    assert judge(SERVING, living()).report.phase == "warmup"
    assert judge(LOADING, READY).report.phase == "serving"
