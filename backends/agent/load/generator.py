"""The load generator: streaming conversations, back to back or on a schedule, timed on the node."""

from __future__ import annotations

import asyncio
import itertools
import random
import resource
import time
from typing import Any

from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.load import output_checks
from servedeck.backends.agent.load.conversations import Openings, answer_messages
from servedeck.backends.agent.load.streams import Stream, chat_request
from servedeck.backends.agent.server_api import client as api
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.operations.loading import LoadProgress, LoadResult, Prompt, RunLoad, TimedRequest
from servedeck.backends.protocol.results import Excerpt
from servedeck.backends.protocol.timings import distribution_of

PREPARING_S = 0.05
"""A scheduled request is put together this long before its time."""
TICK_S = 0.1
TICKS_PER_REPORT = 4
BURST_GAP_S = 0.0003
"""No engine takes a step in less, so chunks that follow each other faster than this were held back together."""
SAMPLE_CHARACTERS = 400


class _Connection(asyncio.BufferedProtocol):
    """One request's connection. None is reused: some servers close after a stream though they announce keep-alive."""

    def __init__(self, stream: Stream, done: asyncio.Future[None]) -> None:
        self.stream = stream
        self.done = done
        self.buffer = memoryview(bytearray(16384))  # a plain protocol allocates 256 KiB for every read
        self.opened_at = time.perf_counter()

    @property
    def heard_at(self) -> float:
        """When the last token came. Other bytes do not count, since a proxy can send keep-alive comments for ever."""
        return self.stream.times[-1] if self.stream.times else self.opened_at

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.stream.feed(self.buffer[:nbytes].tobytes(), time.perf_counter())
        if self.stream.ended and not self.done.done():
            self.done.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.stream.close()
        if not self.done.done():
            self.done.set_result(None)


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


def first_burst(times: list[float]) -> int:
    """How many chunks came together with the first one, that one included."""
    count = 1
    while count < len(times) and times[count] - times[count - 1] < BURST_GAP_S:
        count += 1
    return count


