"""A client that owes nothing to servedeck, to compare its figures with."""

import contextlib
import json
import statistics
import threading
import time
import uuid
from dataclasses import dataclass, field

import httpx


@dataclass
class Measured:
    began: float = field(default_factory=time.time)
    ended: float = 0
    ttfts_ms: list[float] = field(default_factory=list)
    tokens: int = 0
    failures: list[str] = field(default_factory=list)

    @property
    def tok_s(self):
        return self.tokens / (self.ended - self.began)

    @property
    def mean_ttft_ms(self):
        return statistics.fmean(self.ttfts_ms)


class Client:
    def __init__(self, port, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # No connection outlives its request, so the server's load is all that this client causes.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        url = f"http://127.0.0.1:{port}/v1"
        self.http = httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False, limits=limits)
        self.model = self.http.get("/models").json()["data"][0]["id"]

    def body(self, tokens, words=0):
        """No two prompts begin alike, so none hits the prefix cache."""
        prompt = f"{uuid.uuid4().hex[:8]} {'and so on ' * (words // 3)}Tell a story."
        return {
            "model": self.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def status_of(self, body, **options):
        return self.http.post("/chat/completions", json=body, **options).status_code

    def stream(self, measured, tokens, words=0):
        sent_at = time.monotonic()
        is_first = True
        with self.http.stream("POST", "/chat/completions", json=self.body(tokens, words)) as response:
            response.raise_for_status()
            for line in response.iter_lines():
                event = json.loads(line[5:]) if line.startswith("data: {") else {}
                if is_first and any(choice["delta"].get("content") for choice in event.get("choices", [])):
                    measured.ttfts_ms.append((time.monotonic() - sent_at) * 1000)
                    is_first = False
                measured.tokens += (event.get("usage") or {}).get("completion_tokens", 0)

    @contextlib.contextmanager
    def load(self, streams, tokens, words=0):
        """Requests back to back while the block runs. Those in flight at its end are waited for."""
        measured = Measured()
        stop = threading.Event()

        def keep_asking():
            try:
                while not stop.is_set():
                    self.stream(measured, tokens, words)
            except httpx.HTTPError as error:
                measured.failures.append(repr(error))

        threads = [threading.Thread(target=keep_asking, daemon=True) for _ in range(streams)]
        for thread in threads:
            thread.start()
        try:
            yield measured
        finally:
            stop.set()
            for thread in threads:
                thread.join(120)
            measured.ended = time.time()
