"""Plans: what a start, restart or stop would do, worked out without changing anything."""

import asyncio
import contextlib
import functools
import os
from dataclasses import dataclass, field, replace
from typing import Any

from servedeck.backends.engines.checks import Problem
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import NodeState, Server
from servedeck.backends.operations import exposure, inheritance, install, predictions, typed_values
from servedeck.backends.operations.checks import Checks, error, warning
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.importing import read_yaml, without_secrets
from servedeck.backends.operations.members import Member, members_of, nodes_of, with_references
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.masking import MASK, OTHER_MASK, is_secret_flag, split_argv
from servedeck.backends.runs.history import Run, last_good
from servedeck.profiles.errors import InputError, UnreachableError
from servedeck.profiles.model import Profile
from servedeck.profiles.values import counted, same_value

Json = dict[str, Any]
DRAIN_S, RELEASE_S, ANSWER_S = 30, 2.5, 4
_STOP_ORDER = {"router": 0, "follower": 2}


@dataclass(frozen=True)
class Launch:
    member: Member
    request: Json
    changes: list[tuple[str, Any, Any]]
    """Against the server that it replaces: name, then, now."""
    prediction: str = ""
    expected_s: float | None = None
    reach: str = ""
    """Who can send it requests."""


@dataclass(frozen=True)
class Fallback:
    """A launch that comes back if a restart fails, by the run of one of its members."""

    node: str
    run: int
    label: str


@dataclass(frozen=True)
class WayBack:
    """What a plan does if its launch fails."""

    enabled: bool = True
    last_good: Run | None = None
    """Started where the plan stops no working server. Only `--rollback` asks for that."""
    why_not: str = "rolling back is turned off"


@dataclass(frozen=True)
class Plan:
    name: str
    stops: list[Server]
    launches: list[Launch] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    strangers: list[Server] = field(default_factory=list)
    """Those of the stops that belong to no deployment of this name."""
    stop_command: list[str] = field(default_factory=list)
    drain_s: float = DRAIN_S
    refusal: str = ""
    """A safety rule that stands against it, which nothing overrides."""
    unreached: list[str] = field(default_factory=list)
    """Nodes whose members a stop has to leave."""
    way_back: WayBack = WayBack()

    @property
    def working_stops(self) -> list[list[Server]]:
        """The working deployments that it stops, its own first."""
        deployments: dict[str, list[Server]] = {}
        for server in self.stops:
            deployments.setdefault(server.launch_id, []).append(server)
        working = [members for members in deployments.values() if any(map(_is_working, members))]
        finished = [members for members in working if not any(map(_pending_fallbacks, members))]
        return sorted(finished, key=lambda members: members[0].name != self.name)

    @property
    def fallbacks(self) -> list[Fallback]:
        """The working launches that it stops, and those that were stopped for a launch that it cuts short."""
        leads = [members[0] for members in self.working_stops]
        own = [Fallback(lead.node, lead.run, lead.label) for lead in leads if lead.run]
        inherited = [fallback for server in self.stops for fallback in _pending_fallbacks(server)]
        return list(dict.fromkeys([*own, *inherited]))

    @property
    def rollback_text(self) -> str:
        labels = ", ".join(fallback.label for fallback in self.fallbacks)
        good = self.way_back.last_good
        if not self.way_back.enabled:
            return f"{self.way_back.why_not}, so {labels} stays down" if labels else self.way_back.why_not
        if labels:
            return f"rolls back to {labels}"
        return (
            f"rolls back to the last good launch, run {good.number}"
            if good
            else "no working server is stopped, so none comes back"
        )

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    @property
    def places(self) -> list[tuple[str, int]]:
        """The nodes and ports of its launches."""
        return [(launch.member.node, launch.member.port) for launch in self.launches]

    @property
    def verb(self) -> str:
        return "stop" if not self.launches else "restart" if any(server.alive for server in self.stops) else "start"

    @property
    def is_one_step(self) -> bool:
        """Whether one keeper can carry all of it out."""
        return len(self.launches) == 1 and all(server.node == self.launches[0].member.node for server in self.stops)

    def document(self) -> Json:
        problems = [vars(problem) for problem in self.problems] + [vars(error(None, self.refusal))] * bool(self.refusal)
        stops = [{"node": s.node, "port": s.port, "run": s.run, "pid": s.pid} for s in self.stops]
        starts = [{"node": n.member.node, "port": n.member.port, "role": n.member.role or None} for n in self.launches]
        reach = [launch.reach or None for launch in self.launches]
        return {"problems": problems, "stops": stops, "starts": starts, "reach": reach, "rollback": self.rollback_text}


