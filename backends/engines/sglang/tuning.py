"""The set-ups that are worth trying on SGLang."""

from collections.abc import Iterator

from servedeck.backends.engines.sglang.relief import LARGEST_CHUNK
from servedeck.backends.engines.sglang.topology import attention_replicas
from servedeck.backends.engines.tuning import Candidate, Situation, Tuning, more_replicas, prefill_sizes

LARGEST_GRAPH = 512
_OTHER_BACKEND = {"fa3": "flashinfer", "flashinfer": "fa3", "triton": "flashinfer", "torch_native": "triton"}


class SGLangTuning(Tuning):
    def _own_candidates(self, now: Situation) -> Iterator[Candidate]:
        if now.has_gpus:
            yield from _graphs(now)
            if now.is_on("disable_overlap_schedule") and not now.is_on("speculative_algorithm"):
                yield Candidate(
                    "overlap", ("disable-overlap-schedule=",), "scheduling beside the GPU's work", ("tpot",)
                )
        if now.shares_prefix and now.is_on("disable_radix_cache"):
            yield Candidate("cache", ("disable-radix-cache=",), "a shared prefix read once", ("prefill", "ttft"))
        replicas = attention_replicas(now.server.settings)
        chunk = now.setting("chunked_prefill_size") * replicas
        if chunk > 0:
            yield from prefill_sizes("chunked-prefill-size", chunk, now, LARGEST_CHUNK, replicas)
        if now.has_long_prompts and chunk > 0 and not (now.is_on("enable_mixed_chunk") or _speculates(now)):
            why = "decoding goes on while prompts are read"
            yield Candidate("mixed", ("enable-mixed-chunk=true",), why, ("tpot",), needs_streams=1)
        other_backend = _OTHER_BACKEND.get(str(now.server.settings.get("attention_backend")))
        if now.has_gpus and other_backend:
            yield Candidate("kernels", (f"attention-backend={other_backend}",), "other attention kernels")
        if now.has_gpus and replicas == 1 and now.setting("ep_size", 1) == 1:
            yield from more_replicas(now, "tp-size", "dp-size")
        if _speculates(now) and now.has_real_text:
            yield from _speculation(now)


def _speculates(now: Situation) -> bool:
    return now.is_on("speculative_algorithm")


def _graphs(now: Situation) -> Iterator[Candidate]:
    switches = [field for field in ("disable_cuda_graph", "disable_decode_cuda_graph") if now.is_on(field)]
    if switches:
        edits = tuple(f"{field.replace('_', '-')}=" for field in switches)
        yield Candidate("graphs", edits, "CUDA graphs", ("tpot", "e2e"))
        return
    field = "cuda_graph_max_bs_decode" if now.setting("cuda_graph_max_bs_decode") else "cuda_graph_max_bs"
    size = now.setting(field)
    for larger in [larger for larger in now.larger_batches(size) if size and larger <= LARGEST_GRAPH]:
        edit = f"{field.replace('_', '-')}={larger}"
        yield Candidate("graphs", (edit,), "CUDA graphs for larger batches", ("tpot", "e2e"), needs_streams=size)
        size = larger


def _speculation(now: Situation) -> Iterator[Candidate]:
    """With one branch, the draft tokens are always one more than the steps."""
    steps = now.setting("speculative_num_steps")
    if not steps or now.setting("speculative_eagle_topk", 1) > 1:
        return
    for knob, other in (("longer drafts", steps + 1), ("shorter drafts", steps - 1)):
        if other:
            edits = (f"speculative-num-steps={other}", "speculative-eagle-topk=1")
            yield Candidate(knob, (*edits, f"speculative-num-draft-tokens={other + 1}"), knob)
