"""What an engine says of a launch: its problems before it starts, and the fixes after it has failed."""

from dataclasses import replace

from servedeck.backends.engines.checks import Problem
from servedeck.backends.engines.flags import FlagRules
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.report import Fix, Report
from servedeck.profiles.values import same_value, scalar


class Advisor:
    """Gives the advice that holds for every engine, which each engine adds its own to."""

    def __init__(self, flags: FlagRules) -> None:
        self._flags = flags

    def check(self, settings: Settings, env: dict[str, str], models: dict[str, ModelFacts]) -> list[Problem]:
        """`models` has the `model` and the `draft`, where the launch names them."""
        return []

    def suggestions(self, settings: Settings) -> list[str]:
        """Flags that would give a better view. They are suggested, never added."""
        return []

    def advise(self, report: Report, good: Report | None = None) -> Report:
        """Put a failure into words and add its fixes. `good` is the last launch that came up."""
        if report.failure is None:
            return report
        from servedeck.backends.engines.reading import causes

        details, fixes = self._remedy(report, good)
        general = [Fix(edits, why) for edits, why in causes.ADVICE.get(report.failure.cause, [])]
        summary = report.failure.summary or causes.SUMMARIES[report.failure.cause]
        failure = replace(report.failure, summary=summary, details=tuple(details))
        return replace(report, failure=failure, fixes=self._useful([*fixes, *general], report))

    def _remedy(self, report: Report, good: Report | None) -> tuple[list[str], list[Fix]]:
        """The numbers behind a failure, and the fixes that are this engine's own."""
        return [], []

    def _useful(self, fixes: list[Fix], report: Report) -> tuple[Fix, ...]:
        """Leaves out a fix that repeats an earlier one or changes nothing."""
        useful: dict[tuple[str, ...] | str, Fix] = {}
        for fix in fixes:
            if not fix.edits:
                useful.setdefault(fix.why, fix)
            elif any(self._changes_something(edit, report) for edit in fix.edits):
                useful.setdefault(fix.edits, fix)
        return tuple(useful.values())

    def _changes_something(self, edit: str, report: Report) -> bool:
        name, _, value = edit.partition("=")
        return not same_value(scalar(value), report.flags.get(self._flags.field(name)))
