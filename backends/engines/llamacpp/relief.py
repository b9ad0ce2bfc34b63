"""The edits that ease llama-server's bottlenecks."""

from servedeck.backends.engines.bottlenecks import Launched, Relief
from servedeck.backends.engines.llamacpp.flags import DEFAULT_BATCH, DEFAULT_UBATCH
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.values import whole


class LlamaRelief(Relief):
    def slots(self, server: Launched, running: int) -> int | None:
        return max(0, whole(server.settings.get("parallel"))) or None

    def more_slots(self, server: Launched, slots: int, wanted: int) -> Fix:
        """Slots that do not share a KV cache divide the context, so that is raised with their number."""
        context = whole(server.report.derived.get("slot_context"))
        if context and (slots == 1 or (server.report.kv_tokens or 0) > context):
            why = f"More requests run at once, each still with {context:,} tokens. The KV cache grows in step."
            return Fix((f"parallel={wanted}", f"ctx-size={wanted * context}"), why)
        return Fix((f"parallel={wanted}", "kv-unified=true"), "More requests run at once, and share the same KV cache.")

    def faster_prefill(self, server: Launched) -> Fix:
        step = whole(server.settings.get("ubatch_size"), DEFAULT_UBATCH)
        if 2 * step <= whole(server.settings.get("batch_size"), DEFAULT_BATCH):
            return Fix(
                (f"ubatch-size={2 * step}",), "On a GPU, larger steps read a prompt faster. They take more memory."
            )
        return super().faster_prefill(server)
