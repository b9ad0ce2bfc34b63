"""A server, as the operator sees it at one moment."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.bottlenecks import Bottleneck, Launched, find_bottleneck
from servedeck.backends.engines.other import OTHER
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.recent import TrafficPoint
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.readings import URL_SERVER, ProcessInfo, ServerReading, server_id
from servedeck.backends.protocol.records import Owner, Restart, RunRecord, RunStatus, StopRecord
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.sharing import Hold
from servedeck.backends.protocol.states import Role, State
from servedeck.backends.protocol.traffic import Health, Serving, Traffic
from servedeck.profiles.values import counted


class ServerId(NamedTuple):
    """One launch of a server: its node, and its id there."""

    node: str
    key: str

    @classmethod
    def of_run(cls, node: str, run: int) -> "ServerId":
        return cls(node, server_id(run))


class Address(NamedTuple):
    """Where a server is, whichever launch is there now."""

    node: str
    port: int


@dataclass(frozen=True)
class Server:
    """A profile's server on a node, or a process that was found there, with its latest run."""

    node: str
    reading: ServerReading
    """What the node says of it, with its verdict."""
    report: Report
    """The node's report, with the command line's flags, the live rate and the fixes."""
    note: str = ""
    phase_s: dict[str, float | None] = field(default_factory=dict)
    elapsed_s: float | None = None
    """The time since it became ready or began to stop. Otherwise, the time that it has spent starting."""
    quiet_s: float | None = None
    recent: tuple[TrafficPoint, ...] = ()
    """The finished 10 s steps of the last 15 minutes in which it was seen ready, oldest first."""
    serving: Serving | None = None
    """None until it has been ready, and once it has ended."""
    hold: Hold | None = None

    @property
    def id(self) -> str:
        return self.reading.id

    @property
    def full_id(self) -> ServerId:
        return ServerId(self.node, self.id)

    @property
    def port(self) -> int:
        return self.reading.port

    @property
    def address(self) -> Address:
        return Address(self.node, self.port)

    @property
    def record(self) -> RunRecord:
        return self.reading.record

    @property
    def status(self) -> RunStatus:
        return self.reading.status

    @property
    def stop(self) -> StopRecord | None:
        return self.reading.stop

    @property
    def restart(self) -> Restart | None:
        return self.status.restart

    @property
    def run(self) -> int | None:
        return self.record.run

    @property
    def pid(self) -> int | None:
        return self.status.pid

    @property
    def owner(self) -> Owner:
        return self.record.owner

    @property
    def alive(self) -> bool:
        return self.reading.alive

    @property
    def processes(self) -> tuple[ProcessInfo, ...]:
        return self.reading.processes

    @property
    def argv(self) -> tuple[str, ...]:
        return self.reading.argv

    @property
    def env(self) -> dict[str, str] | None:
        return self.reading.env

    @property
    def has_log(self) -> bool:
        return self.reading.has_log

    @property
    def settled(self) -> bool:
        """False while more of a failure's lines may follow."""
        return self.reading.settled

    @property
    def engine(self) -> Engine:
        return ENGINES.get(self.report.engine, OTHER)

    @property
    def state(self) -> State:
        return self.report.state

    @property
    def health(self) -> Health | None:
        return self.serving.health if self.serving and self.state == "ready" else None

    @property
    def health_is_in_doubt(self) -> bool:
        if self.serving:
            return self.serving.is_in_doubt
        return self.alive and self.status.ready_at is not None

    @property
    def traffic(self) -> Traffic | None:
        return self.serving.traffic if self.serving and self.state == "ready" else None

    @property
    def requests_in_flight(self) -> int:
        """Running and queued requests, as of the latest poll."""
        throughput = self.report.throughput
        if throughput is None:
            return 0
        return (throughput.running or 0) + (throughput.queued or 0)

    @functools.cached_property
    def bottleneck(self) -> Bottleneck | None:
        if self.traffic is None or self.health == "stalled" or not (self.traffic.running or self.traffic.queued):
            return None
        return find_bottleneck(self.traffic, Launched(self.settings, self.report), self.engine.advisor.relief)

    @property
    def is_in_trouble(self) -> bool:
        """Whether it is failed, stalled or degraded.

        A suspended process counts: its state is `unknown`, and it is stalled.
        """
        is_unwell = self.serving is not None and self.serving.health in ("stalled", "degraded")
        return self.awaits_dismissal or (is_unwell and self.state in ("ready", "unknown"))

    @property
    def owes_an_answer(self) -> bool:
        """Whether it should be serving, but has not answered."""
        return self.alive and self.state == "unknown" and not (self.status.unproved or self.is_in_trouble)

    @property
    def trouble(self) -> str | None:
        """Why `status --check` fails for it. That includes a server whose health cannot be checked."""
        if self.awaits_dismissal:
            return f"{self.label} has failed. {self.report.failure.summary if self.report.failure else ''}".strip()
        if self.serving and self.is_in_trouble:
            return f"{self.label} is {self.serving.health}. {self.serving.reason}"
        if self.owes_an_answer:
            return f"{self.label} is not answering ({self.note})."
        if self.serving and self.serving.has_unchecked_limits:
            return f"{self.label} does not time its requests, so the limits in its [slo] cannot be checked."
        return None

    @property
    def name(self) -> str:
        return self.record.name

    @functools.cached_property
    def settings(self) -> Settings:
        """What it runs with: the effective settings, and the command line where those are not known."""
        return {**self.engine.settings_of(self.argv), **self.report.effective}

    @property
    def role(self) -> Role:
        return self.engine.topology.role_of(self.settings)

    @property
    def launch_id(self) -> str:
        """The id that it shares with the servers launched together with it. A found server has its own id."""
        return self.record.deployment_id or self.id

    @property
    def deployment_addresses(self) -> list[Address]:
        servers = self.record.deployment_servers
        if len(servers) < 2:
            return [self.address]
        return [Address(server.node, server.port) for server in servers]

    @property
    def present(self) -> bool:
        """Whether there is anything of it to stop."""
        return self.alive or bool(self.processes) or self.reading.is_retried

    @property
    def awaits_dismissal(self) -> bool:
        """Whether it has failed, and nobody has acknowledged that with a stop."""
        return self.state == "failed" and not (self.stop and self.stop.done)

    @property
    def missed_its_rollback(self) -> bool:
        """Whether its plan promised a rollback that the node could not make. Its note then says why."""
        if self.record.rollback_of and not self.status.ready_at:
            return self.state == "failed"
        restart = self.restart
        if restart is None:
            return False
        return bool(restart.problems) or (restart.owes_rollback and not self.reading.has_keeper)

    @property
    def label(self) -> str:
        where = self.node if self.id == URL_SERVER else f"{self.node}:{self.port}"
        label = f"{self.name or self.engine.title} on {where}"
        return f"{label} (run {self.run})" if self.run else label

    @property
    def owner_text(self) -> str:
        """Empty for a plain process."""
        launcher = self.record.launcher
        if launcher is None:
            return f"under {self.record.supervisor}" if self.record.supervisor else ""
        inside = "inside " if launcher.is_guest else ""
        restarts = self.reading.restarts if self.alive else None
        restarted = f", restarted {counted(restarts, 'time')}" if restarts else ""
        return f"{inside}{launcher.title} {launcher.target}{restarted}"

    def _launcher_document(self) -> dict[str, Any] | None:
        if self.id == URL_SERVER:
            return None
        launcher = self.record.launcher
        instance = self.status.instance
        network = self.status.network
        if launcher:
            kind: str = launcher.kind
        elif self.owner.is_supervisor:
            kind = "command" if self.record.stop_command else "other"
        else:
            kind = "process"
        container = network.container if network else None
        return {
            "kind": kind,
            "id": instance.id if instance else container,
            "name": launcher and (launcher.name or launcher.container or launcher.service or launcher.unit),
            "image": (instance.image_digest or None) if instance else None,
            "restarts": self.reading.restarts,
        }

    def document(self) -> dict[str, Any]:
        serving = self.serving if self.state == "ready" else None
        models = serving.models if serving else ()
        bottleneck = self.bottleneck
        return {
            **self.report.document(),
            "pid": self.pid,
            "port": self.port,
            "run": self.run,
            "profile": self.name or None,
            "note": self.note or None,
            "models": [{"name": name, "status": status} for name, status in models] or None,
            "health": self.health,
            "health_reason": serving.reason if serving else None,
            "traffic": encode(self.traffic),
            "hold": encode(self.hold),
            "launcher": self._launcher_document(),
            "limited_by": bottleneck.document() if bottleneck else None,
        }
