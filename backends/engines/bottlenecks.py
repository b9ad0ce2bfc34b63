"""What holds a server's requests back at this moment, with the evidence and an edit that would help."""

import math
from dataclasses import dataclass
from typing import Any

from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Fix, Report
from servedeck.backends.protocol.states import BottleneckKind
from servedeck.backends.protocol.traffic import Latencies, Traffic
from servedeck.profiles.values import counted

FULL_KV_PCT = 80
"""A scheduler keeps room for the tokens that are yet to come, so it stops admitting well before 100%."""
HALF_KV_PCT = 50
SLOW_PREFILL_MS = 2000
SHORT_PROMPT_TOKENS = 256
"""Every engine reads several prompts of this length in one step."""
NOTABLE_QUEUE_MS = 100
RECENT_S = 300
"""Figures from a longer window are too old to say what limits the server now."""


@dataclass(frozen=True)
class Bottleneck:
    """What limits a server, the figures that show it, and the edit that would help."""

    kind: BottleneckKind
    evidence: str
    fix: Fix

    def document(self) -> dict[str, Any]:
        return {"kind": self.kind, "evidence": self.evidence, "edits": list(self.fix.edits), "why": self.fix.why}


@dataclass(frozen=True)
class Launched:
    """A running server's settings, with what its launch has shown of its memory."""

    settings: Settings
    report: Report


CACHE_IS_CAPPED = "This flag caps the KV cache, however much memory is free."
FP8_CACHE = "The KV cache holds twice the tokens. Answers can change slightly."
MORE_AT_ONCE = "More requests run at once, each a little slower."
FEWER_AT_ONCE = "Fewer requests start at once, so those that start can finish."
SHARED_PREFIX = "A prefix that prompts share is then computed once."
NO_MEMORY_LEFT = Fix((), "The GPUs have no memory to spare: add GPUs, or another replica.")


def quantizes_cache(fix: Fix) -> bool:
    """Whether a fix stores the KV cache in a smaller type, which can change answers."""
    return any(edit.startswith("kv-cache-dtype=") for edit in fix.edits)


class Relief:
    """Gives the edit that eases each bottleneck. Each engine's subclass knows its own flags."""

    def slots(self, server: Launched, running: int) -> int | None:
        """How many requests the server can run at once, over all replicas. None if that is not known."""
        return None

    def more_slots(self, server: Launched, slots: int, wanted: int) -> Fix:
        return Fix((), "Let it run more requests at once.")

    def more_kv(self, server: Launched) -> Fix:
        return Fix((), "Give it more memory for its KV cache.")

    def fewer_preemptions(self, server: Launched, running: int) -> Fix:
        return self.more_kv(server)

    def faster_prefill(self, server: Launched) -> Fix:
        return Fix((), "Shorter prompts, or a prefix that they share, would help.")


def _mean_ms(latencies: Latencies | None) -> float | None:
    return latencies.mean if latencies else None


def _seconds(milliseconds: float) -> str:
    return f"{milliseconds / 1000:.1f} s"


def _waiting_text(traffic: Traffic) -> str:
    waited_ms = _mean_ms(traffic.queue_ms) or 0
    waited = f" (on average {_seconds(waited_ms)})" if waited_ms >= NOTABLE_QUEUE_MS else ""
    return f"{counted(round(traffic.queued or 0), 'request')} waiting{waited}"


def _slot_limit_bottleneck(traffic: Traffic, server: Launched, relief: Relief, slots: int) -> Bottleneck:
    """Requests wait because every slot is taken. More slots help only if the KV cache has room for them."""
    used_pct = traffic.kv_used_pct
    evidence = f"{_waiting_text(traffic)}, and only {slots} may run at once"
    if used_pct is not None and used_pct >= FULL_KV_PCT:
        return Bottleneck("kv", f"{evidence}; the KV cache is {used_pct:.0f}% full.", relief.more_kv(server))
    wanted = min(4 * slots, math.ceil((traffic.running or 0) + (traffic.queued or 0)))
    if used_pct:
        evidence += f"; the KV cache is only {used_pct:.0f}% full"
        wanted = max(slots + 1, min(wanted, int(slots * 90 / used_pct)))
    return Bottleneck("slots", f"{evidence}.", relief.more_slots(server, slots, wanted))


def _prefill_bottleneck(traffic: Traffic, server: Launched, relief: Relief, has_queue: bool) -> Bottleneck | None:
    """None unless reading prompts takes most of the server's time and delays requests."""
    if not traffic.prefill_tok_s or traffic.prefill_tok_s <= (traffic.decode_tok_s or 0):
        return None
    if traffic.requests and traffic.prefill_tok_s * (traffic.window_s or 0) / traffic.requests < SHORT_PROMPT_TOKENS:
        return None
    first_token_ms = max(0, (_mean_ms(traffic.ttft_ms) or 0) - (_mean_ms(traffic.queue_ms) or 0))
    if not has_queue and first_token_ms < SLOW_PREFILL_MS:
        return None
    facts = [
        f"It reads {traffic.prefill_tok_s:,.0f} prompt tokens a second and writes {traffic.decode_tok_s or 0:,.0f}"
    ]
    if first_token_ms >= NOTABLE_QUEUE_MS:
        facts.append(f"a first token takes {_seconds(first_token_ms)} after the queue")
    if has_queue:
        facts.append(f"{_waiting_text(traffic)} although slots and KV cache are free")
    if traffic.cache_hit_pct is not None:
        facts.append(f"{traffic.cache_hit_pct:.0f}% of prompt tokens hit the prefix cache")
    return Bottleneck("prefill", "; ".join(facts) + ".", relief.faster_prefill(server))


def find_bottleneck(traffic: Traffic, server: Launched, relief: Relief) -> Bottleneck | None:
    """None where nothing waits, or the figures do not show why."""
    running = round(traffic.running or 0)
    if not (running or traffic.queued):
        return None
    is_recent = traffic.window_s is not None and traffic.window_s <= RECENT_S
    if is_recent and traffic.preemptions:
        evidence = (
            f"The KV cache ran out, and requests were preempted {counted(traffic.preemptions, 'time')} in "
            f"{traffic.window_s:.0f} s. Their tokens have to be computed again."
        )
        return Bottleneck("preemption", evidence, relief.fewer_preemptions(server, running))
    used_pct = traffic.kv_used_pct or 0
    slots = relief.slots(server, running)
    # The running count dips for a moment whenever requests end, so nearly all slots count as all.
    if traffic.queued and slots and running + traffic.queued > slots and running >= min(0.75 * slots, slots - 1):
        return _slot_limit_bottleneck(traffic, server, relief, slots)
    waited_ms = _mean_ms(traffic.queue_ms)
    has_queue = bool(traffic.queued) and (waited_ms is None or waited_ms >= NOTABLE_QUEUE_MS)
    prefill = _prefill_bottleneck(traffic, server, relief, has_queue) if is_recent else None
    if traffic.queued and (used_pct >= FULL_KV_PCT or (has_queue and used_pct >= HALF_KV_PCT and not prefill)):
        evidence = f"{_waiting_text(traffic)}, with {running} running and the KV cache {used_pct:.0f}% full."
        return Bottleneck("kv", evidence, relief.more_kv(server))
    return prefill
