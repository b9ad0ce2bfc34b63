"""The lines of vLLM's log that show its end, cost speed or explain a setting."""

from __future__ import annotations

from servedeck.backends.engines.reading.error_lines import FailurePatterns
from servedeck.backends.engines.reading.patterns import Patterns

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
    "Custom allreduce is off, so NCCL does the small allreduces.": Patterns(
        r"Custom allreduce is disabled", ignore_case=True
    ),
    "No tuned MoE kernel config for this GPU and shape: the default is slower.": Patterns(
        r"Using default MoE config", ignore_case=True
    ),
    "FlashInfer is missing, so sampling uses the slower PyTorch path.": Patterns(
        r"FlashInfer is not available", ignore_case=True
    ),
    "A kernel was compiled while serving, which causes a latency spike.": Patterns(
        r"JIT compilation during inference", ignore_case=True
    ),
    "Requests were preempted; the KV cache is small for this load.": Patterns(r"is preempted by", ignore_case=True),
    "enforce-eager is on: no compilation and no CUDA graphs.": Patterns(r"Enforce eager set", ignore_case=True),
    "Ray is waiting for GPUs; check the cluster and VLLM_HOST_IP.": Patterns(
        r"Waiting for creating a placement group", ignore_case=True
    ),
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
