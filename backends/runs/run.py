"""One launch of a server, as its record tells it."""

from dataclasses import dataclass
from typing import Any

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.logbook import Logbook
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.masking import MASK, OTHER_MASK
from servedeck.backends.protocol.operations.runs import StoredRun
from servedeck.backends.protocol.records import ProcessRecord, RunRecord, RunStatus
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.summary import Summary
from servedeck.profiles.values import KEEP, Flags, change_text, same_value, show_value

DAMAGED_RECORD = RunRecord(engine="", port=0)
LIBRARY_ORDER = ("torch", "flashinfer", "sgl", "nvidia_nccl", "triton", "transformers", "python")
"""Prefixes of libraries' names. Those that most often change a server's speed come first."""


def _library_rank(name: str) -> int:
    return next((rank for rank, start in enumerate(LIBRARY_ORDER) if name.startswith(start)), len(LIBRARY_ORDER))


@dataclass(frozen=True)
class FlagChange:
    """A flag, or a variable as `env.NAME`, that one launch has differently from another. None is unset."""

    name: str
    before: Any
    after: Any
    default: Any = None
    """The value that the engine chose by itself while the flag was unset, if that is known."""

    def __str__(self) -> str:
        if self.before is None and self.default is not None:
            return change_text(self.name, f"{show_value(self.default)} (default)", self.after)
        return change_text(self.name, self.before, self.after)


@dataclass(frozen=True)
class Run:
    """A run's record on a node, with the summary of its launch."""

    node: str
    stored: StoredRun
    summary: Summary
    """A damaged record has only an `unknown` state."""
    report: Report | None = None
    """Only for a run that was opened."""
    book: Logbook | None = None

    @property
    def number(self) -> int:
        return self.stored.run

    @property
    def record(self) -> RunRecord:
        return self.stored.record or DAMAGED_RECORD

    @property
    def status(self) -> RunStatus:
        return self.stored.status

    @property
    def facts(self) -> Facts:
        return self.stored.facts

    @property
    def engine(self) -> Engine | None:
        return ENGINES.get(self.record.engine)

    @property
    def versions(self) -> dict[str, str]:
        """The engine's version, under its name, and then its libraries'.

        A checkout has only the version that it reports.
        """
        installed = dict(self.facts.code.versions) if self.facts.code else {}
        package = self.engine.program.package if self.engine else ""
        own = installed.pop(package or "engine", None)
        logged = self.report.version if self.report else None
        answered = self.stored.effective.version if self.stored.effective else None
        versions = {self.record.engine: own or logged or answered}
        versions |= {name: installed[name] for name in sorted(installed, key=_library_rank)}
        return {name: version for name, version in versions.items() if version}

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def port(self) -> int | None:
        return self.status.port or self.record.port or None

    @property
    def note(self) -> str:
        return self.stored.notes.note

    @property
    def process(self) -> ProcessRecord:
        """The engine's own command line and environment, which a wrapper may have added to."""
        return self.stored.process or ProcessRecord(self.record.argv, self.record.env)

    @property
    def requested(self) -> Flags:
        return self.engine.requested(self.process.argv, wrapper=self.record.profile_command) if self.engine else {}

    @property
    def is_good(self) -> bool:
        return bool(self.status.ready_at) and self.summary.state != "failed"

    @property
    def seconds_to_ready(self) -> float | None:
        status = self.status
        if not status.ready_at:
            return None
        if self.record.adopted or status.ready_seen_late:  # it may have been ready long before anybody asked
            phases = [seconds for seconds in self.summary.phase_s.values() if seconds is not None]
            return sum(phases) if phases else None
        return status.ready_at - status.launched if status.launched else None

    def changes_since(self, earlier: "Run") -> list[FlagChange]:
        """The flags, variables and image that were requested differently than in `earlier`."""
        before = earlier.requested
        after = self.requested
        if earlier.knows_own_variables and self.knows_own_variables:
            before = {**before, **earlier.own_variables()}
            after = {**after, **self.own_variables()}
        if earlier.record.launcher and self.record.launcher:
            for name in [name for name in before.keys() ^ after.keys() if name.startswith("env.")]:
                # A variable that only one of them set may still have come to the other from its image or unit.
                variable = name.removeprefix("env.")
                if name in before:
                    after[name] = (self.record.env or {}).get(variable)
                else:
                    before[name] = (earlier.record.env or {}).get(variable)
            before = {**before, "image": earlier.record.launcher.image}
            after = {**after, "image": self.record.launcher.image}
        changes = []
        for name in {**before, **after}:
            secret_before = earlier.stored.secret_prints.get(name)
            secret_after = self.stored.secret_prints.get(name)
            if not same_value(before.get(name), after.get(name)):
                changes.append(FlagChange(name, before.get(name), after.get(name)))
            elif secret_before and secret_after and secret_before != secret_after:
                changes.append(FlagChange(name, MASK, OTHER_MASK))
        return changes

    @property
    def knows_own_variables(self) -> bool:
        """False for a server started from a shell, where chosen and inherited variables cannot be told apart."""
        return not self.record.adopted or self.record.found_launch is not None

    def own_variables(self) -> Flags:
        if found := self.record.found_launch:
            env = self.record.env or {}
            return {f"env.{name}": KEEP if env.get(name) == MASK else env.get(name) for name in found.variables}
        return {f"env.{name}": value for name, value in self.record.profile_env.items()}

    def document(self) -> dict[str, Any]:
        return {
            **Report(self.record.engine).document(),
            **encode(self.summary),
            "run": self.number,
            "node": self.node,
            "profile": self.name or None,
            "port": self.port,
            "started": self.record.started or None,
            "user": self.record.user,
            "note": self.note or None,
            "seconds_to_ready": self.seconds_to_ready,
            "predicted": encode(self.record.predicted),
        }
