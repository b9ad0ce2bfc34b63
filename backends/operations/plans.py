"""A plan: what a start, restart or stop would do, and what happens if its launch fails."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from servedeck.backends.engines.checks import Problem
from servedeck.backends.engines.sizing.estimate import Estimate
from servedeck.backends.nodes.server import Address, Server, ServerId
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.launchers import Preview
from servedeck.backends.protocol.limits import DRAIN_S
from servedeck.backends.protocol.operations.launching import LaunchOrder, Relaunch
from servedeck.backends.protocol.records import FallbackRun, RunRecord
from servedeck.backends.protocol.report import Fix
from servedeck.backends.runs.run import FlagChange, Run


@dataclass(frozen=True)
class Launch:
    """One server that a plan starts."""

    spec: ServerSpec
    order: LaunchOrder
    changes: list[FlagChange]
    """How it differs from the server that it replaces."""
    memory: Estimate | None = None
    """None for a router."""
    expected_s: float | None = None
    reach: str = ""
    """Who can send it requests."""
    facts: Facts = field(default_factory=Facts)
    """The code, models and driver that it would run on, as far as they are known beforehand."""
    preview: Preview = field(default_factory=Preview)

    def with_record(self, record: RunRecord) -> "Launch":
        return replace(self, order=replace(self.order, record=record))


@dataclass(frozen=True)
class Fallback:
    """A launch that is started again if a restart fails, named by the run of one of its servers."""

    node: str
    run: int
    label: str


@dataclass(frozen=True)
class RollbackPlan:
    """What a plan does if its launch fails."""

    enabled: bool = True
    last_good: Run | None = None
    """The run to start if the plan stops no working server. Only `--rollback` asks for that."""
    why_not: str = "rolling back is turned off"
    relaunches: list[Relaunch] = field(default_factory=list)
    """What the node's keeper starts again. If this is empty, the console rolls back, as it must for several nodes."""
    problems: list[Problem] = field(default_factory=list)
    """Why a launch could not be brought back."""
    is_for_trial: bool = False
    """Whether another trial is expected after a failure. The keeper then rolls back only if none comes."""


