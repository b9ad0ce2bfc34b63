"""A simulated server's greedy answers and their log-probabilities. All of them are invented."""

import json
import math
import random
import re
from dataclasses import dataclass
from typing import Any

from servedeck.backends.demo.simulated_launch import Launch

ROUNDING_NOISE = 0.07
"""The spread of a logit from one request to the next."""
FP8_CACHE_ERROR = 0.35
UPGRADE_ERROR = 0.6
"""Unlike the rounding noise, these two errors move a logit by the same amount in every request."""
LEAST_LEAD = 0.05
CHARACTERS_PER_TOKEN = 4
TEMPLATE_TOKENS = 9
RIVALS = (" the", " a", " and", " of", " to", " in", " that", " it", " is", " with", " for", " not", ",", ".")


def _tokens(text: str) -> list[str]:
    return re.findall(r"\s*(?:\w+|\S)", text)


@dataclass(frozen=True)
class Reply:
    """An answer with two endings. The upgraded engine gives the wrong one, if there is one."""

    opening: str
    right: str = ""
    wrong: str = ""
    tool: str | None = None

    def tokens(self, is_wrong: bool) -> list[str]:
        ending = self.wrong if is_wrong else self.right
        return _tokens(self.opening) + _tokens(ending)


# By some words of the question.
REPLIES = {
    "capital of France": Reply("The capital of France is", " Paris.", " Lyon."),
    "why the sea is salty": Reply(
        "Rivers carry dissolved minerals to the sea. The water", " evaporates, and the salt stays.", " is the the sea."
    ),
    "second largest number": Reply("def second_largest(numbers):\n    return sorted(set(numbers))[-", "2]", "1]"),
    "A train leaves at 9:40": Reply("The train arrives at", " 12:15.", " 11:75."),
    "The ferry leaves at seven": Reply(
        "Le ferry part à", " sept heures, et nous ne devons pas être en retard.", " six heures, et we must not be late."
    ),
    "a baker who finds a letter": Reply("Before dawn, Marta cut open the last sack, and an envelope slid out."),
    "buying a used bicycle": Reply("Check the frame, the brakes, the chain, the wheels and the serial number."),
    "Mira lives in Porto": Reply('{"name": "Mira", "city": "Porto", "age":', " 41}", " 14}"),
    "How many crates did the crew move": Reply("On day 3 the crew moved", " 24 crates.", " no crates at all."),
    "Which faults were logged most often": Reply("To the harbour board: the same few faults return every week."),
    "the stock of part B-204": Reply('{"part": "B-204"}', tool="look_up_stock"),
}
OTHER_REPLY = Reply("This server is simulated, so its answer is", " invented.", " is is is invented.")


def reply_to(prompt: str) -> Reply:
    return next((reply for words, reply in REPLIES.items() if words in prompt), OTHER_REPLY)


def _systematic_error(launch: Launch) -> float:
    if launch.is_upgraded:
        return UPGRADE_ERROR
    return FP8_CACHE_ERROR if "fp8" in launch.flags["kv_cache_dtype"] else 0


def _logprobs(leaders: list[str], seed: str, error: float) -> dict[str, float]:
    """The likeliest tokens at one place, best first. `seed` fixes all but the rounding noise."""
    chance = random.Random(seed)
    candidates = dict.fromkeys([*leaders, *chance.sample(RIVALS, len(RIVALS))])
    logits = {}
    usual = 0.0
    for token in candidates:
        logits[token] = usual + error * chance.gauss(0, 1) + random.gauss(0, ROUNDING_NOISE)
        usual -= chance.uniform(0.8, 3)
    chosen = leaders[0]
    best_rival = max(logit for token, logit in logits.items() if token != chosen)
    logits[chosen] = max(logits[chosen], best_rival + LEAST_LEAD)
    total = math.log(sum(map(math.exp, logits.values())))
    return {token: logits[token] - total for token in sorted(logits, key=lambda token: -logits[token])}


def _positions(reply: Reply, tokens: list[str], launch: Launch, listed: int) -> list[dict[str, Any]]:
    fork = len(_tokens(reply.opening))
    positions = []
    for place, token in enumerate(tokens):
        leaders = [token]
        if place == fork:
            leaders += [_tokens(ending)[0] for ending in (reply.right, reply.wrong)]
        logprobs = _logprobs(leaders, f"{reply.opening} {place}", _systematic_error(launch))
        top = [{"token": rival, "logprob": logprob} for rival, logprob in logprobs.items()]
        positions.append({"token": token, "logprob": logprobs[token], "top_logprobs": top[:listed]})
    return positions


@dataclass(frozen=True)
class Completion:
    """The whole response to a chat request that is not streamed."""

    choice: dict[str, Any]
    prompt_tokens: int
    tokens: int

    def as_json(self) -> str:
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.tokens}
        return json.dumps({"object": "chat.completion", "choices": [self.choice], "usage": usage})


def complete(launch: Launch, body: dict[str, Any]) -> Completion:
    prompt = json.dumps(body.get("messages"))
    reply = reply_to(prompt)
    whole = reply.tokens(is_wrong=launch.is_upgraded)
    tokens = whole[: body.get("max_tokens")]
    text = "".join(tokens)
    choice: dict[str, Any] = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    if tokens != whole:
        choice["finish_reason"] = "length"
    elif reply.tool and body.get("tools"):
        call = {"type": "function", "function": {"name": reply.tool, "arguments": text}}
        choice["message"] = {"role": "assistant", "content": None, "tool_calls": [call]}
        choice["finish_reason"] = "tool_calls"
    if body.get("logprobs"):
        choice["logprobs"] = {"content": _positions(reply, tokens, launch, body.get("top_logprobs") or 0)}
    return Completion(choice, TEMPLATE_TOKENS + len(prompt) // CHARACTERS_PER_TOKEN, len(tokens))
