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
    """What the run was that this one brings back."""
    references: dict[str, str] = field(default_factory=dict)
    """By secret flag, the variable of its owner that it comes from."""
    run: int = 0
    token: str = ""
    snapshot: ProcessSnapshot | None = None


class Started(abc.ABC):
    """A launch that is under way, as its keeper follows it."""

    pid: int | None = None
    """Of its first process. None where that has ended already, or runs where the node cannot see it."""
    session: int | None = None
    instance: Instance | None = None
    container = ""
    """The id of the one that the engine's process must be in."""
    is_supervised = True
    """Whether the engine's process may come from elsewhere than the first one."""

    @abc.abstractmethod
    def is_running(self, status: RunStatus, is_identified: bool) -> bool:
        """`is_identified` says that the status has the engine's own process."""

    @abc.abstractmethod
    def pause(self, seconds: float) -> None:
        """Returns early where it has ended."""

    def let_go(self) -> None:  # noqa: B027
        """Once it is ready, and its launch needs no more following."""

    @abc.abstractmethod
    def finish(self) -> OwnerStatus:
        """How it has ended."""


class Stopping(Protocol):
    """The steps that a launcher makes a stop from."""

    status: RunStatus
    is_replaced: bool
    """Whether another server is to start in its place."""

    def step(self, text: str) -> None: ...

    def drain(self) -> float:
        """Waits for the requests of an engine that would drop them. Returns how long to wait after TERM."""

    def signal_tree(self) -> None: ...

    def wait_until_gone(self, seconds: float) -> bool: ...


class Launcher(abc.ABC):
    def site(self) -> Site:
        return Site()

    def surroundings(self) -> Surroundings:
        return Surroundings()

    def whole_argv(self, launch: Launch) -> list[str]:
        """As the first process would have it."""
        return launch.command.argv

    def why_not_allowed(self) -> str:
        """Empty where this user may start and stop through it."""
        return ""

    def preview(self, launch: Launch) -> Preview:
        return Preview()

    def fetch(self, launch: Launch, on_progress: Callable[[Progress], None]) -> None:  # noqa: B027
        """Gets what the node lacks, while the old server still serves."""

    @abc.abstractmethod
    def start(self, launch: Launch, log: int) -> Started:
        """`log` is the run's own, for a launcher that keeps none."""

    def status(self, instance: Instance) -> OwnerStatus:
        return OwnerStatus()

    def was_asked_to_end(self, instance: Instance) -> bool:
        """By somebody, through its owner."""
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
        """Removes what was kept for the way back to a run that is not needed any more, and says what it has done."""
        return []
