"""Sends one chat request, and passes its answer on as it comes."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import Any

from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.load.streams import Stream, chat_request
from servedeck.backends.agent.server_api import client
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.operations.serving import AnswerPiece, AskModel, CalledTool, ModelAnswer

CANCEL_CHECK_S = 0.25


def _decode_rate(stream: Stream, tokens: int | None) -> float | None:
    """As a benchmark has it: the tokens after the first piece, over the time since that piece."""
    if len(stream.times) < 2 or stream.times[-1] <= stream.times[0]:
        return None
    later_tokens = len(stream.times) - 1 if tokens is None else tokens - (stream.first_tokens or 1)
    return round(later_tokens / (stream.times[-1] - stream.times[0]), 1)


def _receive(link: socket.socket, stream: Stream, call: Call[AnswerPiece], patience_s: float, sent_at: float) -> None:
    link.settimeout(CANCEL_CHECK_S)
    passed_on = 0
    while not stream.ended:
        if call.cancelled.is_set():
            raise AgentError("The request was cancelled.")
        if time.perf_counter() - (stream.times[-1] if stream.times else sent_at) > patience_s:
            stream.fail(f"no token came for {patience_s:.0f} s")
            return
        try:
            data = link.recv(1 << 16)
        except socket.timeout:
            continue
        if data:
            stream.feed(data, time.perf_counter())
        else:
            stream.close()
        piece = AnswerPiece("".join(stream.text[passed_on:]), "".join(stream.reasoning[passed_on:]))
        passed_on = len(stream.text)
        if piece.text or piece.reasoning:
            call.progress(piece)


def ask(endpoint: client.Endpoint, request: AskModel, call: Call[AnswerPiece]) -> ModelAnswer:
    client.require_awake(endpoint, request.harmful_sleep)
    model = client.served_model(endpoint)
    fields: dict[str, Any] = {"model": model, "stream": True, **request.body}
    stream = Stream()
    sent_at = 0.0
    with contextlib.closing(client.connect(endpoint)) as plain:
        try:
            link = endpoint.tls_context().wrap_socket(plain, server_hostname=endpoint.host) if endpoint.tls else plain
            with link:
                sent_at = time.perf_counter()
                link.sendall(chat_request(endpoint, fields))
                _receive(link, stream, call, request.patience_s, sent_at)
        except OSError as error:
            stream.fail(f"the connection broke: {error.strerror or type(error).__name__}")
    tokens = stream.tokens
    return ModelAnswer(
        text="".join(stream.text),
        reasoning="".join(stream.reasoning),
        tool_calls=[CalledTool(tool.name, tool.arguments) for tool in stream.calls.values()],
        ttft_ms=round((stream.times[0] - sent_at) * 1000, 1) if stream.times else None,
        decode_tok_s=_decode_rate(stream, tokens),
        finish_reason=stream.finish,
        model=model,
        output_tokens=tokens,
        error=stream.error,
    )
