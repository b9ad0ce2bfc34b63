"""A kernel faulted, a step hung, or a process is gone."""

from __future__ import annotations

from servedeck.backends.engines.reading.causes.row import Cause, Variant
from servedeck.backends.engines.reading.error_lines import CRASHED, READY_TIMEOUT
from servedeck.backends.engines.reading.patterns import any_case
from servedeck.backends.protocol.report import Fix

_NAMES_THE_KERNEL = "Makes the error name the faulting kernel. It is very slow, so set it for one run only."
_XID = Fix((), "Look for an Xid in `dmesg`: 48, 63, 64, 79, 94 and 95 point to the hardware.")
_AMDGPU = Fix((), "Look in `dmesg` for amdgpu page faults and resets.")

CUDA_FAULT = Cause(
    "cuda_fault",
    "A GPU kernel faulted.",
    patterns=any_case(
        r"illegal memory access",
        r"device-side assert(?!ions)",
        r"illegal instruction was",
        r"misaligned address",
        r"unspecified launch failure",
        r"uncorrectable (ECC|NVLink)",
        r"(cuda|hip)ErrorIllegal",
        r"HSA_STATUS_ERROR_(?!OUT_OF)",
        r"Memory access fault by GPU",
        r"HW Exception by GPU",
        r"ErrorDeviceLost",
        r"CUBLAS_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)",
        r"block: \[\d+,\d+,\d+\], thread:.{0,200}Assertion",
    ),
    weak_patterns=any_case(
        r"(CUDA|HIP|ROCm) error",
        r"CUDA_ERROR_",
        r"cudaError[A-Z]",
        r"AcceleratorError",
        r"(CU|HIP)BLAS_STATUS",
        r"CUDNN_STATUS",
        r"Triton Error \[(CUDA|HIP)\]",
    ),
    platform_fixes={
        "cuda": (Fix(("env.CUDA_LAUNCH_BLOCKING=1",), _NAMES_THE_KERNEL), _XID),
        "rocm": (Fix(("env.AMD_SERIALIZE_KERNEL=3",), _NAMES_THE_KERNEL), _AMDGPU),
        "vulkan": (Fix((), "Look in `dmesg` for a GPU reset. Drivers end a step that runs too long."),),
    },
)

WATCHDOG_TIMEOUT = Cause(
    "watchdog_timeout",
    "A step hung, and the watchdog ended the server.",
    engine_patterns={
        "sglang": any_case(r"watchdog timeout \(self"),
        "vllm": any_case(
            r"RPC call to \w+ timed out",
            r"Engine iteration timed out",
            r"No heartbeat received",
            r"RayChannelTimeoutError",
        ),
    },
    platform_fixes={
        "cuda": (Fix((), "Look for an Xid in `dmesg`, and test the links with `servedeck probe`."),),
        "rocm": (_AMDGPU,),
    },
    variants=(
        Variant(
            READY_TIMEOUT,
            "Loading was slow, and the API server stopped waiting for the engine.",
            (Fix((), "Load from a faster disk, and download the model before the launch."),),
        ),
    ),
)

PROCESS_KILLED = Cause(
    "process_killed",
    "A process died without a message.",
    fixes=(
        Fix((), "Run `dmesg -T` on the node: it names a kill for lack of memory, and most crashes."),
        Fix((), "If it names none, look for a supervisor, a job's limit or a script that ended the process."),
    ),
)

UNKNOWN = Cause(
    "unknown",
    "servedeck does not recognise the error that ended the server.",
    variants=(Variant(CRASHED, "A process crashed in native code, and servedeck does not recognise the error."),),
)
