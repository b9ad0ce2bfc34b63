"""Immutable pictures of a node, for widgets and commands to show."""

from dataclasses import dataclass, field
from typing import Any

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.other import OTHER
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.protocol.report import Report

Json = dict[str, Any]
STALE_S = 3
_THROTTLES = {0x8: "hardware slowdown", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}
POWER_CAP = 0x4


@dataclass(frozen=True)
class Holder:
    pid: int
    mib: int | None
    title: str | None = None
    """None where the driver names a process that this node's /proc does not have."""
    owner: str | None = None
    server: str | None = None
    rank: str = ""

    def __str__(self) -> str:
        return f"{self.title} (pid {self.pid}, {self.owner})" if self.title else f"pid {self.pid} of another namespace"


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str | None = None
    name: str | None = None
    used_mib: int | None = None
    free_mib: int | None = None
    total_mib: int | None = None
    util: int | None = None
    temp_c: int | None = None
    power_w: int | None = None
    power_limit_w: int | None = None
    throttle: int | None = None
    ecc_errors: int | None = None
    xid: int | None = None
    mig: bool | None = None
    unified: bool | None = None
    problem: str | None = None
    age_s: int | None = None
    holders: tuple[Holder, ...] = ()

    @property
    def throttled(self) -> str:
        return ", ".join(dict.fromkeys(text for bit, text in _THROTTLES.items() if (self.throttle or 0) & bit))

    @property
    def trouble(self) -> str:
        signs = [self.problem, self.age_s and f"no answer for {self.age_s}s", self.xid and f"Xid {self.xid}"]
        signs += [
            self.ecc_errors and f"{self.ecc_errors} ECC errors",
            self.throttled and f"throttled: {self.throttled}",
        ]
        return "; ".join(str(sign) for sign in signs if sign)

    @property
    def unattributed_mib(self) -> int:
        return max(0, (self.used_mib or 0) - sum(holder.mib or 0 for holder in self.holders if holder.title))

    def document(self) -> Json:
        memory = {f"memory_{kind}_mib": getattr(self, f"{kind}_mib") for kind in ("used", "free", "total")}
        load = {"utilization_pct": self.util, "temperature_c": self.temp_c, "power_w": self.power_w}
        holders = [
            {"pid": h.pid, "memory_mib": h.mib, "name": h.title, "user": h.owner, "rank": h.rank or None}
            for h in self.holders
        ]
        return {
            "index": self.index,
            "uuid": self.uuid,
            "name": self.name,
            **memory,
            **load,
            "trouble": self.trouble or None,
            "processes": holders,
        }


@dataclass(frozen=True)
class Server:
    node: str
    id: str
    report: Report
    port: int
    run: int | None = None
    pid: int | None = None
    alive: bool = False
    record: Json = field(default_factory=dict)
    """What the run was asked to be."""
    argv: tuple[str, ...] = ()
    env: dict[str, str] | None = None
    members: tuple[Json, ...] = ()
    stop: Json | None = None
    steps: tuple[str, ...] = ()
    note: str = ""
    has_log: bool = False
    settled: bool = True
    """Whether all that there is to read about its present state has been read."""
    phase_s: dict[str, float | None] = field(default_factory=dict)
    elapsed_s: float | None = None
    """Since it became ready or its stop began, or else how long it has been, or was, starting."""
    quiet_s: float | None = None
    work: Json | None = None
    history: tuple[tuple[float | None, float | None], ...] = ()
    """Total and per-request tok/s, a pair a second."""
    models: tuple[tuple[str, str], ...] = ()
    """A router's models, each with its status."""
    has_key: bool = False
    unproved: str | None = None
    """Why no request is sent to it."""

    @property
    def engine(self) -> Engine:
        return ENGINES.get(self.report.engine, OTHER)

    @property
    def state(self) -> str:
        return self.report.state

    @property
    def name(self) -> str:
        return str(self.record.get("name") or "")

    @property
    def settings(self) -> Json:
        """What it runs with: the effective settings, and the command line where those are not known."""
        return {**self.engine.flags.settings(self.engine.requested(list(self.argv))), **self.report.effective}

    @property
    def role(self) -> str:
        return self.engine.topology.role_of(self.settings)

    @property
    def deployment(self) -> str | None:
        """The id that it shares with the servers that were launched together with it."""
        return self.record.get("deployment", {}).get("id") or None

    @property
    def launch_id(self) -> str:
        """The same, or its own id for a server that was found running."""
        return self.deployment or self.id

    @property
    def places(self) -> list[tuple[str, int]]:
        """The nodes and ports of its deployment."""
        members = self.record.get("deployment", {}).get("members", ())
        return [(member["node"], member["port"]) for member in members] if members[1:] else [(self.node, self.port)]

    @property
    def present(self) -> bool:
        """Whether there is anything of it to stop."""
        return self.alive or bool(self.members)

    @property
    def awaits_dismissal(self) -> bool:
        """Whether it has failed, and nobody has acknowledged that with a stop."""
        return self.state == "failed" and not self.stop

    @property
    def label(self) -> str:
        what = self.name or self.engine.title
        place = self.node if self.id == "url" else f"{self.node}:{self.port}"
        return f"{what} on {place}" + (f" (run {self.run})" if self.run else "")

    def document(self) -> Json:
        place = {"pid": self.pid, "port": self.port, "run": self.run}
        models = [{"name": name, "status": status} for name, status in self.models] or None
        own = {"profile": self.name or None, "note": self.note or None, "models": models}
        return {**self.report.document(), **place, **own}


@dataclass(frozen=True)
class NodeState:
    name: str
    link: str
    simulated: bool = False
    error: str | None = None
    age_s: float | None = None
    """Since the last sample; None before the first."""
    now: float = 0
    """The node's clock. Every age is worked out on it, so clocks that disagree do no harm."""
    gpus: tuple[Gpu, ...] = ()
    gpu_note: str | None = None
    servers: tuple[Server, ...] = ()
    activity: tuple[Json, ...] = ()
    utc_offset: int = 0
    disk_note: str | None = None

    @property
    def stale(self) -> bool:
        return self.age_s is not None and (self.age_s > STALE_S or self.error is not None)

    def gpus_of(self, server: Server) -> list[Gpu]:
        return [gpu for gpu in self.gpus if any(holder.server == server.id for holder in gpu.holders)]

    def memory_by_purpose(self, gpu: Gpu) -> dict[str, float]:
        """MiB that add up to the measured use. Logged sizes are cut to what the server is measured to hold."""
        parts = dict.fromkeys(("weights", "kv", "graphs", "server", "other"), 0.0)
        left = float(gpu.used_mib or 0)
        for server in self.servers:
            held = min(left, sum(holder.mib or 0 for holder in gpu.holders if holder.server == server.id))
            left -= held
            for purpose in ("weights", "kv", "graphs"):
                logged = min(held, max(0, getattr(server.report.memory, purpose) or 0) * 1024)
                parts[purpose] += logged
                held -= logged
            parts["server"] += held
        return {**parts, "other": left}

    @property
    def shown_servers(self) -> list[Server]:
        return [server for server in self.servers if server.present or server.awaits_dismissal]

    def document(self) -> Json:
        servers = [{**s.document(), "gpus": [gpu.index for gpu in self.gpus_of(s)]} for s in self.shown_servers]
        gpus = [gpu.document() for gpu in self.gpus]
        notes = {"gpu_note": self.gpu_note, "disk_note": self.disk_note}
        return {"name": self.name, "error": self.error, "gpus": gpus, **notes, "servers": servers}
