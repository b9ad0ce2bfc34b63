"""Diagnosis rules that hold for every engine built on Python and CUDA. The first row that matches wins."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Final, Generic, Literal, TypeVar, Union

from servedeck.backends.protocol.report import Stage
from servedeck.backends.protocol.states import CauseId

Name = TypeVar("Name", bound=str)
Finding = Union[CauseId, Literal["oom"]]
OOM: Final = "oom"
"""Not a cause yet: the stage in which memory ran out decides."""

USAGE_ERROR = r"(?:\S+\.py|sglang|vllm|\S*python[\d.]* -m \S+)(?: serve)?: error: "


class Rules(Generic[Name]):
    """Named patterns. Compiling them all would delay the first screen, so that waits for their first use."""

    def __init__(self, *rows: tuple[Name, str]) -> None:
        self._rows = rows

    @cached_property
    def _compiled(self) -> list[tuple[Name, re.Pattern[str]]]:
        return [(name, re.compile(pattern, re.IGNORECASE)) for name, pattern in self._rows]

    def __iter__(self) -> Iterator[tuple[Name, re.Pattern[str]]]:
        return iter(self._compiled)


KERNEL_FAULT = re.compile(
    r"illegal memory access|device-side assert(?!ions)|illegal instruction was|misaligned address"
    r"|unspecified launch failure|uncorrectable (ECC|NVLink)|cudaErrorIllegal"
    r"|CUBLAS_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)"
    r"|fallen off the bus|block: \[\d+,\d+,\d+\], thread:.{0,200}Assertion",
    re.IGNORECASE,
)
_FEATURE = r"(speculative decoding|pipeline parallel|dp.attention|chunked.prefill|prefix.caching|kv.cache|\bLoRA\b)"
_REFUSED = r"(not (yet |currently )?(support|compatible)|incompatible|cannot be (used|enabled))"

COMMON: Rules[Finding] = Rules(
    (
        "shm_too_small",
        r"/dev/shm.{0,200}(no space|insufficient|MiB required|failed)|(failed to extend|insufficient space in) /dev/shm"
        r"|(creating|attaching to) shared memory segment|unable to (write|allocate).{0,40}(shared memory|</torch_)"
        r"|bus error|insufficient shared memory|exit code:? ?-7\b|SIGBUS",
    ),
    ("disk_full", r"no space left on device|disk quota exceeded|not enough free disk space"),
    ("port_in_use", r"address already in use|EADDRINUSE|Errno 98\b|port is already in use"),
    (
        "gpu_arch_unsupported",
        r"no kernel image is available|NoKernelImage|only supports? (GPUs with )?sm_?\d+|minimum capability"
        r"|requires? (at least )?(an? )?(GPUs? with )?(sm_?\d+|compute capability|hopper|blackwell|ampere)"
        r"|compute capability of at least|unsupported (gpu |cuda )?arch(itecture)?\b(?!s)"
        r"|unsupported compute capability"
        r"|not supported (for|on) (the current|this) (GPU|architecture)|is not defined for option 'gpu-name'"
        r"|not compatible with the current PyTorch|only support(s|ed) .{0,40}(sm_?\d+|hopper|blackwell|ampere)"
        r"|only supported on devices with compute capability|compute capability .{0,30}not supported"
        r"|type fp8e4nv not supported|out of resource: shared memory|No compiled \w+ for .{0,30}capability"
        r"|for current compute capability|requires SM ?[>=]|Min capability|Expected is_sm\d"
        r"|only supported in FlashAttention ?[34]|only SM ?\d.{0,40} supported",
    ),
    (
        "host_oom_killed",
        r"(?<!cause is the OS )(?<!SIGKILL by )oom[-_ ]kill|out of memory: killed|OOMKilled|(?<![a-z])MemoryError"
        r"|cannot allocate memory|std::bad_alloc"
        r"|DefaultCPUAllocator|not enough host memory|node (was )?running low on memory|task \d+: out of memory",
    ),
    ("gpu_occupied", r"device(\(s\)|s)? (is/are |is |are )?busy or unavailable|cudaErrorDevicesUnavailable"),
    (
        OOM,
        r"out of memory|OutOfMemoryError|_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
        r"|Failed to CUDA (host )?c?alloc|OutOfDeviceMemory",
    ),
    (
        "parallelism_mismatch",
        r"(heads|experts|tp_size|size)\S* .{0,60}(not|must be) divisible by (?!page)|\d+ is not divisible by"
        r"|assert .{0,80}% ?\S*(tp_size|tp_world|world_size|ep_size|dp_size|nnodes)|assert .{0,40}tp_size ?%"
        r"|invalid device ordinal|duplicate GPU detected|number of (required|available) GPUs"
        r"|not aligned with the quantized weight shape|too large tensor parallel size|rank .{0,30}out of bounds"
        r"|divisible by .{0,30}(tensor.parallel|tp.size)|world.size .{0,60}(gpu count|available GPUs)"
        r"|parallel.size \d+ is (greater|larger) than|world.size .{0,20}not equal to tensor",
    ),
    ("cuda_fault", KERNEL_FAULT.pattern),
    (
        "model_unsupported",
        r"architectures? .{0,200}not supported for now|does not recognize this architecture"
        r"|\b(pass|set|setting|use|using|add|requires?) .{0,80}trust[_-]remote[_-]code|contains custom code"
        r"|weights were not initiali|No compressed-tensors compatible|Cannot find model module"
        r"|has no (SGLang|vLLM) implementation and|unknown quantization|unsupported model (type|architecture)"
        r"|Unrecognized (model in|(configuration|processing) class)|no module or parameter named"
        r"|Unknown RoPE scaling type|No model architectures are specified"
        r"|unsupported architectures|\barchitecture (?!sm|compute|gfx)\S+ (is )?not supported"
        r"|Transformers implementation .{0,80}not compatible with|Unexpected weight: "
        r"|Tokenizer class \S+ does not exist|KeyError: '[\w.]+\.(weight|bias|\w*scale\w*|qweight)[\w.]{0,60}'",
    ),
    (
        "model_unavailable",
        r"gated ?repo|Re(pository|vision)NotFound|Repository Not Found"
        r"|HFValidationError|Repo id must|LocalEntryNotFound"
        r"|not a local folder|Can't load (the )?(config|tokenizer|model)|cannot find any model weights"
        r"|does not appear to have a file named|couldn't connect to .{0,20}http|OfflineModeIsEnabled|SafetensorError"
        r"|Invalid repository ID|Incorrect path_or_model_id|(40[134]) Client Error|HTTPSConnectionPool\(host='(hugg|hf)"
        r"|No such file or directory.{0,300}(\.safetensors|config\.json|\.gguf|tokenizer)|deserializing header"
        r"|No supported config format|is not a valid JSON file|PytorchStreamReader failed|HfHubHTTPError"
        r"|CAS service error|error occurred while downloading|Connection.{0,300}\(Request ID: ",
    ),
    (
        "broken_install",
        r"ImportError|ModuleNotFoundError|No module named|undefined symbol|cannot open shared object|GLIBC(XX)?_[\d.]+"
        r"|less than the minimum required version|driver version is insufficient|driver on your system is too old"
        r"|no NVIDIA driver|No accelerator|No CUDA GPUs are available|Failed to infer device type|Error 80[234]"
        r"|CuDNN Compatibility Issue|Ninja (build failed|is required)"
        r"|(Could not|Cannot) find .{0,20}nvcc|nvcc.{0,20}not found|Python\.h|CUDA_HOME"
        r"|Failed to find C compiler|operator \S+ does not exist|_OpNamespace|not compiled with CUDA|PackageNotFound"
        r"|No such file or directory: '\S*(ninja|nvcc|gcc)'|unsupported toolchain|failed to be inspected"
        r"|requires (triton|flash.?infer|flash.attn|the \S+ package)|\S+ is not installed|please (pip )?install "
        r"|numpy\.dtype size changed|command not found|Command '\['\S*(gcc|nvcc|ninja)|Driver/library version mismatch"
        r"|ninja exited with status|ninja: build stopped|ld: cannot find -l"
        r"|Error building extension|fatal error: \S+\.(h|cuh|hpp): No such file"
        r"|Could not run '\w+::\w+' with arguments from|is already used by a Transformers"
        r"|module '(torch|triton|transformers|flashinfer|sgl_kernel|deep_gemm|numpy)[\w.]*' has no attribute"
        r"|Tokenizer\w* has no attribute|(nvcc|nvrtc) compilation failed|compiled with different CUDA"
        r"|version \(\S+\) does not match \S+ version|NVMLError_(LibraryNotFound|DriverNotLoaded|LibRmVersion)"
        r"|system not yet initialized|CUDA driver initialization failed|incorrectly set up environment",
    ),
    ("kv_transfer_failure", r"nixl\w*Error|NIXL_ERR"),
    (
        "rendezvous_timeout",
        r"DistStoreError|DistNetworkError|client socket has (timed out"
        r"|failed to connect)|clients joined|wait timeout after"
        r"|store.based barrier|Socket Timeout|connectFullMesh|Unable to find address for|RendezvousTimeout"
        r"|creating a placement group|provide a placement group|Timed out after \d+ seconds waiting for clients"
        r"|gloo.{0,200}(Connection refused|No route to host|Network is unreachable|Connect timeout)"
        r"|should have a unique IP|any running Ray instance|waitForInput: .{0,200}timed out",
    ),
    (
        "nccl_failure",
        r"NCCL error|nccl(System|UnhandledCuda|Internal|Remote|InvalidUsage)|DistBackendError|NCCL WARN"
        r"|collective operation timeout|NCCL communicator was aborted|NCCL operations have failed",
    ),
    (
        "cuda_fault",
        r"CUDA error|CUDA_ERROR_|cudaError[A-Z]|AcceleratorError|CUBLAS_STATUS|CUDNN_STATUS|Triton Error \[CUDA\]",
    ),
    (
        "bad_flag",
        rf"{_FEATURE}.{{0,60}}{_REFUSED}|({_REFUSED}|only supports).{{0,60}}{_FEATURE}"
        r"|is not supported for quantization method|does not support b?float\d+|invalid (tool call|reasoning) parser"
        r"|Error: --[a-z-]+ requires --|supplied chat template|Too large swap space"
        r"|validation errors? for (Cache|Scheduler|Speculative|Parallel|Compilation|LoRA|KVTransfer)Config"
        r"|validation errors? for VllmConfig\n +Value error|requires num_speculative_tokens",
    ),
)
ARGUMENT_CHECK = re.compile(
    r'/(server_args|arg_utils|cli_args)\.py", line \d+, in .*\n(Assertion|Value|NotImplemented)Error'
)
"""An error's innermost frame and the error: the engine's own check of its flags refused them, in whatever words."""
STAGE_FRAMES: dict[Stage, re.Pattern[str]] = {
    "arguments": re.compile(r", in (prepare_server_args|make_arg_parser)\s*$|/server_args\.py\", .*, in resolve"),
    "graph_capture": re.compile(r"cuda_?graph\w*\.py|/cuda/graphs\.py|, in (capture_model|init_\w+_graphs)\s*$"),
    "loaded": re.compile(r", in (determine_available_memory|profile_run)\s*$"),
    "weights": re.compile(r", in (load_model|load_weights|create_weights|_?initialize_model)\s*$"),
}
"""Frames that show a launch's stage where the lines for it are missing, as at a log level of warning."""
SURVIVED = re.compile(r"^Exception ignored |^--- Logging error|_report_usage_worker")
"""Lines that announce a traceback which ends nothing."""

