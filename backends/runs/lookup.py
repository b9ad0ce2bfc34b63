"""Finds and opens a node's runs."""

import contextlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes import reports
from servedeck.backends.nodes.logbook import Logbook
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.codec import decode
from servedeck.backends.protocol.engines import EffectiveSettings
from servedeck.backends.protocol.operations.runs import (
    FindRuns,
    JudgeRun,
    MarkImported,
    ReadRun,
    RunFilter,
    RunsOf,
    SetBaseline,
    SkippedFiles,
    StoredRun,
    StoreEffective,
    StoreSummary,
)
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.states import Role
from servedeck.backends.protocol.summary import Summary
from servedeck.backends.runs.run import Run
from servedeck.backends.runs.speeds import Load, loads_of, speed_under
from servedeck.profiles.errors import InputError, ServedeckError

if TYPE_CHECKING:
    from servedeck.backends.protocol.results import BenchResult

PAGE = 40
LATEST_BENCHMARKS = 12
ANY_RUN = RunFilter()


@dataclass(frozen=True)
class RunList:
    """A page of a node's runs, with the older ones that it and the node's servers refer to."""

    runs: tuple[Run, ...] = ()
    """Newest first."""
    total: int = 0
    baseline: int | None = None
    benchmarks: tuple["BenchResult", ...] = ()
    older: tuple[Run, ...] = ()

    def get(self, number: int | None) -> Run | None:
        return next((run for run in (*self.runs, *self.older) if run.number == number), None)

    def before(self, run: Run) -> Run | None:
        """The previous launch of the same server."""
        earlier = (other for other in (*self.runs, *self.older) if other.number < run.number)
        server = server_of(run)
        return next((other for other in earlier if server.includes(other.record, other.port)), None)

    def to_compare_with(self, run: Run) -> int | None:
        """The baseline, or else the same server's previous launch."""
        if self.baseline not in (None, run.number):
            return self.baseline
        earlier = self.before(run)
        return earlier.number if earlier else None

    @property
    def load(self) -> Load | None:
        """The newest benchmark's load, under which the runs' speeds are listed."""
        return next(iter(loads_of(self.benchmarks)), None)

    def speed(self, number: int) -> float | None:
        own = [result for result in self.benchmarks if result.run == number]
        return speed_under(self.load, own) if self.load else None

    def last_benchmark(self, number: int) -> "BenchResult | None":
        """The run's newest benchmark at fixed numbers of streams."""
        own = (result for result in self.benchmarks if result.run == number and not result.capacity)
        return next((result for result in own if result.levels and result.levels[0].concurrency), None)


def server_of(launch: Run | Server) -> RunsOf:
    return RunsOf(launch.name, launch.record.role, launch.port)


def _summary(report: Report, phase_s: dict[str, float | None]) -> Summary:
    return replace(decode(Summary, report.document()), phase_s=phase_s)


async def _opened(node: Node, stored: StoredRun) -> Run:
    engine = ENGINES.get(stored.record.engine) if stored.record else None
    if engine is None:
        return Run(node.name, stored, Summary("unknown"))
    live = next((server for server in node.state.servers if server.run == stored.run), None)
    if live and live.alive and live.settled:
        return Run(node.name, stored, _summary(live.report, live.phase_s), live.report, node.watches[live.id].book)
    judged = await node.ask(JudgeRun(stored.run))
    book = Logbook(engine)
    for piece in judged.log:
        book.add(piece)
    requested = reports.requested_settings(engine, stored.process.argv if stored.process else ())
    report = engine.advisor.advise(reports.with_effective(judged.report, stored.effective), requested=requested)
    summary = _summary(report, reports.timeline(report, stored.status, node.now()))
    if stored.status.ended and not (stored.summary or stored.withheld or node.readonly):
        with contextlib.suppress(ServedeckError):  # only a cache, so a full disk does no harm
            await node.ask(StoreSummary(stored.run, summary))
    return Run(node.name, stored, summary, report, book)


async def open_run(node: Node, number: int) -> Run:
    """A run with its log read again, so that its diagnosis is this version's."""
    run = await _opened(node, await node.ask(ReadRun(number, node.salt)))
    if run.engine is None:
        raise InputError(f"{node.name}: the record of run {number} is damaged, or from a newer servedeck.")
    return run


async def _listed(node: Node, stored: StoredRun) -> Run:
    if stored.record and stored.summary:
        return Run(node.name, stored, stored.summary)
    return await _opened(node, stored)


async def find_runs(node: Node, where: RunFilter = ANY_RUN, limit: int = 1, before: int | None = None) -> list[Run]:
    """The newest of all the node's runs that meet the conditions."""
    page = await node.ask(FindRuns(node.salt, limit, before, where))
    return [await _listed(node, stored) for stored in page.runs]


