"""A node's whole state at one moment. It travels as a `Sample`, which holds only the changes."""

from __future__ import annotations

from dataclasses import dataclass, field

from servedeck.backends.protocol.deltas import difference, patched
from servedeck.backends.protocol.messages import Sample
from servedeck.backends.protocol.readings import GpuReading, NodeReading, ServerReading


@dataclass(frozen=True)
class Snapshot:
    time: float = 0
    node: NodeReading = field(default_factory=NodeReading)
    gpus: tuple[GpuReading, ...] = ()
    servers: dict[str, ServerReading] = field(default_factory=dict)

    def _gpu(self, position: int) -> GpuReading | None:
        return self.gpus[position] if position < len(self.gpus) else None

    def changes_since(self, earlier: Snapshot) -> Sample:
        return Sample(
            self.time,
            difference(earlier.node, self.node),
            [difference(earlier._gpu(position), gpu) for position, gpu in enumerate(self.gpus)],
            {key: difference(earlier.servers.get(key), server) for key, server in self.servers.items()},
        )

    def after(self, sample: Sample) -> Snapshot:
        return Snapshot(
            sample.time,
            patched(NodeReading, self.node, sample.node),
            tuple(patched(GpuReading, self._gpu(position), delta) for position, delta in enumerate(sample.gpus)),
            {key: patched(ServerReading, self.servers.get(key), delta) for key, delta in sample.servers.items()},
        )