def _is_working(server: Server) -> bool:
    """One that was found may be too busy to answer, and a rollback that is still starting worked a moment ago."""
    expected_to_work = server.record.get("found") or server.record.get("rollback_of")
    working = server.state in ("ready", "unknown") or (server.state == "starting" and expected_to_work)
    return bool(server.alive and server.run and working)


def _pending_fallbacks(server: Server) -> list[Fallback]:
    entries = server.record.get("falls_back_to", []) if server.alive and server.state == "starting" else []
    return [Fallback(server.node, entry["run"], entry["label"]) for entry in entries]


async def _let_servers_answer(nodes: list[Node]) -> None:
    """So that a plan shows the state of a server that was found only now."""
    for node in nodes:
        with contextlib.suppress(TimeoutError):
            await node.until(functools.partial(_all_have_answered, node), ANSWER_S)


def _all_have_answered(node: Node, state: NodeState) -> bool:
    return not any(watch.is_being_asked for watch in node.watches.values())


def require_shell(node: Node) -> Node:
    if node.spec.url:
        raise node.spec.no_shell()
    if not node.hello["has_proc"]:
        raise InputError(f"{node.name} is not Linux, so servers cannot be run there.", "Name a Linux node.")
    return node


async def deployment_of(fleet: Fleet, servers: list[Server]) -> list[Server]:
    """These servers with the other members of their deployments, in the order of stopping."""
    await fleet.connect_all(_nodes_of(servers))
    return _known_members(fleet, servers)


def _nodes_of(servers: list[Server]) -> list[str]:
    return list(dict.fromkeys(node for server in servers for node, _ in server.places))


def _known_members(fleet: Fleet, servers: list[Server]) -> list[Server]:
    ids = {server.deployment for server in servers if server.deployment}
    chosen = {(server.node, server.id) for server in servers}
    found = [s for s in fleet.servers() if (s.node, s.id) in chosen or s.deployment in ids]
    # One machine can be open under two names.
    unique = {
        (fleet.node(s.node).hello.get("state_dir"), fleet.node(s.node).hello.get("hostname"), s.id, s.pid): s
        for s in sorted(found, key=lambda s: (s.node, s.id) in chosen)
    }
    return sorted(unique.values(), key=lambda server: _STOP_ORDER.get(server.role, 1))


def _about_stopping(stops: list[Server], stop_command: list[str]) -> tuple[list[Problem], str]:
    problems, refusal = [], ""
    for server in stops:
        traffic, supervisor = server.report.traffic, server.record.get("supervisor")
        if traffic and traffic.running:
            problems.append(warning(None, f"{server.label} has {counted(traffic.running, 'request')} in flight."))
        if supervisor and server.alive and not stop_command:
            refusal = (
                f"{server.label} belongs to {supervisor} and is never signalled behind its back. "
                "Set stop_command, log_command and command in a profile, as in the docker and systemd examples."
            )
    return problems, refusal


async def plan_stop(
    fleet: Fleet, servers: list[Server], profile: Profile | None = None, drain_s: float = DRAIN_S
) -> Plan:
    """A member that is out of reach does not keep the others running."""
    await _let_servers_answer([require_shell(node) for node in await fleet.connect_all([s.node for s in servers])])
    names = _nodes_of(servers)
    reached = await asyncio.gather(*map(fleet.connect, names), return_exceptions=True)
    unreached = [name for name, node in zip(names, reached, strict=True) if not isinstance(node, Node)]
    stops = [server for server in _known_members(fleet, servers) if server.node not in unreached]
    command = profile.stop_command if profile else []
    problems, refusal = _about_stopping(stops, command)
    problems += [warning(None, f"{name} is out of reach, so its members are not stopped.") for name in unreached]
    return Plan(
        servers[0].name,
        stops,
        problems=problems,
        stop_command=command,
        drain_s=drain_s,
        refusal=refusal,
        unreached=unreached,
    )


