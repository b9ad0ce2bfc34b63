"""What a benchmark sends. Results are compared only where the workload is the same."""

import contextlib
import hashlib
import json
import math
import random
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from servedeck.backends.measure.prompt_files import read_prompts, user_message
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.loading import Prompt
from servedeck.backends.protocol.results import WorkloadSummary
from servedeck.profiles.errors import InputError

MAX_CONCURRENCY = 4096
MAX_REQUESTS = 100_000
REQUESTS_PER_STREAM = 4
SAMPLE_SEED = 1
DURATION_S = 30
MAX_INPUT_TOKENS = 2_000_000
MAX_SPREAD_PCT = 95
FILLER_PROMPTS = 256
"""How many synthetic prompts are made. Their lengths differ, and they are used in turn."""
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
class WorkloadOptions:
    """A workload as the operator describes it. What is left out comes from the preset."""

    preset: str = "quick"
    concurrency: tuple[int, ...] = ()
    requests: int | None = None
    max_tokens: int | None = None
    prompts: str | None = None
    ignore_eos: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    spread_pct: float | None = None
    shared_prefix: int | Literal["system"] | None = None
    seed: int = 1


@dataclass(frozen=True)
class Workload:
    """The prompts of a benchmark, and how many are sent at once or each second."""

    preset: str
    concurrency: tuple[int, ...]
    requests: int | None
    max_tokens: int
    prompt_set: str
    prompts: tuple[Prompt, ...]
    ignore_eos: bool = False
    temperature: float = 0
    is_sampled: bool = False
    """Whether its prompts are sampled from a file that has more than one stream would send."""
    input_tokens: int | None = None
    spread_pct: float = 0
    shared_prefix: int | Literal["system"] | None = None
    rates: tuple[float, ...] = ()
    """Requests a second of its open-loop levels. A workload has these or `concurrency`."""
    duration_s: float = DURATION_S
    seed: int = 1
    """The seed of the arrival times."""

    @property
    def filler_tokens(self) -> int:
        return self.input_tokens or self.shared_tokens

    @property
    def shared_tokens(self) -> int:
        return self.shared_prefix if isinstance(self.shared_prefix, int) else 0

    @property
    def requests_each(self) -> int:
        """The requests in one conversation."""
        return 1 + len(self.prompts[0].turns)

    @property
    def longest_answer(self) -> int:
        """The largest max_tokens among a file's rows. For synthetic prompts it is their mean."""
        if self.input_tokens:
            return self.max_tokens
        return max(int(prompt.fields.get("max_tokens", self.max_tokens)) for prompt in self.prompts)

    @property
    def rough_input_tokens(self) -> int:
        prompts = self.prompts[:FILLER_PROMPTS]
        characters = sum(len(json.dumps(prompt.messages)) for prompt in prompts) // len(prompts)
        return self.input_tokens or self.filler_tokens + characters // 4

    def at(self, concurrency: tuple[int, ...]) -> "Workload":
        if not all(0 < level <= MAX_CONCURRENCY for level in concurrency):
            raise InputError(f"Concurrency must be between 1 and {MAX_CONCURRENCY}.")
        return replace(self, concurrency=tuple(dict.fromkeys(concurrency)), rates=())

    def at_rates(self, rates: tuple[float, ...], duration_s: float) -> "Workload":
        if not all(0 < rate < math.inf for rate in rates):
            raise InputError("A rate must be above 0 requests a second.")
        open_loop = replace(self, concurrency=(), rates=tuple(dict.fromkeys(rates)), duration_s=duration_s)
        if open_loop.conversations_at_rate(max(rates)) > MAX_REQUESTS:
            raise InputError(f"That makes over {MAX_REQUESTS:,} requests in one level.", "Shorten it.")
        return open_loop

    def conversations(self, concurrency: int) -> int:
        return self.requests or concurrency * math.ceil(REQUESTS_PER_STREAM / self.requests_each)

    def conversations_at_rate(self, rate: float) -> int:
        return self.requests or max(1, round(rate * self.duration_s / self.requests_each))

    def prompts_for(self, conversations: int) -> tuple[Prompt, ...]:
        """The prompts of a level. A sample is the same every time."""
        if self.is_sampled:
            return tuple(random.Random(SAMPLE_SEED).sample(self.prompts, min(conversations, len(self.prompts))))
        return self.prompts[:conversations]

    def requests_at(self, concurrency: int) -> int:
        """The requests of a level, counting each turn of a conversation."""
        return count_requests(self.prompts_for(self.conversations(concurrency)), self.conversations(concurrency))

    def _id(self) -> str:
        """Stored results are matched by it. Empty fields are left out, so that a new one does not change it."""
        prompts = [{name: value for name, value in encode(prompt).items() if value} for prompt in self.prompts]
        settings = {"max_tokens": self.max_tokens, "ignore_eos": self.ignore_eos, "temperature": self.temperature}
        if self.is_sampled:
            settings["sample"] = self.requests or 0
        return short_digest([prompts, settings, self.shared_prefix] if self.shared_prefix else [prompts, settings])

    def summary(self) -> WorkloadSummary:
        return WorkloadSummary(
            id=self._id(),
            preset=self.preset,
            prompts=self.prompt_set,
            max_tokens=self.longest_answer,
            ignore_eos=self.ignore_eos,
            temperature=self.temperature,
            prompts_available=len(self.prompts) if self.is_sampled else None,
            input_tokens=self.input_tokens,
            spread_pct=self.spread_pct,
            shared_prefix=self.shared_prefix,
        )


