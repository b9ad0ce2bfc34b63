"""All that the console gathers about one server: its description, its log and its polls."""

import time
from collections import deque
from dataclasses import replace
from typing import Any

from servedeck.backends.engines.api import MODEL_LIST, Condition
from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.reading.reader import LogReader
from servedeck.backends.nodes import outcome
from servedeck.backends.nodes.logbook import Logbook, Rows
from servedeck.backends.nodes.state import Server
from servedeck.backends.nodes.traffic import TrafficMeter
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.report import Report, Traffic

Json = dict[str, Any]
HISTORY_S = 120
SETTLE_S = 2
"""A failure's first line comes before its traceback; the diagnosis waits this long for the rest."""


def take_piece(reader: LogReader, piece: Json) -> None:
    if "text" in piece:
        reader.feed(piece["text"])
    elif piece.get("gap"):
        reader.skip(piece["lines"])
    elif piece.get("restarted"):  # the server goes on, so what was read of its launch still holds
        reader.skip(None)


def with_info(log: Report, info: Json) -> Report:
    """Add what the server's API told, which stands in where the log is missing or silent."""
    if not info:
        return log
    return replace(
        log,
        flags={**{name: value for name, value in info.get("flags", {}).items() if name not in log.flags}, **log.flags},
        derived={**info.get("derived", {}), **log.derived},
        kv_tokens=log.kv_tokens or info.get("kv_tokens"),
        version=log.version or info.get("version"),
    )


def with_requested(log: Report, engine: Engine, argv: list[str]) -> Report:
    """The command line, where the log has no flags yet, or the engine logs only some of those that it runs with."""
    if engine.log.dumps_flags and log.flags:
        return log
    requested = engine.flags.settings(engine.requested(argv))
    return replace(log, flags={**requested, **log.flags}) if log.flags else replace(log, given=requested)


