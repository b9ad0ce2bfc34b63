"""A run's true state: what its log says, set against what the node saw of its processes."""

import signal
from dataclasses import replace
from typing import Any

from servedeck.backends.agent.common import WITHHELD
from servedeck.backends.protocol.report import Failure, Report, phase_seconds
from servedeck.backends.protocol.states import CauseId

Json = dict[str, Any]
_ASKED_TO_END = (-signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT)


def _ending(number: int | None) -> str:
    if number is None:
        return "its exit status is unknown"
    known = {-member.value: member.name for member in signal.Signals}
    return f"it was ended by {known[number]}" if number in known else f"its exit status was {number}"


def _failed(log: Report, cause: CauseId, summary: str) -> Report:
    return replace(log, state="failed", failure=Failure(cause, "", summary=summary))


def judge(log: Report, seen: Json) -> tuple[Report, str]:
    """The report, and a note where its state needs one. `seen` is the agent's description of the run."""
    status, stop = seen["status"], seen.get("stop") or {}
    if status.get("ready_at"):
        log = replace(log, phase="serving")
    elif log.phase == "serving" and not seen["record"].get("found"):  # a line in the log proves nothing
        log = replace(log, phase="warmup")
    asked = bool(stop) and not stop.get("failed") and stop.get("was") != "failed"
    if not seen["alive"]:
        return _ended(log, seen, asked)
    if stop.get("active") and not stop.get("failed"):
        return replace(log, state="stopping", failure=None), f"being stopped by {stop['user']}"
    if log.state == "failed" and log.failure and log.failure.certain:
        return log, "its processes are still there"
    if log.state in ("stopping", "stopped"):
        return replace(log, state="stopping"), ""
    if lost := seen.get("lost_worker"):
        cause: CauseId = "host_oom_killed" if lost["signal"] == signal.SIGKILL else "unknown"
        how = _ending(-lost["signal"] if lost["signal"] else None)
        return _failed(
            log, cause, f"{lost['title']} (pid {lost['pid']}) has died: {how}. The port may still answer."
        ), ""
    if seen.get("suspended"):
        return replace(log, state="unknown", failure=None), "its process is suspended; `kill -CONT` resumes it"
    if status.get("ready_at"):
        return replace(log, state="ready", failure=log.failure if log.state == "ready" else None), _ready_note(seen)
    waiting = f"no real answer yet: {status['unanswered']}" if status.get("unanswered") else ""
    if seen["record"].get("found") and (log.phase == "serving" or (log.phase is None and seen.get("listening"))):
        if status.get("unproved") and log.phase is None:
            waiting = f"it has no log to judge by, and is not asked: {status['unproved']}"
        return replace(log, state="unknown", failure=None), waiting or "waiting for its answer to one request"
    return replace(log, state="starting", failure=None), waiting


def _ready_note(seen: Json) -> str:
    status, stop = seen["status"], seen.get("stop") or {}
    if stop.get("failed"):
        return f"{stop['user']} could not stop it. {stop.get('error', '')}"
    if status.get("unproved"):
        return f"ready by its log; its port is not asked, since {status['unproved']}"
    return _withheld_note(seen)


def _ended(log: Report, seen: Json, asked: bool) -> tuple[Report, str]:
    status, record = seen["status"], seen["record"]
    code = status.get("exit")
    rebooted = seen.get("rebooted") or status.get("rebooted")
    if status.get("error"):
        return _failed(log, status.get("cause") or "unknown", f"It was not started. {status['error']}"), ""
    if asked:
        return replace(log, state="stopped", failure=None), f"stopped by {seen['stop']['user']}"
    if log.state == "failed":
        return log, _ending(code) if code is not None else ""
    if seen.get("status_skipped"):
        return replace(log, state="unknown", failure=None), "its status.json cannot be read"
    has_no_ending = record.get("found") and (status.get("log_lost") or not record.get("log"))
    came_up = status.get("ready_at") or (record.get("found") and log.phase == "serving")
    if not (came_up or has_no_ending):
        return _failed(log, "unknown", _why_it_never_came_up(status, bool(rebooted))), _withheld_note(seen)
    if log.state in ("stopping", "stopped") or code in _ASKED_TO_END or code == 0:
        return replace(log, state="stopped", failure=None), "stopped from outside servedeck"
    if rebooted:
        return replace(log, state="stopped", failure=None), "the node was rebooted"
    if has_no_ending:
        note = "it has ended; without the end of its log, nobody can say why"
        return replace(log, state="stopped", failure=None), note
    return _failed(log, "unknown", f"The server ended without a known error; {_ending(code)}."), _withheld_note(seen)


def _withheld_note(seen: Json) -> str:
    return WITHHELD if seen.get("withheld") else ""


def _why_it_never_came_up(status: Json, rebooted: bool) -> str:
    if rebooted:
        return "The node was rebooted before the server was ready."
    if not status.get("launched"):
        return "Its keeper ended before the server was started."
    return f"The server ended before it was ready, without a known error; {_ending(status.get('exit'))}."


def timeline(log: Report, seen: Json, now: float) -> dict[str, float | None]:
    """Seconds in each phase. The keeper's clock also covers the silent imports before the first line."""
    status = seen["status"]
    if status.get("phases"):
        end = status.get("ready_at") or status.get("ended") or now
        return phase_seconds(tuple((p["name"], min(end, p["time"])) for p in status["phases"]), end)
    return phase_seconds(log.phases, log.last_time)
