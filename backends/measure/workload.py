"""What a benchmark sends. Results are compared only where the workload is the same."""

import hashlib
import json
import math
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.measuring import Prompt
from servedeck.backends.protocol.results import WorkloadSummary
from servedeck.profiles.errors import InputError
from servedeck.profiles.files import SAVE_AS_UTF8, nesting_error, pasting_advice, read_text
from servedeck.profiles.text import invalid_text_at
from servedeck.profiles.values import is_too_deep

MAX_CONCURRENCY = 4096
MAX_REQUESTS = 100_000
REQUESTS_PER_STREAM = 4
PROMPT_SETS = ("prose", "code", "repetitive", "long", "tools")


@dataclass(frozen=True)
class Preset:
    """The defaults that `--preset` names."""

    concurrency: tuple[int, ...]
    prompt_set: str
    max_tokens: int
    description: str


PRESETS = {
    "quick": Preset((1,), "prose", 256, "one stream"),
    "ladder": Preset((1, 4, 16, 64), "prose", 128, "1, 4, 16 and 64 streams"),
    "long": Preset((1,), "long", 128, "prompts of about 6,000 tokens"),
    "agents": Preset((1, 60, 80), "tools", 128, "1, 60 and 80 tool-calling conversations"),
}


@dataclass(frozen=True)
class Workload:
    """The prompts of a benchmark, and how many are sent at once."""

    preset: str
    concurrency: tuple[int, ...]
    requests: int | None
    max_tokens: int
    prompt_set: str
    prompts: tuple[Prompt, ...]
    ignore_eos: bool = False
    temperature: float = 0

    def conversations(self, concurrency: int) -> int:
        requests_each = 1 + len(self.prompts[0].turns)
        return self.requests or concurrency * math.ceil(REQUESTS_PER_STREAM / requests_each)

    def _id(self) -> str:
        """Stored results are matched by it. Empty fields are left out, so that a new one does not change it."""
        prompts = [{name: value for name, value in encode(prompt).items() if value} for prompt in self.prompts]
        settings = {"max_tokens": self.max_tokens, "ignore_eos": self.ignore_eos, "temperature": self.temperature}
        return hashlib.sha256(json.dumps([prompts, settings], sort_keys=True).encode()).hexdigest()[:12]

    def summary(self) -> WorkloadSummary:
        return WorkloadSummary(
            id=self._id(),
            preset=self.preset,
            prompts=self.prompt_set,
            max_tokens=self.max_tokens,
            ignore_eos=self.ignore_eos,
            temperature=self.temperature,
        )


def _user_message(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def _long_prompt(table: dict[str, Any]) -> Prompt:
    entries = [
        table["entry"].format(
            day=day,
            count=day * 37 % 90 + 3,
            bay=day % 11,
            crew=table["crews"][day % len(table["crews"])],
            cargo=table["cargoes"][day % len(table["cargoes"])],
            fault=table["faults"][day % len(table["faults"])],
        )
        for day in range(1, table["entries"] + 1)
    ]
    return Prompt((_user_message("".join(entries) + "\n\n" + table["question"]),))


def _built_in_prompts(name: str) -> tuple[str, list[Prompt]]:
    """A set's label, which holds its version, and its prompts."""
    sets = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
    label = f"{name} v{sets['version']}"
    table = sets[name]
    if name == "long":
        return label, [_long_prompt(table)]
    tools = tuple(table.get("tools", ()))
    turns = tuple(table.get("turns", ()))
    may_repeat = table.get("may_repeat", False)
    return label, [Prompt((_user_message(text),), tools, turns, may_repeat) for text in table["prompts"]]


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


def _from_json(entry: Any, where: str) -> Prompt:
    if isinstance(entry, str):
        entry = {"prompt": entry}
    elif not isinstance(entry, dict):
        entry = {}
    text = entry.get("prompt") or entry.get("text")
    messages = entry.get("messages")
    tools = entry.get("tools") or []
    if not (isinstance(tools, list) and all(map(_is_function_tool, tools))):
        raise InputError(f"{where}: `tools` must be a list of OpenAI function tools.")
    if isinstance(text, str):
        messages = [_user_message(text)]
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
        raise InputError(
            f"{where}: no prompt in it.", 'Write {"prompt": "..."} or {"messages": [{"role": ..., "content": ...}]}.'
        )
    if not isinstance(messages[0].get("content"), str):
        raise InputError(f"{where}: the first message's content must be text.")
    messages = [{**message, "role": str(message["role"]).strip().lower()} for message in messages]
    return Prompt(tuple(messages), tuple(tools))


def read_prompts(path: Path) -> list[Prompt]:
    """JSON lines, one JSON list, or text with a prompt a line."""
    text = read_text(path)
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} has no prompts.")
    for number, line in lines:
        if invalid_text_at(line) is not None:
            raise InputError(f"{path}:{number}: not UTF-8 text.", SAVE_AS_UTF8)
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not lines[0][1].startswith('{"'):
        return [Prompt((_user_message(line),)) for _, line in lines]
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
    defaults = PRESETS[preset]
    levels = tuple(dict.fromkeys(concurrency)) or defaults.concurrency
    prompt_set = prompts or defaults.prompt_set
    if not all(0 < level <= MAX_CONCURRENCY for level in levels):
        raise InputError(f"Concurrency must be between 1 and {MAX_CONCURRENCY}.")
    if requests is not None and not 0 < requests <= MAX_REQUESTS:
        raise InputError(f"Requests must be between 1 and {MAX_REQUESTS:,}.")
    if prompt_set in PROMPT_SETS and Path(prompt_set).is_file():
        raise InputError(
            f"{prompt_set} is both a prompt set and a file here.", f"Write ./{prompt_set}, or rename the file."
        )
    if prompt_set in PROMPT_SETS:
        label, chosen = _built_in_prompts(prompt_set)
    else:
        label = Path(prompt_set).name
        chosen = read_prompts(Path(prompt_set))
    return Workload(preset, levels, requests, max_tokens or defaults.max_tokens, label, tuple(chosen), ignore_eos)