def short_digest(document: object) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:12]


def count_requests(prompts: tuple[Prompt, ...], conversations: int) -> int:
    return sum(1 + len(prompts[place % len(prompts)].turns) for place in range(conversations))


def without_own_length(prompt: Prompt) -> Prompt:
    return replace(prompt, fields={name: value for name, value in prompt.fields.items() if name != "max_tokens"})


def prompt_tables(file: str = "prompts.toml") -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(file).read_text(encoding="utf-8"))


def ledger_text(days: int) -> str:
    """Synthetic text of any length, at about 27 tokens for each of its days."""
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
        return label, [Prompt((user_message(ledger_text(table["entries"]) + table["question"]),))]
    tools = tuple(table.get("tools", ()))
    turns = tuple(table.get("turns", ()))
    may_repeat = table.get("may_repeat", False)
    return label, [Prompt((user_message(text),), tools, turns, may_repeat) for text in table["prompts"]]


def _filler_prompts(workload: Workload) -> tuple[Prompt, ...]:
    """Synthetic prompts, in pairs equally far above and below the mean length, so that even a few have that mean."""
    assert workload.input_tokens
    question = (user_message(prompt_tables()["filler"]["question"]),)
    own_tokens = workload.input_tokens - workload.shared_tokens
    chance = random.Random(SAMPLE_SEED)
    prompts = []
    for _ in range(FILLER_PROMPTS // 2):
        more_in = round(own_tokens * chance.uniform(-1, 1) * workload.spread_pct / 100)
        more_out = int(workload.max_tokens * chance.uniform(-1, 1) * workload.spread_pct / 100)
        for sign in (1, -1):
            fields = {"max_tokens": workload.max_tokens + sign * more_out}
            prompts.append(Prompt(question, fields=fields, input_tokens=workload.input_tokens + sign * more_in))
    return tuple(prompts)


def _require_consistent(options: WorkloadOptions) -> None:
    shared = options.shared_prefix
    if options.requests is not None and not 0 < options.requests <= MAX_REQUESTS:
        raise InputError(f"Requests must be between 1 and {MAX_REQUESTS:,}.")
    if options.max_tokens and options.output_tokens:
        raise InputError("--max-tokens and --output-tokens both give the answers' length.", "Keep one.")
    if options.input_tokens and options.prompts:
        raise InputError("--input-tokens makes its own prompts, so it cannot be combined with --prompts.")
    if options.spread_pct and not options.input_tokens:
        raise InputError("A spread varies the lengths of made-up prompts.", "Give --input-tokens too.")
    if not 0 <= (options.spread_pct or 0) <= MAX_SPREAD_PCT:
        raise InputError(f"The spread must be between 0 and {MAX_SPREAD_PCT}%.")
    if max(options.input_tokens or 0, shared if isinstance(shared, int) else 0) > MAX_INPUT_TOKENS:
        raise InputError(f"A prompt can have {MAX_INPUT_TOKENS:,} tokens at most.")
    if options.input_tokens and isinstance(shared, int) and shared > options.input_tokens:
        raise InputError(f"The shared prefix is part of the prompt's {options.input_tokens:,} tokens, and is longer.")


def _with_prompts(workload: Workload, options: WorkloadOptions) -> Workload:
    if options.input_tokens:
        spread = f" ±{workload.spread_pct:g}%" if workload.spread_pct else ""
        label = f"filler of {options.input_tokens} tokens{spread}"
        return replace(workload, prompt_set=label, prompts=_filler_prompts(workload))
    prompt_set = options.prompts or PRESETS[options.preset].prompt_set
    if prompt_set in PROMPT_SETS and Path(prompt_set).is_file():
        raise InputError(
            f"{prompt_set} is both a prompt set and a file here.", f"Write ./{prompt_set}, or rename the file."
        )
    if prompt_set in PROMPT_SETS:
        label, built_in = _built_in_prompts(prompt_set)
        return replace(workload, prompt_set=label, prompts=tuple(built_in))
    own = read_prompts(Path(prompt_set))
    if options.max_tokens or options.output_tokens:
        own = [without_own_length(prompt) for prompt in own]
    is_sampled = len(own) > (options.requests or REQUESTS_PER_STREAM)
    return replace(workload, prompt_set=Path(prompt_set).name, prompts=tuple(own), is_sampled=is_sampled)


def make_workload(options: WorkloadOptions = WorkloadOptions()) -> Workload:
    _require_consistent(options)
    defaults = PRESETS[options.preset]
    workload = Workload(
        options.preset,
        concurrency=(),
        requests=options.requests,
        max_tokens=options.output_tokens or options.max_tokens or defaults.max_tokens,
        prompt_set="",
        prompts=(),
        ignore_eos=options.ignore_eos or bool(options.output_tokens or options.input_tokens),
        input_tokens=options.input_tokens,
        spread_pct=options.spread_pct or 0,
        shared_prefix=options.shared_prefix or None,
        seed=options.seed,
    )
    workload = _with_prompts(workload.at(options.concurrency or defaults.concurrency), options)
    has_system_prompt = any(prompt.messages[0]["role"] != "user" for prompt in workload.prompts)
    if workload.shared_prefix == "system" and not has_system_prompt:
        raise InputError("None of these prompts has a system prompt to share.", "Give the prefix's length in tokens.")
    return workload


def built_in_like(summary: WorkloadSummary, concurrency: int) -> Workload | None:
    """Rebuilds a stored result's workload. None if its prompts came from a file."""
    prompt_set = summary.prompts.partition(" v")[0]
    if summary.preset not in PRESETS or not (summary.input_tokens or prompt_set in PROMPT_SETS):
        return None
    options = WorkloadOptions(
        summary.preset,
        (concurrency,),
        max_tokens=summary.max_tokens,
        prompts=None if summary.input_tokens else prompt_set,
        ignore_eos=summary.ignore_eos,
        input_tokens=summary.input_tokens,
        spread_pct=summary.spread_pct,
        shared_prefix=summary.shared_prefix,
    )
    with contextlib.suppress(InputError):
        again = make_workload(options)
        return again if again.summary().id == summary.id else None
    return None