async def _newest_good(node: Node, where: RunFilter, other_than: int | None) -> Run | None:
    """The newest run that came up and did not fail. If all have crashed since, the newest that came up."""
    came_up: list[Run] = []
    before = None
    while page := await find_runs(node, replace(where, came_up=True), limit=4, before=before):
        before = page[-1].number
        came_up += [run for run in page if run.number != other_than]
        if good := next((run for run in came_up if run.is_good), None):
            return good
    return came_up[0] if came_up else None


async def last_good(node: Node, name: str, role: Role, port: int, other_than: int | None = None) -> Run | None:
    """The profile's last good run, or else the last good run on its port."""
    own = await _newest_good(node, RunFilter(name=name, role=role), other_than) if name else None
    return own or await _newest_good(node, RunFilter(port=port), other_than)


async def last_good_before(node: Node, server: Server) -> Run | None:
    return await last_good(node, server.name, server.record.role, server.port, server.run)


async def _missed_rollback_target(node: Node, port: int) -> Run | None:
    """The working server that was stopped for a launch on this port, if nothing has come up there since."""
    page = await node.ask(FindRuns(node.salt, PAGE, None, RunFilter(port=port)))
    for stored in page.runs:
        if stored.status.ready_at or (stored.record and stored.record.adopted):
            break
        if stored.record and stored.record.falls_back_to:
            with contextlib.suppress(InputError):  # it has been pruned
                return await open_run(node, stored.record.falls_back_to[0].run)
    return None


async def run_to_go_back_to(node: Node, name: str, role: Role, port: int, other_than: int | None = None) -> Run | None:
    """The run that a missed rollback should have started, or else the last good run."""
    return await _missed_rollback_target(node, port) or await last_good(node, name, role, port, other_than)


async def interpreters(node: Node, engine: Engine) -> list[str]:
    """The Pythons that this engine last ran under."""
    runs = await find_runs(node, RunFilter(engine=engine.name, has="facts"), limit=5)
    return list(dict.fromkeys(run.facts.python for run in runs if run.facts.python))


async def _runs_beyond_page(node: Node, runs: list[Run], of: RunsOf | None) -> list[Run]:
    """The listed servers' own runs, and the launch before each, where they lie beyond the page."""
    shown = {run.number for run in runs}
    found: dict[int, Run] = {}
    servers = [server for server in node.state.servers if of is None or of.includes(server.record, server.port)]
    for number in {server.run for server in servers if server.run} - shown:
        found |= {run.number: run for run in await find_runs(node, before=number + 1)}
    oldest_of_each_server = {server_of(run): run for run in runs if run.stored.record}
    for run in [*oldest_of_each_server.values(), *found.values()]:
        earlier = await find_runs(node, RunFilter(of=of or server_of(run)), before=run.number)
        found |= {other.number: other for other in earlier if other.number not in shown}
    return sorted(found.values(), key=lambda run: -run.number)


async def list_runs(node: Node, limit: int = PAGE, of: RunsOf | None = None) -> RunList:
    """The node's newest runs, or only one server's, with their benchmarks."""
    from servedeck.backends.protocol.operations.measuring import FindBenchmarks

    runs: list[Run] = []
    while True:
        before = runs[-1].number if runs else None
        page = await node.ask(FindRuns(node.salt, min(PAGE, limit - len(runs)), before, RunFilter(of=of)))
        runs += [await _listed(node, stored) for stored in page.runs]
        if len(page.runs) < PAGE or len(runs) >= limit:
            break
    older = await _runs_beyond_page(node, runs, of) if page.total > len(runs) else []
    numbers = (page.baseline, *(run.number for run in (*runs, *older)))
    latest = await node.ask(FindBenchmarks(limit=LATEST_BENCHMARKS, of=of))
    own = await node.ask(FindBenchmarks(runs=numbers, newest_only=True, of=of))
    benchmarks = (*latest, *(result for result in own if result not in latest))
    return RunList(tuple(runs), page.total, page.baseline, benchmarks, tuple(older))


async def skipped_files(node: Node) -> list[str]:
    """A note for each stored file that this connection has come upon and could not use."""
    skipped = await node.ask(SkippedFiles())
    return [f"{path} was skipped: {reason}." for path, reason in sorted(skipped.items())]


async def mark_imported(node: Node, server: Server, name: str) -> None:
    """Have the node keep, for the new profile, the secrets and hidden variables that were not copied into it."""
    if server.run:
        await node.ask(MarkImported(server.run, name))


async def store_flags(node: Node, server: Server) -> None:
    """Keep the engine's resolved flags in the record, apart from the log."""
    report = server.report
    if server.run and report.flags:
        effective = EffectiveSettings(report.flags, report.derived, report.kv_tokens, report.version)
        with contextlib.suppress(ServedeckError):
            await node.ask(StoreEffective(server.run, effective))


async def set_baseline(node: Node, number: int | None) -> None:
    if number is not None:
        await open_run(node, number)
    await node.ask(SetBaseline(number))
