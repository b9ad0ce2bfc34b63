"""What vLLM would refuse."""

import math

from servedeck.backends.engines.checks import (
    NOT_ASKED,
    EngineChecks,
    GpuMemory,
    Installed,
    Problem,
    assuming,
    check_at_least,
    check_share,
    config_assumption,
)
from servedeck.backends.engines.vllm.context import YARN_UNSCALED_SINCE, longest_context
from servedeck.backends.engines.vllm.flags import SHARE, parse_length
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.values import number

LONGER_CONTEXT = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
_DEFAULT_SHARE = 0.92
_LEAST_CONTEXT_MIB = 200
_MOST_CONTEXT_MIB = 1024
"""A worker measures the free memory only after it has made its own CUDA context."""
_EXTENSIBLE_CACHE = "enable-extensible-kv-cache"
_FIXED_CACHE_SETTINGS = (
    "disable_extensible_kv_cache",
    "no_enable_extensible_kv_cache",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "enable_elastic_ep",
)


class VllmChecks(EngineChecks):
    """vLLM's own checks of a launch."""

    overrides_flag = "hf_overrides"

    def check(
        self, settings: Settings, env: dict[str, str], models: dict[str, ModelFacts], installed: Installed = NOT_ASKED
    ) -> list[Problem]:
        return [
            *check_at_least(settings, 1, "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
            *([] if settings.get(SHARE) == "None" else check_share(settings, SHARE)),
            *self._check_context(settings, env, models, installed),
        ]

    def _check_context(
        self, settings: Settings, env: dict[str, str], models: dict[str, ModelFacts], installed: Installed
    ) -> list[Problem]:
        wanted = parse_length(settings.get("max_model_len"))
        if not wanted or any(name.startswith("rope_scaling") for name in settings):  # a flag of older releases
            return []
        config = self.model_config(settings, models)
        scales_yarn = installed.is_before(*YARN_UNSCALED_SINCE)
        limit = longest_context(config, bool(scales_yarn))
        assumption = config_assumption(settings, models)
        if scales_yarn is None and wanted <= (longest_context(config, scales_yarn=True) or 0):
            assumption = "this vLLM is 0.30 or later, which does not multiply the length by YaRN's factor"
        if scales_yarn is not False and limit and any(name.startswith(self.overrides_flag) for name in settings):
            # Older releases apply some overrides too late to count, and the file's own length holds.
            limit = max(limit, longest_context(self.model_config({}, models), scales_yarn=True) or 0)
        if not limit or wanted <= limit:
            return []
        message = f"The model allows {limit:,} positions, but max-model-len is {wanted:,}."
        if env.get(LONGER_CONTEXT, "").strip().lower() in ("1", "true"):
            return [Problem("warning", "context_exceeds_model", message)]
        fix = Fix((f"max-model-len={limit}",), "The model allows no more.")
        return [assuming(Problem("error", "context_exceeds_model", message, fix), assumption)]

    def check_memory(
        self, settings: Settings, env: dict[str, str], gpus: list[GpuMemory], installed: Installed
    ) -> Problem | None:
        """vLLM's share is of the GPU's total memory, and must be free at the start, unless its cache is extensible."""
        assumption = _why_share_may_not_count(settings, installed)
        if assumption is None:
            return None
        flag = installed.catalog.find("gpu-memory-utilization") if installed.catalog else None
        share = number(settings.get(SHARE)) or number(flag.default if flag else None) or _DEFAULT_SHARE
        gpu = min(gpus, key=lambda gpu: gpu.free_mib - share * gpu.total_mib)
        spare_mib = gpu.free_mib - share * gpu.total_mib
        if share > 1 or spare_mib >= _MOST_CONTEXT_MIB:
            return None
        if spare_mib >= _LEAST_CONTEXT_MIB:
            assumption = assumption or "its own CUDA context uses up the margin before it checks"
        message = (
            f"At gpu-memory-utilization {share:g}, vLLM refuses to start unless {share * gpu.total_mib / 1024:.1f} GiB "
            f"are free on GPU {gpu.index}, which has {gpu.free_mib / 1024:.1f}."
        )
        fitting = math.floor(100 * (gpu.free_mib - _MOST_CONTEXT_MIB) / max(1, gpu.total_mib)) / 100
        fix = (
            Fix((f"gpu-memory-utilization={fitting}",), "This share fits into the free memory.")
            if fitting >= 0.1
            else None
        )
        return assuming(Problem("error", "gpu_occupied", message, fix), assumption)

    def takes_kept_weights(self, settings: Settings) -> bool:
        """`vllm preload` is the daemon that keeps them."""
        return "ipc" in str(settings.get("load_format"))

    def may_use_other_nodes(self, settings: Settings, installed: Installed) -> bool:
        """Older releases turn to Ray by themselves."""
        return bool(installed.is_before(0, 16)) and not settings.get("distributed_executor_backend")


def _why_share_may_not_count(settings: Settings, installed: Installed) -> str | None:
    """None if the share need not be free, "" if it must be, and otherwise the assumption under which it must be."""
    if installed.catalog is None:
        return "this vLLM does not cap itself to the free memory, as 0.34 and later do"
    if installed.is_before(0, 11):
        return f"vLLM {installed.version} checks the free memory when it starts, as 0.11 does"
    is_fixed = settings.get("enable_extensible_kv_cache") is False or any(map(settings.get, _FIXED_CACHE_SETTINGS))
    if is_fixed or not installed.catalog.spelled(_EXTENSIBLE_CACHE):
        return ""
    if any(name.startswith("kv_transfer_config") for name in settings):
        return "its KV connector turns the extensible cache off"
    return None
