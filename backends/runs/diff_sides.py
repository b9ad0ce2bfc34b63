"""What is known of one launch, from its record or from a log, as tables that can be compared."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.registry import ENGINES, read_log
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.facts import CodeFacts, HardwareFacts, ModelFacts
from servedeck.backends.protocol.report import Report, phase_seconds
from servedeck.backends.protocol.states import Role
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import InputError
from servedeck.profiles.values import snake

Section = Literal["flags", "env", "code", "model", "hardware"]
Table = dict[str, Any]
"""A section's values, by the names that are shown."""
UNKNOWN_EDITS = "local edits"
"""The key in the code's table when its files could not be compared with a wheel or a commit."""


@dataclass(frozen=True)
class Side:
    """One of the two launches of a diff."""

    label: str
    engine: Engine
    report: Report
    """The source of the flags section."""
    tables: dict[Section, Table | None] = field(default_factory=dict)
    """The other sections. None is unknown."""
    requested: Settings | None = None
    """None for a log, which does not show the command line."""
    phase_s: dict[str, float | None] = field(default_factory=dict)
    secret_prints: dict[str, str] = field(default_factory=dict)
    profile: str = ""

    @property
    def role(self) -> Role:
        return self.engine.topology.role_of({**(self.requested or {}), **self.report.flags})

    @property
    def may_lack_flags(self) -> bool:
        """Whether a missing setting may just not have been logged."""
        return not self.engine.log.dumps_flags and self.requested is None

    def left_to_engine(self, name: str) -> bool:
        """Whether its command line is known, and did not give this setting."""
        return self.requested is not None and name not in self.requested


def side_of_run(run: Run, one_node: bool = True) -> Side:
    assert run.engine and run.report
    return Side(
        f"{run.node}/{run.number}",
        run.engine,
        run.report,
        tables={
            "env": run.process.env,
            "code": _code_table(run.facts.code),
            "model": _model_table(run.facts.models),
            "hardware": _hardware_table(run.facts.hardware, one_node),
        },
        requested=run.engine.flags.settings(run.requested),
        phase_s=run.summary.phase_s,
        profile=run.name,
        secret_prints={snake(name): value for name, value in run.stored.secret_prints.items()},
    )


def side_of_log(path: Path) -> Side:
    try:
        with path.open("rb") as file:
            report = read_log(file, str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    return Side(path.name, ENGINES[report.engine], report, phase_s=phase_seconds(report.phases, report.last_time))


def _code_table(code: CodeFacts | None) -> Table | None:
    if code is None:
        return None
    table = {**code.versions, "interpreter": code.python or code.program, "revision": code.revision}
    if code.edited is None:
        return {**table, UNKNOWN_EDITS: None}
    return {**table, **{f"edited {name}": digest for name, digest in code.edited.items()}}


def _model_table(models: dict[str, ModelFacts]) -> Table | None:
    known = {role: model for role, model in models.items() if model.config or model.weight_bytes}
    if "model" not in known:
        return None
    table: Table = {}
    for role, model in known.items():
        values = {**(model.config or {}), "weight_bytes": model.weight_bytes}
        table |= _flattened(values, prefix="" if role == "model" else f"{role}.")
    return table


def _flattened(values: dict[str, Any], prefix: str) -> Table:
    table: Table = {}
    for key, value in values.items():
        if isinstance(value, dict):
            table |= _flattened(value, f"{prefix}{key}.")
        else:
            table[f"{prefix}{key}"] = value
    return table


def _hardware_table(hardware: HardwareFacts | None, one_node: bool) -> Table | None:
    """The GPUs of two nodes always differ in their UUIDs, so those count only within one."""
    if hardware is None:
        return None
    table: Table = {"driver": hardware.driver, "kernel": hardware.kernel, "cpus": hardware.cpus}
    for gpu in hardware.gpus:
        card = f"{gpu.name}, {gpu.total_mib} MiB"
        table[f"gpu{gpu.index}"] = f"{card}, {gpu.uuid}" if one_node else card
    return table
