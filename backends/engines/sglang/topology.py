"""How SGLang spreads over GPUs, nodes, and prefill and decode roles."""

import itertools
import re

from servedeck.backends.engines.sglang import nccl, router
from servedeck.backends.engines.topology import (
    MOST_GPUS,
    GpuId,
    Parallelism,
    Peers,
    Placement,
    Topology,
    host_and_port,
    parallel_size,
)
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.states import Role
from servedeck.profiles.values import Flags, whole

_BOOTSTRAP_PORT = 8998


def role_of(settings: Settings) -> Role:
    if settings.get(router.IS_ROUTER) or settings.get("pd_disaggregation") or settings.get("worker_urls"):
        return "router"
    if whole(settings.get("node_rank")) > 0:
        return "follower"
    if settings.get("disaggregation_mode") == "prefill":
        return "prefill"
    if settings.get("disaggregation_mode") == "decode":
        return "decode"
    return ""


def attention_replicas(settings: Settings) -> int:
    """How many data-parallel groups share the tensor-parallel ranks; 1 without DP attention."""
    replicas = max(parallel_size(settings, "attn_dp_size"), parallel_size(settings, "dwdp_size"))
    if settings.get("enable_dp_attention"):
        return max(replicas, parallel_size(settings, "dp_size"))
    return replicas


class SGLangTopology(Topology):
    """SGLang's parallel sizes, its nodes and its roles."""

    role_flags = re.compile(r"disaggregation_(mode|bootstrap_port|ib_device)|host|port|node_rank|disable_radix_cache")
    must_agree = re.compile(
        r"model_path|revision|quantization|dtype|kv_cache_dtype|page_size|context_length|speculative_\w+|sglang"
        r"|disaggregation_transfer_backend|dsv4_attn_backend|\w*(LAYOUT|_KV_|FP8)\w*"
    )

    def parallelism(self, settings: Settings) -> Parallelism:
        tensor_parallel = parallel_size(settings, "tp_size")
        return Parallelism(
            tensor_parallel=tensor_parallel,
            gpus=_gpu_count(settings),
            attention_parallel=max(1, tensor_parallel // attention_replicas(settings) // _context_ranks(settings)),
            context=whole(settings.get("context_length")) or None,
            draft_tokens=whole(settings.get("speculative_num_draft_tokens"), 1),
            batch=min(256, whole(settings.get("max_running_requests"), 64)),
            prefill_chunk=max(0, whole(settings.get("chunked_prefill_size"))) or 8192,
        )

    def collective_env(self, settings: Settings, env: dict[str, str], version: str | None) -> dict[str, str]:
        return nccl.collective_env(settings, env, version)

    def placement(self, settings: Settings, env: dict[str, str], visible: int) -> Placement:
        if _gpu_count(settings) == 0 or env.get("SGLANG_USE_CPU_ENGINE") == "1":
            return Placement()
        if settings.get("use_ray"):
            return Placement(list(range(visible)), why_unknown="Ray chooses them.")
        first = max(0, whole(settings.get("base_gpu_id")))
        step = parallel_size(settings, "gpu_id_step")
        return Placement(list(range(first, visible, step)), _local_devices(settings, first, step))

    def role_of(self, settings: Settings) -> Role:
        return role_of(settings)

    def across_nodes(self, rank: int, count: int, address: str, port: int) -> Flags:
        return {"nnodes": count, "node-rank": rank, "dist-init-addr": host_and_port(address, port)}

    def flags_for_role(self, role: str, peers: Peers, own: Flags) -> Flags:
        if role != "router":
            return {"disaggregation-mode": role}
        prefill = [
            [url, whole(settings.get("disaggregation_bootstrap_port"), _BOOTSTRAP_PORT)]
            for url, settings in peers["prefill"]
        ]
        decode = [[url] for url, _ in peers["decode"]]
        host = own.get("host", "127.0.0.1")  # left alone, its metrics would listen on every interface
        return {"pd-disaggregation": True, "prefill": prefill, "decode": decode, "host": host, "prometheus-host": host}

    def router_command(self, command: list[str]) -> list[str]:
        python = command[0] if "-m" in command else re.sub(r"[^/]*$", "python3", command[0], count=1)
        return [python, "-m", router.MODULE]


def _context_ranks(settings: Settings) -> int:
    """The ranks of context parallelism, which divide a prompt among them instead of the attention heads."""
    if any(settings.get(switch) for switch in ("enable_prefill_cp", "enable_nsa_prefill_context_parallel")):
        return whole(settings.get("attn_cp_size")) or parallel_size(settings, "tp_size")
    return parallel_size(settings, "attn_cp_size")


def replica_count(settings: Settings) -> int:
    """Copies of the model with GPUs of their own. Those of DP attention share the tensor-parallel ranks."""
    return 1 if attention_replicas(settings) > 1 else parallel_size(settings, "dp_size")


def _gpu_count(settings: Settings) -> int:
    if settings.get("device") not in (None, "cuda", "auto") or role_of(settings) == "router":
        return 0
    return parallel_size(settings, "tp_size") * parallel_size(settings, "pp_size") * replica_count(settings)


def _local_devices(settings: Settings, first: int, step: int) -> list[GpuId]:
    """The GPUs that this node's ranks take, by the same arithmetic as in SGLang."""
    nodes = parallel_size(settings, "nnodes")
    stages = parallel_size(settings, "pp_size")
    ranks = parallel_size(settings, "tp_size")
    local_stages = max(1, stages // nodes)
    local_ranks = max(1, ranks // max(1, nodes // stages))
    devices = (
        first + replica * ranks * stages * step + stage * local_ranks + rank * step
        for replica in range(replica_count(settings))
        for stage in range(local_stages)
        for rank in range(local_ranks)
    )
    return list(dict.fromkeys(itertools.islice(devices, MOST_GPUS)))
