"""A simulated server's HTTP side and decode loop."""

import asyncio
import contextlib
import json
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from servedeck.backends.demo.simulated_answers import complete
from servedeck.backends.demo.simulated_launch import Counters, Launch
from servedeck.backends.demo.simulated_metrics import histogram_of

VOCABULARY = """the harbour ferry morning tide keeper lantern market road letter winter baker map river bridge garden
engine carries opens follows remembers crosses measures quietly slowly beyond under because although every narrow
bright"""
WORDS = VOCABULARY.split()
PROMPT_TOKENS = 48
ANSWER_TOKENS = 400
FASTEST_PACE = 0.1
"""Decoding is sped up no further than this, however fast the launches are."""
UNSTREAMED_STEPS = 4
"""An answer that is not streamed takes this many steps at any length, so that a fingerprint is quick."""
CORRUPTS_ABOVE = 60
CACHE_HEADER = "x-prefill-cache"
"""Set by the simulated router where prefill has the hierarchical cache on: faster, and wrong under load."""
USERS_KEEP_AWAY_S = 8
"""The simulated users pause for this long after a real request, so that they do not disturb a benchmark."""


@dataclass(frozen=True)
class Request:
    """One HTTP request. Its headers' names are in lower case."""

    first_line: str
    headers: dict[str, str]
    body: bytes

    @property
    def path(self) -> str:
        return self.first_line.split()[1]


async def read_request(reader: asyncio.StreamReader) -> Request:
    head = await reader.readuntil(b"\r\n\r\n")
    first_line, *rows = head.decode().strip().split("\r\n")
    headers = {}
    for row in rows:
        name, _, value = row.partition(":")
        headers[name.lower()] = value.strip()
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    return Request(first_line, headers, body)


@dataclass
class Generation:
    """One answer that is being streamed."""

    writer: asyncio.StreamWriter
    wanted: int
    prefill_cache: bool
    prompt_tokens: int
    sent: float = 0
    done: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_complete(self) -> bool:
        return self.sent >= self.wanted

    def send(self, text: str) -> None:
        event = {
            "choices": [{"delta": {"content": text}, "finish_reason": "stop" if self.is_complete else None}],
            "usage": {"prompt_tokens": self.prompt_tokens, "completion_tokens": int(self.sent)},
        }
        self.writer.write(f"data: {json.dumps(event)}\n\n".encode())


