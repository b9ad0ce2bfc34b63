"""llama-server's flags: spellings, renames, defaults, and why it changes some."""

import re
from typing import Any

from servedeck.backends.engines.flags import FlagRules
from servedeck.backends.engines.overrides import Override
from servedeck.backends.engines.reading.patterns import any_case
from servedeck.backends.engines.syntax import Syntax
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Report
from servedeck.profiles.values import number

DEFAULT_PORT = 8080
DEFAULT_BATCH = 2048
DEFAULT_UBATCH = 512
DEFAULT_SLOTS = 4
RENAMES = {
    "draft-max": "spec-draft-n-max",
    "draft": "spec-draft-n-max",
    "draft-n": "spec-draft-n-max",
    "draft-min": "spec-draft-n-min",
}
_SHORT = {
    "m": "model",
    "c": "ctx-size",
    "n": "predict",
    "b": "batch-size",
    "ub": "ubatch-size",
    "t": "threads",
    "tb": "threads-batch",
    "fa": "flash-attn",
    "ngl": "gpu-layers",
    "np": "parallel",
    "ctk": "cache-type-k",
    "ctv": "cache-type-v",
    "dev": "device",
    "sm": "split-mode",
    "ts": "tensor-split",
    "mg": "main-gpu",
    "ot": "override-tensor",
    "cmoe": "cpu-moe",
    "ncmoe": "n-cpu-moe",
    "fitt": "fit-target",
    "fitc": "fit-ctx",
    "hf": "hf-repo",
    "hfr": "hf-repo",
    "hff": "hf-file",
    "hft": "hf-token",
    "lv": "verbosity",
    "v": "verbose",
    "s": "seed",
    "a": "alias",
    "cb": "cont-batching",
    "kvu": "kv-unified",
    "kvo": "kv-offload",
    "cram": "cache-ram",
    "mm": "mmproj",
    "md": "model-draft",
    "ngld": "gpu-layers-draft",
    "to": "timeout",
    "mu": "model-url",
    "nkvo": "no-kv-offload",
    "nocb": "no-cont-batching",
    "rea": "reasoning",
    "sps": "slot-prompt-similarity",
    "dio": "direct-io",
    "C": "cpu-mask",
    "Cr": "cpu-range",
}
_NEGATABLE = (
    "cache-idle-slots|cache-prompt|cont-batching|context-shift|direct-io|escape|jinja|kv-offload|kv-unified|log-prefix"
    "|log-timestamps|mmap|mmproj-offload|op-offload|perf|prefill-assistant|repack|slots|ui|webui|warmup"
)
_CHOSEN_UNLESS_POSITIVE = ("ctx_size", "parallel", "threads", "threads_batch", "rope_freq_base", "rope_freq_scale")
_OVERRIDES = (
    Override(
        "ctx_size",
        logged=any_case(r"rounding down", r"capping", r"context size reduced"),
        inferred="From the model, cut to fit the GPU.",
    ),
    Override(
        "parallel",
        logged=any_case(r"n_parallel is set to auto"),
        inferred="Four slots that share one pool, when unset.",
    ),
    Override(
        "flash_attn",
        logged=any_case(r"was auto, set to", r"Flash Attention (enabled|not supported)"),
    ),
    Override("gpu_layers", inferred="As many as the model has and the GPU holds.", override="fit=off"),
)


class LlamaFlags(FlagRules):
    """llama-server's flags, of which its log shows only a few."""

    variable_prefix = "LLAMA_ARG_"
    syntax = Syntax(
        aliases={**_SHORT, "n-gpu-layers": "gpu-layers", "n-predict": "predict", "log-verbosity": "verbosity"},
        short=frozenset(_SHORT),
        negatable=re.compile(_NEGATABLE),
        repeatable=frozenset({"override-tensor", "lora", "override-kv"}),
        on_off_flags=frozenset({"flash-attn", "fit", "reasoning", "log-colors"}),
        takes_equals=False,
    )
    model_flags = {"model": ("model",), "draft": ("model-draft", "spec-draft-model")}
    key_flags = ("ctx_size", "gpu_layers", "parallel", "batch_size", "ubatch_size")
    defaults = {
        "model": None,
        "ctx_size": 0,
        "parallel": None,
        "gpu_layers": None,
        "host": "127.0.0.1",
        "port": None,  # releases differ
        "batch_size": DEFAULT_BATCH,
        "ubatch_size": DEFAULT_UBATCH,
    }
    renames = RENAMES
    overrides = _OVERRIDES

    def models(self, settings: Settings) -> dict[str, str]:
        """If the model is downloaded, `model` only says where to put the file, so it need not exist yet."""
        models = super().models(settings)
        if any(settings.get(source) for source in ("hf_repo", "model_url", "docker_repo")):
            models.pop("model", None)
        return models

    def leaves_to_engine(self, field: str, value: Any) -> bool:
        amount = number(value)
        return value == "auto" or (field in _CHOSEN_UNLESS_POSITIVE and amount is not None and amount <= 0)

    def _is_derived(self, field: str, report: Report) -> bool:
        return field != "ctx_size" and super()._is_derived(field, report)
