"""The lines of vLLM's log that show its end, cost speed or explain a setting."""

from __future__ import annotations

from servedeck.backends.engines.reading.error_lines import FailurePatterns
from servedeck.backends.engines.reading.patterns import Patterns, any_case

FAILURE_PATTERNS = FailurePatterns(
    fatal=Patterns(
        r"EngineCore (failed to start|encountered a fatal error|hit an exception)",
        r"WorkerProc (failed|hit an exception)",
        r"(?<!resource_tracker: process )died unexpectedly",
        r"^process failed with error: ",
        r"Engine (core initialization failed|process failed to start)",
        r"EngineDeadError",
        r"Engine background task failed",
        r"MQLLMEngine is already dead",
        r"[Gg]ot fatal signal from worker",
        r"A worker died or was killed while",
        r"Worker \w+ pid \d+ died, exit code: (?!-15\b|0\b)",
    ),
    consequence=Patterns(
        r"EngineCore (failed to|encountered|hit an)",
        r"WorkerProc ",
        r"Engine (core initialization|process failed|background task)",
        r"EngineDeadError",
        r"died unexpectedly",
        r"RuntimeError: cancelled",
        r"Executor failed",
        r"MQLLMEngine",
        r"Worker failed with error",
        r"fatal signal from worker",
        r"A worker died or was",
        r"pid \d+ died, exit",
        r"ChildProcessError: worker died",
        r"headless engine exited unexpectedly",
    ),
    harmless=Patterns(r"maximum context length is", r"ClientDisconnect"),
    critical_frames=Patterns(r", in run_engine_core\s*$"),
)

HINTS = {
    "Custom allreduce is off, so NCCL does the small allreduces.": any_case(r"Custom allreduce is disabled"),
    "No tuned MoE kernel config for this GPU and shape: the default is slower.": any_case(r"Using default MoE config"),
    "FlashInfer is missing, so sampling uses the slower PyTorch path.": any_case(r"FlashInfer is not available"),
    "A kernel was compiled while serving, which causes a latency spike.": any_case(r"JIT compilation during inference"),
    "Requests were preempted; the KV cache is small for this load.": any_case(r"is preempted by"),
    "enforce-eager is on: no compilation and no CUDA graphs.": any_case(r"Enforce eager set"),
    "Ray is waiting for GPUs; check the cluster and VLLM_HOST_IP.": any_case(r"Waiting for creating a placement group"),
}

NOTES = Patterns(
    r"Auto-fit",
    r"[Cc]asting",
    r"Falling back to",
    r"block size to",
    r"not supported with",
    r"Overriding",
    r"[Dd]isabling",
    r"Truncating",
    r"will be disabled",
    r"is disabled",
)