class Api:
    """Answers requests at the speed that follows from a launch, under the load of its simulated users."""

    def __init__(self, launch: Launch, log: Callable[[str], None], users: int, pace: float) -> None:
        self.launch = launch
        self.log = log
        self.users = users
        self.pace = pace
        self.generations: list[Generation] = []
        self.counters = Counters()
        self._last_request = 0.0
        self._users_tokens = 0.0
        self._launch_noise = random.gauss(1, 0.012)
        self._request_arrived = asyncio.Event()

    def _simulated_requests(self) -> int:
        now = time.time()
        if now - self._last_request <= USERS_KEEP_AWAY_S:
            return 0
        return round(self.users * (1 + 0.22 * math.sin(now / 47) + 0.08 * math.sin(now / 13)))

    def _step_seconds(self) -> float:
        seconds = self.launch.step_seconds(self.counters.running) * self._launch_noise * self.pace
        if any(generation.prefill_cache for generation in self.generations):
            seconds *= 0.85
        return seconds

    async def decode(self) -> None:
        counters = self.counters
        logged_at = time.monotonic()
        logged_tokens = 0.0
        due = time.monotonic()
        while True:
            requests = len(self.generations) + self._simulated_requests()
            counters.running = min(requests, self.launch.batch_limit)
            counters.queued = requests - counters.running
            if not requests:
                self._request_arrived.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._request_arrived.wait(), 1)
                due = time.monotonic()
                continue
            served = self.generations[: counters.running]
            steps = 1 if served else 10  # nobody reads the simulated users' tokens
            due += self._step_seconds() * steps
            await asyncio.sleep(due - time.monotonic())
            for generation in served:
                self._advance(generation)
            counters.tokens += counters.running * self.launch.accept_length * steps
            self._count_latencies(steps, users=counters.running - len(served))
            counters.steps += counters.running * steps
            elapsed = time.monotonic() - logged_at
            if elapsed > 1:
                self.log(self.launch.rate_line(counters, (counters.tokens - logged_tokens) / elapsed))
                logged_at = time.monotonic()
                logged_tokens = counters.tokens

    def _count_request(self, tokens: int, times: int = 1, prompt_tokens: int = PROMPT_TOKENS) -> None:
        counters = self.counters
        step_s = self._step_seconds()
        wait_s = step_s * (0.1 + counters.queued * ANSWER_TOKENS / max(1, counters.running))
        counters.finished += times
        counters.prompt_tokens += times * prompt_tokens
        counters.queue += histogram_of(wait_s, times)
        counters.ttft += histogram_of(wait_s + step_s * random.uniform(4, 12), times)
        counters.e2e += histogram_of(wait_s + step_s * tokens / self.launch.accept_length, times)

    def _count_latencies(self, steps: int, users: int) -> None:
        """Each of the simulated users' requests is taken to have the same length."""
        counters = self.counters
        self._users_tokens += users * self.launch.accept_length * steps
        answered, self._users_tokens = divmod(self._users_tokens, ANSWER_TOKENS)
        if answered:
            self._count_request(ANSWER_TOKENS, int(answered))
        tokens_per_gap = 1 if self.launch.engine == "vllm" else self.launch.accept_length
        counters.itl += histogram_of(
            self._step_seconds() / tokens_per_gap, round(counters.running * steps * tokens_per_gap)
        )

    def _advance(self, generation: Generation) -> None:
        before = int(generation.sent)
        generation.sent = min(generation.wanted, generation.sent + self.launch.accept_length)
        text = "".join(f"{random.choice(WORDS)} " for _ in range(int(generation.sent) - before))
        if generation.prefill_cache and len(self.generations) > CORRUPTS_ABOVE and random.random() < 0.01:
            text = "</arg_value></tool_call>" * 3
        generation.send(text)
        if generation.is_complete or generation.writer.is_closing():
            generation.writer.write(b"data: [DONE]\n\n")
            self.generations.remove(generation)
            generation.done.set()

    def _page(self, path: str) -> str | None:
        if path == "/metrics":
            metrics = self.launch.metrics(self.counters)
            return "".join(f"{name} {value}\n" for name, value in metrics.items()) or None
        documents = {
            "/v1/models": {"data": [{"id": "simulated", "owned_by": self.launch.engine}]},
            "/v1/completions": {"choices": [{"text": "Hello"}]},
            "/server_info": self.launch.flags,
            "/health_generate": {},
        }
        return json.dumps(documents[path]) if path in documents else None

    def _is_allowed(self, request: Request) -> bool:
        key = self.launch.flags.get("api_key")
        if not key or request.path.startswith(("/metrics", "/health")):
            return True
        return request.headers.get("authorization") == f"Bearer {key}"

    def _respond(self, request: Request, writer: asyncio.StreamWriter, status: str, body: str = "") -> None:
        self.log(self.launch.line(f'INFO:     127.0.0.1:1 - "{request.first_line}" {status}'))
        writer.write(f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{body}".encode())

    async def _generate(self, request: Request, writer: asyncio.StreamWriter) -> None:
        if not self.generations:
            self.log(self.launch.prefill_line())
        fields = json.loads(request.body)
        words = len(json.dumps(fields.get("messages")).split())
        generation = Generation(writer, fields.get("max_tokens", ANSWER_TOKENS), CACHE_HEADER in request.headers, words)
        self.generations.append(generation)
        self._request_arrived.set()
        await generation.done.wait()
        self._count_request(generation.wanted, prompt_tokens=words)
        self._last_request = time.time()

    async def _answer_at_once(self, request: Request, writer: asyncio.StreamWriter) -> None:
        completion = complete(self.launch, json.loads(request.body))
        await asyncio.sleep(self._step_seconds() * UNSTREAMED_STEPS)
        self.counters.tokens += completion.tokens
        self.counters.steps += round(completion.tokens / self.launch.accept_length)
        self._count_request(completion.tokens, prompt_tokens=completion.prompt_tokens)
        self._last_request = time.time()
        self._respond(request, writer, "200 OK", completion.as_json())

    async def _chat(self, request: Request, writer: asyncio.StreamWriter) -> None:
        if json.loads(request.body).get("stream"):
            self._respond(request, writer, "200 OK")
            await self._generate(request, writer)
        else:
            await self._answer_at_once(request, writer)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, ValueError):
            request = await read_request(reader)
            if not self._is_allowed(request):
                self._respond(request, writer, "401 Unauthorized")
            elif request.path == "/v1/chat/completions":
                await self._chat(request, writer)
            elif page := self._page(request.path):
                self._respond(request, writer, "200 OK", page)
            else:
                self._respond(request, writer, "404 Not Found")
            await writer.drain()
