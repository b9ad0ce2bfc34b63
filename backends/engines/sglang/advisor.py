"""SGLang's advice after a launch."""

from servedeck.backends.engines.advisor import Advisor
from servedeck.backends.engines.sglang.fixes import REMEDIES, WORKAROUNDS
from servedeck.backends.engines.sglang.relief import SGLangRelief
from servedeck.backends.engines.sglang.tuning import SGLangTuning


class SGLangAdvisor(Advisor):
    """Knows the fixes for SGLang's failures."""

    remedies = REMEDIES
    workarounds = WORKAROUNDS
    relief = SGLangRelief()
    tuning = SGLangTuning(relief)
