"""The parts of a run's record that may leave the node. Each is one JSON file in the run's folder."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, Tuple

from servedeck.backends.protocol.codec import unknown_keys
from servedeck.backends.protocol.launchers import FoundLaunch, Instance, LauncherSettings, Network
from servedeck.backends.protocol.report import Progress
from servedeck.backends.protocol.states import CauseId, Phase, Role, State

ProcessId = Tuple[int, int]
"""A pid with its start time, which tells it from a later process of the same number."""
HiddenSource = Literal["login", "kept", "lost"]
OwnerKind = Literal["servedeck", "shell", "launcher", "supervisor"]
RestartStage = Literal["starting", "guarding", "rolling_back", "restoring", "done"]
"""`guarding` waits for the launch to be ready or to fail, and `restoring` for what the rollback has started."""


@dataclass(frozen=True)
class Owner:
    """Who starts and stops a server."""

    kind: OwnerKind
    name: str

    @property
    def is_supervisor(self) -> bool:
        """Whether the server must be stopped through its owner, and never signalled directly."""
        return self.kind not in ("servedeck", "shell")


@dataclass(frozen=True)
class StoredRole:
    """What the node needs to know of a profile's role. The rest is carried in `unknown`."""

    command: list[str] = field(default_factory=list)
    flags: dict[str, Any] = field(default_factory=dict)
    env: dict[str, Any] = field(default_factory=dict)
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class StoredProfile:
    """A profile as it was launched, without its secrets."""

    env: dict[str, Any]
    command: list[str] = field(default_factory=list)
    flags: dict[str, Any] = field(default_factory=dict)
    roles: dict[str, StoredRole] = field(default_factory=dict)
    stop_command: list[str] = field(default_factory=list)
    log_command: list[str] = field(default_factory=list)
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class DeploymentServer:
    node: str
    port: int
    role: Role


@dataclass(frozen=True)
class Deployment:
    """The servers that one plan launched together."""

    servers: list[DeploymentServer] = field(metadata={"json": "members"})
    id: str = ""


@dataclass(frozen=True)
class RunId:
    node: str
    run: int


@dataclass(frozen=True)
class FallbackRun:
    """A run on the same node that comes back if this launch fails."""

    run: int
    label: str


@dataclass(frozen=True)
class PredictedMemory:
    """What a launch's plan expected of its fullest GPU, in GiB."""

    total_gib: float
    free_gib: float | None
    """The free memory before the launch. None if that was a guess."""
    gpus: int
    """The number of GPUs. 0 means that the figures are of the host's memory."""
    weights_gib: float
    kv_gib: float | None = None
    kv_tokens: list[int] | None = None
    """The lowest and the highest estimate."""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class RunRecord:
    """run.json: what a run was asked to be. The node fills in the fields from `run` on."""

    engine: str
    port: int
    name: str = ""
    role: Role = ""
    path: str | None = None
    profile: StoredProfile | None = None
    edits: list[str] = field(default_factory=list)
    kept_profile: StoredProfile | None = None
    """In a trial of a server that has no profile file, the profile that counts as the saved one."""
    stop_command: list[str] = field(default_factory=list)
    launcher: LauncherSettings | None = None
    deployment: Deployment | None = None
    rollback_of: RunId | None = None
    falls_back_to: list[FallbackRun] = field(default_factory=list)
    predicted: PredictedMemory | None = None
    run: int | None = None
    argv: list[str] = field(default_factory=list)
    env: dict[str, str] | None = None
    """None where the process is another user's."""
    cwd: str | None = None
    user: str | None = None
    started: float = 0
    without_wrapper: bool = False
    """A rollback started the engine's own command, since its wrapper had changed."""
    adopted: bool = field(default=False, metadata={"json": "found"})
    """It was found running. Only such a run has a `program`, a `log` of its own and a `supervisor`."""
    program: str | None = None
    log: str | None = None
    supervisor: str | None = None
    """The name of its owner, if servedeck has no launcher for that owner."""
    found_launch: FoundLaunch | None = None
    hidden: dict[str, HiddenSource] | None = None
    """Where a relaunch would get each hidden variable from. It is worked out when the record leaves the node."""
    unknown: dict[str, Any] = unknown_keys()

    @property
    def owner(self) -> Owner:
        if self.launcher:
            return Owner("launcher", self.launcher.title)
        if self.supervisor:
            return Owner("supervisor", self.supervisor)
        if self.stop_command:
            return Owner("supervisor", self.stop_command[0])
        return Owner("shell", self.user or "") if self.adopted else Owner("servedeck", self.user or "")

    @property
    def launched_argv(self) -> list[str]:
        """The command that starts it again."""
        if self.found_launch:
            return [*self.found_launch.command, *self.found_launch.words]
        return [self.program or self.argv[0], *self.argv[1:]]

    @property
    def has_owners_log(self) -> bool:
        """Whether its output goes to a container's log or to systemd's journal."""
        return self.launcher is not None and not (self.launcher.is_guest or self.log)

    @property
    def deployment_id(self) -> str:
        return self.deployment.id if self.deployment else ""

    @property
    def deployment_servers(self) -> list[DeploymentServer]:
        return self.deployment.servers if self.deployment else []

    @property
    def profile_command(self) -> list[str]:
        """The words of `argv` before the profile's flags. Empty where the engine's usual command was used."""
        if self.profile is None:
            return []
        role = self.profile.roles.get(self.role)
        if role and (role.command or self.role == "router"):
            return role.command
        return self.profile.command

    @property
    def profile_env(self) -> dict[str, Any]:
        return self.profile.env if self.profile else {}


