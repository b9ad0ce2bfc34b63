"""The lines of SGLang's log that show its end, cost speed or explain a setting."""

from __future__ import annotations

from servedeck.backends.engines.reading.error_lines import FailurePatterns
from servedeck.backends.engines.reading.patterns import Patterns, any_case

FOLLOWER_READY = (
    "Dummy health check server started",
    "Dummy health check server scheduled",
    "Starting dummy health check server",
)
"""Lines that show that a node above rank 0 has joined.

Shorter text would match the lines of its failure and stop too.
"""

FAILURE_PATTERNS = FailurePatterns(
    fatal=Patterns(
        r"hit an exception",
        r"Received sigquit",
        r"SIGQUIT received",
        r"^Initialization failed",
        r"scheduler is dead",
        r"scheduler died during",
        r"crashed with exit code",
        r"DataParallelController \d+ terminated",
        r"[Ww]atchdog timeout \(self(?!.*soft=True)",
    ),
    consequence=Patterns(
        r"(?<!\d)SIGQUIT received",
        r"Initialization failed\. Please see",
        r"could finish the model loading",
        r"monitoredBarrier",
        r"terminated with",
        r"scheduler is dead",
        r"scheduler died during",
    ),
    harmless=Patterns(
        r"hf_quant_config\.json",
        r"generation_config\.json",
        r"freeze_gc",
        r"retry\(\) exceed",
    ),
    survived=Patterns(r"freeze_gc failed", r"^Ignore import error"),
    critical_frames=Patterns(r", in (run_scheduler_process|_wait_and_warmup)\s*$"),
)

HINTS = {
    "Custom allreduce is off, so NCCL does the small allreduces.": any_case(
        r"custom ?all_?reduce\w* (is disabled|failed)"
    ),
    "A faster allreduce is off on this GPU.": any_case(
        r"TorchSymmMemCommunicator: Device cap", r"allreduce fusion disabled"
    ),
    "No tuned MoE kernel config for this GPU and shape: the default is slower.": any_case(r"Using default MoE"),
    "No tuned FP8 kernel config for this GPU and shape: the default is slower.": any_case(r"Using default W8A8"),
    "The KV pool filled up and requests were retracted; it is small for this load.": any_case(r"Retract requests"),
    "The model runs on the slower Transformers fallback.": any_case(r"falling back to Transformers"),
    "DeepGEMM is compiling kernels, which can take 10-20 minutes when cold.": any_case(r"Entering DeepGEMM JIT"),
    "The draft model runs beyond its own context length, which can lower acceptance.": any_case(
        r"Overriding the draft model"
    ),
    "A health check timed out. One can be a long prefill; repeats mean a hang.": any_case(r"^Health check failed"),
    "Its port was taken at the start, so the launch will fail after loading.": any_case(r"^Could not reserve"),
}

NOTES = Patterns(
    r"is adjusted",
    r"reset to",
    r"[Dd]isabl",
    r"by default",
    r"page.size",
    r"Setting KV cache",
    r"turn off",
    r"Raising max_",
    r"incompatible",
    r"is capped",
    r"was reduced",
    r"larger than the profiled",
    r"forced as",
    r"Spec v1",
    r"spec v2",
    r"^Ignore import error",
)
