"""Each phase of a launch under the name that is shown. The JSON has its id."""

PHASE_NAMES = {
    "pull": "pull",
    "init": "init",
    "weights": "weights",
    "compile": "compile",
    "kv_cache": "KV",
    "graph_capture": "graphs",
    "warmup": "warm-up",
    "serving": "ready",
}
