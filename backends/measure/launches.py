"""A server's past launches, each with its set-up and its benchmarks."""

import contextlib
from dataclasses import dataclass

from servedeck.backends.nodes.node import Node
from servedeck.backends.operations.setups import Setup, ran_beside
from servedeck.backends.protocol.operations.measuring import FindBenchmarks
from servedeck.backends.protocol.operations.runs import RunFilter, RunsOf, trial_server_name
from servedeck.backends.protocol.results import BenchResult, Level
from servedeck.backends.runs.lookup import PAGE, find_runs
from servedeck.backends.runs.run import Run
from servedeck.backends.runs.speeds import Load
from servedeck.profiles.errors import InputError

MOST_RUNS = 200


@dataclass(frozen=True)
class PastLaunch:
    """One launch. A deployment's launch has a run for each of its servers."""

    runs: tuple[Run, ...]
    setup: Setup
    benchmarks: tuple[BenchResult, ...]
    """Newest first."""

    @property
    def lead(self) -> Run:
        """The run that took the requests."""
        return min(self.runs, key=lambda run: (run.record.role != "router", run.number))

    @property
    def was_beside(self) -> bool:
        """Whether it ran beside the live server. Such figures compare only with each other."""
        return ran_beside(self.lead.record)

    @property
    def seconds_to_ready(self) -> float | None:
        """For a deployment, that of its slowest server on this node. The router starts last, and takes no time."""
        if not self.lead.status.ready_at:
            return None
        return max((run.seconds_to_ready for run in self.runs if run.seconds_to_ready is not None), default=None)

    @property
    def failed_run(self) -> Run | None:
        return next((run for run in self.runs if run.summary.state == "failed"), None)

    def levels(self, load: Load) -> list[Level]:
        return [level for level in map(load.level_of, self.benchmarks) if level]

    def usable_level(self, load: Load) -> Level | None:
        """The newest level without failed requests. At capacity, failures have already counted against the limits."""
        return next((level for level in self.levels(load) if load.slo or not level.errors), None)


async def _newest_runs(node: Node, where: RunFilter) -> list[Run]:
    runs: list[Run] = []
    while len(runs) < MOST_RUNS:
        page = await find_runs(node, where, PAGE, runs[-1].number if runs else None)
        runs += page
        if len(page) < PAGE:
            break
    return runs


async def past_launches(node: Node, server: RunsOf) -> list[PastLaunch]:
    """Newest first, with the trials that ran beside the server."""
    filters = [RunFilter(name=server.name) if server.role else RunFilter(of=server)]
    filters.append(RunFilter(name=trial_server_name(server.name, server.port)))
    found = {run.number: run for where in filters for run in await _newest_runs(node, where) if run.engine}
    benchmarks = await node.ask(FindBenchmarks(runs=tuple(found)))
    deployments: dict[object, list[Run]] = {}
    for number in sorted(found, reverse=True):
        deployments.setdefault(found[number].record.deployment_id or number, []).append(found[number])
    launches = []
    for runs in deployments.values():
        first = min(runs, key=lambda run: run.number)
        own = tuple(result for result in benchmarks if any(result.run == run.number for run in runs))
        with contextlib.suppress(InputError):  # a launch that cannot be made into a profile has no set-up
            launches.append(PastLaunch(tuple(runs), Setup.of_run(first, node.hello.env), own))
    return launches
