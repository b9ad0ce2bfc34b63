"""Any other OpenAI-compatible server: it can be asked for an answer and benchmarked, and nothing more is known."""

import re
from typing import Any

from servedeck.backends.engines.base import MODEL_LIST, Counters, Engine, Json, Shape
from servedeck.backends.engines.findings import Prediction, Reason
from servedeck.backends.engines.syntax import Syntax
from servedeck.backends.protocol.report import Fix, Report, Traffic

NEVER = re.compile("(?!)")


class OpenAICompatible(Engine):
    name = "other"
    title = "OpenAI-compatible"
    entry = NEVER
    landmarks = {}
    syntax = Syntax()
    key_flags = ()
    rate_lifetime_s = 0
    request_fields = {"stream_options": {"include_usage": True}}

    def ready_check(self, settings: Json) -> Json:
        """Ollama and llama-swap load whichever model a request names, and a hosted one charges for it."""
        return {"requests": [MODEL_LIST]}

    def remedies(self, report: Report, good: Report | None) -> tuple[list[str], list[Fix]]:
        return [], []

    def predict(self, report: Report, changed: Json) -> Prediction:
        return Prediction()

    def reason(self, field: str, report: Report, model: Json | None) -> Reason | None:
        return None

    def shape(self, settings: Json) -> Shape:
        return Shape(gpus=None)

    def routes(self, settings: Json, has_log: bool) -> list[Json]:
        return []

    def read_poll(self, path: str, data: Any) -> Counters:
        return Counters(Traffic())