async def address_of(node: Node, profile: Profile | None = None) -> str:
    named = (profile.addresses.get(node.name) if profile else None) or node.spec.address
    return named or str(await node.call("address"))


async def resolve_members(fleet: Fleet, draft: Draft) -> list[Member]:
    names = nodes_of(draft.profile, draft.on)
    nodes = [require_shell(node) for node in await fleet.connect_all(names)]
    several = len(nodes) > 1
    addresses = {node.name: await address_of(node, draft.profile) if several else "127.0.0.1" for node in nodes}
    members = members_of(draft.profile, draft.on, addresses)
    typed_values.refuse_unusable(draft.profile, members)
    return [await _with_config(fleet.node(member.node), member, draft.profile.cwd) for member in members]


async def _with_config(node: Node, member: Member, cwd: str) -> Member:
    path = member.settings.get(member.engine.flags.config_flag)
    if not isinstance(path, str):
        return member
    found = await node.call("read_config", path=path, cwd=cwd)
    if "error" in found:
        return replace(member, file_problem=f"The config file {path} cannot be read: {found['error']}.")
    try:
        return replace(
            member, config_file_flags={n: v for n, v in read_yaml(found["text"], path).items() if v is not None}
        )
    except InputError as problem:
        return replace(member, file_problem=problem.problem)


def _changes(member: Member, old: Server | None, changed_secrets: list[str]) -> list[tuple[str, Any, Any]]:
    if old is None or old.engine is not member.engine:
        return []
    masked = split_argv([word if isinstance(word, str) else MASK for word in member.argv()])[0]
    before, after = (member.engine.requested(list(argv)) for argv in (old.record["argv"], masked))
    before = {name: MASK if is_secret_flag(name) else value for name, value in before.items()}  # however many keys
    own = {name: value if isinstance(value, str) else MASK for name, value in member.variables().items()}
    for name in {*old.record.get("profile", {}).get("env", {}), *own}:
        before[f"env.{name}"], after[f"env.{name}"] = (old.record.get("env") or {}).get(name), own.get(name)
    changes = [
        (n, before.get(n), after.get(n)) for n in {**before, **after} if not same_value(before.get(n), after.get(n))
    ]
    listed = {name for name, _, _ in changes}
    return changes + [(name, MASK, OTHER_MASK) for name in changed_secrets if name not in listed]


async def _plan_member(
    fleet: Fleet, draft: Draft, member: Member, stops: list[Server], record: Json
) -> tuple[Launch, list[Problem]]:
    node, profile = fleet.node(member.node), draft.profile
    replaced = [server for server in stops if server.node == node.name]
    again = draft.relaunches.get((member.node, member.role))
    sources = {
        "secrets_from": draft.secrets_from if len(record["deployment"]["members"]) == 1 else [],
        "secrets_of": {"name": draft.name, "role": member.role, "port": member.port},
        "relaunch": again.number if again else None,
    }
    previous = _previous(node, draft.name, member)
    found = await install.look(node, member, profile, {**sources, "replaced_run": previous.run if previous else None})

    def checks() -> list[Problem]:
        return Checks(member, profile, node.state, found, replaced).all()

    with contextlib.suppress(TimeoutError):  # the last reading can still list a launch that has just ended
        await node.until(lambda _: all((p.severity, p.cause) != ("error", "gpu_occupied") for p in checks()), RELEASE_S)
    problems = [*checks(), *inheritance.problems(member, found.seen["env"], replaced)]
    earlier = await predictions.earlier_runs(node, member.engine, found.settings) if member.role != "router" else []
    predicted = predictions.best_prediction(
        member.engine, earlier, found.settings, found.seen["env"].get("CUDA_VISIBLE_DEVICES")
    )
    prediction = predicted[1].describe(predicted[0]) if predicted else ""
    if predicted and predicted[1].verdict not in ("fits", "unknown"):
        # Whether the weights fit is arithmetic; what capture will cost is only an estimate.
        level = error if predicted[1].verdict == "kv_budget_too_small" else warning
        problems.append(level(predicted[1].verdict, f"This launch is likely to fail. {prediction}"))
        prediction = ""
    request = {
        **install.launch_request(member, profile, sources, found.catalog),
        "record": {**record, "role": member.role, "port": member.port},
        "ready": encode(member.engine.api.ready_check(found.settings), compact=True),
        "needs_port": member.rank == 0,
    }
    if again and again.record.get("found"):  # reading its words as flags and writing them again could lose one
        program, *words = again.record["argv"]
        request["argv"] = encode(with_references([again.record.get("program") or program, *words]), compact=True)
    reach = exposure.of_launch(member, found)
    takes_requests = member.engine.topology.role_of(found.settings) != "follower"
    if previous and takes_requests and (previous.present or previous.name == draft.name):
        problems += exposure.problems(previous, reach)
    good = await last_good(node, draft.name, member.role, member.port)
    launch = Launch(
        member,
        request,
        _changes(member, previous, found.seen["changed_secrets"]),
        prediction,
        expected_s=good.seconds_to_ready if good else None,
        reach=str(reach) if takes_requests else "",
    )
    return launch, problems


