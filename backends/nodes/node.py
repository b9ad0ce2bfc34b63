"""One node: its connection, which reconnects by itself, and its latest state."""

import asyncio
import contextlib
import getpass
import json
import os
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.announcing import Announcer
from servedeck.backends.nodes.recent import RecentGpuUse
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.spec import NodeSpec
from servedeck.backends.nodes.state import NodeState, name_holders
from servedeck.backends.nodes.watch import Watch
from servedeck.backends.protocol.engines import EffectiveSettings
from servedeck.backends.protocol.messages import SAMPLE_S, AgentSettings, Event, Hello, LogGrew, Polled, Sample, Trouble
from servedeck.backends.protocol.operations.base import Operation, Progress, Result, Target
from servedeck.backends.protocol.operations.runs import StoreEffective
from servedeck.backends.protocol.operations.watching import FollowRuns, HttpGet, LookAtServing, Recall
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.sharing import Hold, Presence
from servedeck.backends.protocol.snapshots import Snapshot
from servedeck.backends.transports.client import AgentClient
from servedeck.backends.transports.payload import payload
from servedeck.backends.transports.pipe import Pipe
from servedeck.profiles.errors import InputError, LoginError, RefusedError, ServedeckError, UnreachableError

T = TypeVar("T")
LONGEST_PAUSE_S = 15
HTTP_S = 10
MOST_FOLLOWED_RUNS = 12


def operator_name() -> str:
    with contextlib.suppress(OSError, KeyError):
        return os.environ.get("SERVEDECK_USER") or getpass.getuser()
    return "unknown"


def _with_hold(server: Server, holds: tuple[Hold, ...]) -> Server:
    hold = next((hold for hold in holds if hold.port == server.port), None)
    if hold and (server.present or server.awaits_dismissal):
        return replace(server, hold=hold)
    return server


