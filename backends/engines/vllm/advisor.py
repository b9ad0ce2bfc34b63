"""vLLM's checks before a launch, and its advice after one."""

from servedeck.backends.engines.advisor import Advisor
from servedeck.backends.engines.checks import Problem, Severity, check_at_least, check_share
from servedeck.backends.engines.model_config import context_limit
from servedeck.backends.engines.vllm.fixes import REMEDIES
from servedeck.backends.engines.vllm.flags import SHARE, parse_length
from servedeck.backends.engines.vllm.relief import VllmRelief
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.report import Fix


class VllmAdvisor(Advisor):
    """Checks vLLM's sizes and context length, and knows the fixes for its failures."""

    remedies = REMEDIES
    relief = VllmRelief()

    def check(self, settings: Settings, env: dict[str, str], models: dict[str, ModelFacts]) -> list[Problem]:
        return [
            *check_at_least(settings, 1, "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
            *check_share(settings, SHARE),
            *_check_context(settings, env, models.get("model")),
        ]


def _check_context(settings: Settings, env: dict[str, str], model: ModelFacts | None) -> list[Problem]:
    if model is None or settings.get("hf_overrides") or settings.get("rope_scaling"):
        return []
    limit = context_limit(model.config)
    wanted = parse_length(settings.get("max_model_len"))
    if not limit or not wanted or wanted <= limit:
        return []
    severity: Severity = "warning" if env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1" else "error"
    message = f"The model allows {limit:,} positions, but max-model-len is {wanted:,}."
    fix = Fix((f"max-model-len={limit}",), "The model allows no more.") if severity == "error" else None
    return [Problem(severity, "context_exceeds_model", message, fix)]
