"""An engine, as the rest of servedeck sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from servedeck.backends.engines.advisor import Advisor
from servedeck.backends.engines.api import Api
from servedeck.backends.engines.catalog import Catalog, CatalogSource
from servedeck.backends.engines.checks import EngineChecks
from servedeck.backends.engines.flags import FlagRules
from servedeck.backends.engines.log_format import LogFormat
from servedeck.backends.engines.prediction import Prediction
from servedeck.backends.engines.program import Program
from servedeck.backends.engines.reading.registry import reader_for
from servedeck.backends.engines.topology import Topology
from servedeck.backends.protocol.engines import EngineTraits, Settings
from servedeck.backends.protocol.report import Report
from servedeck.profiles.values import Flags

if TYPE_CHECKING:
    from servedeck.backends.engines.reading.reader import LogReader


@dataclass(frozen=True, eq=False)
class Engine:
    """One kind of inference server, with a separate part for each concern."""

    name: str
    title: str
    program: Program
    log: LogFormat
    flags: FlagRules
    catalog: CatalogSource
    api: Api
    topology: Topology
    checks: EngineChecks
    advisor: Advisor
    predict: Callable[[Report, Settings], Prediction]
    """Predicts how an earlier launch would go with some settings changed. A value of None unsets a setting."""

    @property
    def reader(self) -> "type[LogReader]":
        """Imported on first use, since most commands read no log."""
        from servedeck.backends.engines.no_log import NoLogReader

        return reader_for(self.name) or NoLogReader

    @property
    def traits(self) -> EngineTraits:
        """What a node needs to know of this engine."""
        return EngineTraits(
            process=self.program.process_pattern,
            port=self.program.default_port,
            package=self.program.package,
            launch_markers=self.log.launch_markers,
            landmarks=self.log.landmarks,
            traffic_markers=self.log.traffic_markers,
            worker=self.program.worker,
            port_variable=self.program.port_variable,
            key_variable=self.program.key_variable,
            key_separator=self.program.key_separator,
            prefix_flag=self.api.prefix_flag,
            model_flags=self.flags.model_flags,
            drains_on_term=self.program.drains_on_term,
        )

    def requested(self, argv: list[str], catalog: Catalog | None = None, wrapper: Sequence[str] = ()) -> Flags:
        """The flags on a whole command line."""
        _, words = self.program.split(argv, wrapper)
        flags, _ = self.flags.syntax.parse(words, catalog)
        return flags

    def settings_of(self, argv: Sequence[str]) -> Settings:
        """The settings of a whole command line, including those that its command implies without a flag."""
        return {**self.program.variant(argv).implies, **self.flags.settings(self.requested(list(argv)))}
