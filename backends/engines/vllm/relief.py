"""The edits that ease vLLM's bottlenecks."""

import math

from servedeck.backends.engines import bottlenecks
from servedeck.backends.engines.bottlenecks import Launched, Relief
from servedeck.backends.engines.topology import parallel_size
from servedeck.backends.engines.vllm.flags import parse_length
from servedeck.backends.engines.vllm.memory import share_of
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.values import flag_name, whole

DEFAULT_SLOTS = (128, 256, 1024)
"""vLLM picks one of these for max-num-seqs by the hardware, and does not log which."""
DEFAULT_CHUNK = 8192
LARGEST_CHUNK = 32768
COMFORTABLE_SHARE = 0.92


def _replicas(server: Launched) -> int:
    return parallel_size(server.settings, "data_parallel_size")


class VllmRelief(Relief):
    def slots(self, server: Launched, running: int) -> int | None:
        given = whole(server.settings.get("max_num_seqs"))
        if given:
            return given * _replicas(server)
        return running if running / _replicas(server) in DEFAULT_SLOTS else None

    def more_slots(self, server: Launched, slots: int, wanted: int) -> Fix:
        edit = f"max-num-seqs={math.ceil(wanted / _replicas(server))}"
        return Fix((edit,), bottlenecks.MORE_AT_ONCE)

    def more_kv(self, server: Launched) -> Fix:
        settings = server.settings
        for field in ("num_gpu_blocks_override", "kv_cache_memory_bytes"):
            if settings.get(field):
                return Fix((f"{flag_name(field)}=",), bottlenecks.CACHE_IS_CAPPED)
        share = share_of(server.report)
        if share is not None and share <= COMFORTABLE_SHARE - 0.02:
            why = "The cache gets more of the GPU, if nothing else needs it."
            return Fix((f"gpu-memory-utilization={COMFORTABLE_SHARE}",), why)
        if "fp" not in str(settings.get("kv_cache_dtype")):
            return Fix(("kv-cache-dtype=fp8",), bottlenecks.FP8_CACHE)
        return bottlenecks.NO_MEMORY_LEFT

    def fewer_preemptions(self, server: Launched, running: int) -> Fix:
        more_kv = self.more_kv(server)
        if running < 2 or (more_kv.edits and not bottlenecks.quantizes_cache(more_kv)):
            return more_kv
        fewer = max(1, int(0.8 * running / _replicas(server)))
        return Fix((f"max-num-seqs={fewer}",), bottlenecks.FEWER_AT_ONCE)

    def faster_prefill(self, server: Launched) -> Fix:
        if server.settings.get("enable_prefix_caching") is False:
            return Fix(("enable-prefix-caching=true",), bottlenecks.SHARED_PREFIX)
        chunk = parse_length(server.settings.get("max_num_batched_tokens")) or DEFAULT_CHUNK
        if chunk < LARGEST_CHUNK:
            why = (
                "Long prompts take fewer steps. That takes memory from the cache, and pauses other streams for longer."
            )
            return Fix((f"max-num-batched-tokens={2 * chunk}",), why)
        return super().faster_prefill(server)
