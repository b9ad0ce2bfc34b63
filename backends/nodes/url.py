"""A server known only by its URL: watched and benchmarked, with no shell."""

import asyncio
import contextlib
import json
import time
from dataclasses import replace

from servedeck.backends.agent.servers.judge import Observation, judge
from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.other import OTHER
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.node import HTTP_S, Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.watch import Watch
from servedeck.backends.protocol.messages import Event, Polled, Tick
from servedeck.backends.protocol.operations.base import Target
from servedeck.backends.protocol.operations.watching import HttpGet, Verify
from servedeck.backends.protocol.readings import URL_SERVER, NodeReading, ServerReading
from servedeck.backends.protocol.records import RunRecord, RunStatus
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.snapshots import Snapshot
from servedeck.profiles.errors import ServedeckError, UnreachableError

CHECK_S = 15
FIRST_ANSWER_S = 5
LATER_ANSWER_S = 120
NO_SHELL = NodeReading(gpu_note="A URL has no shell: no GPUs, log or restart.")


def _reading(record: RunRecord, status: RunStatus) -> ServerReading:
    verdict = judge(Report(record.engine), Observation(record, status, alive=True, listening=True))
    return ServerReading(
        URL_SERVER, record.port, record, status, verdict.report, verdict.note, alive=True, listening=True
    )


class UrlNode(Node):
    """A URL as a node. Its agent runs on this machine, so that polling and load use the same code as on any node."""

    @property
    def _target(self) -> Target:
        return Target(url=self.spec.endpoint())

    def target_of(self, server: Server) -> Target:
        return self._target

    async def recall(self, name: str | None, port: int | None) -> None:
        """A URL has no past servers."""

    async def _session(self) -> None:
        self._greeted = asyncio.Event()
        self._poll_failed = asyncio.Event()
        tasks = [asyncio.create_task(work) for work in (super()._session(), self._keep_checking())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _on_event(self, event: Event) -> None:
        self._greeted.set()
        if isinstance(event, Tick) and self._is_current:
            self._apply_snapshot(replace(self.snapshot, time=time.time()))
        if isinstance(event, Polled) and event.serving.error:
            self._poll_failed.set()
        super()._on_event(event)

    async def _keep_checking(self) -> None:
        """Raises once the server no longer answers, which ends the session."""
        await self._greeted.wait()
        engine = await self._identify_engine()
        record = RunRecord(engine.name, self.spec.endpoint().port, started=time.time(), adopted=True)
        watch = Watch(self.name, engine, _reading(record, RunStatus()))
        watch.effective = await self.read_settings(engine, self._target)
        watch.has_read_settings = True
        status = await self._ask_for_answer(watch, FIRST_ANSWER_S)
        if URL_SERVER in self.watches:  # after a reconnect, keep the recent traffic
            watch.recent = self.watches[URL_SERVER].recent
        self.watches = {URL_SERVER: watch}
        watch.attached = True
        await self.ask(watch.request(self._target))
        self._show(_reading(record, status))
        while not status.ready_at:
            status = await self._ask_for_answer(watch, LATER_ANSWER_S)
            self._show(_reading(record, status))
        while True:
            self._poll_failed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._poll_failed.wait(), CHECK_S)
            await self._identify_engine()

    def _show(self, reading: ServerReading) -> None:
        self._apply_snapshot(Snapshot(time.time(), NO_SHELL, servers={URL_SERVER: reading}))
        self.touch()

    def _reason(self, error: ServedeckError) -> str:
        return error.problem.removeprefix(f"{self.name}: ")

    async def _identify_engine(self) -> Engine:
        """Tells the engine by `owned_by` in /v1/models. Raises if the server does not answer."""
        try:
            answer = await self.ask(HttpGet(self._target, "/v1/models", HTTP_S))
        except ServedeckError as error:
            raise UnreachableError(f"no answer ({self._reason(error)}).", "Check the URL and the port.") from None
        if answer.status in (401, 403):
            raise UnreachableError(f"it refused the API key (HTTP {answer.status}).", self.spec.key_advice)
        if answer.status != 200:
            raise UnreachableError(f"/v1/models answered HTTP {answer.status}.")
        try:
            owner = json.loads(answer.text)["data"][0].get("owned_by")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UnreachableError("/v1/models did not answer like an OpenAI-compatible server.") from None
        return next((engine for engine in ENGINES.values() if engine.api.owner == owner), OTHER)

    async def _ask_for_answer(self, watch: Watch, seconds: float) -> RunStatus:
        """Tests whether it is ready. A slow server may only be busy, so a timeout is returned and not raised."""
        try:
            unanswered = await self.ask(Verify(self._target, watch.request(self._target).ready, seconds))
        except ServedeckError as error:  # some servers list their models without a key
            advice = self.spec.key_advice if error.problem.endswith(("401", "403")) else ""
            raise UnreachableError(f"{self._reason(error)}.", advice) from None
        return RunStatus(unanswered=unanswered) if unanswered else RunStatus(ready_at=time.time())