CONSEQUENCE = re.compile(
    r"^EOFError|BrokenPipeError|CancelledError|^SystemExit|Event loop is closed"
    r"|Connection (reset|closed) by peer(?!.{0,20}Request ID)"  # with that id, the peer is the model hub
    r"|remote process exited|Failed to recv, got 0 bytes|ZMQError: (Socket operation|Context was)|NoSuchProcess"
    r"|sigquit|py-?spy|^Killed|\d+ Killed|exited with code|srun: error|slurmstepd: error: \*|Main process exited",
    re.IGNORECASE,
)
FATAL = re.compile(
    r"^(\S.{0,200}: +(line \d+: +)?\d+ +|\[\d+\][+-]? +)?(Killed|Segmentation fault"
    r"|Aborted|Bus error|Illegal instruction)"
    r"( +\(core dumped\).*|  .*| python.*)?$"
    r"|^!+ Segfault encountered"
    r"|^Fatal Python error|^terminate called|^\S+ exited with code [1-9]|^srun: error: .*task|Detected \d+ oom.kill"
    r"|Out of memory: Killed process|OOMKilled|killed by the OOM killer|Main process exited, code=\w+, status=(?!0|15/)"
    r"|^\S*python[\d.]*: (No module named|Error while finding module)"
    r"|error while loading shared libr|Some NCCL operations have failed or timed out"
    rf"|^{USAGE_ERROR}|Watchdog caught collective operation timeout|error while attempting to bind"
)
"""Lines that prove the end of a server, whatever else it prints."""
CLUE = re.compile(
    r"NCCL WARN|block: \[\d+,\d+,\d+\], thread:|not compatible with the current PyTorch|Not enough free disk space"
    r"|^\s*what\(\):|^Exit code: |^CUDA error|watchdog thread terminated with|failed with exitcode="
    r"|^Failed to load model - not enough GPU memory|waitForInput: .{0,200}timed out"
    r"|^Error while (creating|attaching to) shared memory segment"
)
"""Lines that prove nothing, but explain a failure that follows."""
STOPPED = re.compile(
    r"^KeyboardInterrupt|^Terminated$|^\S+ exited with code (0|143)\b|STEP .* CANCELLED AT|JOB .* CANCELLED AT"
    r"|\.service: Deactivated successfully|Finished server process"
)
TEARDOWN = re.compile(r"(?i)killing .{0,20}process|kill_process_tree|died, exit code|shut(ting )?down|terminating")
"""Ordinary log lines that do not show that the server went on."""
ECHO = re.compile(r"Received request |(Receive|Finish): obj=|Req\(rid=|self\.cur_batch\.|Dumping input data")
"""Lines that quote a request, which can say anything."""
CRASHED = re.compile(r"Segmentation fault|Segfault|^Fatal Python error|^terminate called|Illegal instruction")
KILLED = re.compile(
    r"(?:exit ?code:? ?|terminated with |died with <Signals\.|Failed core proc.{0,200}: )(-9\b|SIGKILL)"
    r"|failed with exitcode=9\b|Worker proc \S+ died unexpectedly,",
    re.IGNORECASE,
)
"""A process was killed from outside, provided that it left no error of its own.

Status 137 and a shell's "Killed" do not show that: an engine can end itself with SIGKILL.
"""

