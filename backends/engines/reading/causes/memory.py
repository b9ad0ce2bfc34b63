"""GPU memory, host memory or a disk ran out."""

from __future__ import annotations

from servedeck.backends.engines.reading.causes.row import Cause, Variant
from servedeck.backends.engines.reading.patterns import any_case
from servedeck.backends.protocol.report import Fix

CONTEXT_EXCEEDS_KV = Cause(
    "context_exceeds_kv",
    "One request of the full context length does not fit the KV cache.",
    engine_patterns={
        "vllm": any_case(
            r"KV cache is needed, which is larger", r"larger than the maximum number of tokens that can be stored"
        ),
        "llamacpp": any_case(r"failed to allocate buffer for kv cache", r"kv_cache_init\(\) failed"),
    },
)

KV_BUDGET_TOO_SMALL = Cause(
    "kv_budget_too_small",
    "The weights left no room for the KV cache.",
    engine_patterns={
        "sglang": any_case(
            r"Not enough memory\. Please try to increase",
            r"leave no GPU memory for the KV cache",
            r"Memory pool size is too small",
            r"state cache is too small",
            r"Not enough GPU memory for hybrid",
            r"max_running_request is zero",
            r"leaves no room for the full KV pool",
        ),
        "vllm": any_case(r"No available memory for the cache blocks", r"exceeds available Mamba cache blocks"),
    },
)

SHM_TOO_SMALL = Cause(
    "shm_too_small",
    "Shared memory (/dev/shm) ran out.",
    patterns=any_case(
        r"/dev/shm.{0,200}(no space|insufficient|MiB required|failed)",
        r"(failed to extend|insufficient space in) /dev/shm",
        r"(creating|attaching to) shared memory segment",
        r"unable to (write|allocate).{0,40}(shared memory|</torch_)",
        r"bus error",
        r"insufficient shared memory",
        r"exit code:? ?-7\b",
        r"SIGBUS",
    ),
    fixes=(
        Fix((), "Enlarge /dev/shm: --shm-size 16g or --ipc host in Docker, a memory emptyDir in Kubernetes."),
        Fix(("env.NCCL_SHM_DISABLE=1",), "Keeps NCCL out of shared memory, at a cost in speed."),
    ),
)

DISK_FULL = Cause(
    "disk_full",
    "A disk is full.",
    patterns=any_case(r"no space left on device", r"disk quota exceeded", r"not enough free disk space"),
    fixes=(Fix((), "Free space, or move the caches with HF_HOME and TMPDIR. `servedeck prune` removes old runs."),),
)

HOST_OOM_KILLED = Cause(
    "host_oom_killed",
    "A process was killed or ran out of host memory. SIGKILL is usually the kernel's OOM killer.",
    patterns=any_case(
        r"(?<!cause is the OS )(?<!SIGKILL by )oom[-_ ]kill",
        r"out of memory: killed",
        r"OOMKilled",
        r"(?<![a-z])MemoryError",
        r"cannot allocate memory",
        r"std::bad_alloc",
        r"DefaultCPUAllocator",
        r"not enough host memory",
        r"node (was )?running low on memory",
        r"task \d+: out of memory",
    ),
    fixes=(Fix((), "Confirm with `dmesg -T | grep -i oom`, then free host memory or raise the memory limit."),),
    variants=(
        Variant(
            any_case(
                r"(?<![a-z])MemoryError",
                r"can(no|')t allocate memory",
                r"std::bad_alloc",
                r"not enough host memory",
            ),
            "A process asked for more host memory than it could have.",
            (Fix((), "Free host memory, or raise the memory limit."),),
        ),
    ),
)

GPU_OCCUPIED = Cause(
    "gpu_occupied",
    "Another process holds GPU memory that this launch needs.",
    patterns=any_case(r"device(\(s\)|s)? (is/are |is |are )?busy or unavailable", r"cudaErrorDevicesUnavailable"),
    engine_patterns={
        "sglang": any_case(r"memory capacity is unbalanced"),
        "vllm": any_case(r"on startup is less than desired GPU memory", r"Error in memory profiling"),
    },
    fixes=(Fix((), "Stop the process that holds the GPU (`servedeck status` names it), or choose other GPUs."),),
    variants=(
        Variant(
            any_case(r"Error in memory profiling"),
            "Another process freed GPU memory while vLLM measured its own.",
            (Fix((), "Launch again once the GPU's other processes have ended or settled."),),
        ),
    ),
)

OOM_WEIGHTS = Cause(
    "oom_weights",
    "Out of GPU memory while loading the weights.",
    engine_patterns={
        "vllm": any_case(r"^Failed to load model - not enough GPU memory"),
        "llamacpp": any_case(r"unable to allocate \S+ buffer"),
    },
)

OOM_GRAPH_CAPTURE = Cause(
    "oom_graph_capture",
    "Out of GPU memory in graph capture.",
)

OOM_RUNTIME = Cause(
    "oom_runtime",
    "Out of GPU memory after the weights had loaded.",
    # These do not say what the memory was for, so the launch's stage can make them another cause.
    patterns=any_case(
        r"out of memory",
        r"OutOfMemoryError",
        r"_STATUS_ALLOC_FAILED",
        r"cudaErrorMemoryAllocation",
        r"CUDA_ERROR_OUT_OF_MEMORY",
        r"Failed to CUDA (host )?c?alloc",
        r"OutOfDeviceMemory",
        r"hipErrorOutOfMemory",
        r"HSA_STATUS_ERROR_OUT_OF_RESOURCES",
    ),
    engine_patterns={
        "sglang": any_case(
            r"(Prefill |Decode |^|: )out of memory\. Try to lower your batch size", r"alloc_req_slots runs out"
        ),
        "vllm": any_case(r"out of memory occurred when warming up"),
        "llamacpp": any_case(r"failed to allocate compute", r"(CUDA|ROCm) error: out of memory"),
    },
    variants=(
        Variant(any_case(r"alloc_req_slots runs out"), "The request slots ran out, not the GPU's memory."),
        Variant(any_case(r"Try to lower your batch size"), "The KV pool ran out, not the GPU's memory."),
    ),
)
