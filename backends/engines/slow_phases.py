"""What to suspect when a launch stays long in one phase."""

from servedeck.backends.protocol.states import Phase

SUSPECTS: dict[Phase, str] = {
    "pull": "a large layer of the image, or a slow registry",
    "init": "slow imports from a network disk, a model download, a node that has not joined, or NCCL stuck on P2P",
    "weights": "slow storage, a download, one slow rank, or post-processing after the last shard",
    "compile": "a cold compile cache",
    "kv_cache": "kernel autotuning or a JIT build",
    "graph_capture": "a JIT build (DeepGEMM takes 10-20 min when cold), or a collective that hangs",
    "warmup": "a JIT build in the first request, or a proxy variable that swallows it",
}