class Load:
    """One load in progress: a task for each stream or scheduled conversation, and one that ends the stalled ones."""

    def __init__(self, call: Call[LoadProgress], endpoint: api.Endpoint, request: RunLoad) -> None:
        self.call = call
        self.endpoint = endpoint
        self.request = request
        self.model = api.served_model(endpoint)
        self.tls = endpoint.tls_context()
        self.openings = Openings(request)
        numbers = random.Random(request.seed).sample(range(100000, 1000000), request.conversations)
        self.code_words = [f"KX{number}" for number in numbers]
        self.code_word_set = set(self.code_words)
        self.waiting = iter(range(request.conversations))
        self.open: set[_Connection] = set()
        self.finished: list[TimedRequest] = []
        self.gaps_ms: list[float] = []
        self.sample = ""
        self.stalled = 0
        self.errors = 0
        self.misses = 0
        self.began = time.perf_counter()

    async def run(self) -> LoadResult:
        self.began = time.perf_counter()
        cpu_before = time.thread_time()
        workers: asyncio.Future[Any]
        if self.request.is_open_loop:
            workers = asyncio.gather(self._send_on_schedule())
        else:
            workers = asyncio.gather(*map(self._send_back_to_back, self.request.starts_s))
        supervisor = asyncio.ensure_future(self._supervise(workers))
        try:
            await workers
        except asyncio.CancelledError:
            raise AgentError("The load was cancelled.") from None
        finally:
            supervisor.cancel()
        seconds = time.perf_counter() - self.began
        client_cpu = (time.thread_time() - cpu_before) / seconds
        return LoadResult(
            seconds=seconds,
            stalled=self.stalled,
            requests=tuple(self.finished),
            gaps_ms=distribution_of(self.gaps_ms),
            client_cpu=client_cpu,
            sample=self.sample,
            model=self.model,
        )

    async def _supervise(self, workers: asyncio.Future[Any]) -> None:
        for tick in itertools.count(1):
            if self.call.cancelled.is_set():
                break
            await asyncio.sleep(TICK_S)
            now = time.perf_counter()
            self._end_stalled(now)
            if tick % TICKS_PER_REPORT == 0:
                quiet_s = min((now - connection.heard_at for connection in self.open), default=0)
                self.call.progress(LoadProgress(len(self.finished), self.errors, quiet_s))
        workers.cancel()

    def _end_stalled(self, now: float) -> None:
        for connection in self.open:
            if now - connection.heard_at > self.request.stall_s and not connection.done.done():
                connection.stream.fail(f"stalled for {self.request.stall_s:.0f} s")
                connection.done.set_result(None)
                self.stalled += 1

    @property
    def _should_give_up(self) -> bool:
        give_up = self.request.give_up
        if give_up and self.misses > give_up.most_misses:
            return True
        return bool(self.finished) and self.stalled == len(self.finished)  # each further request would stall too

    async def _send_back_to_back(self, start_s: float) -> None:
        await asyncio.sleep(start_s)
        for number in self.waiting:
            if self._should_give_up:
                return
            await self._converse(number, scheduled_at=None)

    async def _send_on_schedule(self) -> None:
        conversations = []
        for number, start_s in enumerate(self.request.starts_s):
            scheduled_at = self.began + start_s
            await _sleep_until(scheduled_at - PREPARING_S)
            if self._should_give_up:
                break
            conversations.append(asyncio.ensure_future(self._converse(number, scheduled_at)))
        await asyncio.gather(*conversations)

    def _prompt_of(self, number: int) -> Prompt:
        return self.request.prompts[number % len(self.request.prompts)]

    async def _converse(self, number: int, scheduled_at: float | None) -> None:
        prompt = self._prompt_of(number)
        messages = self.openings.messages(prompt, self.code_words[number])
        stream = await self._ask(number, messages, scheduled_at)
        for turn in prompt.turns:
            if stream.error:
                break
            messages += [*answer_messages(stream), {"role": "user", "content": turn}]
            stream = await self._ask(number, messages, scheduled_at=None)

    def _fields(self, messages: list[dict[str, Any]], prompt: Prompt) -> dict[str, Any]:
        fields = {"model": self.model, "messages": messages, "stream": True, **self.request.body, **prompt.fields}
        if prompt.tools:
            fields["tools"] = prompt.tools
        return fields

    async def _ask(self, number: int, messages: list[dict[str, Any]], scheduled_at: float | None) -> Stream:
        fields = self._fields(messages, self._prompt_of(number))
        http_request = chat_request(self.endpoint, fields)
        loop = asyncio.get_running_loop()
        stream = Stream(fields.get("max_tokens"))
        if scheduled_at:
            await _sleep_until(scheduled_at)
        connection = _Connection(stream, loop.create_future())
        transport = None
        sent_at = connection.opened_at
        try:
            if not self.endpoint.is_still_proved():
                raise ConnectionError("the server has closed its port")
            opening = loop.create_connection(lambda: connection, self.endpoint.host, self.endpoint.port, ssl=self.tls)
            transport, _ = await asyncio.wait_for(opening, api.CONNECT_S)
            sent_at = time.perf_counter()
            transport.write(http_request)
            self.open.add(connection)
            await connection.done
        except (OSError, asyncio.TimeoutError) as error:
            stream.fail(f"cannot connect: {str(error) or 'timed out'}")
        finally:
            self.open.discard(connection)
            if transport:
                transport.abort()
        late_s = max(0, connection.opened_at - scheduled_at) if scheduled_at else None
        self._record(number, stream, scheduled_at or sent_at, late_s)
        return stream

    def _suspicion(self, number: int, stream: Stream) -> Excerpt | None:
        prompt = self._prompt_of(number)
        return output_checks.suspicion(
            stream.whole_text,
            list(stream.calls.values()),
            tools=[tool["function"]["name"] for tool in prompt.tools],
            own_word=self.code_words[number],
            words=self.code_word_set,
            may_repeat=prompt.may_repeat or bool(self.request.body.get("ignore_eos")),
            cut_short=stream.finish == "length",
            tokens=stream.tokens or 0,
        )

    def _record(self, number: int, stream: Stream, started_at: float, late_s: float | None) -> None:
        times = stream.times
        details = stream.usage.get("prompt_tokens_details")
        if stream.error:
            self.errors += 1
        else:
            self.gaps_ms += [(later - earlier) * 1000 for earlier, later in zip(times, times[1:])]
            self.sample = self.sample or stream.whole_text[:SAMPLE_CHARACTERS]
        first_chunks = first_burst(times)
        timed = TimedRequest(
            chunks=len(times),
            error=stream.error,
            ttft_s=times[0] - started_at if times else None,
            decode_s=times[-1] - times[first_chunks - 1] if times else None,
            first_chunks=first_chunks,
            tokens=stream.tokens,
            first_tokens=_count(stream.first_tokens),
            prompt_tokens=_count(stream.usage.get("prompt_tokens")),
            cached_tokens=_count(details.get("cached_tokens")) if isinstance(details, dict) else None,
            suspect=None if stream.error else self._suspicion(number, stream),
            conversation=number,
            start_s=started_at - self.began,
            e2e_s=(times[-1] if times else time.perf_counter()) - started_at,
            late_s=late_s,
        )
        self.finished.append(timed)
        give_up = self.request.give_up
        if give_up and give_up.first <= number <= give_up.last and give_up.limits.missed_by(timed.timing()):
            self.misses += 1


async def _sleep_until(moment: float) -> None:
    await asyncio.sleep(moment - time.perf_counter())


def _allow_open_files(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))


def run(call: Call[LoadProgress], endpoint: api.Endpoint, request: RunLoad) -> LoadResult:
    api.require_awake(endpoint, request.harmful_sleep)
    _allow_open_files(len(request.starts_s) + 256)
    return asyncio.run(Load(call, endpoint, request).run())
