"""The set-ups that are worth trying on a server, near the values that it runs with."""

from collections.abc import Iterator
from dataclasses import dataclass

from servedeck.backends.engines.bottlenecks import Launched, Relief, quantizes_cache
from servedeck.backends.protocol.states import BottleneckKind
from servedeck.backends.protocol.timings import LimitName
from servedeck.profiles.values import snake, whole

FEW_SLOTS = 16
LONG_PROMPT_TOKENS = 256
"""A shorter prompt is read in one step, whatever the step's size."""
USABLE_KV_SHARE = 0.7


@dataclass(frozen=True)
class Candidate:
    """One set-up to try."""

    knob: str
    """What it varies. The candidates of one knob are listed in order, each further from the profile."""
    edits: tuple[str, ...]
    why: str
    eases: tuple[BottleneckKind | LimitName, ...] = ()
    """The bottlenecks and latency limits that it may help with."""
    needs_streams: int = 0
    """It can help only when more streams than this are running."""
    changes_answers: bool = False


@dataclass(frozen=True)
class Situation:
    """A server, and the load that it is to be tuned for."""

    server: Launched
    streams: int | None
    """None if the load is raised until the server's capacity is found."""
    input_tokens: int
    output_tokens: int
    shares_prefix: bool
    has_real_text: bool
    has_gpus: bool
    cpus: int | None
    gpu_names: tuple[str, ...] = ()

    def setting(self, field: str, default: int = 0) -> int:
        return whole(self.server.settings.get(field), default)

    def is_on(self, field: str) -> bool:
        return bool(self.server.settings.get(field))

    @property
    def has_long_prompts(self) -> bool:
        return self.input_tokens > LONG_PROMPT_TOKENS

    @property
    def streams_in_cache(self) -> int:
        """How many streams are sure to fit its KV cache."""
        return int(USABLE_KV_SHARE * (self.server.report.kv_tokens or 0) / (self.input_tokens + self.output_tokens))

    def larger_batches(self, size: int) -> list[int]:
        """Batch sizes above `size` to try, none of them larger than the load can fill."""
        if size < 4:
            sizes = [4 * size, 16 * size, 64 * size]
        elif size < FEW_SLOTS:
            sizes = [4 * size, 16 * size]
        else:
            sizes = [2 * size, 4 * size]
        if self.streams:
            sizes = [*(larger for larger in sizes[:-1] if larger < self.streams), self.streams]
        return [larger for larger in sizes if larger > size]


class Tuning:
    """Lists an engine's candidates: first more slots and more KV cache, from its `Relief`, and then its own."""

    def __init__(self, relief: Relief) -> None:
        self.relief = relief

    def candidates(self, situation: Situation) -> list[Candidate]:
        return [*self._more_slots(situation), *self._more_kv(situation), *self._own_candidates(situation)]

    def _own_candidates(self, situation: Situation) -> Iterator[Candidate]:
        yield from ()

    def _more_slots(self, situation: Situation) -> Iterator[Candidate]:
        slots = self.relief.slots(situation.server, running=0)
        if not slots:
            return
        before = slots
        for wanted in situation.larger_batches(slots):
            edits = self.relief.more_slots(situation.server, slots, wanted).edits
            yield Candidate("slots", edits, "more requests at once", ("slots", "ttft", "e2e"), needs_streams=before)
            before = wanted

    def _more_kv(self, situation: Situation) -> Iterator[Candidate]:
        fix = self.relief.more_kv(situation.server)
        is_smaller_format = quantizes_cache(fix)
        if fix.edits and (situation.has_gpus or not is_smaller_format):
            yield Candidate(
                "kv",
                fix.edits,
                "a larger KV cache",
                ("kv", "preemption"),
                needs_streams=situation.streams_in_cache,
                changes_answers=is_smaller_format,
            )


def prefill_sizes(flag: str, size: int, situation: Situation, largest: int, divisor: int = 1) -> Iterator[Candidate]:
    """Varies the prompt tokens that one step reads. Larger steps speed up first tokens, but pause other streams."""
    prompts_per_step = size // situation.input_tokens
    for larger in [step for step in (2 * size, 4 * size) if step <= largest]:
        why = "prompts read in fewer steps"
        yield Candidate("larger prefill", (f"{flag}={larger}",), why, ("prefill", "ttft"), prompts_per_step)
    smaller = size // 4
    if situation.has_long_prompts and smaller >= LONG_PROMPT_TOKENS * divisor:
        why = "shorter pauses while prompts are read"
        yield Candidate("smaller prefill", (f"{flag}={smaller}",), why, ("tpot",), max(1, prompts_per_step // 4))


def more_replicas(situation: Situation, tp_flag: str, dp_flag: str) -> Iterator[Candidate]:
    """Halves the tensor-parallel size and doubles the replicas, which takes the same GPUs."""
    tp_size = situation.setting(snake(tp_flag), 1)
    dp_size = situation.setting(snake(dp_flag), 1)
    if tp_size > 1 and tp_size % 2 == 0 and situation.setting("nnodes", 1) == 1:
        edits = (f"{tp_flag}={tp_size // 2}", f"{dp_flag}={dp_size * 2}")
        yield Candidate("layout", edits, "twice the replicas, on the same GPUs", ("prefill",), needs_streams=1)
