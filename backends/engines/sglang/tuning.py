"""The set-ups that are worth trying on SGLang."""

from collections.abc import Iterator

from servedeck.backends.engines.sglang.gpu_kinds import is_hopper
from servedeck.backends.engines.sglang.relief import LARGEST_CHUNK
from servedeck.backends.engines.sglang.topology import attention_replicas
from servedeck.backends.engines.tuning import Candidate, Situation, Tuning, more_replicas, prefill_sizes
from servedeck.profiles.values import flag_name

LARGEST_GRAPH = 512
_OTHER_BACKEND = {"fa3": "flashinfer", "flashinfer": "fa3", "triton": "flashinfer", "torch_native": "triton"}


class SGLangTuning(Tuning):
    def _own_candidates(self, situation: Situation) -> Iterator[Candidate]:
        if situation.has_gpus:
            yield from _graphs(situation)
            yield from _overlap(situation)
        yield from _prefill(situation)
        if situation.has_gpus:
            yield from _other_backend(situation)
            yield from _layout(situation)
        if _speculates(situation) and situation.has_real_text:
            yield from _speculation(situation)


def _overlap(situation: Situation) -> Iterator[Candidate]:
    if situation.is_on("disable_overlap_schedule") and not _speculates(situation):
        yield Candidate("overlap", ("disable-overlap-schedule=",), "scheduling that overlaps the GPU's work", ("tpot",))


def _prefill(situation: Situation) -> Iterator[Candidate]:
    if situation.shares_prefix and situation.is_on("disable_radix_cache"):
        yield Candidate("cache", ("disable-radix-cache=",), "a shared prefix read once", ("prefill", "ttft"))
    replicas = attention_replicas(situation.server.settings)
    chunk = situation.setting("chunked_prefill_size") * replicas  # the logged size is the given one divided by these
    if chunk <= 0:
        return
    yield from prefill_sizes("chunked-prefill-size", chunk, situation, LARGEST_CHUNK, replicas)
    if situation.has_long_prompts and not (situation.is_on("enable_mixed_chunk") or _speculates(situation)):
        why = "decoding goes on while prompts are read"
        yield Candidate("mixed", ("enable-mixed-chunk=true",), why, ("tpot",), needs_streams=1)


def _layout(situation: Situation) -> Iterator[Candidate]:
    if attention_replicas(situation.server.settings) == 1 and situation.setting("ep_size", 1) == 1:
        yield from more_replicas(situation, "tp-size", "dp-size")


def _speculates(situation: Situation) -> bool:
    return situation.is_on("speculative_algorithm")


def _other_backend(situation: Situation) -> Iterator[Candidate]:
    backend = _OTHER_BACKEND.get(str(situation.server.settings.get("attention_backend")))
    has_hopper = bool(situation.gpu_names) and all(map(is_hopper, situation.gpu_names))
    if backend and (backend != "fa3" or has_hopper):
        yield Candidate("kernels", (f"attention-backend={backend}",), "other attention kernels")


def _graphs(situation: Situation) -> Iterator[Candidate]:
    switches = [field for field in ("disable_cuda_graph", "disable_decode_cuda_graph") if situation.is_on(field)]
    if switches:
        edits = tuple(f"{flag_name(field)}=" for field in switches)
        yield Candidate("graphs", edits, "CUDA graphs", ("tpot", "e2e"))
        return
    field = "cuda_graph_max_bs_decode" if situation.setting("cuda_graph_max_bs_decode") else "cuda_graph_max_bs"
    size = situation.setting(field)
    for larger in [larger for larger in situation.larger_batches(size) if size and larger <= LARGEST_GRAPH]:
        edit = f"{flag_name(field)}={larger}"
        yield Candidate("graphs", (edit,), "CUDA graphs for larger batches", ("tpot", "e2e"), needs_streams=size)
        size = larger


def _speculation(situation: Situation) -> Iterator[Candidate]:
    """One step more and one less, only for a topk of 1. The draft tokens are then one more than the steps."""
    steps = situation.setting("speculative_num_steps")
    if not steps or situation.setting("speculative_eagle_topk", 1) > 1:
        return
    for knob, other in (("longer drafts", steps + 1), ("shorter drafts", steps - 1)):
        if other:
            edits = (f"speculative-num-steps={other}", "speculative-eagle-topk=1")
            yield Candidate(knob, (*edits, f"speculative-num-draft-tokens={other + 1}"), knob)
