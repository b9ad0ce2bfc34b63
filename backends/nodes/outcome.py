"""A run's true state: what its log says, set against what the node saw of its processes."""

import signal
from dataclasses import replace
from typing import Any

from servedeck.backends.engines.report import Failure, Report, phase_seconds

Json = dict[str, Any]
_ASKED_TO_END = (-signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT)


def _ending(number: int | None) -> str:
    if number is None:
        return "its exit status is unknown"
    known = {-member.value: member.name for member in signal.Signals}
    return f"it was ended by {known[number]}" if number in known else f"its exit status was {number}"


def _failed(log: Report, cause: str, summary: str) -> Report:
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
        cause = "host_oom_killed" if lost["signal"] == signal.SIGKILL else "unknown"
        how = _ending(-lost["signal"] if lost["signal"] else None)
        return _failed(
            log, cause, f"{lost['title']} (pid {lost['pid']}) has died: {how}. The port may still answer."
        ), ""
    if seen.get("suspended"):
        return replace(log, state="unknown", failure=None), "its process is suspended; `kill -CONT` resumes it"
    if status.get("ready_at"):
        refused = f"{stop['user']} could not stop it. {stop.get('error', '')}" if stop.get("failed") else ""
        return replace(log, state="ready", failure=log.failure if log.state == "ready" else None), refused
    waiting = f"no real answer yet: {status['unanswered']}" if status.get("unanswered") else ""
    if seen["record"].get("found") and (log.phase == "serving" or (log.phase is None and seen.get("listening"))):
        return replace(log, state="unknown", failure=None), waiting or "waiting for its answer to one request"
    return replace(log, state="starting", failure=None), waiting


def _ended(log: Report, seen: Json, asked: bool) -> tuple[Report, str]:
    status = seen["status"]
    code = status.get("exit")
    if status.get("error"):
        return _failed(log, status.get("cause") or "unknown", f"It was not started. {status['error']}"), ""
    if asked:
        return replace(log, state="stopped", failure=None), f"stopped by {seen['stop']['user']}"
    if log.state == "failed":
        return log, _ending(code) if code is not None else ""
    if log.state in ("stopping", "stopped") or code in _ASKED_TO_END or (code == 0 and status.get("ready_at")):
        return replace(log, state="stopped", failure=None), "stopped from outside servedeck"
    if seen.get("rebooted") or status.get("rebooted"):
        return replace(log, state="stopped", failure=None), "the node was rebooted"
    if seen["record"].get("found") and (status.get("log_lost") or not seen["record"].get("log")):
        return replace(
            log, state="stopped", failure=None
        ), "it has ended; without the end of its log, nobody can say why"
    if not status.get("launched"):
        return _failed(log, "unknown", "Its keeper ended before the server was started."), ""
    return _failed(log, "unknown", f"The server ended without a known error; {_ending(code)}."), ""


def timeline(log: Report, seen: Json, now: float) -> dict[str, float | None]:
    """Seconds in each phase. The keeper's clock also covers the silent imports before the first line."""
    status = seen["status"]
    if status.get("phases"):
        end = status.get("ready_at") or status.get("ended") or now
        return phase_seconds(tuple((p["name"], min(end, p["time"])) for p in status["phases"]), end)
    return phase_seconds(log.phases, log.last_time)
