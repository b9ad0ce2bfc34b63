"""Explains a failed launch: its cause in words, and the fixes."""

from dataclasses import replace

from servedeck.backends.engines.bottlenecks import Relief
from servedeck.backends.engines.flags import FlagRules
from servedeck.backends.engines.remedies import FailedLaunch, Remedies, Remedy, Workaround
from servedeck.backends.engines.tuning import Tuning
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Failure, Fix, Report
from servedeck.backends.protocol.states import CauseId
from servedeck.profiles.values import same_value, scalar

_CAUSES_WITH_CALCULATED_FIXES: tuple[CauseId, ...] = (
    "kv_budget_too_small",
    "context_exceeds_kv",
    "context_exceeds_model",
    "gpu_occupied",
    "oom_weights",
    "oom_graph_capture",
    "oom_runtime",
)
"""For these, the advice in the engine's own error is ignored.

It is the same wherever memory ran out, and often wrong.
"""


class Advisor:
    """Gives the advice that holds for every engine. Each engine's subclass adds its own."""

    remedies: Remedies = {}
    """For each cause, the function that works out this engine's own fixes."""
    workarounds: tuple[Workaround, ...] = ()
    relief = Relief()
    tuning = Tuning(relief)

    def __init__(self, flags: FlagRules) -> None:
        self._flags = flags

    def advise(self, report: Report, good: Report | None = None, requested: Settings | None = None) -> Report:
        """Put a failure into words and add its fixes.

        `good` is the server's last launch that came up, and `requested` is this one's command line.
        """
        failure = report.failure
        if failure is None:
            return report
        from servedeck.backends.engines.reading.causes import CAUSES  # slow, and rarely needed

        cause = CAUSES[failure.cause]
        remedy = Remedy()
        if cause.id in self.remedies:
            remedy = self.remedies[cause.id](FailedLaunch(report, failure.text, good))
        fixes = [*remedy.fixes, *self._general_fixes(report, failure), *cause.fixes_for(failure)]
        failure = replace(failure, summary=remedy.summary or cause.summary_of(failure), details=tuple(remedy.details))
        return replace(report, failure=failure, fixes=self._useful(fixes, report, requested or report.given))

    def _general_fixes(self, report: Report, failure: Failure) -> list[Fix]:
        """The edits that the error's own text asks for, and the workarounds for the code that raised it."""
        from servedeck.backends.engines.named_edits import named_fixes

        if failure.cause in _CAUSES_WITH_CALCULATED_FIXES:
            return []
        known_fields = {*report.flags, *self._flags.key_flags, *self._flags.defaults}
        named = named_fixes(failure, report.effective, known_fields)
        return [*named, *(workaround.fix for workaround in self.workarounds if workaround.applies_to(failure))]

    def _useful(self, fixes: list[Fix], report: Report, given: Settings) -> tuple[Fix, ...]:
        """Leaves out a fix that repeats an earlier one or changes nothing."""
        useful: dict[tuple[str, ...] | str, Fix] = {}
        for fix in fixes:
            if not fix.edits:
                useful.setdefault(fix.why, fix)
            elif any(self._changes_something(edit, report, given) for edit in fix.edits):
                useful.setdefault(fix.edits, fix)
        return tuple(useful.values())

    def _changes_something(self, edit: str, report: Report, given: Settings) -> bool:
        name, _, value = edit.partition("=")
        if name.startswith("env."):
            return True
        field = self._flags.field(name)
        if value:
            return not same_value(scalar(value), report.flags.get(field))
        return self._may_be_set(field, report, given)

    def _may_be_set(self, field: str, report: Report, given: Settings) -> bool:
        """Whether a flag may have been given, so that unsetting it could change the launch."""
        if not report.flags:  # the engine refused its command line, so the flag in its error was given
            return True
        if given:
            return given.get(field) is not None
        if field not in report.flags:
            return True
        value = report.flags[field]
        return value is not None and value is not False and not same_value(value, self._flags.defaults.get(field))
