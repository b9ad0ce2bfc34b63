"""Works out the plan for a launch or a stop, without changing anything."""

import asyncio
import contextlib
from dataclasses import replace

from servedeck.backends.engines.checks import Problem
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.operations import exposure, inheritance, launcher_checks
from servedeck.backends.operations.checks import Checks, error, warning
from servedeck.backends.operations.draft import Draft, draft_of_record
from servedeck.backends.operations.launch_changes import changes_from
from servedeck.backends.operations.memory_checks import check_with_memory, wait_for_released_memory
from servedeck.backends.operations.orders import InspectedOrder, launch_orders, require_shell, resolve_specs
from servedeck.backends.operations.other_operators import presence_warnings, undo_warnings, with_holds
from servedeck.backends.operations.plans import Launch, Plan
from servedeck.backends.operations.predictions import as_recorded, study
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.facts import Facts, HardwareFacts
from servedeck.backends.protocol.limits import DRAIN_S
from servedeck.backends.protocol.operations.launching import PreviewStop
from servedeck.backends.protocol.states import Role
from servedeck.backends.runs.history import last_good
from servedeck.profiles.edits import parse_edit
from servedeck.profiles.errors import UnreachableError
from servedeck.profiles.model import Profile
from servedeck.profiles.model import Role as ProfileRole
from servedeck.profiles.values import counted, same_value

ANSWER_S = 4
ROLLBACK_S = 60
_STOP_ORDER: dict[Role, int] = {"router": 0, "": 1, "prefill": 1, "decode": 1, "follower": 2}


def _is_rolling_back(state: NodeState) -> bool:
    """Whether a keeper is about to bring a server back, which a plan made now would not know of."""
    for server in (*state.servers, *state.replaced_servers):
        restart = server.restart
        if restart and restart.owes_rollback and server.reading.has_keeper and not restart.waits_for_next_trial:
            has_failed = any(other.run in restart.runs and other.state == "failed" for other in state.servers)
            if has_failed or restart.stage == "rolling_back":
                return True
    return False


async def wait_for_steady_state(node: Node) -> None:
    """Lets a rollback get under way, and a server that was found only now answer, so that a plan shows them."""
    with contextlib.suppress(TimeoutError):
        await node.until(lambda state: not _is_rolling_back(state), ROLLBACK_S)
    with contextlib.suppress(TimeoutError):
        await node.until(lambda _: not any(watch.is_being_asked for watch in node.watches.values()), ANSWER_S)


async def deployment_of(fleet: Fleet, servers: list[Server]) -> list[Server]:
    """These servers with the others of their deployments, in the order of stopping."""
    await fleet.connect_all(_nodes_of(servers))
    return _known_deployment_servers(fleet, servers)


async def reachable_deployment(fleet: Fleet, servers: list[Server]) -> tuple[list[Server], list[str]]:
    """The same without the servers on nodes that are out of reach, and the names of those nodes."""
    names = _nodes_of(servers)
    reached = await asyncio.gather(*map(fleet.connect, names), return_exceptions=True)
    unreached = [name for name, node in zip(names, reached, strict=True) if not isinstance(node, Node)]
    return [server for server in _known_deployment_servers(fleet, servers) if server.node not in unreached], unreached


def _nodes_of(servers: list[Server]) -> list[str]:
    return list(dict.fromkeys(address.node for server in servers for address in server.deployment_addresses))


def _known_deployment_servers(fleet: Fleet, servers: list[Server]) -> list[Server]:
    deployments = {server.record.deployment_id for server in servers} - {""}
    chosen = {server.full_id for server in servers}
    found = [other for other in fleet.servers() if other.full_id in chosen or other.record.deployment_id in deployments]
    unique = {}
    for server in sorted(found, key=lambda server: server.full_id in chosen):
        hello = fleet.node(server.node).hello  # one machine can be open under two names
        unique[hello.hostname, hello.state_dir, server.id, server.pid] = server
    return sorted(unique.values(), key=lambda server: _STOP_ORDER[server.role])


async def requests_in_flight(fleet: Fleet, stops: list[Server]) -> list[Problem]:
    problems = []
    for server in await asyncio.gather(*(fleet.node(server.node).look_at(server) for server in stops)):
        load = server.report.throughput
        in_flight = (load.running or 0) + (load.queued or 0) if load else 0
        if in_flight:
            problems.append(warning(None, f"{server.label} has {counted(in_flight, 'request')} in flight."))
    return problems


