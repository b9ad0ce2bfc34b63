"""The causes of a failure, one row for each. Where several rows match a text, the first wins."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from servedeck.backends.engines.reading.error_lines import USAGE_ERROR
from servedeck.backends.engines.reading.patterns import NOTHING, Patterns
from servedeck.backends.protocol.report import Fix
from servedeck.backends.protocol.states import CauseId

EngineName = Literal["sglang", "vllm", "llamacpp", "other"]


@dataclass(frozen=True)
class Cause:
    """One reason for which a server fails, with the errors that show it and what to do about it."""

    id: CauseId
    summary: str
    patterns: Patterns = NOTHING
    """Errors of Python, CUDA, the system and libraries that engines share."""
    engine_patterns: dict[EngineName, Patterns] = field(default_factory=dict)
    """One engine's own errors. They are tried before any row's `patterns`."""
    weak_patterns: Patterns = NOTHING
    """Wordings that other causes' errors contain too. They are tried last."""
    fixes: tuple[Fix, ...] = ()
    """Those that hold for every engine. Its advisor adds the ones that take its flags or arithmetic."""


def _any_case(*alternatives: str) -> Patterns:
    return Patterns(*alternatives, ignore_case=True)


_FEATURE = r"(speculative decoding|pipeline parallel|dp.attention|chunked.prefill|prefix.caching|kv.cache|\bLoRA\b)"
_REFUSED = r"(not (yet |currently )?(support|compatible)|incompatible|cannot be (used|enabled))"