class Watch:
    def __init__(self, node: str, engine: Engine, seen: Json) -> None:
        self.node, self.engine, self.seen = node, engine, seen
        self.reader = engine.reader()
        self.book = Logbook(engine.reader)
        self.rows = Rows(self.book)
        self.meter = TrafficMeter(engine.log.rate_lifetime_s)
        self.history: deque[tuple[float | None, float | None]] = deque(maxlen=HISTORY_S)
        self.info: Json = {}
        self.condition: Condition | None = None
        self.resume: Json | None = None
        self.attached = self.requested = self.asked_info = self.info_read = False
        self.log_command: list[str] = []
        self.written: float | None = None
        self.good: Report | None = None
        self._log: Report | None = None
        self._advised: tuple[object, Report] | None = None
        self._recorded_second = 0
        self._only_lists_models = False

    @property
    def is_being_asked(self) -> bool:
        """Whether a server with no keeper is about to be known as ready. One that is still loading is not."""
        status = self.seen["status"]
        has_answered = status.get("ready_at") or status.get("unanswered") or status.get("unproved")
        return bool(self.seen.get("listening") and not has_answered)

    @property
    def has_log(self) -> bool:
        return bool(self.seen.get("log") or self.log_command)

    def request(self) -> Json:
        settings = {
            **self.info.get("flags", {}),
            **self.engine.flags.settings(self.engine.requested(self.seen["argv"])),
        }
        has_counters = self.engine.topology.role_of(settings) not in ("follower", "router")
        routes = self.engine.api.routes(settings, self.has_log) if has_counters else []
        check = self.engine.api.watch_check(settings)
        self._only_lists_models = check.requests == (MODEL_LIST,)
        asks = {
            "ready": encode(check, compact=True),
            "routes": encode(routes, compact=True),
            "log_command": self.log_command,
        }
        return {"server": self.seen["id"], "resume": self.resume, **asks}

    def update(self, changes: Json) -> None:
        if changes:
            self._log = None if "alive" in changes or "status" in changes else self._log
            self.seen = {**self.seen, **changes}

    def on_log(self, event: Json, now: float, utc_offset: int) -> None:
        catching_up = not self.attached
        for piece in event["pieces"]:
            if piece.get("reset"):
                self.reader = self.engine.reader()
            if piece.get("reset") or piece.get("restarted"):
                self.book.clear()
            else:
                self.book.add(piece)
            take_piece(self.reader, piece)
            self.resume = {"end": piece["end"], "inode": piece["inode"]}
        self.written, self._log = event["written"], None
        traffic, age = self.log().traffic, 0.0
        if traffic and catching_up:
            uptime = now - self.seen["status"].get("launched", now)
            age = max(
                now - event["written"], self.reader.age(traffic.at, now + utc_offset, uptime) if traffic.at else 1e9
            )
        if traffic and traffic.at is not None:
            self.meter.logged(traffic, time.monotonic(), age)

    def on_poll(self, event: Json) -> None:
        sample, error = event.get("sample"), event.get("error")
        counters, self.condition = None, None
        try:
            if sample and "condition" in sample:
                self.condition = self.engine.api.read_condition(sample["path"], sample["condition"])
            elif sample:
                counters = self.engine.api.read_poll(sample["path"], sample["data"])
        except (AttributeError, TypeError, LookupError, ValueError):
            error = "its API answered with something unexpected"
        self.meter.polled(counters, event.get("time", 0), time.monotonic(), error)

    def log(self) -> Report:
        if self._log is None:
            ended = not self.seen["alive"] and self._read_to_end()
            if ended:
                self.reader.finish()
            self._log = self.reader.report(exited=ended and bool(self.seen["status"].get("exit")))
        return self._log

    def _read_to_end(self) -> bool:
        return bool((self.resume or {"end": 0})["end"] >= (self.seen.get("log_bytes") or 0))

    def _with_advice(self, report: Report) -> Report:
        if report.failure is None:
            return report
        key = (report.failure, self.good)
        if self._advised is None or self._advised[0] != key:
            self._advised = (key, self.engine.advisor.advise(report, self.good))
        return replace(report, failure=self._advised[1].failure, fixes=self._advised[1].fixes)

    def state(self, now: float) -> Server:
        seen, status = self.seen, self.seen["status"]
        quiet = None if self.written is None else max(0, now - self.written)
        ended = not seen["alive"] and (self._read_to_end() or now - (status.get("ended") or now) > SETTLE_S)
        log = with_requested(with_info(self.log(), self.info), self.engine, seen["argv"])
        report, note = outcome.judge(log, {**seen, "alive": not ended})
        if not self.attached and report.state != "ready":
            report, note = replace(report, state="unknown", failure=None), "reading its log"
        traffic = self.meter.current(time.monotonic(), self.has_log) if report.state in ("ready", "stopping") else None
        if report.state == "ready" and self._only_lists_models and seen["record"].get("found"):
            note = note or "it lists its models, and is not asked for a token"
        condition = self.condition if report.state == "ready" else None
        if condition:
            note = note or condition.note
            traffic = Traffic(0.0, 0) if condition.asleep else None  # a router's own log has no rate
        report = self._with_advice(replace(report, traffic=traffic, hints=self._hints(report)))
        if report.state == "ready" and int(now) != self._recorded_second:
            self._recorded_second = int(now)
            self.history.append((traffic.total_tok_s, traffic.per_request_tok_s) if traffic else (None, None))
        began = status.get("launched") or seen["record"]["started"]
        since = began if report.state != "ready" or seen["record"].get("found") else status["ready_at"]
        if report.state == "stopping":
            since = (seen.get("stop") or {}).get("time")
        return Server(
            self.node,
            seen["id"],
            report,
            seen["port"],
            run=seen.get("run"),
            pid=status.get("pid"),
            alive=seen["alive"],
            record=seen["record"],
            argv=tuple(seen["argv"]),
            env=seen.get("env"),
            members=tuple(seen.get("members") or ()),
            stop=seen.get("stop"),
            steps=tuple(status.get("steps", ())),
            note=note,
            has_log=self.has_log,
            settled=self.attached
            and (ended or not report.failure or (quiet or SETTLE_S) >= SETTLE_S or report.cause != "unknown"),
            phase_s=outcome.timeline(self.log(), seen, now),
            elapsed_s=max(0, (status.get("ended") or now) - since) if since else None,
            quiet_s=quiet,
            work=seen.get("work"),
            history=tuple(self.history),
            models=condition.models if condition else (),
            has_key=bool(seen.get("has_key")),
            unproved=status.get("unproved"),
        )

    def _hints(self, report: Report) -> tuple[str, ...]:
        stalled = self.meter.stalled_s(time.monotonic())
        own = [f"Requests are running, but no token has come for {stalled:.0f} s."] if stalled else []
        own += [f"Its counters cannot be read: {self.meter.error}."] if self.meter.error else []
        return (*self._log_warning(), *(own if report.state == "ready" else ()), *report.hints)

    def _log_warning(self) -> list[str]:
        growth = self.seen.get("log_growth")
        if not growth or growth["bytes_s"] is None:
            return []
        minutes = max(1, growth["full_in_s"] / 60)
        time_left = f"{minutes / 60:.1f} h" if minutes >= 60 else f"{minutes:.0f} min"
        warning = f"Its log grows by {growth['bytes_s'] / 1e6:g} MB/s, and would fill the disk in {time_left}."
        if self.seen["record"].get("found"):
            return [f"{warning} That file is yours, and servedeck never cuts it."]
        return [f"{warning} Just before that, its middle is freed."]
