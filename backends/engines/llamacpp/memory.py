"""llama-server's memory arithmetic: the KV cache grows in step with the context."""

import re

from servedeck.backends.engines.prediction import Prediction, real_changes, why_not_predictable
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Report
from servedeck.profiles.values import whole

_LAYOUT_FIELDS = re.compile(r"model|hf_repo|cache_type_[kv]|gpu_layers|split_mode|tensor_split|device|n_cpu_moe|gpus")


def predict(report: Report, changed: Settings) -> Prediction:
    changed = real_changes(report, changed)
    if why := why_not_predictable(changed, _LAYOUT_FIELDS):
        return Prediction(why=why)
    memory = report.memory
    context = whole(changed.get("ctx_size", report.kv_tokens))
    if not (context and report.kv_tokens and memory.kv):
        return Prediction(why="It needs a ctx-size, and the log of a launch with verbosity=4.")
    cache = memory.kv * context / report.kv_tokens
    why = f"The KV cache would take {cache:.2f} GiB."
    if memory.free_before is None:
        return Prediction("fits" if context <= report.kv_tokens else "unknown", why, context)
    free = memory.free_before - (memory.weights or 0) - (memory.graphs or 0) - cache
    return Prediction("fits" if free > 0 else "context_exceeds_kv", why, context, free)
