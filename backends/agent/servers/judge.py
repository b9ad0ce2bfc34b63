"""The one judge of a run's state: what its log says, set against what the node saw of its processes."""

from __future__ import annotations

import signal
from dataclasses import dataclass, replace

from servedeck.backends.protocol.launchers import OwnerStatus
from servedeck.backends.protocol.readings import SECONDARY_CAUSES
from servedeck.backends.protocol.records import RunRecord, RunStatus, StopRecord
from servedeck.backends.protocol.report import Failure, Report
from servedeck.backends.protocol.states import CauseId, State

WITHHELD = "its log is withheld, since it may hold secrets that only its owner can mask"
_ASKED_TO_END = (0, -signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT)
_LEFT_BY_A_KILL: tuple[CauseId, ...] = ("process_killed", "host_oom_killed", *SECONDARY_CAUSES)


@dataclass(frozen=True)
class LostWorker:
    """A process that the server cannot serve without."""

    title: str
    pid: int
    signal: int | None


@dataclass(frozen=True)
class Observation:
    """All that the node has seen of a run, apart from its log."""

    record: RunRecord
    status: RunStatus
    alive: bool
    has_keeper: bool = False
    stop: StopRecord | None = None
    is_being_stopped: bool = False
    suspended: bool = False
    listening: bool = False
    lost_worker: LostWorker | None = None
    withheld: bool = False
    status_unreadable: bool = False
    is_disk_full: bool = False
    was_watched: bool = False
    """`watch` was on when it ended, so its operator wants an alert."""
    owner: OwnerStatus | None = None
    """Once it has ended, what its container engine or systemd says."""


@dataclass(frozen=True)
class Verdict:
    """The log's report with the run's true state, and a note where that state needs one."""

    report: Report
    note: str = ""


def judge(log: Report, observed: Observation) -> Verdict:
    if observed.status.ready_at:
        log = replace(log, phase="serving")
    elif observed.status.pull and not observed.status.launched:
        log = replace(log, phase="pull")
    elif log.phase == "serving" and not observed.record.adopted:  # a line in the log proves nothing
        log = replace(log, phase="warmup")
    verdict = _judge_living(log, observed) if observed.alive else _judge_ended(log, observed)
    verdict = _with_oom_kill(verdict, observed.status.oom_kill)
    notes = [_retry_note(observed), verdict.note, _restart_note(verdict.report.state, observed)]
    return replace(verdict, note="; ".join(note for note in notes if note))


def _retry_note(observed: Observation) -> str:
    owner = observed.owner
    name = observed.record.owner.name
    if owner is None or not (owner.restarts or owner.will_restart):
        return ""
    times = "once" if owner.restarts == 1 else f"{owner.restarts} times"
    if not owner.is_retrying:
        return f"crash loop: {name} started it again {times}, then gave up; this is the first failure"
    if owner.restarts > 1:
        return f"crash loop: {name} has started it again {times}; this is the first failure"
    return f"{name} is starting it again"


def _with_oom_kill(verdict: Verdict, evidence: str | None) -> Verdict:
    """Blames an out-of-memory kill for a death and the errors that followed. A cause that the log names is kept."""
    failure = verdict.report.failure
    if not (evidence and failure and failure.cause in _LEFT_BY_A_KILL):
        return verdict
    failure = replace(
        failure, cause="host_oom_killed", summary=f"A process was killed for lack of host memory. {evidence}"
    )
    return replace(verdict, report=replace(verdict.report, failure=failure))


def _not_failed(log: Report, state: State, note: str = "") -> Verdict:
    return Verdict(replace(log, state=state, failure=None), note)


def _failed(log: Report, cause: CauseId, summary: str, note: str = "") -> Verdict:
    return Verdict(replace(log, state="failed", failure=Failure(cause, "", summary=summary)), note)


def _ending(exit_status: int | None) -> str:
    if exit_status is None:
        return "its exit status is unknown"
    signals = {-member.value: member.name for member in signal.Signals}
    if exit_status in signals:
        return f"it was ended by {signals[exit_status]}"
    return f"its exit status was {exit_status}"


def _judge_living(log: Report, observed: Observation) -> Verdict:
    if observed.stop and observed.is_being_stopped:
        return _not_failed(log, "stopping", f"being stopped by {observed.stop.user}")
    if log.state == "failed" and log.failure and log.failure.certain:
        return Verdict(log, "its processes are still there")
    if log.state in ("stopping", "stopped"):
        return Verdict(replace(log, state="stopping"))
    if observed.lost_worker:
        return _worker_died(log, observed.lost_worker)
    if observed.suspended:
        return _not_failed(log, "unknown", "its process is suspended; `kill -CONT` resumes it")
    if observed.status.ready_at:
        failing_requests = log.failure if log.state == "ready" else None
        return Verdict(replace(log, state="ready", failure=failing_requests), _ready_note(observed))
    return _not_ready_yet(log, observed)


def _worker_died(log: Report, worker: LostWorker) -> Verdict:
    cause: CauseId = "host_oom_killed" if worker.signal == signal.SIGKILL else "process_killed"
    how = _ending(-worker.signal if worker.signal else None)
    return _failed(log, cause, f"{worker.title} (pid {worker.pid}) has died: {how}. The port may still answer.")