class Node:
    """Keeps an agent running on one node, and turns its events into immutable state."""

    def __init__(self, spec: NodeSpec, open_pipe: Callable[[NodeSpec], Awaitable[Pipe]], readonly: bool) -> None:
        self.spec = spec
        self.name = spec.name
        self.readonly = readonly
        self.watches: dict[str, Watch] = {}
        self.hello = Hello()
        self.snapshot = Snapshot()
        self.recent_gpu_use = RecentGpuUse()
        self.error: ServedeckError | None = None
        self.salt = ""
        self.sample_s = SAMPLE_S
        self.user = operator_name()
        self.on_change: Callable[[Node], None] = lambda node: None
        self._open_pipe = open_pipe
        self._client: AgentClient | None = None
        self._sampled_at: float | None = None
        self._is_current = False
        """The snapshot is from the present agent."""
        self._followed: deque[int] = deque(maxlen=MOST_FOLLOWED_RUNS)
        self._state: NodeState | None = None
        self._changed = asyncio.Event()
        self._retry = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing = False
        self._announcer = Announcer(self._send_presences)

    def start(self) -> None:
        if not self._tasks:
            self.spawn(self._stay_connected())

    async def start_agent(self) -> None:
        """Returns once the agent has been sent its program, or the node has turned out to be unreachable."""
        self.start()
        await self.until(lambda _: self._client is not None or self.error is not None)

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
            needs_operator = isinstance(self.error, LoginError | InputError)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if needs_operator else pause * random.uniform(0.8, 1.2)):
                    await self._retry.wait()

    def _disconnect(self, error: Exception) -> None:
        if isinstance(error, ServedeckError):
            self.error = type(error)(f"{self.name}: {error.problem}", error.next_step)
        else:
            self.error = UnreachableError(f"{self.name}: servedeck failed to read it: {error!r}")
        self._client = None
        self._is_current = False
        self.touch()

    async def _session(self) -> None:
        pipe = await self._open_pipe(self.spec)
        self._client = AgentClient(self.name, pipe, self._on_event)
        self._changed.set()
        settings = AgentSettings(
            {name: engine.traits for name, engine in ENGINES.items()},
            self.user,
            self.spec.state_dir,
            self.readonly,
            self.spec.env,
            url_only=bool(self.spec.url),
            sample_s=self.sample_s,
        )
        try:
            await self._client.run(payload(self.spec.replaced_modules, self.spec.link in ("local", "url")), settings)
        except UnreachableError as error:
            self._disconnect(error)  # now, since closing takes a while and callers would retry on a dead link
            raise
        finally:
            await pipe.close()

    def _on_event(self, event: Event) -> None:
        match event:
            case Hello():
                self.hello = event
            case Sample():
                self._on_sample(event)
            case LogGrew() if event.server in self.watches:
                self.watches[event.server].on_log(event)
            case Polled() if event.server in self.watches:
                self.watches[event.server].on_poll(event)
            case Trouble():
                self.error = UnreachableError(f"{self.name}: the agent cannot read the node: {event.message}")
        self.touch()

    def _on_sample(self, sample: Sample) -> None:
        is_new_agent = not self._is_current
        if is_new_agent:  # a new agent reports everything again, and knows nothing of what we follow
            self.snapshot = Snapshot()
            for watch in self.watches.values():
                watch.requested = False
            if self._followed:
                self.spawn(self.follow_runs([]))
        self._apply_snapshot(self.snapshot.after(sample))
        if is_new_agent:
            self._announcer.on_new_agent()
        for watch in self.watches.values():
            if not (watch.requested or watch.reading.replaced):
                watch.requested = True
                self.spawn(self._attach(watch))
            self._read_settings_once_ready(watch)

    def _apply_snapshot(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._sampled_at = time.monotonic()
        self._is_current = True
        self.error = None
        self.recent_gpu_use.add(snapshot.time, snapshot.gpus)
        for key in self.watches.keys() - snapshot.servers.keys():
            del self.watches[key]
        for key, reading in snapshot.servers.items():
            if key not in self.watches:
                self.watches[key] = Watch(self.name, ENGINES[reading.record.engine], reading)
            self.watches[key].on_reading(reading, snapshot.time)

    async def _attach(self, watch: Watch) -> None:
        with contextlib.suppress(ServedeckError):
            await self.ask(watch.request(Target(watch.reading.id)))
        watch.attached = True
        self.touch()

    def _read_settings_once_ready(self, watch: Watch) -> None:
        if watch.reading.alive and watch.reading.status.ready_at and not watch.asked_for_settings:
            watch.asked_for_settings = True
            self.spawn(self._read_missing_settings(watch))

    async def _read_missing_settings(self, watch: Watch) -> None:
        reading = watch.reading
        is_logged = bool(reading.report.flags)
        if not (is_logged and watch.engine.log.dumps_flags):
            watch.effective = await self.read_settings(watch.engine, Target(reading.id))
        if watch.effective and reading.record.run and not is_logged:  # else the record has more, from the log
            with contextlib.suppress(ServedeckError):
                await self.ask(StoreEffective(reading.record.run, watch.effective))
        watch.has_read_settings = True
        self.touch()

    async def read_settings(self, engine: Engine, target: Target) -> EffectiveSettings | None:
        """A server's effective settings, from the first of its engine's routes that it has."""
        with contextlib.suppress(ServedeckError, ValueError, LookupError, TypeError, AttributeError):
            for route in engine.api.info_routes:
                answer = await self.ask(HttpGet(target, route, HTTP_S))
                if answer.status == 200:
                    return engine.api.read_info(json.loads(answer.text))
        return None

    def follow_with(self, server: Server, log_command: list[str]) -> None:
        """Read a supervised server's log through its profile's log_command."""
        watch = self.watches[server.id]
        if log_command and not watch.has_log:
            watch.log_command = log_command
            self.spawn(self._attach(watch))

    async def follow_until_quiet(self, server: Server, log_command: list[str]) -> None:
        """Like `follow_with`, but it waits until the command has printed the log so far."""
        self.follow_with(server, log_command)
        watch = self.watches[server.id]

        def is_quiet(state: NodeState) -> bool:
            written = watch.reading.log_written
            return bool(watch.book.pieces) and written is not None and self.now() - written > 0.5

        with contextlib.suppress(TimeoutError):
            await self.until(is_quiet, 5)

    async def follow_runs(self, runs: Iterable[int]) -> None:
        """Keeps these runs in the state when others take their place. After a lost link the node is asked again."""
        self._followed.extend(run for run in runs if run not in self._followed)
        with contextlib.suppress(UnreachableError):
            await self.ask(FollowRuns(list(self._followed)))

    def compare_with(self, server: Server, last_good: Report | None) -> None:
        """Let a failure's fixes draw on the last good run."""
        if server.id in self.watches:
            self.watches[server.id].last_good = last_good
            self.touch()

    def announce(self, presences: tuple[Presence, ...]) -> None:
        """Shows the node's other operators all that this console is doing there. The agent fills in `user`."""
        self._announcer.announce(presences)

    def measuring(self, what: str, port: int | None = None) -> contextlib.AbstractContextManager[None]:
        """Announces a measurement for as long as it runs."""
        return self._announcer.measuring(what, port)

    def _send_presences(self) -> None:
        may_announce = not (self.readonly or self.spec.url or self._closing)
        if may_announce and self._is_current and self._announcer.has_unsent_changes:
            self.spawn(self._announcer.send(self.ask))

    def touch(self) -> None:
        """Drops the cached state, and wakes whoever waits for a change."""
        self._state = None
        self._changed.set()
        self.on_change(self)

    def _age_s(self) -> float | None:
        return None if self._sampled_at is None else time.monotonic() - self._sampled_at

    def now(self) -> float:
        return self.snapshot.time + (self._age_s() or 0)

    @property
    def state(self) -> NodeState:
        """The latest state, with its age. It is cached until the next event arrives."""
        return replace(self._assembled(), age_s=self._age_s())

    @property
    def servers(self) -> tuple[Server, ...]:
        """The same as `state.servers`, without the cost of a copy."""
        return self._assembled().servers

    def _assembled(self) -> NodeState:
        if self._state is None:
            self._state = self._assemble_state()
        return self._state

    def _assemble_state(self) -> NodeState:
        # The clock of a stale node stops, so that its durations stay as they were last seen.
        now = self.snapshot.time + min(self._age_s() or 0, 1)
        node = self.snapshot.node
        servers = [_with_hold(watch.server(now), node.holds) for watch in self.watches.values()]
        servers.sort(key=lambda server: (not server.alive, server.port))
        disk_note = (
            f"The disk of {self.hello.state_dir} is full. Logs and run records are not written until it has room."
        )
        return NodeState(
            self.name,
            self.spec.link,
            self.spec.simulated,
            str(self.error) if self.error else None,
            sample_s=self.sample_s,
            now=now,
            gpus=name_holders(
                self.snapshot.gpus, servers, node.gpu_holders, self.hello.utc_offset, self.recent_gpu_use.by_gpu
            ),
            gpu_note=node.gpu_note,
            driver=node.driver,
            host=node.host,
            servers=tuple(server for server in servers if not server.reading.replaced),
            replaced_servers=tuple(server for server in servers if server.reading.replaced),
            activity=node.activity,
            presences=node.presences,
            utc_offset=self.hello.utc_offset,
            disk_note=disk_note if node.disk_full else None,
        )

    async def until(self, condition: Callable[[NodeState], T | None], timeout: float | None = None) -> T:
        """Waits for the first result of `condition` that is neither None nor False.

        A lost link only delays it. A refused login raises.
        """
        async with asyncio.timeout(timeout):
            while (found := condition(self.state)) is None or found is False:
                if isinstance(self.error, LoginError):
                    raise self.error
                self._changed.clear()
                await self._changed.wait()
        return found

    async def connected(self) -> NodeState:
        """The state once every server's log has arrived; raises where the node cannot be reached."""
        self.start()
        await self.until(lambda _: self.error is not None or self._has_caught_up())
        if self.error:
            raise self.error
        return self.state

    def _has_caught_up(self) -> bool:
        return self._is_current and all(watch.attached or watch.reading.replaced for watch in self.watches.values())

    async def recall(self, name: str | None, port: int | None) -> None:
        """Has the agent list a server again that was stopped long ago."""
        await self.ask(Recall(name, port))
        await self.connected()

    async def with_current_load(self, server: Server) -> Server:
        """Polls a ready server, and returns it with its load of this moment."""
        if server.state == "ready":
            with contextlib.suppress(ServedeckError):
                await self.ask(LookAtServing(server.id))
        return self.state.server(server.id) or server

    def target_of(self, server: Server) -> Target:
        return Target(server.id)

    def require_writable(self) -> None:
        if self.readonly:
            raise RefusedError("This console is read-only.", "Open one without --readonly.")

    async def ask(
        self, operation: Operation[Result, Progress], on_progress: Callable[[Progress], None] | None = None
    ) -> Result:
        if operation.changes:
            self.require_writable()
        if self.spec.url and operation.needs_shell:
            raise self.spec.no_shell()
        if self._client is None:
            raise self.error or UnreachableError(f"{self.name}: not connected yet.")
        return await self._client.ask(operation, on_progress)
