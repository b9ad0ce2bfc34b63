"""The set-ups that are worth trying on vLLM."""

from collections.abc import Iterator

from servedeck.backends.engines.tuning import Candidate, Situation, Tuning, more_replicas, prefill_sizes
from servedeck.backends.engines.vllm.flags import parse_length
from servedeck.backends.engines.vllm.relief import DEFAULT_CHUNK, LARGEST_CHUNK


class VllmTuning(Tuning):
    def _own_candidates(self, situation: Situation) -> Iterator[Candidate]:
        settings = situation.server.settings
        if situation.has_gpus and situation.is_on("enforce_eager"):
            yield Candidate("graphs", ("enforce-eager=",), "compilation and CUDA graphs", ("tpot", "e2e"))
        if situation.has_gpus and settings.get("async_scheduling") is False:
            yield Candidate("overlap", ("async-scheduling=true",), "scheduling that overlaps the GPU's work", ("tpot",))
        if situation.shares_prefix and settings.get("enable_prefix_caching") is False:
            yield Candidate("cache", ("enable-prefix-caching=true",), "a shared prefix read once", ("prefill", "ttft"))
        chunk = parse_length(settings.get("max_num_batched_tokens")) or DEFAULT_CHUNK
        yield from prefill_sizes("max-num-batched-tokens", chunk, situation, LARGEST_CHUNK)
        if situation.has_gpus:
            yield from more_replicas(situation, "tensor-parallel-size", "data-parallel-size")
