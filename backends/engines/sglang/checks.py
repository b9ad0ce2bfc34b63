"""What SGLang would refuse."""

from servedeck.backends.engines.catalog import Catalog, Flag
from servedeck.backends.engines.checks import (
    NOT_ASKED,
    EngineChecks,
    GpuMemory,
    Installed,
    Problem,
    assuming,
    check_at_least,
    check_share,
    config_assumption,
)
from servedeck.backends.engines.model_config import context_limit
from servedeck.backends.engines.sglang.flags import FRACTION, LONGER_CONTEXT
from servedeck.backends.engines.sglang.topology import replica_count
from servedeck.backends.engines.topology import parallel_size
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.masking import MASK
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.values import number, whole

BALANCE_CHECK = "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"
_NO_BALANCE_CHECK = ("SGL_DISABLE_TP_MEMORY_INBALANCE_CHECK", "SGLANG_DISABLE_TP_MEMORY_INBALANCE_CHECK")
_ALLOW_SHORT_DRAFT = Fix((f"env.{LONGER_CONTEXT}=1",), "Keeps the context. The model still checks every drafted token.")
_LEAST_BALANCE = 0.9
_TRUE_WORDS = ("1", "true", "yes", "y", "on")
_FALSE_WORDS = ("0", "false", "no", "n", "off")
_MODEL_TYPE = Flag("model-type", ("--model-type",), "model_type", type="str", help="The kind of model to serve.")
"""`sglang serve` handles this flag itself, so the parser's catalog lacks it."""


class SGLangChecks(EngineChecks):
    """SGLang's own checks of a launch."""

    overrides_flag = "json_model_override_args"

    def check(
        self, settings: Settings, env: dict[str, str], models: dict[str, ModelFacts], installed: Installed = NOT_ASKED
    ) -> list[Problem]:
        return [
            *check_at_least(settings, 1, "tp_size", "dp_size", "pp_size"),
            *_check_fraction(settings),
            *self._check_context(settings, env, models, installed),
            *_check_proxy(env),
        ]

    def _check_context(
        self, settings: Settings, env: dict[str, str], models: dict[str, ModelFacts], installed: Installed
    ) -> list[Problem]:
        limits = {"The model": context_limit(self.model_config(settings, models))}
        has_overrides = settings.get(self.overrides_flag) not in (None, "{}", {})  # they may change the draft too
        if "draft" in models and settings.get("speculative_algorithm") and not has_overrides:
            limits["The draft model"] = context_limit(models["draft"].config)
        wanted = whole(settings.get("context_length")) or limits["The model"]
        assumption = config_assumption(settings, models)
        if installed.is_before(0, 5, 1) and LONGER_CONTEXT not in env:
            assumption = f"SGLang {installed.version} enforces this limit, which some releases of that age do not"
        problems = []
        for subject, limit in limits.items():
            if not wanted or not limit or wanted <= limit:
                continue
            message = f"{subject} allows {limit:,} positions, but the context is {wanted:,}."
            if env.get(LONGER_CONTEXT, "").lower() in _TRUE_WORDS:
                problems.append(Problem("warning", "context_exceeds_model", message))
                continue
            fix = Fix((f"context-length={limit}",), "The model allows no more.")
            if subject != "The model":
                fix = _ALLOW_SHORT_DRAFT
            advice = f"Set context-length={limit}, or env.{LONGER_CONTEXT}=1."
            problems.append(assuming(Problem("error", "context_exceeds_model", f"{message} {advice}", fix), assumption))
        return problems

    def check_memory(
        self, settings: Settings, env: dict[str, str], gpus: list[GpuMemory], installed: Installed
    ) -> Problem | None:
        """SGLang takes a fraction of whatever is free, so it refuses only ranks whose free memory differs too much."""
        is_turned_off = env.get(BALANCE_CHECK, "").lower() in _FALSE_WORDS
        if is_turned_off or any(env.get(name, "").lower() in _TRUE_WORDS for name in _NO_BALANCE_CHECK):
            return None
        if parallel_size(settings, "tp_size") == 1:
            return None
        ranks_per_replica = max(1, len(gpus) // replica_count(settings))
        for first in range(0, len(gpus), ranks_per_replica):
            by_free = sorted(gpus[first : first + ranks_per_replica], key=lambda gpu: gpu.free_mib)
            least = by_free[0]
            most = by_free[-1]
            if least.free_mib < _LEAST_BALANCE * most.free_mib:
                message = (
                    f"GPU {least.index} has {least.free_mib / 1024:.1f} GiB free and GPU {most.index} has "
                    f"{most.free_mib / 1024:.1f}. SGLang refuses ranks that differ by more than 10%."
                )
                return Problem("error", "gpu_occupied", message)
        return None

    def takes_kept_weights(self, settings: Settings) -> bool:
        return settings.get("weight_cache_mode") not in (None, "off")

    def catalog_for(
        self, catalog: Catalog, command: list[str], settings: Settings, models: dict[str, ModelFacts]
    ) -> Catalog | None:
        if not any(word.endswith(("sglang", "sglang.cli.main")) for word in command) or "serve" not in command:
            return catalog
        model = models.get("model")
        kind = settings.get("model_type", "auto")
        # A diffusion model has no config.json.
        lacks_config = model and model.where in ("local", "cache") and not (model.config or model.weight_bytes)
        if kind not in ("auto", "llm") or (kind == "auto" and lacks_config):
            return None
        return Catalog([*catalog.flags, _MODEL_TYPE])

    def suggestions(self, settings: Settings) -> list[str]:
        return [] if settings.get("enable_metrics") else ["enable-metrics would give latencies, and exact rates."]


def _check_fraction(settings: Settings) -> list[Problem]:
    """SGLang accepts any number, but a pool above 1 cannot be allocated unless another flag caps it."""
    problems = check_share(settings, FRACTION)
    is_bounded = settings.get("max_total_tokens") or settings.get("device") == "cpu"
    if is_bounded and (number(settings.get(FRACTION)) or 0) > 1:
        return [Problem("warning", problem.cause, problem.message) for problem in problems]
    return problems


def _check_proxy(env: dict[str, str]) -> list[Problem]:
    """SGLang warms up with a request to its own port, which fails if it goes to a proxy."""
    proxies = [name for name in env if name.lower() in ("http_proxy", "all_proxy") and env[name]]
    exempt = env.get("no_proxy") or env.get("NO_PROXY") or ""
    if not proxies or "127.0.0.1" in exempt or exempt == "*":
        return []
    message = f"{proxies[0]} is set and no_proxy lacks 127.0.0.1: the warm-up may go to the proxy."
    hosts = f"{exempt},127.0.0.1" if exempt else "127.0.0.1"
    fix = Fix((f"env.no_proxy={hosts}",), "Sends the warm-up straight to the server.")
    return [Problem("warning", "warmup_unreachable", message, None if MASK in exempt else fix)]
