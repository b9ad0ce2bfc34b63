"""Cheap tests for degenerate output. They say "suspect", never "wrong"."""

from __future__ import annotations

import json
import re
import zlib
from typing import Collection

from servedeck.backends.agent.load.streams import ToolCall
from servedeck.backends.protocol.results import Excerpt

LOOP_CHARACTERS = 200
LOOP_REPEATS = 4
LONGEST_PERIOD = 200
SILENT_TOKENS = 8
RATIO_WINDOW = 1024
LOWEST_RATIO = 0.15
CODE_WORD = re.compile(r"\bKX\d{6}\b")
_MARKER = re.compile(r"<[|｜][\w▁ /-]{2,30}[|｜]>|\[/?INST\]|<</?SYS>>|<(?:start|end)_of_turn>")
_TOOL_MARKUP = re.compile(r"</?(?:tool_call|arg_key|arg_value|function)\b")


def is_loop(text: str) -> bool:
    for period in range(1, min(LONGEST_PERIOD, len(text) // LOOP_REPEATS) + 1):
        span = max(LOOP_CHARACTERS, period * LOOP_REPEATS)
        if len(text) >= span and text[-1] == text[-1 - period] and text[-span:-period] == text[period - span :]:
            # Rules, padding and arrays of numbers repeat in healthy output too.
            return bool(re.search(r"[^\W\d_]|[!?\ufffd]", text[-period:]))
    return False


def _is_monotonous(text: str) -> bool:
    window = text[-RATIO_WINDOW:].encode(errors="replace")
    if len(text) < RATIO_WINDOW or len(zlib.compress(window)) / len(window) >= LOWEST_RATIO:
        return False
    return sum(map(text[-RATIO_WINDOW:].count, '{}[]":,;=()|')) < RATIO_WINDOW / 10  # records and tables compress well


def _is_malformed(call: ToolCall, tools: Collection[str]) -> bool:
    try:
        return call.name not in tools or not isinstance(json.loads(call.arguments or "{}"), dict)
    except (ValueError, RecursionError):
        return True


def suspicion(
    text: str,
    calls: list[ToolCall],
    *,
    tools: Collection[str] = (),
    own_word: str = "",
    words: Collection[str] = (),
    may_repeat: bool = False,
    cut_short: bool = False,
    tokens: int = 0,
) -> Excerpt | None:
    """The first reason to doubt a response, with an excerpt."""
    whole = text + "".join(call.arguments for call in calls)
    if tokens > SILENT_TOKENS and not (whole.strip() or calls or may_repeat):
        return Excerpt("no output", f"{tokens} tokens were counted, and no text came")
    leaked = next((match for match in CODE_WORD.finditer(whole) if match[0] != own_word and match[0] in words), None)
    # The token limit can cut the last character or the last call in two.
    broken = re.search("\ufffd", whole.rstrip("\ufffd") if cut_short else whole)
    fragments = list(_TOOL_MARKUP.finditer(text))
    stray = fragments[0] if fragments and (calls or _is_unbalanced(text, cut_short)) else None
    for reason, match in (
        ("another request's code word", leaked),
        ("template marker", _MARKER.search(whole)),
        ("replacement character", broken),
        ("malformed tool call", stray),
    ):
        if match:
            return Excerpt(reason, whole[max(0, match.start() - 20) : match.end() + 100])
    complete_calls = calls[:-1] if cut_short else calls
    for call in complete_calls:
        if _is_malformed(call, tools):
            return Excerpt("malformed tool call", f"{call.name}({call.arguments[:140]})")
    if not may_repeat and (is_loop(whole) or _is_monotonous(whole)):
        return Excerpt("loop", whole[-160:])
    return None


def _is_unbalanced(text: str, cut_short: bool) -> bool:
    """A server with no tool parser returns the markup as text, which is healthy as long as it pairs up."""
    unclosed = text.count("<tool_call>") - text.count("</tool_call>")
    return unclosed != 0 and not (cut_short and unclosed == 1)