def _why_it_may_not_stop(stops: list[Server], stop_command: list[str]) -> str:
    for server in stops:
        if server.alive and server.owner.is_supervisor and not (stop_command or _has_own_way_to_stop(server)):
            return (
                f"{server.label} belongs to {server.owner.name} and is never signalled behind its back. "
                "Set stop_command, log_command and command in a profile that has no [launcher]."
            )
    return ""


def _has_own_way_to_stop(server: Server) -> bool:
    return bool(server.record.stop_command or server.record.launcher)


async def with_owners_previews(fleet: Fleet, plan: Plan) -> Plan:
    """Has each launcher say how it would stop its server, and whether it may."""
    owned = [server for server in plan.stops if server.present and server.record.launcher and not plan.stop_command]
    previews = {}
    for server in owned:
        is_replaced = any(launch.spec.has_owner_of(server) for launch in plan.launches)
        previews[server.full_id] = await fleet.node(server.node).ask(PreviewStop(server.id, is_replaced))
    warnings = [warning(None, text) for preview in previews.values() for text in preview.warnings]
    warnings += [error(None, text) for preview in previews.values() for text in preview.errors]
    refusals = [preview.refusal for preview in [*previews.values(), *(launch.preview for launch in plan.launches)]]
    return replace(
        plan,
        stop_previews=previews,
        findings=[*plan.findings, *warnings],
        broken_rule=next(filter(None, [plan.broken_rule, *refusals]), ""),
    )


async def plan_stop(
    fleet: Fleet, servers: list[Server], profile: Profile | None = None, drain_s: float = DRAIN_S
) -> Plan:
    """A node that is out of reach does not keep the others' servers running."""
    for node in await fleet.connect_all([server.node for server in servers]):
        await wait_for_steady_state(require_shell(node))
    stops, unreached = await reachable_deployment(fleet, servers)
    stop_command = profile.stop_command if profile else []
    left_running = [warning(None, f"{name} is out of reach, so its servers are not stopped.") for name in unreached]
    plan = Plan(
        servers[0].name,
        stops,
        findings=[*presence_warnings(fleet, stops), *left_running],
        stop_command=stop_command,
        drain_s=drain_s,
        broken_rule=_why_it_may_not_stop(stops, stop_command),
        unreached=unreached,
        in_flight=await requests_in_flight(fleet, stops),
    )
    return with_holds(fleet, await with_owners_previews(fleet, plan))


async def plan_launch(fleet: Fleet, draft: Draft, drain_s: float = DRAIN_S) -> Plan:
    """Every node is checked before any is touched."""
    specs = await resolve_specs(fleet, draft)
    for spec in specs:
        await fleet.node(spec.node).recall(draft.name, spec.port)
        await wait_for_steady_state(fleet.node(spec.node))
    stops, other_servers = await _servers_to_stop(fleet, draft, specs)
    predecessors = [_predecessor(fleet.node(spec.node), draft.name, spec) for spec in specs]
    inspected = await launch_orders(fleet, draft, specs, [old.run if old else None for old in predecessors])
    launches = []
    in_flight = await requests_in_flight(fleet, stops)
    findings = presence_warnings(fleet, stops)
    checks = [_check(fleet, draft, one, old, stops) for one, old in zip(inspected, predecessors, strict=True)]
    for launch, problems in await asyncio.gather(*checks):
        launches.append(launch)
        findings += [_of_server(problem, launch.spec, draft) for problem in problems]
    for launch, old in zip(launches, predecessors, strict=True):
        if old and old.alive and all(old.full_id != other.full_id for other in other_servers):
            findings += await undo_warnings(fleet.node(old.node), draft, old, launch.changes)
    findings += _unsaved_edits(fleet, other_servers)
    findings += _disagreements(specs)
    findings = list(dict.fromkeys(findings))
    findings.sort(key=lambda problem: problem.severity != "error")
    stop_command = draft.profile.stop_command
    refusal = draft.refusal or _why_it_may_not_stop(stops, stop_command)
    plan = Plan(
        draft.name, stops, launches, findings, other_servers, stop_command, drain_s, refusal, in_flight=in_flight
    )
    return with_holds(fleet, await with_owners_previews(fleet, plan))


def _unsaved_edits(fleet: Fleet, replaced: list[Server]) -> list[Problem]:
    """Starting such a server's profile again would not give the server that ran."""
    problems = []
    for server in replaced:
        if not server.record.edits:
            continue
        if keys := [edit.key for edit, _ in draft_of_record(fleet, server.record, server.node).staged]:
            unsaved = f"{server.label} runs with edits that its profile lacks: {', '.join(keys)}."
            problems.append(warning(None, f"{unsaved} To save them first, press w on it in the console."))
    return problems


