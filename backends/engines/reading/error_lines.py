"""What a line says about a server's end, whatever its engine."""

from __future__ import annotations

from dataclasses import dataclass

from servedeck.backends.engines.reading.patterns import NO_PATTERNS, Patterns, any_case
from servedeck.backends.protocol.report import Platform, Stage


@dataclass(frozen=True)
class FailurePatterns:
    """An engine's own lines, beside the common ones in this module."""

    fatal: Patterns = NO_PATTERNS
    """Lines that prove that the server has ended."""
    consequence: Patterns = NO_PATTERNS
    """Errors that only follow from another process's failure."""
    harmless: Patterns = NO_PATTERNS
    """Exceptions that do not end the server."""
    survived: Patterns = NO_PATTERNS
    """Lines that announce a traceback which does not end the server."""
    critical_frames: Patterns = NO_PATTERNS
    """An exception that passes through one of these frames ends the server or its launch."""


USAGE_ERROR = r"(?:\S+\.py|sglang|vllm|\S*python[\d.]* -m \S+)(?: serve)?: error: "
_SHELL_JOB = r"(\S.{0,200}: +(line \d+: +)?\d+ +|\[\d+\][+-]? +)?"
_SIGNAL = r"(Killed|Segmentation fault|Aborted|Bus error|Illegal instruction)"

_PROGRAM = r"(\S*/)?(llama(-server)?|vllm(-rs)?|sglang|python[\d.]*)"

NEVER_STARTED = Patterns(
    rf"^(\S+: ([^\s:]+ )?\d+|-?\w*sh): (exec: )?{_PROGRAM}: ",  # a shell, in any language
    rf"^(nohup|timeout|stdbuf|env): [^:]{{0,60}}[ '‘]{_PROGRAM}['’]?: ",
    rf'exec: \\?"{_PROGRAM}\\?": ',  # a container runtime
    r"^\S*python[\d.]*: can't open file",
    r"Failed at step EXEC spawning",
)
"""What a launcher says when it cannot run the server's program."""

FATAL = Patterns(
    rf"^{_SHELL_JOB}{_SIGNAL}( +\(core dumped\).*|  .*| python.*)?$",
    r"^!+ Segfault encountered",
    r"^Fatal Python error",
    r"^terminate called",
    r"^\S+ exited with code [1-9]",
    r"^srun: error: .*task",
    r"Detected \d+ oom.kill",
    r"Out of memory: Killed process",
    r"OOMKilled",
    r"killed by the OOM killer",
    r"Main process exited, code=\w+, status=(?!0|15/)",
    r"^\S*python[\d.]*: (No module named|Error while finding module)",
    r"error while loading shared libr",
    r": symbol lookup error: ",
    r"^\S+: \S+: version `\w+_[\d.]+' not found",
    r"^Memory access fault by GPU",
    r"aborting with error ?: HSA_STATUS",
    r"Some NCCL operations have failed or timed out",
    rf"^{USAGE_ERROR}",
    r"Watchdog caught collective operation timeout",
    r"error while attempting to bind",
)
"""Lines that prove the end of a server, whatever else it prints."""

CONSEQUENCE = Patterns(
    r"^EOFError",
    r"BrokenPipeError",
    r"CancelledError",
    r"^SystemExit",
    r"Event loop is closed",
    r"Connection (reset|closed) by peer(?!.{0,20}Request ID)",  # with that id, the peer is the model hub
    r"remote process exited",
    r"Failed to recv, got 0 bytes",
    r"ZMQError: (Socket operation|Context was)",
    r"NoSuchProcess",
    r"sigquit",
    r"py-?spy",
    r"^Killed",
    r"\d+ Killed",
    r"exited with code",
    r"srun: error",
    r"Main process exited",
    ignore_case=True,
)
"""Errors that follow from another process's failure."""

CLUE = Patterns(
    r"NCCL WARN",
    r"block: \[\d+,\d+,\d+\], thread:",
    r"not compatible with the current PyTorch",
    r"Not enough free disk space",
    r"^\s*what\(\):",
    r"^Exit code: ",
    r"^(CUDA|HIP|ROCm) error",
    r"^Failed: Cuda error",
    r"^HW Exception by GPU",
    r"^rocBLAS error",
    r"watchdog thread terminated with",
    r"failed with exitcode=",
    r"^Failed to load model - not enough GPU memory",
    r"^Engine iteration timed out",
    r"waitForInput: .{0,200}timed out",
    r"^Error while (creating|attaching to) shared memory segment",
)
"""Lines that prove nothing, but explain a failure that follows."""

SURVIVED = Patterns(r"^Exception ignored ", r"^--- Logging error", r"_report_usage_worker")
"""Lines that announce a traceback which does not end the server."""

HELPER_FRAME = Patterns(r"/multiprocessing/resource_tracker\.py")
"""The outermost frame of a process that the server does not need."""

STOPPED = Patterns(
    r"^KeyboardInterrupt",
    r"^Terminated$",
    r"^\S+ exited with code (0|143)\b",
    r"STEP .* CANCELLED AT",
    r"JOB .* CANCELLED AT",
    r"\.service: Deactivated successfully",
    r"Finished server process",
)
"""Lines that show an end which somebody asked for."""