SUMMARIES: dict[CauseId, str] = {
    "kv_budget_too_small": "The weights left no room for the KV cache.",
    "oom_weights": "Out of GPU memory while loading the weights.",
    "oom_graph_capture": "Out of GPU memory in graph capture.",
    "oom_runtime": "Out of GPU memory after the weights had loaded.",
    "gpu_occupied": "Another process holds GPU memory that this launch needs.",
    "context_exceeds_model": "The context length is more than the model allows.",
    "context_exceeds_kv": "One request of the full context length does not fit the KV cache.",
    "port_in_use": "A port that the server needs is taken.",
    "bad_flag": "The engine refused a flag or its value.",
    "parallelism_mismatch": "The parallel sizes do not fit this model or these GPUs.",
    "model_unavailable": "The model's files could not be found, fetched or read.",
    "model_unsupported": "This engine cannot run the model as it is set up.",
    "gpu_arch_unsupported": "A kernel was not built for this kind of GPU.",
    "nccl_failure": "The GPUs could not communicate through NCCL.",
    "rendezvous_timeout": "The ranks did not find each other.",
    "shm_too_small": "Shared memory (/dev/shm) ran out.",
    "host_oom_killed": "A process was killed or ran out of host memory. SIGKILL is usually the kernel's OOM killer.",
    "broken_install": "The install is incomplete, or does not match the driver.",
    "watchdog_timeout": "A step hung, and the watchdog ended the server.",
    "cuda_fault": "A CUDA kernel faulted.",
    "kv_transfer_failure": "KV transfers between prefill and decode keep failing, although the server answers.",
    "warmup_unreachable": "The server could not send its warm-up request to itself.",
    "disk_full": "A disk is full.",
    "unknown": "The server failed for a reason that no rule knows.",
}