_ROWS = (
    Cause(
        "context_exceeds_kv",
        "One request of the full context length does not fit the KV cache.",
        engine_patterns={
            "vllm": _any_case(
                r"KV cache is needed, which is larger", r"larger than the maximum number of tokens that can be stored"
            ),
            "llamacpp": _any_case(r"failed to allocate buffer for kv cache", r"kv_cache_init\(\) failed"),
        },
    ),
    Cause(
        "kv_budget_too_small",
        "The weights left no room for the KV cache.",
        engine_patterns={
            "sglang": _any_case(
                r"Not enough memory\. Please try to increase",
                r"leave no GPU memory for the KV cache",
                r"Memory pool size is too small",
                r"state cache is too small",
                r"Not enough GPU memory for hybrid",
                r"max_running_request is zero",
            ),
            "vllm": _any_case(r"No available memory for the cache blocks", r"exceeds available Mamba cache blocks"),
        },
    ),
    Cause(
        "context_exceeds_model",
        "The context length is more than the model allows.",
        engine_patterns={
            "sglang": _any_case(r"context_length \(\d+\) is greater than the derived"),
            "vllm": _any_case(r"max_model_len \(\d+\) is greater than the derived"),
        },
    ),
    Cause(
        "shm_too_small",
        "Shared memory (/dev/shm) ran out.",
        patterns=_any_case(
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
    ),
    Cause(
        "disk_full",
        "A disk is full.",
        patterns=_any_case(r"no space left on device", r"disk quota exceeded", r"not enough free disk space"),
        fixes=(Fix((), "Free space, or move the caches with HF_HOME and TMPDIR. `servedeck prune` removes old runs."),),
    ),
    Cause(
        "port_in_use",
        "A port that the server needs is taken.",
        patterns=_any_case(
            r"address already in use",
            r"EADDRINUSE",
            r"Errno 98\b",
            r"port is already in use",
        ),
        engine_patterns={
            "sglang": _any_case(r"is not available in \d+ seconds"),
            "llamacpp": _any_case(r"couldn't bind HTTP server socket"),
        },
        fixes=(Fix((), "Stop whatever holds the port; `servedeck check` names it."),),
    ),
    Cause(
        "gpu_arch_unsupported",
        "A kernel was not built for this kind of GPU.",
        patterns=_any_case(
            r"no kernel image is available",
            r"NoKernelImage",
            r"only supports? (GPUs with )?sm_?\d+",
            r"requires? (at least )?(an? )?(GPUs? with )?(sm_?\d+|compute capability|hopper|blackwell|ampere)",
            r"compute capability of at least",
            r"unsupported (gpu |cuda )?arch(itecture)?\b(?!s)",
            r"unsupported compute capability",
            r"not supported (for|on) (the current|this) (GPU|architecture)",
            r"is not defined for option 'gpu-name'",
            r"not compatible with the current PyTorch",
            r"only support(s|ed) .{0,40}(sm_?\d+|hopper|blackwell|ampere)",
            r"only supported on devices with compute capability",
            r"compute capability .{0,30}not supported",
            r"type fp8e4nv not supported",
            r"out of resource: shared memory",
            r"No compiled \w+ for .{0,30}capability",
            r"for current compute capability",
            r"requires SM ?[>=]",
            r"Expected is_sm\d",
            r"only supported in FlashAttention ?[34]",
            r"only SM ?\d.{0,40} supported",
        ),
        fixes=(Fix((), "Install a build for this GPU. Any advice about memory in the log does not apply."),),
    ),
    Cause(
        "host_oom_killed",
        "A process was killed or ran out of host memory. SIGKILL is usually the kernel's OOM killer.",
        patterns=_any_case(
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
    ),
    Cause(
        "gpu_occupied",
        "Another process holds GPU memory that this launch needs.",
        patterns=_any_case(r"device(\(s\)|s)? (is/are |is |are )?busy or unavailable", r"cudaErrorDevicesUnavailable"),
        engine_patterns={
            "sglang": _any_case(r"memory capacity is unbalanced"),
            "vllm": _any_case(r"on startup is less than desired GPU memory", r"Error in memory profiling"),
        },
        fixes=(Fix((), "Stop the process that holds the GPU (`servedeck status` names it), or choose other GPUs."),),
    ),
    Cause(
        "oom_weights",
        "Out of GPU memory while loading the weights.",
        engine_patterns={
            "vllm": _any_case(r"^Failed to load model - not enough GPU memory"),
            "llamacpp": _any_case(r"unable to allocate \S+ buffer"),
        },
    ),
    Cause(
        "oom_graph_capture",
        "Out of GPU memory in graph capture.",
    ),
    Cause(
        "oom_runtime",
        "Out of GPU memory after the weights had loaded.",
        # These do not say what the memory was for, so the launch's stage can make them another cause.
        patterns=_any_case(
            r"out of memory",
            r"OutOfMemoryError",
            r"_STATUS_ALLOC_FAILED",
            r"cudaErrorMemoryAllocation",
            r"CUDA_ERROR_OUT_OF_MEMORY",
            r"Failed to CUDA (host )?c?alloc",
            r"OutOfDeviceMemory",
        ),
        engine_patterns={
            "sglang": _any_case(r"(Prefill |Decode |^|: )out of memory\. Try to lower your batch size"),
            "vllm": _any_case(r"out of memory occurred when warming up"),
            "llamacpp": _any_case(r"failed to allocate compute", r"CUDA error: out of memory"),
        },
    ),
    Cause(
        "parallelism_mismatch",
        "The parallel sizes do not fit this model or these GPUs.",
        patterns=_any_case(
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
        engine_patterns={"sglang": _any_case(r"tp_size must be divisible")},
    ),
    Cause(
        "cuda_fault",
        "A CUDA kernel faulted.",
        patterns=_any_case(
            r"illegal memory access",
            r"device-side assert(?!ions)",
            r"illegal instruction was",
            r"misaligned address",
            r"unspecified launch failure",
            r"uncorrectable (ECC|NVLink)",
            r"cudaErrorIllegal",
            r"CUBLAS_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)",
            r"block: \[\d+,\d+,\d+\], thread:.{0,200}Assertion",
        ),
        weak_patterns=_any_case(
            r"CUDA error",
            r"CUDA_ERROR_",
            r"cudaError[A-Z]",
            r"AcceleratorError",
            r"CUBLAS_STATUS",
            r"CUDNN_STATUS",
            r"Triton Error \[CUDA\]",
        ),
        fixes=(
            Fix(
                ("env.CUDA_LAUNCH_BLOCKING=1",), "For one run: names the kernel that faults, at a large cost in speed."
            ),
            Fix((), "Look for an Xid in `dmesg`: 48, 63, 64, 79, 94 and 95 point to the hardware."),
        ),
    ),
    Cause(
        "bad_flag",
        "The engine refused a flag or its value.",
        engine_patterns={
            "sglang": _any_case(
                rf"^{USAGE_ERROR}",
                r"must be divisible by page_size",
                r"Quantization method specified in the model config",
                r"requires at least one encoder",
                r"Invalid attention backend",
                r"assert self\.speculative_\w+ is None",
                r"^(Value|Assertion)Error: .{0,200}(?<![\w-])--[a-z]+-[a-z-]+ "
                r"(is|must|requires|cannot|only|and|should)\b",
            ),
            "vllm": _any_case(
                rf"^{USAGE_ERROR}",
                r"Quantization method specified in the model config",
                r"is not valid for this configuration",
                r"No valid attention backend",
                r"max_num_batched_tokens \(\d+\) (is smaller|must be)",
                r"Input should be",
                r"\n +Unexpected keyword argument",
                r"GPU memory utilization must be",
                r"Value error, `\w+` (is only|is not|must|cannot|can only|requires)\b",
                r"VLLM_\w+=\S+ is not supported",
            ),
            "llamacpp": _any_case(
                r"error: invalid argument",
                r"error while handling argument",
                r"requires flash_attn",
                r"create MTP context",
            ),
        },
        weak_patterns=_any_case(
            rf"{_FEATURE}.{{0,60}}{_REFUSED}",
            rf"({_REFUSED}|only supports).{{0,60}}{_FEATURE}",
            r"is not supported for quantization method",
            r"does not support b?float\d+",
            r"invalid (tool call|reasoning) parser",
            r"Error: --[a-z-]+ requires --",
            r"supplied chat template",
            r"Too large swap space",
            r"validation errors? for (Cache|Scheduler|Speculative|Parallel|Compilation|LoRA|KVTransfer)Config",
            r"validation errors? for VllmConfig\n +Value error",
            r"requires num_speculative_tokens",
        ),
        fixes=(Fix((), "`servedeck check` compares every flag with the installed engine's."),),
    ),
    Cause(
        "model_unsupported",
        "This engine cannot run the model as it is set up.",
        patterns=_any_case(
            r"architectures? .{0,200}not supported for now",
            r"does not recognize this architecture",
            r"\b(pass|set|setting|use|using|add|requires?) .{0,80}trust[_-]remote[_-]code",
            r"contains custom code",
            r"weights were not initiali",
            r"No compressed-tensors compatible",
            r"Cannot find model module",
            r"has no (SGLang|vLLM) implementation and",
            r"unknown quantization",
            r"unsupported model (type|architecture)",
            r"Unrecognized (model in|(configuration|processing) class)",
            r"no module or parameter named",
            r"Unknown RoPE scaling type",
            r"No model architectures are specified",
            r"unsupported architectures",
            r"\barchitecture (?!sm|compute|gfx)\S+ (is )?not supported",
            r"Transformers implementation .{0,80}not compatible with",
            r"Unexpected weight: ",
            r"Tokenizer class \S+ does not exist",
            r"KeyError: '[\w.]+\.(weight|bias|\w*scale\w*|qweight)[\w.]{0,60}'",
        ),
        engine_patterns={
            "llamacpp": _any_case(
                r"unknown (model architecture|pre-tokenizer)",
                r"wrong number of tensors",
                r"missing tensor",
                r"key not found in model",
                r"has wrong shape",
                r"has invalid ggml type",
                r"unknown projector type",
            )
        },
        weak_patterns=_any_case(r"failed to load (CLIP|multimodal) model"),
        fixes=(Fix((), "Upgrade the engine and transformers: the model is probably newer than they are."),),
    ),
    Cause(
        "model_unavailable",
        "The model's files could not be found, fetched or read.",
        patterns=_any_case(
            r"gated ?repo",
            r"Re(pository|vision)NotFound",
            r"Repository Not Found",
            r"HFValidationError",
            r"Repo id must",
            r"LocalEntryNotFound",
            r"not a local folder",
            r"Can't load (the )?(config|tokenizer|model)",
            r"cannot find any model weights",
            r"does not appear to have a file named",
            r"couldn't connect to .{0,20}http",
            r"OfflineModeIsEnabled",
            r"SafetensorError",
            r"Invalid repository ID",
            r"Incorrect path_or_model_id",
            r"(40[134]) Client Error",
            r"HTTPSConnectionPool\(host='(hugg|hf)",
            r"No such file or directory.{0,300}(\.safetensors|config\.json|\.gguf|tokenizer)",
            r"deserializing header",
            r"No supported config format",
            r"is not a valid JSON file",
            r"PytorchStreamReader failed",
            r"HfHubHTTPError",
            r"CAS service error",
            r"error occurred while downloading",
            r"Connection.{0,300}\(Request ID: ",
        ),
        engine_patterns={
            "llamacpp": _any_case(
                r"failed to open GGUF",
                r"invalid magic",
                r"not within the file bounds",
                r"failed to download",
                r"--model is required",
                r"llama_model_loader: failed to load model",
                r"error loading model: failed to open",
                r"error from HF API",
            )
        },
        fixes=(Fix((), "Check the path and its mount; for a hub model the name, the licence and HF_TOKEN."),),
    ),
    Cause(
        "broken_install",
        "The install is incomplete, or does not match the driver.",
        patterns=_any_case(
            r"ImportError",
            r"ModuleNotFoundError",
            r"No module named",
            r"undefined symbol",
            r"cannot open shared object",
            r"GLIBC(XX)?_[\d.]+",
            r"less than the minimum required version",
            r"driver version is insufficient",
            r"driver on your system is too old",
            r"no NVIDIA driver",
            r"No accelerator",
            r"No CUDA GPUs are available",
            r"Failed to infer device type",
            r"Error 80[234]",
            r"CuDNN Compatibility Issue",
            r"Ninja (build failed|is required)",
            r"(Could not|Cannot) find .{0,20}nvcc",
            r"nvcc.{0,20}not found",
            r"Python\.h",
            r"CUDA_HOME",
            r"Failed to find C compiler",
            r"operator \S+ does not exist",
            r"_OpNamespace",
            r"not compiled with CUDA",
            r"PackageNotFound",
            r"No such file or directory: '\S*(ninja|nvcc|gcc)'",
            r"unsupported toolchain",
            r"failed to be inspected",
            r"requires (triton|flash.?infer|flash.attn|the \S+ package)",
            r"\S+ is not installed",
            r"please (pip )?install ",
            r"numpy\.dtype size changed",
            r"command not found",
            r"Command '\['\S*(gcc|nvcc|ninja)",
            r"Driver/library version mismatch",
            r"ninja exited with status",
            r"ninja: build stopped",
            r"ld: cannot find -l",
            r"Error building extension",
            r"fatal error: \S+\.(h|cuh|hpp): No such file",
            r"Could not run '\w+::\w+' with arguments from",
            r"is already used by a Transformers",
            r"module '(torch|triton|transformers|flashinfer|sgl_kernel|deep_gemm|numpy)[\w.]*' has no attribute",
            r"Tokenizer\w* has no attribute",
            r"(nvcc|nvrtc) compilation failed",
            r"compiled with different CUDA",
            r"version \(\S+\) does not match \S+ version",
            r"NVMLError_(LibraryNotFound|DriverNotLoaded|LibRmVersion)",
            r"system not yet initialized",
            r"CUDA driver initialization failed",
            r"incorrectly set up environment",
        ),
        engine_patterns={"vllm": _any_case(r"model_executor\.models\.registry'\]' returned non-zero")},
        fixes=(Fix((), "Repair what the quoted line names, in the environment that the server runs in."),),
    ),
    Cause(
        "kv_transfer_failure",
        "KV transfers between prefill and decode keep failing, although the server answers.",
        patterns=_any_case(r"nixl\w*Error", r"NIXL_ERR"),
        engine_patterns={
            "sglang": _any_case(
                r"KVTransferError", r"(Page size|KV cache dtype|KV layout) mismatch", r"Transfer Engine init"
            ),
            "vllm": _any_case(r"handshake failed"),
        },
        fixes=(
            Fix(
                (),
                "Compare both sides with `servedeck diff`, and check the bootstrap port and RDMA devices between them.",
            ),
        ),
    ),
    Cause(
        "rendezvous_timeout",
        "The ranks did not find each other.",
        patterns=_any_case(
            r"DistStoreError",
            r"DistNetworkError",
            r"client socket has (timed out|failed to connect)",
            r"clients joined",
            r"wait timeout after",
            r"store.based barrier",
            r"Socket Timeout",
            r"connectFullMesh",
            r"Unable to find address for",
            r"RendezvousTimeout",
            r"provide a placement group",
            r"gloo.{0,200}(Connection refused|No route to host|Network is unreachable|Connect timeout)",
            r"should have a unique IP",
            r"any running Ray instance",
            r"waitForInput: .{0,200}timed out",
        ),
        engine_patterns={
            "vllm": _any_case(r"Timed out waiting for engine", r"Did not receive response from front-end")
        },
        fixes=(
            Fix((), "Check that every node was started, and that each can reach the first node's address and port."),
            Fix((), "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that joins the nodes."),
        ),
    ),
    Cause(
        "nccl_failure",
        "The GPUs could not communicate through NCCL.",
        patterns=_any_case(
            r"NCCL error",
            r"nccl(System|UnhandledCuda|Internal|Remote|InvalidUsage)",
            r"DistBackendError",
            r"NCCL WARN",
            r"collective operation timeout",
            r"NCCL communicator was aborted",
            r"NCCL operations have failed",
        ),
        fixes=(
            Fix(("env.NCCL_DEBUG=INFO",), "Makes NCCL name the link or interface that fails."),
            Fix(("env.NCCL_P2P_DISABLE=1",), "Rules out broken PCIe P2P. `servedeck probe` tests it without a launch."),
        ),
    ),
    Cause(
        "watchdog_timeout",
        "A step hung, and the watchdog ended the server.",
        engine_patterns={
            "sglang": _any_case(r"watchdog timeout \(self"),
            "vllm": _any_case(
                r"RPC call to \w+ timed out",
                r"Engine iteration timed out",
                r"No heartbeat received",
                r"RayChannelTimeoutError",
            ),
        },
        fixes=(Fix((), "Look for an Xid in `dmesg`, and test the links with `servedeck probe`."),),
    ),
    Cause(
        "warmup_unreachable",
        "The server could not send its warm-up request to itself.",
        engine_patterns={
            "sglang": _any_case(
                r"warmup error",
                r"res=<Response \[\d+\]>",
                r"ProxyError",
                r"url: /((get_)?model_info|generate|encode)\b",
            )
        },
        fixes=(
            Fix(
                ("env.no_proxy=localhost,127.0.0.1,0.0.0.0", "env.NO_PROXY=localhost,127.0.0.1,0.0.0.0"),
                "Keeps the server's request to itself away from an HTTP proxy.",
            ),
        ),
    ),
    Cause(
        "unknown",
        "The server failed for a reason that no rule knows.",
    ),
)
CAUSES: dict[CauseId, Cause] = {cause.id: cause for cause in _ROWS}
