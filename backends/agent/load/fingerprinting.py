"""Asks a server for its greedy answers and their log-probabilities: one prompt at a time, then all at once."""

from __future__ import annotations

import contextlib
import json
import math
import os
import threading
from typing import Any

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.load.streams import error_message
from servedeck.backends.agent.server_api import client
from servedeck.backends.protocol.answers import Answer, Fingerprint, PromptAnswers
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.masking import Mask, mask_text
from servedeck.backends.protocol.operations.loading import LoadProgress
from servedeck.backends.protocol.operations.measuring import AnswerPrompt, TakeFingerprint

TOP_LOGPROBS = 8
ANSWER_S = 600
CANCEL_CHECK_S = 0.05
LOWEST_LOGPROB = -100.0
_TRANSIENT_STATUSES = (401, 403, 429, 502, 503, 504)
"""HTTP statuses that say nothing about the prompt. They fail the fingerprint, and are not stored in it."""
_LLAMA_SHAPE = {"n_embd": "hidden_size", "n_vocab": "vocab_size"}
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def _token_text(entry: dict[str, Any]) -> str:
    """Uses the token's bytes if it has them, since all tokens that are part of a character have the same text."""
    if entry.get("bytes"):
        return bytes(list(entry["bytes"])).decode(errors="backslashreplace")
    return str(entry["token"])


def _top_logprobs(position: dict[str, Any]) -> dict[str, float]:
    """Tokens that cannot be told apart count as one."""
    shares: dict[str, float] = {}
    for entry in position.get("top_logprobs") or ():
        logprob = entry["logprob"]
        if logprob is not None and logprob > LOWEST_LOGPROB:
            token = _token_text(entry)
            shares[token] = shares.get(token, 0) + math.exp(min(logprob, 0))
    return {token: round(math.log(share), 4) for token, share in shares.items()}


def read_answer(content: bytes) -> Answer:
    try:
        document = json.loads(content)
        choice = document["choices"][0]
        message = choice["message"]
        positions = (choice.get("logprobs") or {}).get("content") or ()
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        return Answer(
            text=reasoning + (message.get("content") or ""),
            tokens=tuple(map(_token_text, positions)),
            top_logprobs=tuple(map(_top_logprobs, positions)),
            prompt_tokens=int((document.get("usage") or {}).get("prompt_tokens") or 0) or None,
            tool_calls=tuple(str(call["function"]["name"]) for call in message.get("tool_calls") or ()),
        )
    except _MALFORMED:
        return Answer(refusal="the response is not an OpenAI chat completion")


def _masked(answer: Answer, masks: list[Mask]) -> Answer:
    """A secret could be put together again from its tokens, so an answer that holds one loses them."""
    if answer.refusal:
        return Answer(refusal=mask_text(answer.refusal, masks))
    text = mask_text(answer.text, masks)
    return answer if text == answer.text else Answer(text, prompt_tokens=answer.prompt_tokens)


def _listed_shape(endpoint: client.Endpoint, model: str) -> dict[str, Any]:
    """The model's dimensions from /v1/models. llama-server lists them there, as a GGUF file has no config.json."""
    with contextlib.suppress(*_MALFORMED):
        for entry in json.loads(client.request(endpoint, "/v1/models")[1])["data"]:
            if entry["id"] == model:
                return {name: int(entry["meta"][key]) for key, name in _LLAMA_SHAPE.items()}
    return {}


class _Fingerprinting:
    """One fingerprint in progress."""

    def __init__(
        self, call: Call[LoadProgress], endpoint: client.Endpoint, request: TakeFingerprint, masks: list[Mask]
    ) -> None:
        self.call = call
        self.masks = masks
        self.endpoint = endpoint
        self.request = request
        self.model = client.served_model(endpoint)
        self.done = 0

    def _ask(self, prompt: AnswerPrompt, salt: str) -> Answer:
        body = {**prompt.body, "model": self.model, "temperature": 0, "logprobs": True, "top_logprobs": TOP_LOGPROBS}
        if self.request.salt_field:
            body[self.request.salt_field] = salt
        if prompt.kind != "cache hit":
            body.update(self.request.uncached_fields)
        status, content = client.request(self.endpoint, "/v1/chat/completions", body, ANSWER_S)
        if status == 200:
            return read_answer(content)
        if status in _TRANSIENT_STATUSES:
            raise AgentError(f"HTTP {status}: {error_message(content)[:200]}")
        return Answer(refusal=error_message(content)[:200] or f"HTTP {status}")

    def _ask_together(self, prompts: tuple[AnswerPrompt, ...], salt: str) -> list[Answer]:
        outcomes: dict[int, Answer | AgentError] = {}
        all_are_in = threading.Event()

        def ask(index: int) -> None:
            try:
                outcomes[index] = self._ask(prompts[index], salt)
            except AgentError as error:
                outcomes[index] = error
            if len(outcomes) == len(prompts):
                all_are_in.set()

        for index in range(len(prompts)):
            in_background(ask, index)
        while not all_are_in.wait(CANCEL_CHECK_S):
            if self.call.cancelled.is_set():
                raise AgentError("It was cancelled.")
        answers = []
        for index in range(len(prompts)):
            outcome = outcomes[index]
            if isinstance(outcome, AgentError):
                raise outcome
            answers.append(_masked(outcome, self.masks))
        self.done += len(prompts)
        self.call.progress(LoadProgress(self.done))
        return answers

    def run(self) -> Fingerprint:
        """Each pass has a salt of its own, so that it hits only what it has put into the prefix cache itself."""
        prompts = self.request.prompts
        salt = os.urandom(8).hex()
        alone = [self._ask_together((prompt,), salt)[0] for prompt in prompts]
        under_load = self._ask_together(prompts, os.urandom(8).hex())
        answers = tuple(
            PromptAnswers(prompt.label, prompt.kind, first, second)
            for prompt, first, second in zip(prompts, alone, under_load)
        )
        shape = {**_listed_shape(self.endpoint, self.model), **self.request.model}
        return Fingerprint(self.request.prompts_id, answers, shape)


def take(
    call: Call[LoadProgress], endpoint: client.Endpoint, request: TakeFingerprint, masks: list[Mask]
) -> Fingerprint:
    client.require_awake(endpoint, request.harmful_sleep)
    return _Fingerprinting(call, endpoint, request, masks).run()