ADVICE: dict[CauseId, list[tuple[tuple[str, ...], str]]] = {
    "gpu_occupied": [((), "Stop the process that holds the GPU (`servedeck status` names it), or choose other GPUs.")],
    "port_in_use": [((), "Stop whatever holds the port; `servedeck check` names it.")],
    "bad_flag": [((), "`servedeck check` compares every flag with the installed engine's.")],
    "model_unavailable": [((), "Check the path and its mount; for a hub model the name, the licence and HF_TOKEN.")],
    "model_unsupported": [((), "Upgrade the engine and transformers: the model is probably newer than they are.")],
    "gpu_arch_unsupported": [((), "Install a build for this GPU. Any advice about memory in the log does not apply.")],
    "nccl_failure": [
        (("env.NCCL_DEBUG=INFO",), "Makes NCCL name the link or interface that fails."),
        (("env.NCCL_P2P_DISABLE=1",), "Rules out broken PCIe P2P. `servedeck probe` tests it without a launch."),
    ],
    "rendezvous_timeout": [
        ((), "Check that every node was started, and that each can reach the first node's address and port."),
        ((), "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that joins the nodes."),
    ],
    "shm_too_small": [
        ((), "Enlarge /dev/shm: --shm-size 16g or --ipc host in Docker, a memory emptyDir in Kubernetes."),
        (("env.NCCL_SHM_DISABLE=1",), "Keeps NCCL out of shared memory, at a cost in speed."),
    ],
    "host_oom_killed": [
        ((), "Confirm with `dmesg -T | grep -i oom`, then free host memory or raise the memory limit.")
    ],
    "broken_install": [((), "Repair what the quoted line names, in the environment that the server runs in.")],
    "watchdog_timeout": [((), "Look for an Xid in `dmesg`, and test the links with `servedeck probe`.")],
    "cuda_fault": [
        (("env.CUDA_LAUNCH_BLOCKING=1",), "For one run: names the kernel that faults, at a large cost in speed."),
        ((), "Look for an Xid in `dmesg`: 48, 63, 64, 79, 94 and 95 point to the hardware."),
    ],
    "kv_transfer_failure": [
        ((), "Compare both sides with `servedeck diff`, and check the bootstrap port and RDMA devices between them.")
    ],
    "warmup_unreachable": [
        (
            ("env.no_proxy=localhost,127.0.0.1,0.0.0.0", "env.NO_PROXY=localhost,127.0.0.1,0.0.0.0"),
            "Keeps the server's request to itself away from an HTTP proxy.",
        )
    ],
    "disk_full": [((), "Free space, or move the caches with HF_HOME and TMPDIR. `servedeck prune` removes old runs.")],
}
