"""The load generator: a fixed number of streaming conversations, timed on the node."""

from __future__ import annotations

import asyncio
import itertools
import json
import random
import resource
import time
from typing import Any

from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.load import output_checks
from servedeck.backends.agent.load.streams import Stream, chat_request
from servedeck.backends.agent.server_api import client as api
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.operations.measuring import LoadProgress, LoadResult, Prompt, RunLoad, TimedRequest

STAGGER_S = 0.0005
TICK_S = 0.1
TICKS_PER_REPORT = 4
BURST_GAP_S = 0.0003
"""No engine takes a step in less, so chunks that follow each other faster than this were held back together."""
KEPT_GAPS = 2000
SAMPLE_CHARACTERS = 400


class _Connection(asyncio.BufferedProtocol):
    """A new one for each request: some servers close after a stream although they announce keep-alive."""

    def __init__(self, stream: Stream, done: asyncio.Future[None]) -> None:
        self.stream = stream
        self.done = done
        self.buffer = memoryview(bytearray(16384))  # a plain protocol allocates 256 KiB for every read
        self.opened_at = time.perf_counter()

    @property
    def heard_at(self) -> float:
        """Only a token counts. A proxy can send keep-alive comments for ever."""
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
    gaps = (later - earlier for earlier, later in zip(times, times[1:]))
    return 1 + sum(1 for _ in itertools.takewhile(lambda gap: gap < BURST_GAP_S, gaps))


