"""The messages of a benchmark's conversation: what it shares with the others, its own code word, and filler."""

from __future__ import annotations

import json
import random
from typing import Any

from servedeck.backends.agent.load.streams import Stream
from servedeck.backends.protocol.operations.loading import Prompt, RunLoad

_VOCABULARY = """time year people way day man thing world life hand part child eye woman place work week case point home
water room mother area money story fact month lot right study book job word business side kind head house service friend
father power hour game line end member law car city name team minute idea body back parent face level office door health
person art war history party result change morning reason girl moment air teacher force foot boy age music market sense
plan interest death effect class field role rate heart light voice wife mind price report son view town road arm value
building action model season player record paper space ground form event matter table court oil street image phone"""
WORDS = _VOCABULARY.split()
"""Words that are common enough to be one token each for most models."""


def filler_text(words: float, seed: str) -> str:
    return "".join(f"{word} " for word in random.Random(seed).choices(WORDS, k=max(0, round(words))))


def _beginning_with(text: str, message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content") or ""
    if isinstance(content, list):
        return {**message, "content": [{"type": "text", "text": text}, *content]}
    return {**message, "content": text + content}


class Openings:
    """Makes the first request of each conversation of a load."""

    def __init__(self, load: RunLoad) -> None:
        self.load = load
        self.shared_text = filler_text(load.shared_tokens / load.filler.tokens_per_word, "shared")

    def messages(self, prompt: Prompt, code_word: str) -> list[dict[str, Any]]:
        """Inserts a fresh code word, so that the prefix cache can serve only the text before it.

        If the word turns up in another conversation's answer, the server has leaked it.
        """
        load = self.load
        own_tokens = prompt.input_tokens - load.shared_tokens - load.filler.overhead_tokens
        filler = filler_text(own_tokens / load.filler.tokens_per_word, code_word) if prompt.input_tokens else ""
        messages = list(prompt.messages)
        place = 0
        if load.shares_system_prompt:
            place = next((number for number, one in enumerate(messages) if one["role"] == "user"), len(messages) - 1)
        opening = f"{self.shared_text}{code_word} is this conversation's code. {filler}"
        messages[place] = _beginning_with(opening, messages[place])
        return messages


def answer_messages(stream: Stream) -> list[dict[str, Any]]:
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