def _ready_note(observed: Observation) -> str:
    stop = observed.stop
    if stop and stop.failed:
        return f"{stop.user} could not stop it. {stop.error}"
    if observed.status.unproved:
        return f"ready by its log; no request is sent to it, since {observed.status.unproved}"
    return _withheld_note(observed)


def _not_ready_yet(log: Report, observed: Observation) -> Verdict:
    status = observed.status
    waiting = f"no real answer yet: {status.unanswered}" if status.unanswered else ""
    may_be_serving = log.phase == "serving" or (log.phase is None and observed.listening)
    if not (observed.record.adopted and may_be_serving):
        return _not_failed(log, "starting", waiting)
    if status.unproved and log.phase is None:
        note = f"no log shows whether it is ready, and no request is sent to it, since {status.unproved}"
        return _not_failed(log, "unknown", note)
    return _not_failed(log, "unknown", waiting or "waiting for its answer to one request")


def _judge_ended(log: Report, observed: Observation) -> Verdict:
    status = observed.status
    stop = observed.stop
    if status.error:
        return _failed(log, status.cause or "unknown", f"It was not started. {status.error}")
    if stop and not stop.failed and stop.was != "failed":
        return _not_failed(log, "stopped", f"stopped by {stop.user}")
    if log.state == "failed":
        return Verdict(log, "" if status.exit is None else _ending(status.exit))
    if stop and stop.cause and stop.summary:  # it had failed in a way that its log does not show
        return _failed(log, stop.cause, stop.summary)
    if observed.status_unreadable:
        return _not_failed(log, "unknown", "its status.json cannot be read")
    return _ended_unasked(log, observed)


def _ended_unasked(log: Report, observed: Observation) -> Verdict:
    status = observed.status
    record = observed.record
    lacks_log_end = record.adopted and (status.log_lost or not (record.log or record.has_owners_log))
    came_up = status.ready_at or (record.adopted and log.phase == "serving")
    if not (came_up or lacks_log_end):
        return _failed(log, _cause_of_exit(status.exit), _why_it_never_came_up(status), _withheld_note(observed))
    if log.state in ("stopping", "stopped") or status.exit in _ASKED_TO_END or status.was_asked_to_end:
        if observed.is_disk_full:
            return _not_failed(log, "stopped", "who stopped it was not recorded, since the disk is full")
        return _not_failed(log, "stopped", "stopped from outside servedeck")
    if status.rebooted:
        return _not_failed(log, "stopped", "the node was rebooted")
    if lacks_log_end and observed.was_watched:
        return _failed(log, "unknown", "It ended unexpectedly, and has no log that could show why.")
    if lacks_log_end:
        return _not_failed(log, "stopped", "it has ended; the end of its log is missing, so the reason is unknown")
    summary = f"The server ended without a known error; {_ending(status.exit)}."
    return _failed(log, _cause_of_exit(status.exit), summary, _withheld_note(observed))


def _cause_of_exit(exit_status: int | None) -> CauseId:
    """SIGKILL to the server itself is as often a person's or a supervisor's, so it does not show a lack of memory."""
    by_signal = exit_status is not None and (exit_status < 0 or exit_status == 128 + signal.SIGKILL)
    return "process_killed" if by_signal else "unknown"


def _why_it_never_came_up(status: RunStatus) -> str:
    if status.rebooted:
        return "The node was rebooted before the server was ready."
    if not status.launched:
        return "Its keeper ended before the server was started."
    return f"The server ended before it was ready, without a known error; {_ending(status.exit)}."


def _withheld_note(observed: Observation) -> str:
    return WITHHELD if observed.withheld else ""


def _restart_note(state: State, observed: Observation) -> str:
    """Tells the next connection what a plan promised that has not happened, and what to do about it."""
    if observed.stop and observed.stop.done:
        return ""
    if state == "failed":
        reason = _why_nothing_came_back(observed)
        return f"{reason}; {_way_back(observed.record)}" if reason else ""
    if observed.record.rollback_of and state in ("starting", "ready"):
        how = "coming back" if state == "starting" else "brought back"
        return f"{how} in place of run {observed.record.rollback_of.run}"
    restart = observed.status.restart
    if restart is None or observed.has_keeper:
        return ""
    if state == "starting" and restart.owes_rollback:
        return "its keeper has ended, so the node will not roll it back"
    lacks_router = restart.stage == "guarding" and len(restart.runs) < len(observed.record.deployment_servers)
    if state == "ready" and lacks_router:
        return f"its keeper ended before it started the router; `{_up_command(observed.record)}` starts all again"
    return ""


def _why_nothing_came_back(observed: Observation) -> str:
    status = observed.status
    restart = status.restart
    if restart and restart.problems:
        return " ".join(restart.problems).rstrip(".")
    if restart and restart.owes_rollback and not observed.has_keeper:
        return "its keeper ended, so the node did not roll it back"
    if observed.record.rollback_of is None or status.ready_at:
        return ""
    if status.launched or status.error:
        return "it was a rollback, and has failed too"
    return "its keeper ended during a rollback"


def _up_command(record: RunRecord) -> str:
    return f"servedeck up {record.name or 'PROFILE'}"


def _way_back(record: RunRecord) -> str:
    return f"G in the console starts the last good launch, and `{_up_command(record)} --rollback` falls back to it"
