"""vLLM's advice after a launch."""

from servedeck.backends.engines.advisor import Advisor
from servedeck.backends.engines.vllm.fixes import REMEDIES, WORKAROUNDS
from servedeck.backends.engines.vllm.relief import VllmRelief
from servedeck.backends.engines.vllm.tuning import VllmTuning


class VllmAdvisor(Advisor):
    """Knows the fixes for vLLM's failures."""

    remedies = REMEDIES
    workarounds = WORKAROUNDS
    relief = VllmRelief()
    tuning = VllmTuning(relief)
