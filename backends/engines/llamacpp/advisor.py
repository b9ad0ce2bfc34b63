"""llama-server's checks before a launch, and its advice after one."""

from servedeck.backends.engines.advisor import Advisor
from servedeck.backends.engines.checks import Problem, check_at_least
from servedeck.backends.engines.llamacpp.fixes import REMEDIES
from servedeck.backends.engines.llamacpp.relief import LlamaRelief
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.profiles.values import whole


class LlamaAdvisor(Advisor):
    """Checks llama-server's context size, and knows the fixes for its failures."""

    remedies = REMEDIES
    relief = LlamaRelief()

    def check(self, settings: Settings, env: dict[str, str], models: dict[str, ModelFacts]) -> list[Problem]:
        return check_at_least(settings, 0, "ctx_size")

    def suggestions(self, settings: Settings) -> list[str]:
        if whole(settings.get("verbosity")) >= 4 or settings.get("verbose"):
            return []
        return ["verbosity=4 would log the buffer sizes that the memory bars need."]
