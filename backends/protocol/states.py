"""The fixed words for a run's state, its phase and the cause of its failure."""

from typing import Literal

State = Literal["starting", "ready", "failed", "stopping", "stopped", "unknown"]
Phase = Literal["pull", "init", "weights", "compile", "kv_cache", "graph_capture", "warmup", "serving"]
BottleneckKind = Literal["slots", "kv", "prefill", "preemption"]
CauseId = Literal[
    "kv_budget_too_small",
    "oom_weights",
    "oom_graph_capture",
    "oom_runtime",
    "gpu_occupied",
    "context_exceeds_model",
    "context_exceeds_kv",
    "port_in_use",
    "bad_flag",
    "parallelism_mismatch",
    "model_unavailable",
    "model_unsupported",
    "gpu_arch_unsupported",
    "nccl_failure",
    "rendezvous_timeout",
    "shm_too_small",
    "host_oom_killed",
    "process_killed",
    "broken_install",
    "watchdog_timeout",
    "cuda_fault",
    "kv_transfer_failure",
    "warmup_unreachable",
    "disk_full",
    "unknown",
]
Role = Literal["", "prefill", "decode", "router", "follower"]
"""Empty for a server that takes requests alone."""
