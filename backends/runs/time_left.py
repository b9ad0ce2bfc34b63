"""How long a launch will still take, judged from the server's earlier runs."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.report import PHASES
from servedeck.backends.protocol.states import Phase
from servedeck.backends.runs.run import Run

MOST_RUNS = 3
OVERDUE_FACTOR = 1.5
OVERDUE_MARGIN_S = 10
OWN_PACE = "its pace so far"


@dataclass(frozen=True)
class TimeLeft:
    """The estimated time that a launch still needs. An overdue launch has no figures."""

    phase_s: float | None
    """The time left in the present phase. It stays 0 from the usual time until the phase is overdue."""
    launch_s: float | None
    """The time left until it is ready."""
    basis: str
    """Words that follow "judged from"."""
    is_overdue: bool = False


def _is_alike(run: Run, server: Server) -> bool:
    """Whether it came up with the same engine and the same models, draft included."""
    if run.number == server.run or run.engine is not server.engine or not run.status.ready_at:
        return False
    flags = server.engine.flags
    requested = flags.models(flags.settings(server.engine.requested(list(server.argv))))
    if requested:
        return requested == flags.models(flags.settings(run.requested))
    logged = flags.models(server.settings)  # a wrapper or a config file names the model
    return bool(logged) and logged == flags.models(run.summary.flags)


def _durations(runs: list[Run], phase: Phase) -> list[float]:
    return [seconds for run in runs if (seconds := run.summary.phase_s.get(phase)) is not None]


def _at_own_pace(server: Server) -> TimeLeft | None:
    """The time left by the progress bar of the present graph capture. Another capture may follow."""
    report = server.report
    bar = report.captures[-1] if report.phase == "graph_capture" and report.captures else None
    if bar is None or bar.left_s is None:
        return None
    return TimeLeft(bar.left_s, None, OWN_PACE)


def time_left(server: Server, earlier: Sequence[Run]) -> TimeLeft | None:
    """`earlier` are the server's runs, newest first. None where it is not starting, or nothing can be said."""
    phase = server.report.phase or "init"
    if server.state != "starting" or phase == "serving":
        return None
    runs = [run for run in earlier if _durations([run], phase) and _is_alike(run, server)][:MOST_RUNS]
    elapsed = server.phase_s.get(phase) if server.report.phase else server.elapsed_s
    if not runs or elapsed is None:
        return _at_own_pace(server)
    basis = f"run {runs[0].number}" if len(runs) == 1 else f"{len(runs)} earlier runs"
    before = _durations(runs, phase)
    if elapsed > max(max(before) * OVERDUE_FACTOR, max(before) + OVERDUE_MARGIN_S):
        return TimeLeft(None, None, basis, is_overdue=True)
    phase_s = max(0, statistics.median(before) - elapsed)
    launch_s = phase_s
    for later in PHASES[PHASES.index(phase) + 1 :]:
        if durations := _durations(runs, later):  # with a draft model, it may have been in that phase already
            launch_s += max(0, statistics.median(durations) - (server.phase_s.get(later) or 0))
    return TimeLeft(phase_s, launch_s, basis)
