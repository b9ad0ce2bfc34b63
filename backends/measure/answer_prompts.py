"""The prompts of a fingerprint: the built-in ones, or the operator's own."""

import functools
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servedeck.backends.measure.prompt_files import read_prompts, user_message
from servedeck.backends.measure.workload import SAMPLE_SEED, ledger_text, prompt_tables, short_digest
from servedeck.backends.protocol.answers import PromptKind
from servedeck.backends.protocol.operations.measuring import AnswerPrompt

ANSWER_TOKENS = 24
TOOL_CALL_TOKENS = 64
MOST_OWN_PROMPTS = 16


@dataclass(frozen=True)
class AnswerPrompts:
    """A set of prompts. Two fingerprints can be compared only if their `id` is the same."""

    prompts: tuple[AnswerPrompt, ...]

    @functools.cached_property
    def id(self) -> str:
        return short_digest([prompt.body for prompt in self.prompts])

    @property
    def requests(self) -> int:
        """Two for each prompt: it is asked once alone, and once under load."""
        return 2 * len(self.prompts)


def _prompt(kind: PromptKind, question: str, before: str = "", **fields: Any) -> AnswerPrompt:
    body = {"messages": [user_message(before + question)], "max_tokens": ANSWER_TOKENS, **fields}
    return AnswerPrompt(f"(after a long text) {question}" if before else question, kind, body)


@functools.cache
def built_in_prompts() -> AnswerPrompts:
    table = prompt_tables("answer_prompts.toml")
    long_text = ledger_text(table["ledger_entries"])
    tools = prompt_tables()["tools"]["tools"]
    return AnswerPrompts(
        (
            *(_prompt("short", question) for question in table["short"]),
            _prompt("long", table["long"], long_text),
            _prompt("cache hit", table["cache_hit"], long_text),
            _prompt("tool call", table["tool_call"], tools=tools, max_tokens=TOOL_CALL_TOKENS),
        )
    )


def own_prompts(path: Path) -> AnswerPrompts:
    """A sample of a file's prompts, labelled by their position so that the node stores none of their text."""
    numbered = list(enumerate(read_prompts(path), 1))
    sample = random.Random(SAMPLE_SEED).sample(numbered, min(len(numbered), MOST_OWN_PROMPTS))
    prompts = []
    for number, prompt in sorted(sample, key=lambda entry: entry[0]):
        body = {"messages": list(prompt.messages), "max_tokens": ANSWER_TOKENS}
        if prompt.tools:
            body |= {"tools": list(prompt.tools), "max_tokens": TOOL_CALL_TOKENS}
        prompts.append(AnswerPrompt(f"prompt {number} of {path.name}", "own", body))
    return AnswerPrompts(tuple(prompts))