def _previous(node: Node, name: str, member: Member) -> Server | None:
    """The server whose place a member takes; one that runs comes first."""
    for server in node.state.servers:
        if server.port == member.port or (name and (server.name, server.record.get("role")) == (name, member.role)):
            return server
    return None


async def plan_launch(fleet: Fleet, draft: Draft, drain_s: float = DRAIN_S) -> Plan:
    """Every node is checked before any is touched."""
    members, profile = await resolve_members(fleet, draft), draft.profile
    nodes, places = {member.node for member in members}, {(member.node, member.port) for member in members}
    for member in members:
        await fleet.node(member.node).recall(draft.name, member.port)
    await _let_servers_answer([fleet.node(name) for name in nodes])
    present = [server for server in fleet.servers() if server.present and server.node in nodes]
    own = [s for s in present if (draft.name and s.name == draft.name) or (s.node, s.port) == draft.replaces]
    strangers = [
        server for server in present if (server.node, server.port) in places and server not in own and server.alive
    ]
    try:
        stops = [server for server in await deployment_of(fleet, [*own, *strangers]) if server.present]
    except UnreachableError as problem:
        raise UnreachableError(
            f"A member of the running deployment is out of reach. {problem.problem}", problem.next_step
        ) from None
    record = {
        "engine": profile.engine,
        "name": draft.name,
        "path": str(draft.file.path) if draft.file else None,
        "profile": without_secrets(profile).document(),
        "edits": [str(edit) for edit, _ in draft.staged] if draft.file else [],
        "stop_command": without_secrets(profile).stop_command,
        "deployment": {
            "id": os.urandom(6).hex(),
            "members": [{"node": m.node, "role": m.role, "port": m.port} for m in members],
        },
    }
    planned = await asyncio.gather(*(_plan_member(fleet, draft, member, stops, record) for member in members))
    problems, refusal = _about_stopping(stops, profile.stop_command)
    for launch, found in planned:
        problems += [replace(problem, message=f"{launch.member.label}: {problem.message}") for problem in found]
    problems += _disagreements(members)
    problems.sort(key=lambda problem: problem.severity != "error")
    return Plan(
        draft.name,
        stops,
        [launch for launch, _ in planned],
        problems,
        strangers,
        profile.stop_command,
        drain_s,
        refusal,
    )


def _disagreements(members: list[Member]) -> list[Problem]:
    """Prefill and decode find these out only on their first request, or never."""
    sides = {m.role: {**m.settings, **m.env} for m in members if m.role in ("prefill", "decode")}
    pattern = members[0].engine.topology.must_agree
    names = {**sides["prefill"], **sides["decode"]} if sides and pattern else {}
    return [
        warning("kv_transfer_failure", f"{name} differs between prefill and decode, and should agree.")
        for name in names
        if pattern and pattern.fullmatch(name) and not same_value(sides["prefill"].get(name), sides["decode"].get(name))
    ]
