"""Operations that look at a launch before it happens, and the one that starts and stops servers."""

from __future__ import annotations

from dataclasses import dataclass, field

from servedeck.backends.protocol.alerts import Alerting
from servedeck.backends.protocol.engines import Metering, ReadyCheck
from servedeck.backends.protocol.facts import CodeFacts, ModelFacts
from servedeck.backends.protocol.launchers import LauncherSettings, Preview, Surroundings
from servedeck.backends.protocol.operations.base import LongChange, Query
from servedeck.backends.protocol.records import RunRecord
from servedeck.backends.protocol.states import Role
from servedeck.backends.protocol.words import Variable, Word


@dataclass(frozen=True)
class SecretSources:
    """Which earlier runs hold a launch's secrets."""

    runs: list[int] = field(default_factory=list)
    """The runs to search first. The runs of this profile, role and port come next."""
    name: str = ""
    role: Role = ""
    port: int | None = None
    relaunch: int | None = None
    """For a relaunch, the earlier run whose whole environment is reused."""


@dataclass(frozen=True)
class Command:
    """A program to run on the node."""

    argv: list[Word]
    env: dict[str, Variable] = field(default_factory=dict)
    cwd: str = ""
    stop_command: list[str] = field(default_factory=list)
    log_command: list[str] = field(default_factory=list)
    secrets: SecretSources = field(default_factory=SecretSources)
    launcher: LauncherSettings | None = None


@dataclass(frozen=True)
class Space:
    """Where the node keeps its records, and how many bytes are free there and in /dev/shm."""

    state_dir: str
    state_writable: bool
    disk_free: int | None
    shm_free: int | None


@dataclass(frozen=True)
class PortHolder:
    """The process that listens on a port. If `pid` is None, it belongs to another user."""

    pid: int | None = None
    title: str = ""
    owner: str | None = None


@dataclass(frozen=True)
class Inspection:
    """What the node has found out about a launch, for the checks to judge."""

    program: str | None
    python: str | None
    cwd_exists: bool
    env: dict[str, str]
    models: dict[str, ModelFacts]
    space: Space
    has_key: bool = False
    port_holder: PortHolder | None = None
    start_problems: list[str] = field(default_factory=list)
    secret_problems: list[str] = field(default_factory=list)
    changed_secrets: list[str] = field(default_factory=list)
    script_changed_at: float | None = None
    """When the program, or the script that it is given, was last written."""
    preview: Preview = field(default_factory=Preview)
    image: str = ""
    """The digest of its container's image."""
    why_unseen: str = ""
    """Why its container could not be examined. The program and the folder are then assumed to exist."""
    home: str = ""
    """What `~` stands for in the launch's words."""


@dataclass(frozen=True)
class Inspect(Query[Inspection]):
    """Examines a launch on the node without starting it."""

    command: Command
    engine: str
    port: int
    models: dict[str, str]
    python: str
    earlier_python: str
    replaced_run: int | None


@dataclass(frozen=True)
class ReadSurroundings(Query[Surroundings]):
    launcher: LauncherSettings


@dataclass(frozen=True)
class PreviewStop(Query[Preview]):
    """How a server's launcher would stop it."""

    server: str
    is_replaced: bool


@dataclass(frozen=True)
class ConfigFile:
    text: str = ""
    error: str = ""


@dataclass(frozen=True)
class ReadConfig(Query[ConfigFile]):
    """Reads an engine's own config file, with its secrets masked."""

    path: str
    cwd: str
    launcher: LauncherSettings | None = None


@dataclass(frozen=True)
class CatalogOutput:
    """`code` is None where the program does not run, and `output` also where the engine is not installed."""

    code: CodeFacts | None
    output: str | None


@dataclass(frozen=True)
class ReadCatalog(Query[CatalogOutput]):
    """What an engine prints about its flags. The node caches it until the install changes."""

    command: Command
    package: str
    extra_env: dict[str, str]


@dataclass(frozen=True)
class FindPortHolder(Query["PortHolder | None"]):
    port: int


@dataclass(frozen=True)
class OwnAddress(Query[str]):
    """The node's first address that is not loopback."""


@dataclass(frozen=True)
class Survey:
    space: Space
    engines: dict[str, str | None]
    py_spy: str | None
    kills_at_logout: bool


@dataclass(frozen=True)
class TakeSurvey(Query[Survey]):
    """What `doctor` reports."""

    pythons: list[str]
    programs: dict[str, str]
    """Maps each engine to the name of its executable."""


@dataclass(frozen=True)
class StopOrder:
    """One server that a plan stops."""

    server: str
    was_alive: bool
    """Whether it was running when the plan was made."""
    stop_command: list[str] = field(default_factory=list)
    """If given, it replaces the stop_command in the run's record."""
    metering: Metering = field(default_factory=Metering)


@dataclass(frozen=True)
class LaunchOrder:
    """One server that a plan starts."""

    command: Command
    record: RunRecord
    ready: ReadyCheck
    needs_port: bool = True
    metering: Metering = field(default_factory=Metering)
    alerting: Alerting | None = None
    unnamed_port: int | None = None
    """The port that the engine uses if its flags name none."""
    has_node_port: bool = True
    """False in a container that does not publish its port."""

    @property
    def waits_for_peers(self) -> bool:
        """A router is started only once its prefill and decode servers are ready."""
        return self.record.role == "router"


@dataclass(frozen=True)
class Relaunch:
    """One earlier launch that a rollback brings back."""

    runs: list[int]
    """The runs of that launch. If all of them are still running, nothing is started."""
    launches: list[LaunchOrder]
    summary: str


@dataclass(frozen=True)
class Step:
    """Progress of a change."""

    text: str
    run: int | None = None
    """The first run that it launches."""
    paused: bool = False


@dataclass(frozen=True)
class ChangeResult:
    runs: list[int]
    error: str | None = None


@dataclass(frozen=True)
class ChangeServers(LongChange[ChangeResult, Step]):
    """Stops some servers, then starts some. A detached keeper does it, and rolls back if a launch fails.

    The reply comes once the launches have been started, apart from any that waits for its peers.
    """

    samples_first = True
    node: str
    """The operator's name for the node."""
    summary: str
    """The line for the activity log, which is written once the change has been made."""
    drain_s: float
    locked_profile: str = ""
    stops: list[StopOrder] = field(default_factory=list)
    launches: list[LaunchOrder] = field(default_factory=list)
    rollback: list[Relaunch] = field(default_factory=list)
    may_return: bool = False
    """Whether the stopped servers may have to come back, by this keeper or by the console."""
    next: RunRecord | None = None
    """If a restart has several launches, the first of them."""
    pause: bool = False
    """Waits between the stops and the launches until the request is cancelled, or its agent is gone."""
    stops_for_good: bool = False
    """Nothing is started in place of the stopped servers, so the operator's hold on them ends."""
    is_rollback: bool = False
    """A rollback ignores other operators' holds."""
    is_trial: bool = False
    """Another launch is expected next.

    A failure is rolled back only if none comes, and what a rollback needs is kept even after a success.
    """