TEARDOWN = any_case(
    r"killing .{0,20}process",
    r"kill_process_tree",
    r"died, exit code",
    r"shut(ting )?down",
    r"terminating",
)
"""Ordinary log lines that do not show that the server went on."""

QUOTED_REQUEST = Patterns(
    r"Received request ",
    r"(Receive|Finish): obj=",
    r"Req\(rid=",
    r"self\.cur_batch\.",
    r"Dumping input data",
)
"""The start of lines that quote a request, which can say anything."""

CRASHED = Patterns(
    r"Segmentation fault",
    r"Segfault",
    r"^Fatal Python error",
    r"^terminate called",
    r"Illegal instruction",
)
"""A process ended in native code."""

_BY_SIGKILL = r"(-9\b|SIGKILL)"
KILLED = any_case(
    rf"exit ?code:? ?{_BY_SIGKILL}",
    rf"terminated with {_BY_SIGKILL}",
    rf"Failed core proc.{{0,200}}: {_BY_SIGKILL}",
    r"failed with exitcode=9\b",
)
"""A worker got SIGKILL from outside, provided that it left no error of its own.

Status 137 and a shell's "Killed" do not show that: an engine can end itself with SIGKILL.
"""

DIED = any_case(
    r"died unexpectedly",
    r"scheduler is dead",
    r"pid \d+ died, exit",
    r"A worker died or was killed",
    r"exit ?code:? ?-\d",
    r"terminated with -\d",
    r"Failed core proc.{0,200}: -\d",
)
"""A worker is gone."""

SERVER_KILLED = Patterns(rf"^{_SHELL_JOB}Killed", r"exited with code 137", r"code=killed, status=9/")
"""The server's main process got SIGKILL. It may have sent that to itself after an error."""

READY_TIMEOUT = Patterns(r"Timed out waiting for engine")

WRAPPER = Patterns(
    r"^[\w.]+:?$",
    r"validation errors? for \w+$",
    r"CalledProcessError",
    r"Ninja build failed",
    r"ninja exited with",
    r"Error building extension",
    r"^terminate called after",
    r"NCCL error in: ",
    r"backend='\w+' raised:$",
    r"\.cu:\d+: (CUDA|ROCm) error$",
)
"""An error that leaves it to a later line to name the fault."""

DETAIL = Patterns(
    r"^ +(Value error|Assertion failed), ",
    r" \[type=\w+",
    r"(fatal )?error( #\w+)?: ",
    r"^(nvcc|ptxas) fatal",
    r"ld: cannot find",
    r": (command )?not found$",
    r"^\s+assert\b",
)
"""The line of a long error that names the fault."""

NOTICE = any_case(
    r"\b(work ?around|to (fix|avoid|resolve|bypass) (this|the|it))\b.{0,200}(--[a-z]|[A-Z_]{6}=)",
    r"(--[a-z]|[A-Z_]{6}=).{0,200}\b(work ?around|to (fix|avoid|resolve|bypass) (this|the|it))\b",
)
"""A line of its own in which an engine says how to get past an error."""

PLATFORMS: dict[Platform, Patterns] = {
    "rocm": Patterns(
        r"found \d+ ROCm devices",
        r"^ *- ROCm\d+ *:",
        r"detected platform rocm",
        r"^\[aiter\]",
        r"^RCCL version",
        r"\b(HIP|ROCm) (error|out of memory)",
        r"HSA_STATUS_",
        r" by GPU node-",
    ),
    "ascend": Patterns(r"^Capture .{0,30}npu graph", r"NPU out of memory"),
    "vulkan": Patterns(r"^ggml_vulkan: Found [1-9]", r"^ *- Vulkan\d+ *:", r"\bvk::"),
}

LIBRARY_MODULE = Patterns(r'(site|dist)-packages/.*", line \d+, in <module>')
"""A library's module-level frame. After another module's frame it shows an import, and as the first, the program."""

WRONG_WEIGHTS = Patterns(
    r"^KeyError",
    r"size mismatch",
    r"must match the size of tensor",
    r"Attempted to load weight",
    r"assert .{0,60}(shape|size\(\)) == ",
    r"is invalid for input of size",
)
"""Raised while weights load: the checkpoint's tensors are not those that the model's code expects."""

SHARD_OUT_OF_RANGE = Patterns(r"exceeds dimension size")
"""Raised while weights load: a rank's share of a tensor lies beyond its end."""

ARGUMENT_CHECK = Patterns(
    r'/(server_args|arg_utils|cli_args)\.py", line \d+, in .*\n(Assertion|Value|NotImplemented)Error'
)
"""Matches an innermost frame and its error, where the engine's own check of its flags has refused them."""

STAGE_FRAMES: dict[Stage, Patterns] = {
    "arguments": Patterns(r", in (prepare_server_args|make_arg_parser)\s*$", r'/server_args\.py", .*, in resolve'),
    "graph_capture": Patterns(r"cuda_?graph\w*\.py", r"/cuda/graphs\.py", r", in (capture_model|init_\w+_graphs)\s*$"),
    "loaded": Patterns(r", in (determine_available_memory|profile_run)\s*$"),
    "weights": Patterns(r", in (load_model|load_weights|create_weights|_?initialize_model)\s*$"),
}
"""Frames that show a launch's stage where the lines for it are missing, as at a log level of warning."""
