"""Any other OpenAI-compatible server: it can be asked for an answer and benchmarked, and nothing more is known."""

import re

from servedeck.backends.engines.advisor import Advisor
from servedeck.backends.engines.api import MODEL_LIST, Api
from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.catalog import CatalogSource
from servedeck.backends.engines.checks import EngineChecks
from servedeck.backends.engines.flags import FlagRules
from servedeck.backends.engines.log_format import LogFormat
from servedeck.backends.engines.prediction import Prediction
from servedeck.backends.engines.program import Program
from servedeck.backends.engines.reading.patterns import NO_PATTERNS
from servedeck.backends.engines.topology import Topology
from servedeck.backends.protocol.engines import ReadyCheck, Settings

_TITLE = "OpenAI-compatible"


class OtherApi(Api):
    """An API that is only asked for its list of models."""

    def ready_check(self, settings: Settings) -> ReadyCheck:
        """Ollama and llama-swap load whichever model a request names, and a hosted one charges for it."""
        return ReadyCheck(requests=(MODEL_LIST,))


OTHER = Engine(
    name="other",
    title=_TITLE,
    program=Program(command=(), entry=re.compile("(?!)"), default_port=0),
    log=LogFormat(signature=NO_PATTERNS, launch_markers=(), landmarks={}, traffic_markers=(), rate_lifetime_s=0),
    flags=FlagRules(),
    catalog=CatalogSource(),
    api=OtherApi(),
    topology=Topology(_TITLE),
    checks=EngineChecks(),
    advisor=Advisor(FlagRules()),
    predict=lambda report, changed: Prediction(),
)
