"""The flags do not fit the engine, the model or each other."""

from __future__ import annotations

from servedeck.backends.engines.reading.causes.row import Cause, Variant
from servedeck.backends.engines.reading.error_lines import USAGE_ERROR
from servedeck.backends.engines.reading.patterns import any_case
from servedeck.backends.protocol.report import Fix

_FEATURE = r"(speculative decoding|pipeline parallel|dp.attention|chunked.prefill|prefix.caching|kv.cache|\bLoRA\b)"
_REFUSED = r"(not (yet |currently )?(support|compatible)|incompatible|cannot be (used|enabled))"

CONTEXT_EXCEEDS_MODEL = Cause(
    "context_exceeds_model",
    "The context length is more than the model allows.",
    engine_patterns={
        "sglang": any_case(r"context_length \(\d+\) is greater than the derived"),
        "vllm": any_case(r"max_model_len \(\d+\) is greater than the derived"),
    },
)

PARALLELISM_MISMATCH = Cause(
    "parallelism_mismatch",
    "The parallel sizes do not fit this model or these GPUs.",
    patterns=any_case(
        r"(heads|experts|tp_size|size)\S* .{0,60}(not|must be) divisible by (?!page)",
        r"\d+ is not divisible by",
        r"assert .{0,80}% ?\S*(tp_size|tp_world|world_size|ep_size|dp_size|nnodes)",
        r"assert .{0,40}tp_size ?%",
        r"invalid device ordinal",
        r"duplicate GPU detected",
        r"number of (required|available) GPUs",
        r"not aligned with the quantized weight shape",
        r"rank .{0,30}out of bounds",
        r"divisible by .{0,30}(tensor.parallel|tp.size)",
        r"world.size .{0,60}(gpu count|available GPUs)",
        r"parallel.size \d+ is (greater|larger) than",
        r"world.size .{0,20}not equal to tensor",
    ),
    engine_patterns={"sglang": any_case(r"tp_size must be divisible")},
    variants=(
        Variant(
            any_case(r"invalid device ordinal"),
            "The server asked for a GPU that is not visible to it.",
            (Fix((), "Lower the parallel sizes, or make more GPUs visible. Visible GPUs are numbered from 0."),),
        ),
    ),
)

BAD_FLAG = Cause(
    "bad_flag",
    "The engine refused a flag or its value.",
    engine_patterns={
        "sglang": any_case(
            rf"^{USAGE_ERROR}",
            r"must be divisible by page_size",
            r"Quantization method specified in the model config",
            r"requires at least one encoder",
            r"Invalid attention backend",
            r"assert self\.speculative_\w+ is None",
            r"^(Value|Assertion)Error: .{0,200}(?<![\w-])--[a-z]+-[a-z-]+ "
            r"(is|must|requires|cannot|only|and|should)\b",
        ),
        "vllm": any_case(
            rf"^{USAGE_ERROR}",
            r"Quantization method specified in the model config",
            r"is not valid for this configuration",
            r"No valid attention backend",
            r"max_num_batched_tokens \(\d+\) (is smaller|must be)",
            r"Input should be",
            r"\n +Unexpected keyword argument",
            r"GPU memory utilization must be",
            r"Value error, `\w+` (is only|is not|must|cannot|can only|requires)\b",
            r"VLLM_\w+=\S+ is (not|no longer) supported",
            r"(must be <=|is larger than) max_num_batched_tokens",
        ),
        "llamacpp": any_case(
            r"error: invalid argument",
            r"error while handling argument",
            r"requires flash[_ ]att",
            r"create MTP context",
        ),
    },
    weak_patterns=any_case(
        rf"{_FEATURE}.{{0,60}}{_REFUSED}",
        rf"({_REFUSED}|only supports).{{0,60}}{_FEATURE}",
        r"is not supported for quantization method",
        r"does not support b?float\d+",
        r"invalid (tool call|reasoning) parser",
        r"Error: --[a-z-]+ requires --",
        r"supplied chat template",
        r"Too large swap space",
        r"validation errors? for (Cache|Scheduler|Speculative|Parallel|Compilation|LoRA|KVTransfer)Config",
        r"validation errors? for VllmConfig\n +(Value error|Assertion failed)",
        r"requires num_speculative_tokens",
    ),
    fixes=(Fix((), "`servedeck check` compares every flag with the installed engine's."),),
)
