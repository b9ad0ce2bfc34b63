"""The agent's loop: requests in on stdin, replies and events out on stdout, one JSON document a line."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
import time

from servedeck.backends.agent import boot
from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.common import Json
from servedeck.backends.agent.logs import growth as log_growth
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.requests import Requests
from servedeck.backends.agent.store import activity
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.limits import MAX_MESSAGE_BYTES

CANCEL_AFTER_S = 20
"""sshd does not notice a dead link, so silence from the console ends any load or probe."""
EXIT_AFTER_S = 90


class Agent:
    def __init__(self, sources: boot.Bundle, settings: Json) -> None:
        self.requests = Requests(sources, settings, self.send)
        self.calls: dict[int, Call[Json]] = {}
        self.heard_at = time.monotonic()
        self.writing = threading.Lock()
        self.reporting = threading.Lock()
        self.reported: Json = {}

    def send(self, message: Json) -> None:
        line = json.dumps(message, separators=(",", ":")).encode() + b"\n"
        if len(line) > MAX_MESSAGE_BYTES:
            raise AgentError(f"The answer is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB.")
        with self.writing, contextlib.suppress(OSError):
            view = memoryview(line)
            while view:
                view = view[os.write(1, view) :]

    def serve(self) -> None:
        line = bytearray()
        # In pieces, so that a long request on a slow link does not count as silence.
        for piece in iter(lambda: sys.stdin.buffer.readline(65536), b""):
            self.heard_at = time.monotonic()
            if len(line) <= MAX_MESSAGE_BYTES:
                line += piece
            if piece.endswith(b"\n"):
                if len(line) <= MAX_MESSAGE_BYTES:
                    self._handle(line)
                line = bytearray()

    def _handle(self, line: bytearray) -> None:
        """A line that is no request is skipped: it has no id to answer to."""
        try:
            request = json.loads(line)
        except (ValueError, RecursionError):
            return
        if not isinstance(request, dict):
            return
        if isinstance(request.get("cancel"), int):
            call = self.calls.get(request["cancel"])
            if call:
                call.cancelled.set()
        elif isinstance(request.get("id"), int) and "op" in request:
            self._accept(request)

    def _accept(self, request: Json) -> None:
        call = self.calls[request["id"]] = Call(lambda data: self.send({"id": request["id"], "progress": data}))
        in_background(self._answer, request, call)

    def _answer(self, request: Json, call: Call[Json]) -> None:
        try:
            result = self.requests.dispatch(request["op"], call, request["args"])
            if request["op"] in ("change", "refresh", "recall"):
                self.report()  # the caller sees the new state before it sees the reply
            self.send({"id": request["id"], "result": result})
        except Exception as error:
            expected = isinstance(error, (AgentError, OSError))
            message = masking.mask_text(str(error) if expected else f"The agent failed: {error!r}")
            self.send({"id": request["id"], "error": message, "kind": getattr(error, "kind", "failed")})
        finally:
            del self.calls[request["id"]]

    def _changed(self, name: str, value: Json) -> Json:
        """Only what differs from the last report, which keeps a quiet node's traffic small."""
        before, self.reported[name] = self.reported.get(name, {}), value
        return {
            key: value.get(key) for key in {**before, **value} if key not in before or before[key] != value.get(key)
        }

    def report(self) -> None:
        with self.reporting:
            gpus, records = self.requests.gpus, self.requests.records
            readings = gpus.readings()
            servers = self.requests.servers.refresh()
            for key in [name for name in self.reported if name.startswith(("run-", "pid-")) and name not in servers]:
                del self.reported[key]
            self.requests.forget_watches(servers)
            holders = {str(pid) for gpu in readings for pid, _ in gpu.get("processes") or []}
            known = self.reported.get("node", {}).get("holders", {})
            node = {
                "gpu_note": gpus.note,
                "driver": gpus.driver,
                "disk_full": log_growth.is_full(records.root),
                "activity": activity.recent(records),
                "holders": {pid: known[pid] if pid in known else _holder(int(pid)) for pid in holders},
            }
            self.send(
                {
                    "event": "sample",
                    "time": round(time.time(), 2),
                    "node": self._changed("node", node),
                    "gpus": [self._changed(f"gpu{gpu['index']}", gpu) for gpu in readings],
                    "servers": {key: self._changed(key, server) for key, server in servers.items()},
                }
            )

    def keep_reporting(self) -> None:
        self.requests.gpus.wait_for_readings(2)
        while True:
            try:
                self.report()
            except Exception as error:  # one odd process or record must not end the reports
                self.send({"event": "trouble", "message": masking.mask_text(repr(error))})
            launching = any(
                s["alive"] and not s["status"].get("ready_at") for s in self.requests.servers.current.values()
            )
            period = 0.5 if launching else 1
            self.requests.wake.wait(period - time.monotonic() % period)
            self.requests.wake.clear()

    def keep_ticking(self) -> None:
        """For a URL, the agent runs beside the console and only polls and generates load."""
        while True:
            self.send({"event": "tick"})
            time.sleep(1)

    def watch_the_link(self) -> None:
        while time.monotonic() - self.heard_at < EXIT_AFTER_S:
            time.sleep(5)
            if time.monotonic() - self.heard_at > CANCEL_AFTER_S:
                self.cancel_all()
        self.exit()

    def cancel_all(self) -> None:
        for call in list(self.calls.values()):
            call.cancelled.set()

    def exit(self) -> None:
        self.cancel_all()
        self.requests.forget_watches({})
        self.requests.wait_for_children()
        os._exit(0)


def _holder(pid: int) -> Json | None:
    owner = procs.owner(pid)
    return {"title": procs.title(pid), "owner": owner} if owner else None


def main(sources: boot.Bundle, line: bytes) -> None:
    settings = json.loads(line)
    os.environ.update(settings.pop("env"))
    os.write(1, b"\n" + boot.GREETING + b"\n")  # a login shell may have printed anything before this
    agent = Agent(sources, settings)
    if not settings["url_only"]:
        in_background(agent.requests.gpus.keep_sampling)
    agent.send(
        {
            "event": "hello",
            "hostname": socket.gethostname(),
            "login": procs.user_name(os.getuid()),
            "python": sys.version.split()[0],
            "utc_offset": time.localtime().tm_gmtoff,
            "has_proc": os.path.exists("/proc/self/stat"),
            "state_dir": agent.requests.records.root,
            "env": variables.shown(dict(os.environ)),
        }
    )
    in_background(agent.keep_ticking if settings["url_only"] else agent.keep_reporting)
    in_background(agent.watch_the_link)
    try:
        agent.serve()
    finally:
        agent.exit()
