"""The set-ups that are worth trying on a server, near the values that it runs with."""

from collections.abc import Iterator
from dataclasses import dataclass

from servedeck.backends.engines.bottlenecks import Launched, Relief
from servedeck.backends.protocol.states import BottleneckKind
from servedeck.backends.protocol.timings import LimitName
from servedeck.profiles.values import whole

FEW_SLOTS = 16
LONG_PROMPT_TOKENS = 256
"""Shorter ones are read in one step, whatever its size."""
USABLE_KV_SHARE = 0.7


@dataclass(frozen=True)
class Candidate:
    """One set-up. Those of one `knob` are listed in order, each further from the profile than the one before."""

    knob: str
    edits: tuple[str, ...]
    why: str
    eases: tuple[BottleneckKind | LimitName, ...] = ()
    needs_streams: int = 0
    """With no more streams than this, it changes nothing."""
    changes_answers: bool = False


@dataclass(frozen=True)
class Situation:
    """A server, and the load that it is to be tuned for."""

    server: Launched
    streams: int | None
    """None where the load rises to its capacity."""
    input_tokens: int
    output_tokens: int
    shares_prefix: bool
    has_real_text: bool
    has_gpus: bool
    cpus: int | None

    def setting(self, field: str, default: int = 0) -> int:
        return whole(self.server.settings.get(field), default)

    def is_on(self, field: str) -> bool:
        return bool(self.server.settings.get(field))

    @property
    def has_long_prompts(self) -> bool:
        return self.input_tokens > LONG_PROMPT_TOKENS

    @property
    def streams_in_cache(self) -> int:
        """So many surely fit its KV cache."""
        return int(USABLE_KV_SHARE * (self.server.report.kv_tokens or 0) / (self.input_tokens + self.output_tokens))

    def larger_batches(self, size: int) -> list[int]:
        """No larger than the load can fill."""
        factors = (4, 16, 64) if size < 4 else (4, 16)
        sizes = [size * factor for factor in (factors if size < FEW_SLOTS else (2, 4))]
        if self.streams:
            sizes = [*(larger for larger in sizes[:-1] if larger < self.streams), self.streams]
        return [larger for larger in sizes if larger > size]


class Tuning:
    """Lists an engine's candidates. Those that any engine has come from its `Relief`."""

    def __init__(self, relief: Relief) -> None:
        self.relief = relief

    def candidates(self, now: Situation) -> list[Candidate]:
        return [*self._more_slots(now), *self._more_kv(now), *self._own_candidates(now)]

    def _own_candidates(self, now: Situation) -> Iterator[Candidate]:
        yield from ()

    def _more_slots(self, now: Situation) -> Iterator[Candidate]:
        slots = self.relief.slots(now.server, running=0)
        if not slots:
            return
        before = slots
        for wanted in now.larger_batches(slots):
            edits = self.relief.more_slots(now.server, slots, wanted).edits
            yield Candidate("slots", edits, "more requests at once", ("slots", "ttft", "e2e"), needs_streams=before)
            before = wanted

    def _more_kv(self, now: Situation) -> Iterator[Candidate]:
        edits = self.relief.more_kv(now.server).edits
        is_smaller_format = bool(edits) and "dtype" in edits[0]
        if edits and (now.has_gpus or not is_smaller_format):
            yield Candidate(
                "kv",
                edits,
                "a larger KV cache",
                ("kv", "preemption"),
                needs_streams=now.streams_in_cache,
                changes_answers=is_smaller_format,
            )


def prefill_sizes(flag: str, size: int, now: Situation, largest: int, divisor: int = 1) -> Iterator[Candidate]:
    """The tokens of prompts that one step reads: a trade between first tokens and the other streams' pauses."""
    fills_a_step = size // now.input_tokens
    for larger in [step for step in (2 * size, 4 * size) if step <= largest]:
        why = "prompts read in fewer steps"
        yield Candidate("larger prefill", (f"{flag}={larger}",), why, ("prefill", "ttft"), fills_a_step)
    smaller = size // 4
    if now.has_long_prompts and smaller >= LONG_PROMPT_TOKENS * divisor:
        why = "shorter pauses while prompts are read"
        yield Candidate("smaller prefill", (f"{flag}={smaller}",), why, ("tpot",), max(1, fills_a_step // 4))


def more_replicas(now: Situation, tp_flag: str, dp_flag: str) -> Iterator[Candidate]:
    """On the same GPUs."""
    tp_size = now.setting(tp_flag.replace("-", "_"), 1)
    dp_size = now.setting(dp_flag.replace("-", "_"), 1)
    if tp_size > 1 and tp_size % 2 == 0 and now.setting("nnodes", 1) == 1:
        edits = (f"{tp_flag}={tp_size // 2}", f"{dp_flag}={dp_size * 2}")
        yield Candidate("layout", edits, "twice the replicas, on the same GPUs", ("prefill",), needs_streams=1)
