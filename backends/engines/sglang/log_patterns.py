"""The lines of SGLang's log that show its end, cost speed or explain a setting."""

from __future__ import annotations

from servedeck.backends.engines.reading.error_lines import FailurePatterns
from servedeck.backends.engines.reading.patterns import Patterns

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
    "Custom allreduce is off, so NCCL does the small allreduces.": Patterns(
        r"custom ?all_?reduce\w* (is disabled|failed)", ignore_case=True
    ),
    "A faster allreduce is off on this GPU.": Patterns(
        r"TorchSymmMemCommunicator: Device cap", r"allreduce fusion disabled", ignore_case=True
    ),
    "No tuned MoE kernel config for this GPU and shape: the default is slower.": Patterns(
        r"Using default MoE", ignore_case=True
    ),
    "No tuned FP8 kernel config for this GPU and shape: the default is slower.": Patterns(
        r"Using default W8A8", ignore_case=True
    ),
    "The KV pool filled up and requests were retracted; it is small for this load.": Patterns(
        r"Retract requests", ignore_case=True
    ),
    "The model runs on the slower Transformers fallback.": Patterns(r"falling back to Transformers", ignore_case=True),
    "DeepGEMM is compiling kernels, which can take 10-20 minutes when cold.": Patterns(
        r"Entering DeepGEMM JIT", ignore_case=True
    ),
    "The draft model runs beyond its own context length, which can lower acceptance.": Patterns(
        r"Overriding the draft model", ignore_case=True
    ),
    "A health check timed out. One can be a long prefill; repeats mean a hang.": Patterns(
        r"^Health check failed", ignore_case=True
    ),
    "Its port was taken at the start, so the launch will fail after loading.": Patterns(
        r"^Could not reserve", ignore_case=True
    ),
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