def _beginning_with(text: str, message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    if isinstance(content, list):
        return {**message, "content": [{"type": "text", "text": text}, *content]}
    return {**message, "content": text + content}


class Load:
    """One load in progress: a worker for each stream, and a supervisor that ends the stalled ones."""

    def __init__(self, call: Call[LoadProgress], endpoint: api.Endpoint, request: RunLoad) -> None:
        self.call = call
        self.endpoint = endpoint
        self.request = request
        self.model = api.served_model(endpoint)
        self.tls = endpoint.tls_context()
        numbers = random.Random(request.seed).sample(range(100000, 1000000), request.conversations)
        self.code_words = [f"KX{number}" for number in numbers]
        self.code_word_set = set(self.code_words)
        self.waiting = iter(range(request.conversations))
        self.open: set[_Connection] = set()
        self.finished: list[TimedRequest] = []
        self.gaps_ms: list[float] = []
        self.sample = ""
        self.stalled = 0

    async def run(self) -> LoadResult:
        began = time.perf_counter()
        cpu_before = time.thread_time()
        workers = asyncio.gather(*(self._work(worker) for worker in range(self.request.concurrency)))
        supervisor = asyncio.ensure_future(self._supervise(workers))
        try:
            await workers
        except asyncio.CancelledError:
            raise AgentError("The load was cancelled.") from None
        finally:
            supervisor.cancel()
        seconds = time.perf_counter() - began
        self.gaps_ms.sort()
        stride = max(1, len(self.gaps_ms) // KEPT_GAPS)
        return LoadResult(
            seconds=seconds,
            stalled=self.stalled,
            requests=tuple(self.finished),
            gaps_ms=tuple(self.gaps_ms[::stride]),
            client_cpu=(time.thread_time() - cpu_before) / seconds,
            sample=self.sample,
        )

    async def _supervise(self, workers: asyncio.Future[Any]) -> None:
        for tick in itertools.count(1):
            if self.call.cancelled.is_set():
                break
            await asyncio.sleep(TICK_S)
            now = time.perf_counter()
            self._end_stalled(now)
            if tick % TICKS_PER_REPORT == 0:
                errors = sum(1 for request in self.finished if request.error)
                quiet_s = min((now - connection.heard_at for connection in self.open), default=0)
                self.call.progress(LoadProgress(len(self.finished), errors, quiet_s))
        workers.cancel()

    def _end_stalled(self, now: float) -> None:
        for connection in self.open:
            if now - connection.heard_at > self.request.stall_s and not connection.done.done():
                connection.stream.fail(f"stalled for {self.request.stall_s:.0f} s")
                connection.done.set_result(None)
                self.stalled += 1

    async def _work(self, worker: int) -> None:
        await asyncio.sleep(worker * STAGGER_S)
        for number in self.waiting:
            if self.finished and self.stalled == len(self.finished):  # each further request would only stall too
                return
            prompt = self.request.prompts[number % len(self.request.prompts)]
            word = self.code_words[number]
            # At the very start, the fresh word defeats the prefix cache; in another answer, it shows a leak.
            first, *rest = prompt.messages
            messages = [_beginning_with(f"{word} is this conversation's code. ", first), *rest]
            stream = await self._ask(messages, prompt, word)
            for turn in prompt.turns:
                if stream.error:
                    break
                messages += [*_answer_messages(stream), {"role": "user", "content": turn}]
                stream = await self._ask(messages, prompt, word)

    def _fields(self, messages: list[dict[str, Any]], prompt: Prompt) -> dict[str, Any]:
        fields = {"model": self.model, "messages": messages, "stream": True, **self.request.body, **prompt.fields}
        if prompt.tools:
            fields["tools"] = prompt.tools
        return fields

    async def _ask(self, messages: list[dict[str, Any]], prompt: Prompt, word: str) -> Stream:
        fields = self._fields(messages, prompt)
        http_request = chat_request(self.endpoint, fields)
        loop = asyncio.get_running_loop()
        stream = Stream(fields.get("max_tokens"))
        connection = _Connection(stream, loop.create_future())
        transport = None
        sent_at = time.perf_counter()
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
            stream.fail(f"cannot connect: {error or 'timed out'}")
        finally:
            self.open.discard(connection)
            if transport:
                transport.abort()
        self._record(stream, sent_at, prompt, word)
        return stream

    def _record(self, stream: Stream, sent_at: float, prompt: Prompt, word: str) -> None:
        times = stream.times
        tokens = stream.tokens
        details = stream.usage.get("prompt_tokens_details")
        suspect = None
        if not stream.error:
            text = stream.whole_text
            suspect = output_checks.suspicion(
                text,
                list(stream.calls.values()),
                tools=[tool["function"]["name"] for tool in prompt.tools],
                own_word=word,
                words=self.code_word_set,
                may_repeat=prompt.may_repeat or bool(self.request.body.get("ignore_eos")),
                cut_short=stream.finish == "length",
                tokens=tokens or 0,
            )
            self.gaps_ms += [round((later - earlier) * 1000, 2) for earlier, later in zip(times, times[1:])]
            self.sample = self.sample or text[:SAMPLE_CHARACTERS]
        first_chunks = first_burst(times)
        self.finished.append(
            TimedRequest(
                chunks=len(times),
                error=stream.error,
                ttft_s=times[0] - sent_at if times else None,
                decode_s=times[-1] - times[first_chunks - 1] if times else None,
                first_chunks=first_chunks,
                tokens=tokens,
                first_tokens=_count(stream.first_tokens),
                prompt_tokens=_count(stream.usage.get("prompt_tokens")),
                cached_tokens=_count(details.get("cached_tokens")) if isinstance(details, dict) else None,
                suspect=suspect,
            )
        )


def _answer_messages(stream: Stream) -> list[dict[str, Any]]:
    """The assistant's turn, and a made-up result for each call of it that can be sent back."""
    turn: dict[str, Any] = {"role": "assistant", "content": stream.whole_text}
    messages = [turn]
    for number, call in enumerate(stream.calls.values()):
        try:
            json.loads(call.arguments)
        except ValueError:
            continue
        call_id = f"call{number:05d}"
        function = {"name": call.name, "arguments": call.arguments}
        turn.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": '{"ok": true}'})
    return messages


def _allow_open_files(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))


def run(call: Call[LoadProgress], endpoint: api.Endpoint, request: RunLoad) -> LoadResult:
    api.require_awake(endpoint, request.harmful_sleep)
    _allow_open_files(request.concurrency + 256)
    return asyncio.run(Load(call, endpoint, request).run())
