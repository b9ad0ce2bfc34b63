"""A server known only by its URL: watched and benchmarked, with no shell."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from servedeck.backends.engines.other import OTHER
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes import http
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import Server
from servedeck.backends.nodes.watch import Watch
from servedeck.backends.protocol.operations.base import Target, UrlEndpoint
from servedeck.profiles.errors import ServedeckError, UnreachableError

Json = dict[str, Any]
CHECK_S = 15
FIRST_ANSWER_S, LATER_ANSWER_S = 5, 120
WITHOUT_SHELL = ("verify", "watch", "poll")
"""Any other request would act on this machine, in the URL's name."""


class UrlNode(Node):
    """Its agent runs on this machine, so that polling and load are the same code as on any node."""

    async def recall(self, name: str | None, port: int | None) -> None:
        """A URL has no past servers."""

    def target(self, server: Server) -> Json:
        return {"url": self.spec.endpoint()}

    def target_of(self, server: Server) -> Target:
        endpoint = self.spec.endpoint()
        del endpoint["verify"]
        return Target(url=UrlEndpoint(**endpoint))

    async def call(self, op: str, on_progress: Callable[[Json], None] | None = None, /, **arguments: Any) -> Any:
        if op not in WITHOUT_SHELL:
            raise self.spec.no_shell()
        return await super().call(op, on_progress, **arguments)

    async def _session(self) -> None:
        async with http.direct(self.spec) as client:
            owner = await http.owner_of(client, self.spec.key_advice)
            engine = next((engine for engine in ENGINES.values() if engine.api.owner == owner), OTHER)
            record = {"engine": engine.name, "found": True, "started": time.time()}
            seen = {
                "id": "url",
                "record": record,
                "status": {},
                "argv": [],
                "alive": True,
                "port": self.spec.endpoint()["port"],
            }
            watch = Watch(self.name, engine, seen)
            watch.info, watch.info_read = await http.read_info(client, engine, self.spec.api_key), True
            self._greeted = asyncio.Event()
            tasks = [asyncio.create_task(work) for work in (super()._session(), self._keep_checking(client, watch))]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask(self, watch: Watch, seconds: float) -> None:
        """A server that is slow to answer may only be busy, so it is shown, and asked again."""
        target, check = {"url": self.spec.endpoint()}, watch.request()["ready"]
        try:
            unanswered = await self.call("verify", target=target, check=check, timeout=seconds)
        except ServedeckError as error:  # some servers list their models without a key
            advice = self.spec.key_advice if error.problem.endswith(("401", "403")) else ""
            raise UnreachableError(f"{error.problem.removeprefix(self.name + ': ')}.", advice) from None
        status = {"unanswered": unanswered} if unanswered else {"ready_at": time.time()}
        watch.update({"status": status, "listening": True})

    async def _keep_checking(self, client: Any, watch: Watch) -> None:
        await self._greeted.wait()
        await self._ask(watch, FIRST_ANSWER_S)
        self.watches, watch.attached = {"url": watch}, True
        await self.call("watch", **watch.request(), url=self.spec.endpoint())
        self.facts, self._fresh, self.error = {"gpu_note": "A URL has no shell: no GPUs, log or restart."}, True, None
        self._on_event({"event": "tick"})
        while not watch.seen["status"].get("ready_at"):
            await self._ask(watch, LATER_ANSWER_S)
        while True:
            await asyncio.sleep(1 if watch.meter.error else CHECK_S)
            await http.owner_of(client, self.spec.key_advice)

    def _on_event(self, event: Json) -> None:
        self._greeted.set()
        if event["event"] == "tick" and self._fresh:
            self._clock, self._sampled_at = time.time(), time.monotonic()
        super()._on_event(event)
