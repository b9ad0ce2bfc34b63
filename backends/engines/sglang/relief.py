"""The edits that ease SGLang's bottlenecks."""

import math

from servedeck.backends.engines import bottlenecks
from servedeck.backends.engines.bottlenecks import Launched, Relief
from servedeck.backends.engines.sglang.flags import FRACTION
from servedeck.backends.engines.sglang.memory import MemoryModel, predict
from servedeck.backends.engines.sglang.topology import attention_replicas, replica_count
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.values import number, whole

LARGEST_CHUNK = 32768


class SGLangRelief(Relief):
    def slots(self, server: Launched, running: int) -> int | None:
        """Each replica applies max-running-requests for itself. Groups of DP attention divide it among them."""
        of_one_rank = whole(server.report.derived.get("max_running_requests"))
        if of_one_rank:
            return of_one_rank * attention_replicas(server.settings) * replica_count(server.settings)
        return whole(server.settings.get("max_running_requests")) * replica_count(server.settings) or None

    def more_slots(self, server: Launched, slots: int, wanted: int) -> Fix:
        edit = f"max-running-requests={math.ceil(wanted / replica_count(server.settings))}"
        return Fix((edit,), bottlenecks.MORE_AT_ONCE)

    def more_kv(self, server: Launched) -> Fix:
        settings = server.settings
        capped_at = whole(settings.get("max_total_tokens"))
        if capped_at and capped_at <= (server.report.kv_tokens or capped_at) * 1.01:
            return Fix((f"max-total-tokens={2 * capped_at}",), bottlenecks.CACHE_IS_CAPPED)
        model = MemoryModel.of(server.report)
        fraction = model.recommended() if model else None
        if model and fraction and fraction >= model.fraction + 0.02:
            tokens = predict(server.report, {FRACTION: fraction}).kv_tokens
            why = f"The cache grows to about {tokens:,} tokens." if tokens else "The cache gets memory that is free."
            return Fix((f"mem-fraction-static={fraction:g}",), why)
        if "fp" not in str(settings.get("kv_cache_dtype")):
            return Fix(("kv-cache-dtype=fp8_e4m3",), bottlenecks.FP8_CACHE)
        return bottlenecks.NO_MEMORY_LEFT

    def fewer_preemptions(self, server: Launched, running: int) -> Fix:
        more_kv = self.more_kv(server)
        if more_kv.edits and not bottlenecks.quantizes_cache(more_kv):
            return more_kv
        caution = (number(server.settings.get("schedule_conservativeness")) or 1) * 1.3
        return Fix((f"schedule-conservativeness={caution:.2g}",), bottlenecks.FEWER_AT_ONCE)

    def faster_prefill(self, server: Launched) -> Fix:
        if server.settings.get("disable_radix_cache"):
            return Fix(("disable-radix-cache=",), bottlenecks.SHARED_PREFIX)
        chunk = whole(server.settings.get("chunked_prefill_size")) * attention_replicas(server.settings)
        if 0 < chunk < LARGEST_CHUNK:
            why = "Long prompts take fewer steps. That needs more free memory, and pauses other streams for longer."
            return Fix((f"chunked-prefill-size={2 * chunk}",), why)
        return super().faster_prefill(server)