def _of_server(problem: Problem, spec: ServerSpec, draft: Draft) -> Problem:
    """The problem with its server's name, and its fix for that server's role."""
    fix = problem.fix
    role = next((role for name, role in draft.profile.roles.items() if name == spec.role), None)
    if fix and role:
        fix = replace(fix, edits=tuple(_for_role(fix.edits, spec.role, role)))
    return replace(problem, message=f"{spec.label}: {problem.message}", fix=fix)


def _for_role(edits: tuple[str, ...], name: str, role: ProfileRole) -> list[str]:
    """A role cannot unset what it has from the whole profile, so that is corrected there, for all roles."""
    unset = [edit for edit in map(parse_edit, edits) if edit.value is None]
    if any(edit.name not in (role.env if edit.table == "env" else role.flags) for edit in unset):
        return list(edits)
    return [f"roles.{name}.{edit}" for edit in edits]


async def _servers_to_stop(fleet: Fleet, draft: Draft, specs: list[ServerSpec]) -> tuple[list[Server], list[Server]]:
    """All that a launch replaces, and those of them that are on its ports without being its own."""
    nodes = {spec.node for spec in specs}
    own = []
    others = []
    for server in fleet.servers():
        if not (server.present and server.node in nodes):
            continue
        is_replaced = any(spec.is_at(draft.replaces, server) or spec.has_owner_of(server) for spec in specs)
        if (draft.name and server.name == draft.name) or (is_replaced and not _is_anothers(server, draft)):
            own.append(server)
        elif is_replaced or (
            (server.alive or server.reading.is_retried) and any(spec.is_at(spec.address, server) for spec in specs)
        ):
            others.append(server)
    try:
        return [server for server in await deployment_of(fleet, [*own, *others]) if server.present], others
    except UnreachableError as problem:
        raise UnreachableError(
            f"A server of the running deployment is out of reach. {problem.problem}", problem.next_step
        ) from None


def _is_anothers(server: Server, draft: Draft) -> bool:
    """Two profiles can name the same container or unit."""
    return bool(server.name) and server.address != draft.replaces


def _predecessor(node: Node, name: str, spec: ServerSpec) -> Server | None:
    """The server whose place a launch takes; one that runs comes first."""
    for server in node.state.servers:
        if (
            spec.is_at(spec.address, server)
            or spec.has_owner_of(server)
            or (name and (server.name, server.record.role) == (name, spec.role))
        ):
            return server
    return None


async def _check(
    fleet: Fleet, draft: Draft, inspected: InspectedOrder, predecessor: Server | None, stops: list[Server]
) -> tuple[Launch, list[Problem]]:
    spec = inspected.spec
    found = inspected.install
    node = fleet.node(spec.node)
    replaced = [server for server in stops if server.node == node.name]
    if spec.is_router:
        problems = Checks(spec, draft.profile, node.state, found, replaced).all()
        memory = None
    else:
        predictor = await study(node, spec, draft.profile, found, replaced)
        await wait_for_released_memory(predictor)
        problems, memory = check_with_memory(predictor)
    problems += launcher_checks.problems(spec, found, draft, node.state, predecessor)
    problems += launcher_checks.skipped_wrappers(spec, replaced)
    problems += inheritance.problems(spec, found.inspection.env, replaced)
    reach = exposure.of_launch(spec, found)
    takes_requests = spec.engine.topology.role_of(found.settings) != "follower"
    if predecessor and takes_requests and (predecessor.present or predecessor.name == draft.name):
        problems += exposure.problems(predecessor, reach)
    good = await last_good(node, draft.name, spec.role, spec.port)
    launch = Launch(
        spec,
        replace(inspected.order, record=replace(inspected.order.record, predicted=as_recorded(memory))),
        changes_from(spec, predecessor, found.inspection) if predecessor else [],
        memory,
        expected_s=good.seconds_to_ready if good and good.record.name in ("", draft.name) else None,
        reach=str(reach) if takes_requests else "",
        facts=Facts(found.code, found.inspection.models, HardwareFacts([], node.state.driver)),
        preview=found.inspection.preview,
    )
    return launch, problems


def _disagreements(specs: list[ServerSpec]) -> list[Problem]:
    """Prefill and decode find these out only on their first request, or never."""
    settings = {spec.role: {**spec.settings, **spec.env} for spec in specs}
    prefill = settings.get("prefill", {})
    decode = settings.get("decode", {})
    must_agree = specs[0].engine.topology.must_agree
    return [
        warning("kv_transfer_failure", f"{name} differs between prefill and decode, and should agree.")
        for name in {**prefill, **decode}
        if must_agree and must_agree.fullmatch(name) and not same_value(prefill.get(name), decode.get(name))
    ]
