"""The load generator: a fixed number of streaming conversations, timed on the node."""

from __future__ import annotations

import asyncio
import json
import random
import resource
import time
from typing import Any

from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.common import Json
from servedeck.backends.agent.load import output_checks
from servedeck.backends.agent.load.streams import Stream
from servedeck.backends.agent.server_api import client as api
from servedeck.backends.protocol.errors import AgentError

STAGGER_S = 0.0005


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


class Load:
    def __init__(self, call: Call[Json], endpoint: api.Endpoint, request: Json) -> None:
        self.call = call
        self.endpoint = endpoint
        self.request = request
        if api.is_resting(endpoint, request.get("asleep", [])):
            raise AgentError("The server is asleep, and a request could crash it. Wake it first.", "refused")
        self.model = request.get("model") or api.served_model(endpoint)
        self.tls = endpoint.tls_context()
        self.words = [f"KX{n}" for n in random.sample(range(100000, 1000000), request["conversations"])]
        self.word_set = set(self.words)
        self.waiting = iter(range(request["conversations"]))
        self.open: set[_Connection] = set()
        self.results: list[Json] = []
        self.gaps: list[float] = []
        self.sample = ""
        self.lag = 0.0
        self.stalled = 0

    async def run(self) -> Json:
        began, cpu = time.perf_counter(), time.thread_time()
        workers = asyncio.gather(*(self._work(n) for n in range(self.request["concurrency"])))
        supervisor = asyncio.ensure_future(self._supervise(workers))
        try:
            await workers
        except asyncio.CancelledError:
            raise AgentError("The load was cancelled.") from None
        finally:
            supervisor.cancel()
        seconds = time.perf_counter() - began
        self.gaps.sort()
        return {
            "model": self.model,
            "seconds": seconds,
            "stalled": self.stalled,
            "requests": self.results,
            "events": len(self.gaps) + len(self.results),
            "gaps_ms": self.gaps[:: max(1, len(self.gaps) // 2000)],
            "client_cpu": (time.thread_time() - cpu) / seconds,
            "client_lag_ms": self.lag * 1000,
            "sample": self.sample,
        }

    async def _supervise(self, workers: asyncio.Future[Any]) -> None:
        ticks = 0
        while not self.call.cancelled.is_set():
            due = time.perf_counter() + 0.1
            await asyncio.sleep(0.1)
            now, ticks = time.perf_counter(), ticks + 1
            self.lag = max(self.lag, now - due)
            for connection in self.open:
                if now - connection.heard_at > self.request["stall_s"] and not connection.done.done():
                    connection.stream.fail(f"stalled for {self.request['stall_s']:.0f} s")
                    connection.done.set_result(None)
                    self.stalled += 1
            if ticks % 4 == 0:
                errors = sum(1 for result in self.results if result["error"])
                quiet = min((now - connection.heard_at for connection in self.open), default=0)
                self.call.progress({"done": len(self.results), "errors": errors, "quiet_s": quiet})
        workers.cancel()

    async def _work(self, worker: int) -> None:
        await asyncio.sleep(worker * STAGGER_S)
        for number in self.waiting:
            if self.results and self.stalled == len(self.results):  # each further request would only stall too
                return
            prompt = self.request["prompts"][number % len(self.request["prompts"])]
            word = self.words[number]
            # At the very start, the fresh word defeats the prefix cache; in another answer, it shows a leak.
            first, *rest = prompt["messages"]
            messages = [{**first, "content": f"{word} is this conversation's code. {first['content']}"}, *rest]
            for turn in [*prompt.get("turns", []), None]:
                stream = await self._ask(messages, prompt, word)
                if stream.error or turn is None:
                    break
                messages += [*_answered(stream), {"role": "user", "content": turn}]

    async def _ask(self, messages: list[Json], prompt: Json, word: str) -> Stream:
        fields = {"model": self.model, "messages": messages, "stream": True, **self.request["body"]}
        body = json.dumps({**fields, **({"tools": prompt["tools"]} if "tools" in prompt else {})}).encode()
        host, port = self.endpoint.host, self.endpoint.port
        headers = {**self.endpoint.headers(), "Host": f"[{host}]:{port}" if ":" in host else f"{host}:{port}"}
        head = f"POST {self.endpoint.prefix}/v1/chat/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
        head += "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        loop = asyncio.get_running_loop()
        stream, transport = Stream(), None
        connection = _Connection(stream, loop.create_future())
        sent = time.perf_counter()
        try:
            if not self.endpoint.is_still_proved():
                raise ConnectionError("the server has closed its port")
            opening = loop.create_connection(lambda: connection, host, port, ssl=self.tls)
            transport = (await asyncio.wait_for(opening, 30))[0]
            sent = time.perf_counter()
            transport.write(head.encode() + b"\r\n" + body)
            self.open.add(connection)
            await connection.done
        except (OSError, asyncio.TimeoutError) as error:
            stream.fail(f"cannot connect: {error or 'timed out'}")
        finally:
            self.open.discard(connection)
            if transport:
                transport.abort()
        self._record(stream, sent, prompt, word)
        return stream

    def _record(self, stream: Stream, sent: float, prompt: Json, word: str) -> None:
        times, text = stream.times, "".join(stream.text)
        details = stream.usage.get("prompt_tokens_details")
        suspect = output_checks.suspicion(
            text,
            list(stream.calls.values()),
            tools=[tool["function"]["name"] for tool in prompt.get("tools", [])],
            own_word=word,
            words=self.word_set,
            may_repeat=bool(prompt.get("may_repeat") or self.request["body"].get("ignore_eos")),
            cut_short=stream.finish == "length",
            tokens=_count(stream.usage.get("completion_tokens")) or 0,
        )
        if not stream.error:
            self.gaps += [round((later - earlier) * 1000, 2) for earlier, later in zip(times, times[1:])]
            self.sample = self.sample or text[:400]
        self.results.append(
            {
                "error": stream.error,
                "ttft_s": times[0] - sent if times else None,
                "decode_s": times[-1] - times[0] if times else None,
                "chunks": len(times),
                "tokens": _count(stream.usage.get("completion_tokens")),
                "first_tokens": _count(stream.first_tokens),
                "prompt_tokens": _count(stream.usage.get("prompt_tokens")),
                "cached_tokens": _count(details.get("cached_tokens")) if isinstance(details, dict) else None,
                "suspect": None if stream.error else suspect,
            }
        )


def _answered(stream: Stream) -> list[Json]:
    """The assistant's turn, and a made-up result for each call of it that can be sent back."""
    calls = []
    for number, call in enumerate(stream.calls.values()):
        try:
            json.loads(call["arguments"])
        except ValueError:
            continue
        calls.append({"id": f"call{number:05d}", "type": "function", "function": call})
    turn = {"role": "assistant", "content": "".join(stream.text), **({"tool_calls": calls} if calls else {})}
    return [turn, *({"role": "tool", "tool_call_id": call["id"], "content": '{"ok": true}'} for call in calls)]


def run(call: Call[Json], endpoint: api.Endpoint, request: Json) -> Json:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = request["concurrency"] + 256
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
    return asyncio.run(Load(call, endpoint, request).run())
