"""What a benchmark sends. Results are compared only where the workload is the same."""

import hashlib
import json
import math
import random
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from servedeck.backends.measure.prompt_files import read_prompts, user_message
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.measuring import Prompt
from servedeck.backends.protocol.results import WorkloadSummary
from servedeck.profiles.errors import InputError

MAX_CONCURRENCY = 4096
MAX_REQUESTS = 100_000
REQUESTS_PER_STREAM = 4
SAMPLE_SEED = 1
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
    is_sampled: bool = False
    """Whether its prompts are a file's, and more than one stream would send."""

    def at(self, concurrency: tuple[int, ...]) -> "Workload":
        if not all(0 < level <= MAX_CONCURRENCY for level in concurrency):
            raise InputError(f"Concurrency must be between 1 and {MAX_CONCURRENCY}.")
        return replace(self, concurrency=tuple(dict.fromkeys(concurrency)))

    def conversations(self, concurrency: int) -> int:
        requests_each = 1 + len(self.prompts[0].turns)
        return self.requests or concurrency * math.ceil(REQUESTS_PER_STREAM / requests_each)

    def prompts_for(self, conversations: int) -> tuple[Prompt, ...]:
        """The same ones every time."""
        if self.is_sampled:
            return tuple(random.Random(SAMPLE_SEED).sample(self.prompts, min(conversations, len(self.prompts))))
        return self.prompts[:conversations]

    def requests_at(self, concurrency: int) -> int:
        """Each turn of a conversation is one."""
        return count_requests(self.prompts_for(self.conversations(concurrency)), self.conversations(concurrency))

    def _id(self) -> str:
        """Stored results are matched by it. Empty fields are left out, so that a new one does not change it."""
        prompts = [{name: value for name, value in encode(prompt).items() if value} for prompt in self.prompts]
        settings = {"max_tokens": self.max_tokens, "ignore_eos": self.ignore_eos, "temperature": self.temperature}
        if self.is_sampled:
            settings["sample"] = self.requests or 0
        return short_digest([prompts, settings])

    def summary(self) -> WorkloadSummary:
        return WorkloadSummary(
            id=self._id(),
            preset=self.preset,
            prompts=self.prompt_set,
            max_tokens=self.max_tokens,
            ignore_eos=self.ignore_eos,
            temperature=self.temperature,
            prompts_available=len(self.prompts) if self.is_sampled else None,
        )


def short_digest(document: object) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:12]


def count_requests(prompts: tuple[Prompt, ...], conversations: int) -> int:
    return sum(1 + len(prompts[number % len(prompts)].turns) for number in range(conversations))


def without_own_length(prompt: Prompt) -> Prompt:
    return replace(prompt, fields={name: value for name, value in prompt.fields.items() if name != "max_tokens"})


def prompt_tables(file: str = "prompts.toml") -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(file).read_text(encoding="utf-8"))


def ledger(days: int) -> str:
    """Text of any length, at about 27 tokens a day."""
    table = prompt_tables()["long"]
    entries = [
        table["entry"].format(
            day=day,
            count=day * 37 % 90 + 3,
            bay=day % 11,
            crew=table["crews"][day % len(table["crews"])],
            cargo=table["cargoes"][day % len(table["cargoes"])],
            fault=table["faults"][day % len(table["faults"])],
        )
        for day in range(1, days + 1)
    ]
    return "".join(entries) + "\n\n"


def _built_in_prompts(name: str) -> tuple[str, list[Prompt]]:
    """A set's label, which holds its version, and its prompts."""
    sets = prompt_tables()
    label = f"{name} v{sets['version']}"
    table = sets[name]
    if name == "long":
        return label, [Prompt((user_message(ledger(table["entries"]) + table["question"]),))]
    tools = tuple(table.get("tools", ()))
    turns = tuple(table.get("turns", ()))
    may_repeat = table.get("may_repeat", False)
    return label, [Prompt((user_message(text),), tools, turns, may_repeat) for text in table["prompts"]]


def make_workload(
    preset: str = "quick",
    concurrency: tuple[int, ...] = (),
    requests: int | None = None,
    max_tokens: int | None = None,
    prompts: str | None = None,
    ignore_eos: bool = False,
) -> Workload:
    defaults = PRESETS[preset]
    prompt_set = prompts or defaults.prompt_set
    if requests is not None and not 0 < requests <= MAX_REQUESTS:
        raise InputError(f"Requests must be between 1 and {MAX_REQUESTS:,}.")
    if prompt_set in PROMPT_SETS and Path(prompt_set).is_file():
        raise InputError(
            f"{prompt_set} is both a prompt set and a file here.", f"Write ./{prompt_set}, or rename the file."
        )
    workload = Workload(preset, (), requests, max_tokens or defaults.max_tokens, "", (), ignore_eos)
    workload = workload.at(concurrency or defaults.concurrency)
    if prompt_set in PROMPT_SETS:
        label, built_in = _built_in_prompts(prompt_set)
        return replace(workload, prompt_set=label, prompts=tuple(built_in))
    own = read_prompts(Path(prompt_set))
    if max_tokens:
        own = [without_own_length(prompt) for prompt in own]
    is_sampled = len(own) > (requests or REQUESTS_PER_STREAM)
    return replace(workload, prompt_set=Path(prompt_set).name, prompts=tuple(own), is_sampled=is_sampled)


def built_in_like(summary: WorkloadSummary, concurrency: int) -> Workload | None:
    """A stored result's workload again. One from a file cannot be had from its summary."""
    prompt_set = summary.prompts.partition(" v")[0]
    if summary.preset not in PRESETS or prompt_set not in PROMPT_SETS:
        return None
    label, prompts = _built_in_prompts(prompt_set)
    again = Workload(
        summary.preset, (concurrency,), None, summary.max_tokens, label, tuple(prompts), summary.ignore_eos
    )
    return again if again.summary().id == summary.id else None
