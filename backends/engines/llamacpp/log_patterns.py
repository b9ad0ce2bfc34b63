"""The lines of llama-server's log that show its end, cost speed or explain a setting."""

from __future__ import annotations

from servedeck.backends.engines.reading.error_lines import FailurePatterns
from servedeck.backends.engines.reading.patterns import Patterns, any_case

FAILURE_PATTERNS = FailurePatterns(
    fatal=Patterns(
        r"couldn't bind HTTP",
        r"^error: ",
        r"^error while handling argument",
        r"failed to open GGUF",
        r"invalid magic characters",
        r"^gguf_init\w*: failed to read",
        r"has invalid ggml type",
        r"error loading model",
        r"(quantization|cache) requires flash_attn",
        r"exiting due to",
        r"failed to initialize the context(?!.*normal during memory fitting)",
        r"cudaMalloc failed",
        r"(CUDA|ROCm) error",
        r"GGML_ASSERT",
        r"failed to create context",
        r"llama_\w+: failed to allocate compute",
        r"ErrorOutOfDeviceMemory",
        r": error: failed to load model",
        r"failed to allocate buffer for kv cache",
        r"clip_init: failed",
        r"Failed to load CLIP",
        r"load_model: failed to ",
    ),
    consequence=Patterns(r"exiting due to", r"(?<!clip_init: )failed to (load model|create context)"),
)

HINTS = {
    "NO GPU IS IN USE: this build found none and serves from the CPU.": any_case(r"no usable GPU found"),
    "The shared KV pool filled up, which ends every running request; raise ctx-size.": any_case(
        r"Context size has been exceeded"
    ),
}

NOTES = Patterns(
    r"rounding down",
    r"- capping",
    r"is set to auto",
    r"context size reduced",
    r"was auto, set to",
    r"Flash Attention (enabled|not supported)",
)
