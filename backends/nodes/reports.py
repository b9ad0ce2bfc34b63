"""Adds to a node's report what only the operator's side knows."""

from collections.abc import Sequence
from dataclasses import replace

from servedeck.backends.engines.base import Engine
from servedeck.backends.protocol.engines import EffectiveSettings, Settings
from servedeck.backends.protocol.records import RunStatus
from servedeck.backends.protocol.report import Report, phase_seconds


def with_effective(report: Report, effective: EffectiveSettings | None) -> Report:
    """Adds the settings from the server's API where the log does not give them."""
    if effective is None:
        return report
    return replace(
        report,
        flags={**effective.flags, **report.flags},
        derived={**effective.derived, **report.derived},
        kv_tokens=report.kv_tokens or effective.kv_tokens,
        version=report.version or effective.version,
    )


def requested_settings(engine: Engine, argv: Sequence[str]) -> Settings:
    return engine.flags.settings(engine.requested(list(argv)))


def engine_defaults(engine: Engine, argv: Sequence[str], env: dict[str, str] | None, report: Report) -> Settings:
    """The numbers and words that a server runs with although its command line does not give them.

    Empty where it reads a config file or takes flags from variables, since any of them may come from there.
    """
    requested = engine.settings_of(argv)
    prefix = engine.flags.variable_prefix
    if engine.flags.config_flag in requested or (prefix and any(name.startswith(prefix) for name in env or {})):
        return {}
    in_effect = engine.flags.effective_as_flags(report)
    chosen = {field: value for field, value in in_effect.items() if field not in requested}
    return {field: value for field, value in chosen.items() if type(value) in (int, float, str) and value != ""}


def with_requested(report: Report, engine: Engine, argv: tuple[str, ...]) -> Report:
    """Adds the command line's flags, if the log has none yet or the engine logs only some of them."""
    if engine.log.dumps_flags and report.flags:
        return report
    requested = requested_settings(engine, argv)
    if report.flags:
        return replace(report, flags={**requested, **report.flags})
    return replace(report, given=requested)


def timeline(report: Report, status: RunStatus, now: float) -> dict[str, float | None]:
    """Seconds in each phase. The keeper's clock also covers the silent imports before the log's first line."""
    if not status.phases or status.ready_seen_late:
        return phase_seconds(report.phases, report.last_time)
    end = status.ready_at or status.ended or now
    return phase_seconds(tuple((phase.name, min(end, phase.time)) for phase in status.phases), end)