@dataclass(frozen=True)
class ProcessRecord:
    """process.json: the engine's own command line and environment, which a wrapper may have added to."""

    argv: list[str]
    env: dict[str, str] | None = None
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class PhaseMark:
    """The moment at which a launch entered a phase."""

    name: Phase
    time: float
    used_mib: dict[str, int | None] = field(default_factory=dict)
    """The memory in use on each GPU, by UUID."""


@dataclass(frozen=True)
class LogMark:
    """A log file's size and a digest of its last bytes. They show later whether the file has been overwritten."""

    size: int
    digest: str


@dataclass(frozen=True)
class Restart:
    """How far a keeper has come with a plan. It is stored in the status of the plan's first run."""

    stage: RestartStage
    runs: list[int]
    """The plan's own launches so far."""
    rolls_back: bool = False
    is_trial: bool = False
    error: str | None = None
    """Why a later launch of the plan got no run."""
    restored: list[list[int]] = field(default_factory=list)
    """The runs that the rollback started, by deployment."""
    rollback_steps: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unknown: dict[str, Any] = unknown_keys()

    @property
    def waits_for_next_trial(self) -> bool:
        return self.is_trial and self.stage in ("starting", "guarding")

    @property
    def owes_rollback(self) -> bool:
        """Whether a failure would still have to be rolled back."""
        return self.rolls_back and self.stage not in ("restoring", "done")


@dataclass(frozen=True)
class RunStatus:
    """status.json: what has been seen of a run. These are facts; the judge turns them into a state."""

    port: int | None = None
    """The port that clients connect to on the node. A wrapper may have changed it from the one that was asked for."""
    boot: str | None = None
    token: str | None = None
    keeper: ProcessId | None = None
    pid: int | None = None
    start: int | None = None
    session: int | None = None
    process_ids: list[ProcessId] = field(default_factory=list, metadata={"json": "members"})
    workers: dict[str, str] = field(default_factory=dict)
    """The titles of its essential worker processes, by pid."""
    steps: list[str] = field(default_factory=list)
    phases: list[PhaseMark] = field(default_factory=list)
    launched: float | None = None
    ready_at: float | None = None
    ready_seen_late: bool = False
    """No keeper was watching, so it may have been ready long before `ready_at`."""
    unanswered: str | None = None
    """Why the last readiness request failed."""
    unproved: str | None = None
    """Why its socket cannot be proved to be its own. No request is sent to such a server."""
    ended: float | None = None
    exit: int | None = None
    error: str | None = None
    """Why it was not started."""
    cause: CauseId | None = None
    oom_kill: str | None = None
    """How the kernel or its owner showed that one of its processes was killed for lack of memory."""
    rebooted: bool = False
    log_mark: LogMark | None = None
    log_lost: bool = False
    """The end of its log could not be copied into the record."""
    log_in_place: bool = False
    """Its log was not copied, and is still intact in the user's own file."""
    restart: Restart | None = None
    inner_port: int | None = None
    """The port that it listens on inside its container. Set only with `network`."""
    network: Network | None = None
    instance: Instance | None = None
    restarts: int | None = None
    """How often its owner had started it again by itself, when it was found."""
    was_asked_to_end: bool = False
    """Somebody stopped it through its owner."""
    pull: Progress | None = None
    unknown: dict[str, Any] = unknown_keys()

    @property
    def has_no_node_port(self) -> bool:
        return self.network is not None and self.network.hides(self.inner_port or 0)


@dataclass(frozen=True)
class StopRecord:
    """stop.json: who stopped a run, or acknowledged its failure."""

    user: str
    keeper: ProcessId
    time: float | None = None
    was: State | None = None
    cause: CauseId | None = None
    summary: str = ""
    """With `cause`, the failure that it had when it was stopped. Its log may not show that failure."""
    next: RunRecord | None = None
    """The launch that was to follow, where a restart has several."""
    done: bool = False
    failed: bool = False
    error: str = ""
    unknown: dict[str, Any] = unknown_keys()


@dataclass(frozen=True)
class Notes:
    """notes.json: what operators have added to a run."""

    note: str = ""
    cap_bytes: int | None = None
    imported_as: list[str] = field(default_factory=list)
    answers_accepted_by: str | None = None
    """Who has let its set-up win although its answers changed."""
    is_hidden: bool = False
    """Whether it is hidden from the table of experiments."""
    unknown: dict[str, Any] = unknown_keys()
