"""The set-ups that are worth trying on llama-server."""

from collections.abc import Iterator

from servedeck.backends.engines.llamacpp.relief import DEFAULT_BATCH, DEFAULT_STEP
from servedeck.backends.engines.tuning import Candidate, Situation, Tuning, prefill_sizes

SMALL_STEP = 128
MANY_THREADS = 8


class LlamaTuning(Tuning):
    def _own_candidates(self, now: Situation) -> Iterator[Candidate]:
        settings = now.server.settings
        if now.has_gpus and settings.get("gpu_layers") is not None:
            yield Candidate("layers", ("gpu-layers=",), "as many layers as the GPU holds", ("tpot", "e2e"))
        if settings.get("cont_batching") is False:
            yield Candidate("batching", ("cont-batching=",), "new requests join a batch", ("ttft",), needs_streams=1)
        if not now.has_gpus:
            yield from _threads(now)
        step = now.setting("ubatch_size", DEFAULT_STEP)
        if step <= SMALL_STEP:
            edit = f"ubatch-size={DEFAULT_STEP}"
            yield Candidate("larger prefill", (edit,), "prompts read in fewer steps", ("prefill", "ttft"))
        elif now.has_gpus:
            yield from prefill_sizes("ubatch-size", step, now, now.setting("batch_size", DEFAULT_BATCH))
        if settings.get("flash_attn") in ("off", False):
            yield Candidate("kernels", ("flash-attn=on",), "flash attention")


def _threads(now: Situation) -> Iterator[Candidate]:
    """Decoding waits on memory, so half the threads can be the faster."""
    threads = now.setting("threads")
    if threads <= 0 or not now.cpus:
        return
    if threads < now.cpus:
        for more in sorted({min(now.cpus, 2 * threads), now.cpus}):
            yield Candidate("more threads", (f"threads={more}",), "more of the CPU's threads", ("tpot", "e2e"))
    if threads > now.cpus or threads >= MANY_THREADS:
        fewer = min(now.cpus, threads // 2)
        yield Candidate("fewer threads", (f"threads={fewer}",), "threads that compete less", ("tpot", "e2e"))
