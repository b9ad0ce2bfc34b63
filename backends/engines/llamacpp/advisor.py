"""llama-server's advice after a launch."""

from servedeck.backends.engines.advisor import Advisor
from servedeck.backends.engines.llamacpp.fixes import REMEDIES, WORKAROUNDS
from servedeck.backends.engines.llamacpp.relief import LlamaRelief
from servedeck.backends.engines.llamacpp.tuning import LlamaTuning


class LlamaAdvisor(Advisor):
    """Knows the fixes for llama-server's failures."""

    remedies = REMEDIES
    workarounds = WORKAROUNDS
    relief = LlamaRelief()
    tuning = LlamaTuning(relief)
