"""A simulated launch as a series of steps, and the speed that follows from its flags."""

import argparse
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from servedeck.backends.protocol.counts import Histogram

CONTEXT_GIB = 0.97
"""What CUDA itself takes of a GPU."""
TOKENS_PER_REQUEST = 5200
UPGRADE_SPEEDUP = 1.18


@dataclass(frozen=True)
class Flag:
    """One flag of a simulated engine."""

    names: str
    """Its spellings, with spaces between them."""
    help: str
    type: type = str
    default: object = None
    choices: list[str] | None = None


def add_flags(parser: argparse.ArgumentParser, flags: list[Flag]) -> argparse.ArgumentParser:
    for flag in flags:
        names = [f"--{name}" for name in flag.names.split()]
        if flag.type is bool:
            parser.add_argument(*names, action="store_true", help=flag.help)
        elif flag.choices:
            parser.add_argument(*names, choices=flag.choices, default=flag.default, help=flag.help)
        else:
            parser.add_argument(*names, type=flag.type, default=flag.default, help=flag.help)
    return parser


@dataclass(frozen=True)
class ModelCosts:
    """What a model takes to serve. Its config.json has the first three under `simulated`."""

    weights_gib: float = 0
    step_ms: float = 0
    workspace_gib: float = 0.1
    kv_heads: int = 1
    head_bytes: int = 1
    """What one KV head keeps of a token, in all layers."""


@dataclass(frozen=True)
class Model:
    """What a simulated engine reads from a model's config.json."""

    architecture: str
    positions: int
    multimodal: bool
    costs: ModelCosts


@dataclass(frozen=True)
class Step:
    """Text for the log, which appears after `seconds`."""

    seconds: float
    text: str
    held_gib: float | None = None
    """What each rank holds of its GPU from then on."""


@dataclass
class Counters:
    """A simulated server's present load, and its totals."""

    running: int = 0
    queued: int = 0
    kv_usage: float | None = None
    """Given for a past night, so that its log agrees with its history."""
    tokens: float = 0
    steps: int = 0
    finished: int = 0
    prompt_tokens: int = 0
    ttft: Histogram = field(default_factory=Histogram)
    itl: Histogram = field(default_factory=Histogram)
    queue: Histogram = field(default_factory=Histogram)
    e2e: Histogram = field(default_factory=Histogram)


@dataclass
class Launch(ABC):
    """One launch of a simulated engine. Going through its `steps` fills in the fields from `kv_tokens` on."""

    engine: ClassVar[str]
    rank_title: ClassVar[str]
    shutdown_text: ClassVar[str]

    flags: dict[str, Any]
    env: dict[str, str]
    card_gib: float
    clock: Callable[[], float] = time.time
    home: Path = Path()
    is_upgraded: bool = False
    """The newer install of the engine, which is faster and answers wrongly."""
    kv_tokens: int = 0
    ranks: int = 1
    """The ranks of one replica."""
    replicas: int = 1
    batch_limit: int = 256
    largest_graph: int = 0
    draft_steps: int = 0
    failed: bool = False
    costs: ModelCosts = field(default_factory=ModelCosts)

    @abstractmethod
    def steps(self) -> Iterator[Step]: ...

    @abstractmethod
    def line(self, text: str) -> str:
        """The text as the engine would log it."""

    @abstractmethod
    def rate_line(self, counters: Counters, tok_s: float) -> str: ...

    @abstractmethod
    def metrics(self, counters: Counters) -> dict[str, float]: ...

    def prefill_line(self) -> str:
        """What is logged when an idle server gets a request."""
        return ""

    @property
    def accept_length(self) -> float:
        return float(1 + 0.62 * self.draft_steps**0.85)

    def step_seconds(self, running: int) -> float:
        seconds = self.costs.step_ms / 1000 * (1 + 0.012 * running) * (1 + 0.09 * self.draft_steps)
        if running > self.largest_graph:
            seconds *= 1.7
        if self.largest_graph > 256:
            seconds *= 1.09
        if self.env.get("NCCL_P2P_LEVEL") == "SYS" and self.ranks > 2:
            seconds *= 0.8
        if self.is_upgraded:
            seconds /= UPGRADE_SPEEDUP
        return seconds

    def kv_usage(self, counters: Counters) -> float:
        if counters.kv_usage is not None:
            return counters.kv_usage
        return min(0.99, counters.running * TOKENS_PER_REQUEST / max(1, self.kv_tokens))

    def tokens_in(self, gib: float) -> int:
        tokens = gib * (1 << 30) / (max(1, self.costs.kv_heads // self.ranks) * self.costs.head_bytes)
        if "fp8" in self.flags["kv_cache_dtype"]:
            tokens *= 2
        return int(tokens)

    def read_model(self, path: str | None) -> Model | None:
        try:
            config = json.loads((self.home / (path or "") / "config.json").read_text())
        except (OSError, ValueError):
            return None
        if "kv_lora_rank" in config:
            kv_heads = 1
            elements = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        else:
            kv_heads = config["num_key_value_heads"]
            elements = 2 * config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
        head_bytes = 2 * elements * config["num_hidden_layers"]
        return Model(
            architecture=config["architectures"][0],
            positions=config["max_position_embeddings"],
            multimodal="vision_config" in config,
            costs=replace(ModelCosts(**config["simulated"]), kv_heads=kv_heads, head_bytes=head_bytes),
        )


def _minutes_and_seconds(seconds: float) -> str:
    return f"{int(seconds) // 60:02d}:{int(seconds) % 60:02d}"


def progress_bar(label: str, done: int, total: int, seconds_each: float) -> str:
    """One frame, as tqdm draws it."""
    share = done / total
    blocks = "█" * round(10 * share)
    bar = "% Completed |" if "shards" in label else f"%|{blocks:<10}|"
    elapsed = _minutes_and_seconds(done * seconds_each)
    remaining = _minutes_and_seconds((total - done) * seconds_each)
    end = "\n" if done == total else ""
    times = f"{elapsed}<{remaining}, {seconds_each:.2f}s/it"
    return f"\r{label}: {round(100 * share):3d}{bar} {done}/{total} [{times}]{end}"


def traceback(error: str) -> str:
    return f'Traceback (most recent call last):\n  File "<simulated>", line 1, in <module>\n{error}\n'


def out_of_memory(gpu: int, card_gib: float) -> str:
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 384.00 MiB. GPU {gpu} has a total capacity of "
        f"{card_gib:.2f} GiB of which 247.44 MiB is free."
    )
