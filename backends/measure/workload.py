"""What a benchmark sends. Results are compared only where the workload is the same."""

import hashlib
import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servedeck.profiles.errors import InputError
from servedeck.profiles.files import SAVE_AS_UTF8, nesting_error, pasting_advice, read_text
from servedeck.profiles.text import invalid_text_at
from servedeck.profiles.values import is_too_deep

Json = dict[str, Any]
MAX_CONCURRENCY, MAX_REQUESTS = 4096, 100_000
REQUESTS_PER_STREAM = 4
PROMPT_SETS = ("prose", "code", "repetitive", "long", "tools")
PRESETS: dict[str, tuple[tuple[int, ...], str, int, str]] = {
    "quick": ((1,), "prose", 256, "one stream"),
    "ladder": ((1, 4, 16, 64), "prose", 128, "1, 4, 16 and 64 streams"),
    "long": ((1,), "long", 128, "prompts of about 6,000 tokens"),
    "agents": ((1, 60, 80), "tools", 128, "1, 60 and 80 tool-calling conversations"),
}


@dataclass(frozen=True)
class Workload:
    preset: str
    concurrency: tuple[int, ...]
    requests: int | None
    max_tokens: int
    prompt_set: str
    prompts: list[Json]
    ignore_eos: bool = False
    temperature: float = 0

    def conversations(self, concurrency: int) -> int:
        turns = 1 + len(self.prompts[0].get("turns", ()))
        return self.requests or concurrency * -(-REQUESTS_PER_STREAM // turns)

    def document(self) -> Json:
        """`id` covers all that changes the speed at a given concurrency."""
        same = {"max_tokens": self.max_tokens, "ignore_eos": self.ignore_eos, "temperature": self.temperature}
        digest = hashlib.sha256(json.dumps([self.prompts, same], sort_keys=True).encode()).hexdigest()[:12]
        return {"id": digest, "preset": self.preset, "prompts": self.prompt_set, **same}


def _asked(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}]}


def _shipped(name: str) -> tuple[str, list[Json]]:
    sets = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
    chosen = sets[name]
    if name == "long":
        lists = {"crew": chosen["crews"], "cargo": chosen["cargoes"], "fault": chosen["faults"]}
        ledger = "".join(
            chosen["entry"].format(
                day=day, count=day * 37 % 90 + 3, bay=day % 11, **{k: v[day % len(v)] for k, v in lists.items()}
            )
            for day in range(1, chosen["entries"] + 1)
        )
        return f"long v{sets['version']}", [_asked(f"{ledger}\n\n{chosen['question']}")]
    extras = {key: value for key, value in chosen.items() if key != "prompts"}
    return f"{name} v{sets['version']}", [{**_asked(text), **extras} for text in chosen["prompts"]]


def _is_function_tool(tool: Any) -> bool:
    function = tool.get("function") if isinstance(tool, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{first_line + error.lineno - 1}: not JSON: {error.msg}.",
            pasting_advice(text.split("\n")[error.lineno - 1]) or "Write one JSON object a line.",
        ) from None
    except ValueError:
        raise InputError(f"{path}:{first_line}: a number has too many digits.") from None
    except RecursionError:
        raise nesting_error(f"{path}:{first_line}") from None
    if is_too_deep(document):
        raise nesting_error(f"{path}:{first_line}")
    return document


def _from_json(entry: Any, place: str) -> Json:
    if isinstance(entry, str):
        entry = {"prompt": entry}
    elif not isinstance(entry, dict):
        entry = {}
    text = entry.get("prompt") or entry.get("text")
    messages = entry.get("messages")
    tools = entry.get("tools") or []
    if not (isinstance(tools, list) and all(map(_is_function_tool, tools))):
        raise InputError(f"{place}: `tools` must be a list of OpenAI function tools.")
    if isinstance(text, str):
        messages = _asked(text)["messages"]
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
        raise InputError(
            f"{place}: no prompt in it.", 'Write {"prompt": "..."} or {"messages": [{"role": ..., "content": ...}]}.'
        )
    if not isinstance(messages[0].get("content"), str):
        raise InputError(f"{place}: the first message's content must be text.")
    messages = [{**message, "role": str(message["role"]).strip().lower()} for message in messages]
    return {"messages": messages, **({"tools": tools} if tools else {})}


def read_prompts(path: Path) -> list[Json]:
    """JSON lines, one JSON list, or text with a prompt a line."""
    text = read_text(path)
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} has no prompts.")
    for number, line in lines:
        if invalid_text_at(line) is not None:
            raise InputError(f"{path}:{number}: not UTF-8 text.", SAVE_AS_UTF8)
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not lines[0][1].startswith('{"'):
        return [_asked(line) for _, line in lines]
    if lines[0][1].startswith("["):
        entries = _parse_json(text, path, 1) or [None]
        return [_from_json(entry, f"{path}: item {number}") for number, entry in enumerate(entries, 1)]
    return [_from_json(_parse_json(line, path, number), f"{path}:{number}") for number, line in lines]


def make_workload(
    preset: str = "quick",
    concurrency: tuple[int, ...] = (),
    requests: int | None = None,
    max_tokens: int | None = None,
    prompts: str | None = None,
    ignore_eos: bool = False,
) -> Workload:
    levels, prompt_set, length, _ = PRESETS[preset]
    levels, prompt_set = tuple(dict.fromkeys(concurrency)) or levels, prompts or prompt_set
    if not all(0 < level <= MAX_CONCURRENCY for level in levels):
        raise InputError(f"Concurrency must be between 1 and {MAX_CONCURRENCY}.")
    if requests is not None and not 0 < requests <= MAX_REQUESTS:
        raise InputError(f"Requests must be between 1 and {MAX_REQUESTS:,}.")
    if prompt_set in PROMPT_SETS and Path(prompt_set).is_file():
        raise InputError(
            f"{prompt_set} is both a prompt set and a file here.", f"Write ./{prompt_set}, or rename the file."
        )
    label, texts = (
        _shipped(prompt_set) if prompt_set in PROMPT_SETS else (Path(prompt_set).name, read_prompts(Path(prompt_set)))
    )
    return Workload(preset, levels, requests, max_tokens or length, label, texts, ignore_eos)
