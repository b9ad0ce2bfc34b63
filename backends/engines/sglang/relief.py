"""The edits that ease SGLang's bottlenecks."""

from servedeck.backends.engines.bottlenecks import Launched, Relief
from servedeck.backends.engines.sglang.memory import FRACTION, MemoryModel, predict
from servedeck.backends.engines.sglang.topology import attention_replicas
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.values import number, whole

LARGEST_CHUNK = 32768


def _copies(server: Launched) -> int:
    """Replicas that each apply max-running-requests for themselves. Attention's replicas share it out instead."""
    return 1 if attention_replicas(server.settings) > 1 else max(1, whole(server.settings.get("dp_size")))


class SGLangRelief(Relief):
    def slots(self, server: Launched, running: int) -> int | None:
        of_one_rank = whole(server.report.derived.get("max_running_requests"))
        if of_one_rank:
            return of_one_rank * attention_replicas(server.settings) * _copies(server)
        return whole(server.settings.get("max_running_requests")) * _copies(server) or None

    def more_slots(self, server: Launched, slots: int, wanted: int) -> Fix:
        edit = f"max-running-requests={-(-wanted // _copies(server))}"
        return Fix((edit,), "More requests run at once, each a little slower.")

    def more_kv(self, server: Launched) -> Fix:
        settings = server.settings
        capped_at = whole(settings.get("max_total_tokens"))
        if capped_at and capped_at <= (server.report.kv_tokens or capped_at) * 1.01:
            return Fix((f"max-total-tokens={2 * capped_at}",), "This flag caps the cache, whatever memory is free.")
        model = MemoryModel.of(server.report)
        fraction = model.recommended() if model else None
        if model and fraction and fraction >= model.fraction + 0.02:
            tokens = predict(server.report, {FRACTION: fraction}).kv_tokens
            why = f"The cache grows to about {tokens:,} tokens." if tokens else "The cache gets memory that is free."
            return Fix((f"mem-fraction-static={fraction:g}",), why)
        if "fp" not in str(settings.get("kv_cache_dtype")):
            return Fix(("kv-cache-dtype=fp8_e4m3",), "It holds twice the tokens. Answers can change slightly.")
        return Fix((), "Its memory is used up: add GPUs, or another replica.")

    def fewer_preemptions(self, server: Launched, running: int) -> Fix:
        more_kv = self.more_kv(server)
        if more_kv.edits and "dtype" not in more_kv.edits[0]:
            return more_kv
        caution = (number(server.settings.get("schedule_conservativeness")) or 1) * 1.3
        return Fix((f"schedule-conservativeness={caution:.2g}",), "It admits fewer requests, and finishes them.")

    def faster_prefill(self, server: Launched) -> Fix:
        if server.settings.get("disable_radix_cache"):
            return Fix(("disable-radix-cache=",), "A prefix that prompts share is then computed once.")
        chunk = whole(server.settings.get("chunked_prefill_size")) * attention_replicas(server.settings)
        if 0 < chunk < LARGEST_CHUNK:
            why = "Long prompts take fewer steps. That needs more free memory, and pauses other streams for longer."
            return Fix((f"chunked-prefill-size={2 * chunk}",), why)
        return super().faster_prefill(server)
