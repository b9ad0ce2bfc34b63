"""What to change after llama-server has failed."""

import re

from servedeck.backends.engines import remedies
from servedeck.backends.engines.llamacpp.flags import DEFAULT_PORT, RENAMES
from servedeck.backends.engines.remedies import FailedLaunch, Remedies, Remedy, Workaround
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.values import whole

_ALL_LAYERS = 99
"""People write this number or a larger one to mean all layers."""


def _kv_cache(failed: FailedLaunch) -> Remedy:
    context = whole(failed.report.flags.get("ctx_size") or failed.report.derived.get("slot_context"))
    length = min(32768, context // 2 or 8192)
    shorter = Fix((f"ctx-size={length}",), "The cache grows in step with the context.")
    quantized = Fix(("cache-type-k=q8_0", "cache-type-v=q8_0", "flash-attn=on"), "About halves the cache.")
    return Remedy([shorter, quantized])


def _weights(failed: FailedLaunch) -> Remedy:
    fixes = [Fix(("gpu-layers=",), "Lets --fit choose how many layers the GPU holds.")]
    layers = whole(failed.report.flags.get("gpu_layers"))
    if 1 < layers < _ALL_LAYERS:
        fixes.append(Fix((f"gpu-layers={layers * 3 // 4}",), "Runs more layers on the CPU."))
    return Remedy([*fixes, Fix((), "Use a smaller quantization, or n-cpu-moe for a MoE model.")])


def _runtime(failed: FailedLaunch) -> Remedy:
    smaller_buffers = Fix(("ubatch-size=128",), "Shrinks the compute buffers.")
    return Remedy([smaller_buffers, Fix(("fit-target=2048",), "Keeps more GPU memory free.")])


def _fault(failed: FailedLaunch) -> Remedy:
    if "ErrorDeviceLost" not in failed.text or failed.report.phase not in ("warmup", "serving"):
        return Remedy()
    return Remedy([Fix(("ubatch-size=128",), "Shorter steps stay within the driver's time limit.")])


def _port(failed: FailedLaunch) -> Remedy:
    taken = re.search(r"port: (\d{1,5})", failed.text)
    return Remedy([remedies.next_port(failed.report, int(taken[1]) if taken else DEFAULT_PORT)])


def _flag(failed: FailedLaunch) -> Remedy:
    if "MTP" in failed.text:
        return Remedy([Fix(("spec-type=",), "This model has no MTP layers to draft with.")])
    if re.search("requires flash.att", failed.text, re.IGNORECASE):
        unquantized = Fix(("cache-type-v=",), "For a GPU or model without flash attention.")
        return Remedy([Fix(("flash-attn=on",), "A quantized V cache needs it."), unquantized])
    if glued := re.search(r"invalid argument: --?([\w-]+)=(\S+)", failed.text):
        return Remedy([Fix((f"{glued[1]}={glued[2]}",), "llama-server takes the value as a separate word.")])
    return Remedy(remedies.refused_flag(failed.text, RENAMES, failed.report.given))


def _without_projector(text: str) -> list[Fix]:
    if not re.search("CLIP|clip_init|multimodal", text):
        return []
    return [Fix(("mmproj=",), "Serves text only. For images, use this model's own projector or a newer build.")]


def _unsupported(failed: FailedLaunch) -> Remedy:
    return Remedy(_without_projector(failed.text))


def _unavailable(failed: FailedLaunch) -> Remedy:
    return Remedy(_without_projector(failed.text) or remedies.as_last_good(failed, "model"))


REMEDIES: Remedies = {
    "context_exceeds_kv": _kv_cache,
    "oom_weights": _weights,
    "oom_runtime": _runtime,
    "cuda_fault": _fault,
    "port_in_use": _port,
    "bad_flag": _flag,
    "model_unsupported": _unsupported,
    "model_unavailable": _unavailable,
}
WORKAROUNDS = (Workaround(r"fattn[\w-]*\.cu", Fix(("flash-attn=off",), "The fault is in a flash attention kernel.")),)
