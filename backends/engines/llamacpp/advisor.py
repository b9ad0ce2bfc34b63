"""llama-server's checks before a launch, and its advice after one."""

import re

from servedeck.backends.engines import remedies
from servedeck.backends.engines.advisor import Advisor
from servedeck.backends.engines.checks import Problem, check_at_least
from servedeck.backends.engines.llamacpp.flags import DEFAULT_PORT, RENAMES
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.report import Fix, Report
from servedeck.profiles.values import whole


class LlamaAdvisor(Advisor):
    """Checks llama-server's context size, and knows the fixes for its failures."""

    def check(self, settings: Settings, env: dict[str, str], models: dict[str, ModelFacts]) -> list[Problem]:
        return check_at_least(settings, 0, "ctx_size")

    def suggestions(self, settings: Settings) -> list[str]:
        quiet = whole(settings.get("verbosity")) < 4 and not settings.get("verbose")
        return ["verbosity=4 would log the buffer sizes that the memory bars need."] if quiet else []

    def _remedy(self, report: Report, good: Report | None) -> tuple[list[str], list[Fix]]:
        assert report.failure
        text, context = report.failure.text, whole(report.flags.get("ctx_size") or report.derived.get("slot_context"))
        match report.failure.cause:
            case "context_exceeds_kv":
                shorter = min(32768, context // 2 or 8192)
                quantized = Fix(("cache-type-k=q8_0", "cache-type-v=q8_0", "flash-attn=on"), "About halves the cache.")
                return [], [Fix((f"ctx-size={shorter}",), "The cache grows in step with the context."), quantized]
            case "oom_weights":
                return [], [Fix(("gpu-layers=",), "Lets --fit choose how many layers the GPU holds.")]
            case "oom_runtime":
                return [], [
                    Fix(("ubatch-size=128",), "Shrinks the compute buffers."),
                    Fix(("fit-target=2048",), "Keeps more free."),
                ]
            case "port_in_use":
                taken = re.search(r"port: (\d{1,5})", text)
                return [], [remedies.next_port(report, int(taken[1]) if taken else DEFAULT_PORT)]
            case "bad_flag" if "MTP" in text:
                return [], [Fix(("spec-type=",), "This model has no MTP layers to draft with.")]
            case "model_unsupported" | "model_unavailable" if re.search("CLIP|clip_init|multimodal", text):
                return [], [
                    Fix(("mmproj=",), "Serves text only. Else give this model's own projector, or a newer build.")
                ]
            case "bad_flag" if "flash_attn" in text:
                return [], [Fix(("flash-attn=on",), "A quantized V cache needs it.")]
            case "bad_flag" if glued := re.search(r"invalid argument: --?([\w-]+)=(\S+)", text):
                return [], [Fix((f"{glued[1]}={glued[2]}",), "llama-server takes the value as a separate word.")]
            case "bad_flag":
                return [], remedies.refused_flag(text, RENAMES, report.given)
            case "model_unavailable":
                return [], remedies.as_last_good(report, good, "model")
        return [], []
