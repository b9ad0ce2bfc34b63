"""What the run records add to a failure: the last good run to compare it with, and the cause of a rollback."""

import contextlib
from dataclasses import dataclass

from servedeck.backends.nodes import reports
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.records import RunId, RunRecord
from servedeck.backends.protocol.report import Report
from servedeck.backends.runs.lookup import last_good_before, open_run, server_of
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import ServedeckError


@dataclass(frozen=True)
class RolledBack:
    """A failed launch that was rolled back."""

    node: str
    run: int
    record: RunRecord
    report: Report

    @property
    def id(self) -> RunId:
        return RunId(self.node, self.run)


async def compare_with_last_good(node: Node, server: Server) -> Run | None:
    """Returns the last good run on its port. If that is its own and it has failed, its fixes draw on that run."""
    good = await last_good_before(node, server)
    if good and server.state == "failed" and _is_own(good, server):
        node.compare_with(server, await _report_of(node, good))
    return good


async def add_fixes_from_last_good(node: Node) -> None:
    """For each failed server in the node's state. If its runs cannot be read, it keeps the fixes from its log."""
    for server in node.servers:
        if server.state == "failed":
            with contextlib.suppress(ServedeckError):
                await compare_with_last_good(node, server)


async def failure_behind(fleet: Fleet, server: Server, last_good: Run | None) -> RolledBack | None:
    """The failed launch whose rollback started this server. Another console may have made that launch."""
    cause = server.record.rollback_of
    if cause is None or cause.node not in fleet.nodes:
        return None
    failed = await open_run(fleet.node(cause.node), cause.run)
    if not (failed.engine and failed.report and failed.report.failure):
        return None
    good_report = None
    if last_good and _is_own(last_good, failed):
        good_report = await _report_of(fleet.node(server.node), last_good)
    requested = reports.requested_settings(failed.engine, failed.process.argv)
    report = failed.engine.advisor.advise(failed.report, good_report, requested)
    return RolledBack(failed.node, failed.number, failed.record, report)


def _is_own(good: Run, failed: Run | Server) -> bool:
    """Whether both are runs of the same server. Another profile may have had the port before."""
    return good.record.engine == failed.record.engine and server_of(failed).is_same_server(server_of(good))


async def _report_of(node: Node, run: Run) -> Report | None:
    return (await open_run(node, run.number)).report
