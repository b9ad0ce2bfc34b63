"""Operations for benchmarks and probes, and for their stored results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, Tuple, Union

from servedeck.backends.protocol.answers import Fingerprint, PromptKind
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.engines import Metering, Route
from servedeck.backends.protocol.launchers import LauncherSettings
from servedeck.backends.protocol.operations.base import Change, LongChange, Query, Target
from servedeck.backends.protocol.operations.loading import LoadProgress
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.probe_results import Backend, ProbeResult, Topology
from servedeck.backends.protocol.results import AbResult, BenchResult, Metric, StoredResult

ProbePhase = Literal["import", "init", "measure", "graph", "done"]


@dataclass(frozen=True)
class AnswerPrompt:
    """One prompt of a fingerprint."""

    label: str
    kind: PromptKind
    body: dict[str, Any]


@dataclass(frozen=True)
class TakeFingerprint(LongChange[Fingerprint, LoadProgress]):
    """Asks a server each prompt alone, and then all at once. Its run keeps the first fingerprint that is taken."""

    target: Target
    prompts_id: str
    prompts: tuple[AnswerPrompt, ...]
    model: dict[str, Any]
    salt_field: str
    """The request field that partitions the prefix cache: requests share it only if their values match."""
    uncached_fields: dict[str, Any]
    harmful_sleep: tuple[Route, ...]


@dataclass(frozen=True)
class ReadFingerprint(Query["Fingerprint | None"]):
    """A run's stored answers to one set of prompts."""

    run: int
    prompts_id: str


@dataclass(frozen=True)
class TorchSearch:
    """The first interpreter that has torch, and why each earlier candidate was rejected."""

    python: str | None
    rejected: tuple[str, ...]


@dataclass(frozen=True)
class FindTorch(Query[TorchSearch]):
    """Looks for an interpreter that has torch."""

    env: dict[str, str]
    candidates: tuple[str, ...]
    also_defaults: bool
    """Whether to go on to the agent's own Python and the login's."""
    launcher: LauncherSettings | None = None
    """If given, the search runs in this launcher's container."""


@dataclass(frozen=True)
class HasNccl(Query[bool]):
    """Whether an interpreter's torch was built with NCCL."""

    python: str
    env: dict[str, str]
    launcher: LauncherSettings | None = None


@dataclass(frozen=True)
class NcclSettings:
    """NCCL's variables in the login's environment, and in its own files, which any variable overrides."""

    login: dict[str, str]
    files: dict[str, str]


@dataclass(frozen=True)
class ReadNcclSettings(Query[NcclSettings]):
    """Reads the NCCL settings that come from the node, and not from a server's variables."""

    server_env: dict[str, str] | None
    """The server's variables, since NCCL_CONF_FILE among them can name another file."""


@dataclass(frozen=True)
class ReadTopology(Query[Topology]):
    """Asks the driver how the GPUs are connected."""


@dataclass(frozen=True)
class FindFreePort(Query[int]):
    """A port that nothing listens on."""


@dataclass(frozen=True)
class ProbeJob:
    """What all the ranks of a probe are told, on every node."""

    backend: Backend
    world: int
    sizes: tuple[int, ...]
    repeats: int
    rendezvous: str
    """The address at which the ranks meet. Empty on a single node, where they meet through a file."""
    timeout_s: float


@dataclass(frozen=True)
class RankMessage:
    """One line from a rank: a new `phase`, the timings of a `size`, or a `graph_error`."""

    rank: int
    phase: ProbePhase | None = None
    bytes: int | None = None
    torch: str | None = None
    nccl: str | None = None
    size: int | None = None
    eager_us: tuple[float, ...] | None = None
    graph_us: tuple[float, ...] | None = None
    correct: bool | None = None
    graph_error: str | None = None


@dataclass(frozen=True)
class RanksStarted:
    """The processes of a node's ranks."""

    pids: tuple[int, ...]


@dataclass(frozen=True)
class RankPhase:
    """What a rank is doing, and at which size."""

    rank: int
    phase: ProbePhase
    bytes: int | None = None


@dataclass(frozen=True)
class RankDeath:
    """A rank that ended before the probe did."""

    last_phase: RankPhase
    status: int | None
    reason: str


@dataclass(frozen=True)
class RankHang:
    """Ranks that made no progress for as long as was allowed."""

    seconds: float
    phases: tuple[RankPhase, ...]
    suspended: tuple[int, ...]


@dataclass(frozen=True)
class RanksOutcome:
    """What one node's ranks said, and how they ended."""

    messages: tuple[RankMessage, ...]
    failure: RankDeath | RankHang | Literal["cancelled"] | None
    transports: tuple[tuple[int, int, str], ...]
    surviving_pids: tuple[int, ...]
    stuck_gpus: tuple[int, ...]
    nccl_warning: str = ""
    log: str | None = None
    """After a failure or a wrong sum, the file with the ranks' output and NCCL's log."""


@dataclass(frozen=True)
class RunRanks(LongChange[RanksOutcome, Union[RanksStarted, RankPhase]]):
    """Runs one node's ranks of an allreduce probe."""

    job: ProbeJob
    python: str
    env: dict[str, str]
    first_rank: int
    ranks: int
    gpu_uuids: tuple[str, ...]
    start_s: float
    size_s: float
    launcher: LauncherSettings | None = None


@dataclass(frozen=True)
class SaveResult(Change[None]):
    """Stores a result, replacing any result of the same kind and time."""

    needs_shell = False

    result: StoredResult
    activity: str = ""
    """A line for the node's activity log."""


@dataclass(frozen=True)
class FindBenchmarks(Query[Tuple[BenchResult, ...]]):
    """Stored benchmarks, newest first. A field that is None sets no condition."""

    needs_shell = False

    limit: int | None = None
    node: str | None = None
    runs: tuple[int | None, ...] | None = None
    newest_only: bool = False
    """Keeps only the newest of each run and workload."""
    of: RunsOf | None = None
    with_timings: bool = False


@dataclass(frozen=True)
class FindComparisons(Query[Tuple[AbResult, ...]]):
    """Stored comparisons, newest first. A field that is None sets no condition."""

    limit: int | None = None
    hardware: str | None = None
    metric: Metric | None = None
    concurrency: int | None = None
    of: RunsOf | None = None
    """Keeps only the comparisons that launched a run of this server."""


@dataclass(frozen=True)
class FindProbes(Query[Tuple[ProbeResult, ...]]):
    """Stored probes, newest first. A field that is None sets no condition."""

    limit: int | None = None
    hardware: str | None = None
    backend: Backend | None = None
    world_size: int | None = None


@dataclass(frozen=True)
class ReadCounts(Query[Counts]):
    """A server's totals, as far as its API gives them."""

    needs_shell = False
    target: Target
    metering: Metering


@dataclass(frozen=True)
class MarkBenchmark(Change[None]):
    """Marks a benchmark's start or end, so that history does not count its load as users' traffic.

    The mark also ends when the agent does.
    """

    needs_shell = False
    server: str
    is_running: bool
