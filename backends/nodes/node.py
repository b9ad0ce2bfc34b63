"""One node: its connection, which renews itself, and its state, which says how old it is."""

import asyncio
import contextlib
import getpass
import os
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from servedeck.backends.agent.common import CHANGING
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.spec import NodeSpec
from servedeck.backends.nodes.state import Gpu, Holder, NodeState, Server
from servedeck.backends.nodes.watch import Watch
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.base import (
    Operation,
    Progress,
    Result,
    Target,
    progress_decoder,
    result_decoder,
)
from servedeck.backends.protocol.report import Report
from servedeck.backends.transports.client import AgentClient
from servedeck.backends.transports.payload import payload
from servedeck.backends.transports.pipe import Pipe
from servedeck.profiles.errors import InputError, LoginError, RefusedError, ServedeckError, UnreachableError

Json = dict[str, Any]
T = TypeVar("T")
LONGEST_PAUSE_S = 15
_GPU_FIELDS = set(Gpu.__dataclass_fields__)


def operator_name() -> str:
    with contextlib.suppress(OSError, KeyError):
        return os.environ.get("SERVEDECK_USER") or getpass.getuser()
    return "unknown"


class Node:
    def __init__(self, spec: NodeSpec, open_pipe: Callable[[NodeSpec], Awaitable[Pipe]], readonly: bool) -> None:
        self.spec, self.name, self.readonly = spec, spec.name, readonly
        self.watches: dict[str, Watch] = {}
        self.hello: Json = {}
        self.facts: Json = {}
        self.error: ServedeckError | None = None
        self.salt = ""
        self.on_change: Callable[[Node], None] = lambda node: None
        self._open_pipe = open_pipe
        self._client: AgentClient | None = None
        self._gpus: list[Json] = []
        self._clock = 0.0
        self._sampled_at: float | None = None
        self._fresh = False
        self._state: NodeState | None = None
        self._changed = asyncio.Event()
        self._retry = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing = False

    def start(self) -> None:
        if not self._tasks:
            self.spawn(self._stay_connected())

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        self._closing = True
        while self._tasks:  # a task may start another as it ends
            tasks = list(self._tasks)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._tasks.difference_update(tasks)

    def reconnect(self) -> None:
        self._retry.set()

    async def _stay_connected(self) -> None:
        pause = 0.5
        while True:
            began = time.monotonic()
            try:
                await self._session()
            except Exception as error:  # a fault in reading one node must not end the others
                self._disconnect(error)
            if self._closing:  # a library can turn the cancellation into an error of its own
                return
            pause = 0.5 if time.monotonic() - began > 30 else min(LONGEST_PAUSE_S, pause * 1.6)
            self._retry.clear()
            final = isinstance(self.error, LoginError | InputError)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if final else pause * random.uniform(0.8, 1.2)):
                    await self._retry.wait()

    def _disconnect(self, error: Exception) -> None:
        if isinstance(error, ServedeckError):
            self.error = type(error)(f"{self.name}: {error.problem}", error.next_step)
        else:
            self.error = UnreachableError(f"{self.name}: servedeck failed to read it: {error!r}")
        self._client = None
        self._fresh = False
        self.touch()

    async def _session(self) -> None:
        pipe = await self._open_pipe(self.spec)
        self._client = AgentClient(self.name, pipe, self._on_event)
        settings = {
            "engines": {name: encode(engine.traits) for name, engine in ENGINES.items()},
            "state_dir": self.spec.state_dir,
            "readonly": self.readonly,
            "user": operator_name(),
            "env": self.spec.env,
            "url_only": bool(self.spec.url),
        }
        try:
            await self._client.run(payload(self.spec.replaced_modules, self.spec.link in ("local", "url")), settings)
        except UnreachableError as error:
            self._disconnect(error)  # now, since closing takes a while and callers would retry on a dead link
            raise
        finally:
            await pipe.close()

    def _on_event(self, event: Json) -> None:
        watch = self.watches.get(event.get("server", ""))
        if event["event"] == "hello":
            self.hello = event
        elif event["event"] == "sample":
            self._on_sample(event)
        elif event["event"] == "log" and watch:
            watch.on_log(event, self.now(), self.hello["utc_offset"])
        elif event["event"] == "poll" and watch:
            watch.on_poll(event)
        elif event["event"] == "trouble":
            self.error = UnreachableError(f"{self.name}: the agent cannot read the node: {event['message']}")
        self.touch()

    def _on_sample(self, sample: Json) -> None:
        if not self._fresh:  # a new agent reports everything again, and knows nothing of our watches
            self._gpus, self.facts = [], {}
            for watch in self.watches.values():
                watch.seen, watch.requested = {}, False
        self._fresh, self.error = True, None
        self._clock, self._sampled_at = sample["time"], time.monotonic()
        self.facts.update(sample["node"])
        self._gpus += [{} for _ in sample["gpus"][len(self._gpus) :]]
        for gpu, changes in zip(self._gpus, sample["gpus"], strict=False):
            gpu.update(changes)
        for key in set(self.watches) - set(sample["servers"]):
            del self.watches[key]
        for key, changes in sample["servers"].items():
            if key not in self.watches and changes.get("record", {}).get("engine") in ENGINES:
                self.watches[key] = Watch(self.name, ENGINES[changes["record"]["engine"]], {})
            if key in self.watches:
                self._follow(self.watches[key], changes)

    def _follow(self, watch: Watch, changes: Json) -> None:
        watch.update(changes)
        if not watch.requested:
            watch.requested = True
            self.spawn(self._attach(watch))
        if watch.attached and watch.seen["alive"] and watch.seen["status"].get("ready_at") and not watch.asked_info:
            watch.asked_info = True
            self.spawn(self._read_info(watch))

    async def _attach(self, watch: Watch) -> None:
        with contextlib.suppress(ServedeckError):
            await self.call("watch", **watch.request())
        watch.attached = True
        self._follow(watch, {})
        self.touch()

    def follow_with(self, server: Server, log_command: list[str]) -> None:
        """Read a supervised server's log through its profile's log_command."""
        watch = self.watches[server.id]
        if log_command and not watch.has_log:
            watch.log_command = log_command
            self.spawn(self._attach(watch))

    async def follow_until_quiet(self, server: Server, log_command: list[str]) -> None:
        """The same, waiting for the command to print what it has so far."""
        self.follow_with(server, log_command)
        watch = self.watches[server.id]
        with contextlib.suppress(TimeoutError):
            await self.until(lambda _: watch.written is not None and self.now() - watch.written > 0.5, 5)

    def compare_with(self, server: Server, good: Report | None) -> None:
        """Let a failure's fixes draw on the last good run."""
        if server.id in self.watches:
            self.watches[server.id].good = good
            self.touch()

    async def _read_info(self, watch: Watch) -> None:
        if not watch.log().flags:
            from servedeck.backends.nodes import http

            async with http.through_agent(self.call, {"server": watch.seen["id"]}) as client:
                watch.info = await http.read_info(client, watch.engine)
            if watch.info and watch.seen.get("run"):
                with contextlib.suppress(ServedeckError):
                    await self.call("annotate", run=watch.seen["run"], part="effective", fields=watch.info)
        watch.info_read = True
        self.touch()

    def touch(self) -> None:
        self._state = None
        self._changed.set()
        self.on_change(self)

    def now(self) -> float:
        return self._clock + (time.monotonic() - self._sampled_at if self._sampled_at else 0)

    @property
    def state(self) -> NodeState:
        age = None if self._sampled_at is None else time.monotonic() - self._sampled_at
        if self._state is None:
            # A stale node's figures stay as they were last seen; they do not run on.
            now = self._clock + min(age or 0, 1)
            servers = sorted((watch.state(now) for watch in self.watches.values()), key=lambda s: (not s.alive, s.port))
            self._state = NodeState(
                self.name,
                self.spec.link,
                self.spec.simulated,
                str(self.error) if self.error else None,
                now=now,
                gpus=self._read_gpus(servers),
                gpu_note=self.facts.get("gpu_note"),
                servers=tuple(servers),
                activity=tuple(self.facts.get("activity", ())),
                utc_offset=self.hello.get("utc_offset", 0),
                disk_note=self._disk_note(),
            )
        return replace(self._state, age_s=age)

    def _disk_note(self) -> str | None:
        if not self.facts.get("disk_full"):
            return None
        return f"The disk of {self.hello['state_dir']} is full. Logs and run records stand still until it has room."

    def _read_gpus(self, servers: list[Server]) -> tuple[Gpu, ...]:
        ours = {member["pid"]: (server, member) for server in servers for member in server.members}

        def holder(pid: int, mib: int | None) -> Holder:
            if pid not in ours:
                return Holder(pid, mib, **(self.facts.get("holders", {}).get(str(pid)) or {}))
            server, member = ours[pid]
            return Holder(
                pid, mib, member["title"], member["owner"], server.id, server.engine.topology.rank_of(member["title"])
            )

        return tuple(
            Gpu(
                **{key: value for key, value in gpu.items() if key in _GPU_FIELDS},
                holders=tuple(holder(pid, mib) for pid, mib in gpu.get("processes") or ()),
            )
            for gpu in self._gpus
        )

    async def until(self, look: Callable[[NodeState], T | None], timeout: float | None = None) -> T:
        """The first true result of `look`. A lost link only delays it; a refused login ends it."""
        async with asyncio.timeout(timeout):
            while (found := look(self.state)) is None or found is False:
                if isinstance(self.error, LoginError):
                    raise self.error
                self._changed.clear()
                await self._changed.wait()
        return found

    async def connected(self) -> NodeState:
        """The state once every server's log has been read; raises where the node cannot be reached."""
        self.start()
        await self.until(lambda _: bool(self.error) or (self._fresh and all(w.attached for w in self.watches.values())))
        if self.error:
            raise self.error
        return self.state

    async def recall(self, name: str | None, port: int | None) -> None:
        """List a server again that was stopped long ago."""
        await self.call("recall", name=name, port=port)
        await self.connected()

    def target(self, server: Server) -> Json:
        return {"server": server.id}

    def target_of(self, server: Server) -> Target:
        return Target(server.id)

    async def ask(
        self, operation: Operation[Result, Progress], on_progress: Callable[[Progress], None] | None = None
    ) -> Result:
        if self.readonly and operation.changes:
            raise RefusedError("This console is read-only.", "Open one without --readonly.")
        if self.spec.url and operation.needs_shell:
            raise self.spec.no_shell()
        if self._client is None:
            raise self.error or UnreachableError(f"{self.name}: not connected yet.")
        kind: type = type(operation)
        tell = (lambda data: on_progress(progress_decoder(kind)(data))) if on_progress else None
        result: Result = result_decoder(kind)(await self._client.call(kind.__name__, encode(operation), tell))
        return result

    async def call(self, op: str, on_progress: Callable[[Json], None] | None = None, /, **arguments: Any) -> Any:
        if self.readonly and op in CHANGING:
            raise RefusedError("This console is read-only.", "Open one without --readonly.")
        if self._client is None:
            raise self.error or UnreachableError(f"{self.name}: not connected yet.")
        return await self._client.call(op, arguments, on_progress)
