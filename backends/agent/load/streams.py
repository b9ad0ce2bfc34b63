"""One streamed chat request, and its response from raw HTTP bytes to its timings and text."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from servedeck.backends.agent.server_api.client import Endpoint
from servedeck.backends.protocol.limits import MAX_RESPONSE_BYTES

MAX_STREAM_BYTES = 64 << 20
SPARE_STREAM_BYTES = 2 << 20
BYTES_PER_TOKEN = 1024
"""An upper bound, several times the size of one real event."""
_decode = json.JSONDecoder().decode


def error_message(body: bytes) -> str:
    try:
        document = json.loads(body)
        error = document.get("error", document)
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, AttributeError, LookupError, RecursionError):
        return body[:250].decode(errors="replace")


def chat_request(endpoint: Endpoint, fields: dict[str, Any]) -> bytes:
    body = json.dumps(fields).encode()
    host = f"[{endpoint.host}]" if ":" in endpoint.host else endpoint.host
    headers = {**endpoint.headers(), "Host": f"{host}:{endpoint.port}"}
    head = f"POST {endpoint.prefix}/v1/chat/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return head.encode() + b"\r\n" + body


@dataclass
class ToolCall:
    """A call that the model makes. Both parts grow as its pieces arrive."""

    name: str = ""
    arguments: str = ""


class Stream:
    """Parses one response, fed in pieces of any size. It never raises: any problem ends up in `error`."""

    def __init__(self, max_tokens: int | None = None) -> None:
        self.status: int | None = None
        self.error: str | None = None
        self.ended = False
        self.times: list[float] = []
        self.text: list[str] = []
        self.reasoning: list[str] = []
        """Like `text`, it has one item for each of `times`."""
        self.calls: dict[Any, ToolCall] = {}
        self.usage: dict[str, Any] = {}
        self.first_tokens: int | None = None
        self.finish: str | None = None
        self._raw = b""
        self._body = b""
        self._chunked = False
        self._chunk_left = 0
        self._length: int | None = None
        self._received = 0
        self._most_bytes = SPARE_STREAM_BYTES + max_tokens * BYTES_PER_TOKEN if max_tokens else MAX_STREAM_BYTES

    @property
    def whole_text(self) -> str:
        return "".join(reasoning + text for reasoning, text in zip(self.reasoning, self.text))

    @property
    def tokens(self) -> int | None:
        """The server's own count. Some send a usage that is all zeros."""
        counted = self.usage.get("completion_tokens")
        is_credible = isinstance(counted, int) and (counted > 0 or (counted == 0 and not self.times))
        return counted if is_credible else None

    def feed(self, data: bytes, now: float) -> None:
        if self.ended:
            return
        self._received += len(data)
        self._raw += data
        try:
            if self.status is not None or self._read_head():
                self._read_body(now)
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
            self.fail("the response is not an OpenAI event stream")
        if len(self._raw) + len(self._body) > MAX_RESPONSE_BYTES or self._received > self._most_bytes:
            self.fail("the response does not end")

    def fail(self, reason: str) -> None:
        self.error = self.error or reason[:300]
        self.ended = True

    def close(self) -> None:
        if self.status not in (None, 200):
            self.fail(f"HTTP {self.status}: {error_message(self._body)}")
        elif self.finish is None:
            self.fail("the stream ended with no finish reason")
        self.ended = True

    def _read_head(self) -> bool:
        while self.status is None:
            head, found, rest = self._raw.partition(b"\r\n\r\n")
            if not found:
                return False
            self._raw = rest
            first, *rows = head.lower().split(b"\r\n")
            status = int(first.split()[1])
            if status >= 200:  # `100 Continue` and its kin are followed by the real head
                headers = {name: value.strip() for name, _, value in (row.partition(b":") for row in rows)}
                self._chunked = b"chunked" in headers.get(b"transfer-encoding", b"")
                self._length = int(headers[b"content-length"]) if b"content-length" in headers else None
                self.status = status
        return True

    def _read_body(self, now: float) -> None:
        if self._chunked:
            complete = self._unchunk()
        else:
            if self._length is not None:
                self._length -= len(self._raw)
            self._body += self._raw
            self._raw = b""
            complete = self._length is not None and self._length <= 0
        if self.status == 200:
            # Split on newlines only: U+2028 and its kin may stand raw inside JSON.
            *lines, self._body = self._body.split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and line[5:].strip() and not self.ended:
                    self._event(line[5:].decode(errors="replace").strip(), now)
        if complete:
            self.close()

    def _unchunk(self) -> bool:
        """Moves what has arrived into the body, and says whether that was the last chunk."""
        raw = self._raw
        position = 0
        while position < len(raw):
            if self._chunk_left:
                part = raw[position : position + self._chunk_left]
                self._body += part
                self._chunk_left -= len(part)
                position += len(part)
                continue
            end = raw.find(b"\n", position)
            if end < 0:
                break
            size = raw[position:end].partition(b";")[0].strip()
            position = end + 1
            if size:
                self._chunk_left = abs(int(size, 16))
                if not self._chunk_left:
                    return True
        self._raw = raw[position:]
        return False

    def _event(self, payload: str, now: float) -> None:
        if payload == "[DONE]":
            return self.close()
        event = _decode(payload)
        error = event.get("error") or (event if event.get("object") == "error" else None)
        if error:
            return self.fail(str(error.get("message", error) if isinstance(error, dict) else error))
        counted_before = self.tokens or 0
        if event.get("usage"):
            self.usage = dict(event["usage"])
        # A special token has no text, and past an answer's natural end there can be many.
        has_silent_token = bool(self.times) and 0 < counted_before < (self.tokens or 0)
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            # Some servers send the same reasoning under both names.
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            text = delta.get("content") or ""
            calls = delta.get("tool_calls")
            for call in calls or ():
                whole = self.calls.setdefault(call.get("index"), ToolCall())
                piece = call.get("function") or {}
                whole.name += piece.get("name") or ""
                whole.arguments += piece.get("arguments") or ""
            if reasoning + text or calls or has_silent_token:  # anything but text fails here
                if not self.times:
                    self.first_tokens = self.usage.get("completion_tokens")
                self.times.append(now)
                self.text.append(text)
                self.reasoning.append(reasoning)
            self.finish = choice.get("finish_reason") or self.finish
        if self.finish in ("abort", "error"):
            self.fail(f"the server ended the request with `{self.finish}`")
