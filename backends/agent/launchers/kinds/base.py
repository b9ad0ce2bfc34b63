"""What every launcher does: start a server, say how it stands, give its log and stop it."""

from __future__ import annotations

import abc
from dataclasses import dataclass, field
from typing import Callable, Protocol

from servedeck.backends.agent.installs.site import Site
from servedeck.backends.agent.logs.sources import OwnerLog
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.procs import Process
from servedeck.backends.agent.store.parts import ExactCommand, ProcessSnapshot
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.launchers import Instance, OwnerStatus, Preview, Surroundings
from servedeck.backends.protocol.records import RunStatus
from servedeck.backends.protocol.report import Progress


@dataclass(frozen=True)
class Launch:
    """What is to be started, with its secrets filled in."""

    engine: EngineTraits
    command: ExactCommand
    own_env: dict[str, str] = field(default_factory=dict, repr=False)
    """The part of the command's variables that it does not inherit."""
    secrets: list[str] = field(default_factory=list, repr=False)
    returning: Instance | None = None
    """For a relaunch, the container or the unit's start that the earlier run had."""
    references: dict[str, str] = field(default_factory=dict)
    """Maps each secret flag to the owner's variable that supplies its value."""
    run: int = 0
    token: str = ""
    snapshot: ProcessSnapshot | None = None


class Started(abc.ABC):
    """A launch that is under way, as its keeper follows it."""

    pid: int | None = None
    """The pid of its first process. None if that has ended already, or is not visible on the node."""
    session: int | None = None
    instance: Instance | None = None
    container = ""
    """The id of the container that the engine's process must be in, if any."""
    is_supervised = True
    """Whether the engine's process may be started by a supervisor, and so not descend from the first process."""

    @abc.abstractmethod
    def is_running(self, status: RunStatus, is_identified: bool) -> bool:
        """`is_identified` says that the status has the engine's own process."""

    @abc.abstractmethod
    def pause(self, seconds: float) -> None:
        """Sleeps, but returns early if the server ends."""

    def let_go(self) -> None:  # noqa: B027
        """Called once the server is ready, to release whatever was only needed to follow its launch."""

    @abc.abstractmethod
    def finish(self) -> OwnerStatus:
        """Called once the server has ended. Returns how it ended."""


class Stopping(Protocol):
    """The building blocks from which a launcher makes up a stop."""

    status: RunStatus
    is_replaced: bool
    """Whether another server is to start in its place."""

    def step(self, text: str) -> None: ...

    def drain(self) -> float:
        """Waits for the requests of an engine that would drop them. Returns how long to wait after TERM."""

    def signal_tree(self) -> None: ...

    def wait_until_gone(self, seconds: float) -> bool: ...


class Launcher(abc.ABC):
    """Starts and stops servers through one kind of owner. Only `start` and `stop` are required."""

    def site(self) -> Site:
        return Site()

    def surroundings(self) -> Surroundings:
        return Surroundings()

    def whole_argv(self, launch: Launch) -> list[str]:
        """The full command of the first process, including any entry point."""
        return launch.command.argv

    def why_not_allowed(self) -> str:
        """Empty where this user may start and stop through it."""
        return ""

    def preview(self, launch: Launch) -> Preview:
        return Preview()

    def fetch(self, launch: Launch, on_progress: Callable[[Progress], None]) -> None:  # noqa: B027
        """Downloads what the launch needs, such as its image, while the old server is still serving."""

    @abc.abstractmethod
    def start(self, launch: Launch, log: int) -> Started:
        """`log` is a handle to the run's log file, for a launcher whose owner keeps no log."""

    def status(self, instance: Instance) -> OwnerStatus:
        return OwnerStatus()

    def was_asked_to_end(self, instance: Instance) -> bool:
        """Whether somebody stopped it through its owner."""
        return False

    def log(self, instance: Instance) -> OwnerLog | None:
        return None

    def preview_stop(self, status: RunStatus, is_replaced: bool) -> Preview:
        return Preview()

    @abc.abstractmethod
    def stop(self, stopping: Stopping) -> None: ...

    def send_signal(self, status: RunStatus, process: Process, number: int) -> None:
        procs.send_signal(process.pid, process.start, number)

    def tidy(self, is_needed: Callable[[int], bool]) -> list[str]:
        """Removes what was kept for rolling back to runs that are no longer needed. Returns a line for each thing."""
        return []
