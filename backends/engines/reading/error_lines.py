"""What a line says about a server's end, whatever its engine."""

from __future__ import annotations

from dataclasses import dataclass

from servedeck.backends.engines.reading.patterns import NOTHING, Patterns
from servedeck.backends.protocol.report import Stage


@dataclass(frozen=True)
class FailurePatterns:
    """An engine's own lines, beside the common ones in this module."""

    fatal: Patterns = NOTHING
    consequence: Patterns = NOTHING
    harmless: Patterns = NOTHING
    """Exceptions that end nothing."""
    survived: Patterns = NOTHING
    vital: Patterns = NOTHING
    """A frame that no exception leaves without ending the server or its launch."""


USAGE_ERROR = r"(?:\S+\.py|sglang|vllm|\S*python[\d.]* -m \S+)(?: serve)?: error: "
_SHELL_JOB = r"(\S.{0,200}: +(line \d+: +)?\d+ +|\[\d+\][+-]? +)?"
_SIGNAL = r"(Killed|Segmentation fault|Aborted|Bus error|Illegal instruction)"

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
    r"^CUDA error",
    r"watchdog thread terminated with",
    r"failed with exitcode=",
    r"^Failed to load model - not enough GPU memory",
    r"^Engine iteration timed out",
    r"waitForInput: .{0,200}timed out",
    r"^Error while (creating|attaching to) shared memory segment",
)
"""Lines that prove nothing, but explain a failure that follows."""

SURVIVED = Patterns(r"^Exception ignored ", r"^--- Logging error", r"_report_usage_worker")
"""Lines that announce a traceback which ends nothing."""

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

TEARDOWN = Patterns(
    r"killing .{0,20}process",
    r"kill_process_tree",
    r"died, exit code",
    r"shut(ting )?down",
    r"terminating",
    ignore_case=True,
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
KILLED = Patterns(
    rf"exit ?code:? ?{_BY_SIGKILL}",
    rf"terminated with {_BY_SIGKILL}",
    rf"Failed core proc.{{0,200}}: {_BY_SIGKILL}",
    r"failed with exitcode=9\b",
    r"Worker proc \S+ died unexpectedly,",
    ignore_case=True,
)
"""A process was killed from outside, provided that it left no error of its own.

Status 137 and a shell's "Killed" do not show that: an engine can end itself with SIGKILL.
"""

ARGUMENT_CHECK = Patterns(
    r'/(server_args|arg_utils|cli_args)\.py", line \d+, in .*\n(Assertion|Value|NotImplemented)Error'
)
"""An error's innermost frame and the error: the engine's own check of its flags refused them, in whatever words."""

STAGE_FRAMES: dict[Stage, Patterns] = {
    "arguments": Patterns(r", in (prepare_server_args|make_arg_parser)\s*$", r'/server_args\.py", .*, in resolve'),
    "graph_capture": Patterns(r"cuda_?graph\w*\.py", r"/cuda/graphs\.py", r", in (capture_model|init_\w+_graphs)\s*$"),
    "loaded": Patterns(r", in (determine_available_memory|profile_run)\s*$"),
    "weights": Patterns(r", in (load_model|load_weights|create_weights|_?initialize_model)\s*$"),
}
"""Frames that show a launch's stage where the lines for it are missing, as at a log level of warning."""
