"""The set-ups that are worth trying on llama-server."""

from collections.abc import Iterator

from servedeck.backends.engines.llamacpp.flags import DEFAULT_BATCH, DEFAULT_UBATCH
from servedeck.backends.engines.tuning import Candidate, Situation, Tuning, prefill_sizes

SMALL_UBATCH = 128
MANY_THREADS = 8


class LlamaTuning(Tuning):
    def _own_candidates(self, situation: Situation) -> Iterator[Candidate]:
        settings = situation.server.settings
        if situation.has_gpus and settings.get("gpu_layers") is not None:
            yield Candidate("layers", ("gpu-layers=",), "as many layers as the GPU holds", ("tpot", "e2e"))
        if settings.get("cont_batching") is False:
            yield Candidate("batching", ("cont-batching=",), "new requests join a batch", ("ttft",), needs_streams=1)
        if not situation.has_gpus:
            yield from _threads(situation)
        step = situation.setting("ubatch_size", DEFAULT_UBATCH)
        if step <= SMALL_UBATCH:
            edit = f"ubatch-size={DEFAULT_UBATCH}"
            yield Candidate("larger prefill", (edit,), "prompts read in fewer steps", ("prefill", "ttft"))
        elif situation.has_gpus:
            yield from prefill_sizes("ubatch-size", step, situation, situation.setting("batch_size", DEFAULT_BATCH))
        if settings.get("flash_attn") in ("off", False):
            yield Candidate("kernels", ("flash-attn=on",), "flash attention")


def _threads(situation: Situation) -> Iterator[Candidate]:
    """Fewer threads are tried too: decoding is limited by memory bandwidth, so half of them can be faster."""
    threads = situation.setting("threads")
    if threads <= 0 or not situation.cpus:
        return
    if threads < situation.cpus:
        for more in sorted({min(situation.cpus, 2 * threads), situation.cpus}):
            yield Candidate("more threads", (f"threads={more}",), "more of the CPU's threads", ("tpot", "e2e"))
    if threads > situation.cpus or threads >= MANY_THREADS:
        fewer = min(situation.cpus, threads // 2)
        yield Candidate(
            "fewer threads", (f"threads={fewer}",), "fewer threads, which compete less for memory", ("tpot", "e2e")
        )