@dataclass(frozen=True)
class Plan:
    """The stops and launches of one change, with the results of its checks and its rollback."""

    name: str
    stops: list[Server]
    launches: list[Launch] = field(default_factory=list)
    findings: list[Problem] = field(default_factory=list)
    """The problems that its checks found."""
    other_servers: list[Server] = field(default_factory=list)
    """The servers in `stops` that are not this profile's."""
    stop_command: list[str] = field(default_factory=list)
    drain_s: float = DRAIN_S
    safety_refusal: str = ""
    """Why a safety rule forbids it."""
    unreached: list[str] = field(default_factory=list)
    """The nodes that are out of reach, so that a stop leaves their servers running."""
    rollback: RollbackPlan = field(default_factory=RollbackPlan)
    repeats_run: int | None = None
    """The earlier run that it starts again."""
    notes: list[str] = field(default_factory=list)
    """Remarks that are not problems, such as the operator's own hold."""
    hold_refusal: str = ""
    """Why another operator's hold forbids it."""
    is_rollback: bool = False
    """Whether it restores what a failed change has stopped. No hold prevents that."""
    stop_previews: dict[ServerId, Preview] = field(default_factory=dict)
    """How each launcher would stop its server."""
    in_flight: list[Problem] = field(default_factory=list)
    """Warnings of the requests that the servers in `stops` have at this moment."""

    @property
    def refusal(self) -> str:
        """Why it may not be carried out, even with force."""
        if self.safety_refusal or self.is_rollback:
            return self.safety_refusal
        return self.hold_refusal

    @property
    def working_stops(self) -> list[list[Server]]:
        """The working deployments that it stops, its own first."""
        deployments: dict[str, list[Server]] = {}
        for server in self.stops:
            deployments.setdefault(server.launch_id, []).append(server)
        working = [servers for servers in deployments.values() if any(map(_is_working, servers))]
        finished = [servers for servers in working if not any(map(_pending_fallbacks, servers))]
        return sorted(finished, key=lambda servers: servers[0].name != self.name)

    @property
    def fallbacks(self) -> list[Fallback]:
        """The working launches that it stops, and those that were stopped for an unfinished launch that it replaces."""
        leads = [servers[0] for servers in self.working_stops]
        own = [Fallback(lead.node, lead.run, lead.label) for lead in leads if lead.run]
        inherited = [fallback for server in self.stops for fallback in _pending_fallbacks(server)]
        return list(dict.fromkeys([*own, *inherited]))

    @property
    def returning(self) -> list[Fallback]:
        """What is started again if its launch fails."""
        if not self.rollback.enabled:
            return []
        good = self.rollback.last_good
        if good and not self.fallbacks:
            return [Fallback(good.node, good.number, f"the last good launch, run {good.number}")]
        return self.fallbacks

    @property
    def rollback_text(self) -> str:
        if self.returning:
            return f"rolls back to {_labels(self.returning)}"
        if self.rollback.enabled:
            return "no working server is stopped, so none comes back"
        if self.fallbacks:
            return f"{self.rollback.why_not}, so {_labels(self.fallbacks)} stays down"
        return self.rollback.why_not

    @property
    def problems(self) -> list[Problem]:
        problems = [*self.rollback.problems, *self.findings, *self.in_flight]
        abandoned = list(dict.fromkeys(fallback for server in self.stops for fallback in _pending_fallbacks(server)))
        if abandoned and not self.launches:
            problems.append(Problem("warning", None, f"This ends a restart, so {_labels(abandoned)} stays down too."))
        return problems

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    @property
    def fixes(self) -> list[Fix]:
        """The fixes that its checks offer, those for errors first."""
        problems = sorted(self.problems, key=lambda problem: problem.severity != "error")
        fixes: dict[tuple[str, ...], Fix] = {}
        for problem in problems:
            if problem.fix:
                fixes.setdefault(problem.fix.edits, problem.fix)
        return list(fixes.values())

    @property
    def addresses(self) -> list[Address]:
        """The addresses of its launches."""
        return [launch.spec.address for launch in self.launches]

    @property
    def lead(self) -> Launch:
        """The launch that takes the requests."""
        return next((launch for launch in self.launches if launch.spec.role == "router"), self.launches[0])

    def with_recorded_fallbacks(self, fallbacks: list[Fallback]) -> "Plan":
        """Writes the fallbacks into its launches' records, so that any restart which cuts them short inherits them."""
        launches = []
        for launch in self.launches:
            here = [FallbackRun(old.run, old.label) for old in fallbacks if old.node == launch.spec.node]
            launches.append(launch.with_record(replace(launch.order.record, falls_back_to=here)))
        return replace(self, launches=launches)

    @property
    def nodes(self) -> list[str]:
        names = [*(launch.spec.node for launch in self.launches), *(server.node for server in self.stops)]
        return list(dict.fromkeys(names))

    @property
    def replaced_names(self) -> list[str]:
        """The names of other profiles' running servers that it stops."""
        return list(dict.fromkeys(server.name or server.engine.title for server in self.other_servers if server.alive))

    @property
    def verb(self) -> Literal["start", "restart", "replace", "stop"]:
        if not self.launches:
            return "stop"
        if any(server.alive and server not in self.other_servers for server in self.stops):
            return "restart"
        return "replace" if self.replaced_names else "start"

    @property
    def is_on_one_node(self) -> bool:
        """Whether one keeper makes all of its stops and starts."""
        return len(self.nodes) == 1

    @property
    def outlives_console(self) -> bool:
        """Whether one keeper does all of it, rollback included, so that closing the console changes nothing."""
        return self.is_on_one_node and (bool(self.rollback.relaunches) or not self.returning)

    def document(self) -> dict[str, Any]:
        refusals = [Problem("error", None, self.refusal)] if self.refusal else []
        specs = [launch.spec for launch in self.launches]
        return {
            "problems": encode([*self.problems, *refusals]),
            "stops": [{"node": old.node, "port": old.port, "run": old.run, "pid": old.pid} for old in self.stops],
            "starts": [{"node": spec.node, "port": spec.port, "role": spec.role or None} for spec in specs],
            "reach": [launch.reach or None for launch in self.launches],
            "memory": [launch.memory and launch.memory.document() for launch in self.launches],
            "rollback": self.rollback_text,
            "fixes": encode(self.fixes),
            "notes": self.notes,
            "writes": [encode(file) for launch in self.launches for file in launch.preview.files],
        }


def _labels(fallbacks: list[Fallback]) -> str:
    return ", ".join(fallback.label for fallback in fallbacks)


def _is_working(server: Server) -> bool:
    """Whether it is worth rolling back to.

    That includes a found server that is too busy to answer, and a rollback that is still starting.
    """
    if not (server.alive and server.run):
        return False
    is_expected_to_work = server.record.adopted or server.record.rollback_of is not None
    return server.state in ("ready", "unknown") or (server.state == "starting" and is_expected_to_work)


def _pending_fallbacks(server: Server) -> list[Fallback]:
    """The servers that were stopped for this launch, while it is starting or still awaits its rollback."""
    is_starting = server.alive and server.state == "starting"
    if not (is_starting or (server.state == "failed" and server.restart and server.restart.owes_rollback)):
        return []
    return [Fallback(server.node, fallback.run, fallback.label) for fallback in server.record.falls_back_to]
