"""A server's stored runs and results, read again whenever something happens on its node."""

import contextlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.runs.failures import compare_with_last_good
from servedeck.backends.runs.lookup import PAGE, RunList, last_good, list_runs
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import ServedeckError

if TYPE_CHECKING:
    from servedeck.backends.protocol.results import AbResult


@dataclass
class Archive:
    node: Node
    of: RunsOf | None
    """Whose runs they are. None for the whole node."""
    run_list: RunList = field(default_factory=RunList)
    comparison: "AbResult | None" = None
    last_good: Run | None = None
    limit: int = PAGE
    is_loaded: bool = False
    _read_for: object = None
    _readings: int = 0

    def claim_reading(self) -> bool:
        """True once after each change on the node. The caller must then start a `read`."""
        state = self.node.state
        if state.age_s is None or state.stale:
            self.mark_outdated()  # a reading may have been cut short
            return False
        node_state = (
            [(server.id, server.state, server.settled) for server in state.servers],
            state.activity,
            self.limit,
        )
        is_outdated = node_state != self._read_for
        self._read_for = node_state
        return is_outdated

    def mark_outdated(self) -> None:
        self._read_for = None

    async def read(self, server: Server | None) -> None:
        """Of two readings that overlap, the later one counts."""
        from servedeck.backends.measure.storing import last_comparison
        from servedeck.backends.protocol.operations.measuring import FindBenchmarks

        node = self.node
        self._readings += 1
        reading = self._readings
        with contextlib.suppress(ServedeckError):
            if node.spec.url:  # its results lie among this machine's own
                self.run_list = RunList(benchmarks=await node.ask(FindBenchmarks(limit=PAGE, node=node.name)))
                self.is_loaded = True
                return
            run_list = await list_runs(node, self.limit, self.of)
            comparison = await last_comparison(node, self.of) if self.of else None
            good = await self.find_last_good(server)
            if reading == self._readings:
                self.run_list = run_list
                self.comparison = comparison
                self.last_good = good
                self.is_loaded = True

    async def find_last_good(self, server: Server | None) -> Run | None:
        if server:
            return await compare_with_last_good(self.node, server)
        return await last_good(self.node, self.of.name, self.of.role, self.of.port or 0) if self.of else None
