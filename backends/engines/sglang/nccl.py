"""The variables that SGLang sets for NCCL before it starts its ranks."""

from servedeck.backends.engines.versions import is_before
from servedeck.backends.protocol.engines import Settings


def collective_env(settings: Settings, env: dict[str, str], version: str | None) -> dict[str, str]:
    is_before_1_0 = is_before(version, 1, 0)
    defaults = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    if settings.get("moe_a2a_backend") == "deepep_v2":
        defaults["NCCL_CUMEM_ENABLE"] = "1"
    if not is_before_1_0 and not settings.get("disable_cuda_graph"):
        defaults["NCCL_GRAPH_REGISTER"] = "0"

    forced = {}
    if is_before_1_0:
        forced["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"
    if settings.get("enable_symm_mem"):
        forced["NCCL_CUMEM_ENABLE"] = "1"
    if settings.get("enable_symm_mem") or settings.get("enable_nccl_nvls"):
        forced["NCCL_NVLS_ENABLE"] = "1"
    if settings.get("enable_deterministic_inference"):
        forced["NCCL_ALGO"] = "allreduce:tree"
        if not is_before_1_0:
            channels = env.get("SGLANG_DETERMINISTIC_NCCL_NCHANNELS", "8")
            forced.update(NCCL_MIN_NCHANNELS=channels, NCCL_MAX_NCHANNELS=channels)
    return {**defaults, **env, **forced}
