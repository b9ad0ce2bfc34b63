"""How vLLM spreads over GPUs and nodes."""

import math
import re

from servedeck.backends.engines.json_flags import json_flag
from servedeck.backends.engines.topology import MOST_GPUS, GpuId, Parallelism, Placement, Topology, parallel_size
from servedeck.backends.engines.vllm import nccl
from servedeck.backends.engines.vllm.flags import parse_length
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.states import Role
from servedeck.profiles.values import Flags, whole


class VllmTopology(Topology):
    """vLLM's parallel sizes and its nodes."""

    role_flags = re.compile(r"host|port|node_rank|headless|kv_transfer_config")

    def parallelism(self, settings: Settings) -> Parallelism:
        tensor_parallel = parallel_size(settings, "tensor_parallel_size")
        return Parallelism(
            tensor_parallel=tensor_parallel,
            gpus=_gpu_count(settings),
            attention_parallel=tensor_parallel,
            context=parse_length(settings.get("max_model_len")),
            draft_tokens=whole(json_flag(settings, "speculative_config").get("num_speculative_tokens")) + 1,
            batch=min(256, whole(settings.get("max_num_seqs"), 64)),
            prefill_chunk=parse_length(settings.get("max_num_batched_tokens")) or 8192,
        )

    def collective_env(self, settings: Settings, env: dict[str, str], version: str | None) -> dict[str, str]:
        return nccl.collective_env(env)

    def placement(self, settings: Settings, env: dict[str, str], visible: int) -> Placement:
        usable = _device_ids(settings) or list(range(visible))
        if _uses_ray(settings):
            return Placement(usable, why_unknown="Ray chooses them.")
        if settings.get("distributed_executor_backend") not in (None, "mp", "uni"):
            return Placement(usable, why_unknown="Its distributed-executor-backend chooses them.")
        count = min(_local_gpu_count(settings), MOST_GPUS)
        lacking = range(visible, visible + count - len(usable))
        return Placement(usable, [*usable[:count], *lacking])

    def role_of(self, settings: Settings) -> Role:
        return "follower" if settings.get("headless") else ""

    def across_nodes(self, rank: int, count: int, address: str, port: int) -> Flags:
        flags = {"nnodes": count, "node-rank": rank, "master-addr": address.strip("[]"), "master-port": port}
        return {**flags, "headless": True} if rank else flags


def _uses_ray(settings: Settings) -> bool:
    return "ray" in (settings.get("distributed_executor_backend"), settings.get("data_parallel_backend"))


def _has_external_balancer(settings: Settings) -> bool:
    """With an external load balancer, each data-parallel replica is a launch of its own."""
    return bool(settings.get("data_parallel_external_lb")) or settings.get("data_parallel_rank") is not None


def _replica_size(settings: Settings) -> int:
    sizes = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")
    return math.prod(parallel_size(settings, size) for size in sizes)


def _gpu_count(settings: Settings) -> int | None:
    if _uses_ray(settings) or _has_external_balancer(settings) or "data_parallel_size_local" in settings:
        return None  # some of them may be on nodes that the profile does not name
    return _replica_size(settings) * parallel_size(settings, "data_parallel_size")


def _local_gpu_count(settings: Settings) -> int:
    replica = _replica_size(settings)
    replicas = parallel_size(settings, "data_parallel_size")
    local_replicas = 1 if _has_external_balancer(settings) else whole(settings.get("data_parallel_size_local"), -1)
    even_share = max(1, replica * replicas // parallel_size(settings, "nnodes"))
    return even_share if local_replicas < 0 else min(even_share, local_replicas * replica)


def _device_ids(settings: Settings) -> list[GpuId]:
    names = [name.strip() for name in str(settings.get("device_ids", "")).split(",")]
    return [whole(name) if name.isdecimal() else name for name in names if name]
