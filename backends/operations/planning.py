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
from servedeck.backends.operations.deployments import deployment_of, reachable_deployment
from servedeck.backends.operations.draft import Draft, draft_of_record
from servedeck.backends.operations.launch_changes import changes_from
from servedeck.backends.operations.memory_checks import check_with_memory, wait_for_released_memory
from servedeck.backends.operations.orders import InspectedOrder, launch_orders, require_shell, resolve_specs
from servedeck.backends.operations.other_operators import presence_warnings, undo_warnings, with_holds
from servedeck.backends.operations.plans import Launch, Plan
from servedeck.backends.operations.predictions import as_recorded, make_predictor
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.facts import Facts, HardwareFacts
from servedeck.backends.protocol.limits import DRAIN_S
from servedeck.backends.protocol.operations.launching import PreviewStop
from servedeck.backends.runs.lookup import last_good
from servedeck.profiles.edits import parse_edit
from servedeck.profiles.errors import UnreachableError
from servedeck.profiles.model import Profile
from servedeck.profiles.model import Role as ProfileRole
from servedeck.profiles.values import counted, same_value

ANSWER_S = 4
ROLLBACK_S = 60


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
    """Waits for a pending rollback to start, and for a newly found server to answer, so that a plan sees both."""
    with contextlib.suppress(TimeoutError):
        await node.until(lambda state: not _is_rolling_back(state), ROLLBACK_S)
    with contextlib.suppress(TimeoutError):
        await node.until(lambda _: not any(watch.awaits_first_answer for watch in node.watches.values()), ANSWER_S)


async def with_current_load(fleet: Fleet, servers: list[Server]) -> list[Server]:
    """Polls the servers, and returns them with their load of this moment."""
    return list(await asyncio.gather(*(fleet.node(server.node).with_current_load(server) for server in servers)))


def in_flight_warnings(stops: list[Server]) -> list[Problem]:
    busy = [server for server in stops if server.requests_in_flight]
    return [warning(None, f"{one.label} has {counted(one.requests_in_flight, 'request')} in flight.") for one in busy]


def _why_it_may_not_stop(stops: list[Server], stop_command: list[str]) -> str:
    for server in stops:
        if server.alive and server.owner.is_supervisor and not (stop_command or _has_stop_method(server)):
            return (
                f"{server.label} belongs to {server.owner.name} and is never signalled behind its back. "
                "Set stop_command, log_command and command in a profile that has no [launcher]."
            )
    return ""


def _has_stop_method(server: Server) -> bool:
    return bool(server.record.stop_command or server.record.launcher)


async def with_owners_previews(fleet: Fleet, plan: Plan) -> Plan:
    """Asks each launcher how it would stop its server, and whether it may."""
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
        safety_refusal=next(filter(None, [plan.safety_refusal, *refusals]), ""),
    )


async def plan_stop(
    fleet: Fleet, servers: list[Server], profile: Profile | None = None, drain_s: float = DRAIN_S
) -> Plan:
    """Plans a stop. If a node is out of reach, the servers on the other nodes are still stopped."""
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
        safety_refusal=_why_it_may_not_stop(stops, stop_command),
        unreached=unreached,
        in_flight=in_flight_warnings(await with_current_load(fleet, stops)),
    )
    return with_holds(fleet, await with_owners_previews(fleet, plan))


async def plan_launch(fleet: Fleet, draft: Draft, drain_s: float = DRAIN_S) -> Plan:
    """Plans a launch, with a warning of the requests that it would cut off."""
    plan = await check_launch(fleet, draft, drain_s)
    return replace(plan, in_flight=in_flight_warnings(await with_current_load(fleet, plan.stops)))


async def check_launch(fleet: Fleet, draft: Draft, drain_s: float = DRAIN_S) -> Plan:
    """Runs a launch's checks on all its nodes. It does not poll the servers that would stop."""
    specs = await resolve_specs(fleet, draft)
    for spec in specs:
        await fleet.node(spec.node).recall(draft.name, spec.port)
        await wait_for_steady_state(fleet.node(spec.node))
    stops, other_servers = await _servers_to_stop(fleet, draft, specs)
    predecessors = [_predecessor(fleet.node(spec.node), draft.name, spec) for spec in specs]
    inspected = await launch_orders(fleet, draft, specs, [old.run if old else None for old in predecessors])
    launches = []
    findings = presence_warnings(fleet, stops)
    checks = [_check_server(fleet, draft, one, old, stops) for one, old in zip(inspected, predecessors, strict=True)]
    for launch, problems in await asyncio.gather(*checks):
        launches.append(launch)
        findings += [_labelled(problem, launch.spec, draft) for problem in problems]
    for launch, old in zip(launches, predecessors, strict=True):
        if old and old.alive and all(old.full_id != other.full_id for other in other_servers):
            findings += await undo_warnings(fleet.node(old.node), draft, old, launch.changes)
    findings += _unsaved_edits(fleet, other_servers)
    findings += _prefill_decode_mismatches(specs)
    findings = list(dict.fromkeys(findings))
    findings.sort(key=lambda problem: problem.severity != "error")
    stop_command = draft.profile.stop_command
    refusal = draft.refusal or _why_it_may_not_stop(stops, stop_command)
    plan = Plan(draft.name, stops, launches, findings, other_servers, stop_command, drain_s, refusal)
    return with_holds(fleet, await with_owners_previews(fleet, plan))


def _unsaved_edits(fleet: Fleet, replaced: list[Server]) -> list[Problem]:
    """Warns of replaced servers that run with unsaved edits, which starting their profile again would lack."""
    problems = []
    for server in replaced:
        if not server.record.edits:
            continue
        if keys := [edit.key for edit, _ in draft_of_record(fleet, server.record, server.node).staged]:
            unsaved = f"{server.label} runs with edits that its profile lacks: {', '.join(keys)}."
            problems.append(warning(None, f"{unsaved} To save them first, press w on it in the console."))
    return problems


def _labelled(problem: Problem, spec: ServerSpec, draft: Draft) -> Problem:
    """The problem with its server's name in front, and with its fix limited to that server's role."""
    fix = problem.fix
    role = next((role for name, role in draft.profile.roles.items() if name == spec.role), None)
    if fix and role:
        fix = replace(fix, edits=tuple(_for_role(fix.edits, spec.role, role)))
    return replace(problem, message=f"{spec.label}: {problem.message}", fix=fix)


def _for_role(edits: tuple[str, ...], name: str, role: ProfileRole) -> list[str]:
    """Limits the edits to one role, unless one unsets a value that all roles share. That can only be done for all."""
    unset = [edit for edit in map(parse_edit, edits) if edit.value is None]
    if any(edit.name not in (role.env if edit.table == "env" else role.flags) for edit in unset):
        return list(edits)
    return [f"roles.{name}.{edit}" for edit in edits]


async def _servers_to_stop(fleet: Fleet, draft: Draft, specs: list[ServerSpec]) -> tuple[list[Server], list[Server]]:
    """Returns all the servers that a launch stops, and those among them that are not its own profile's."""
    nodes = {spec.node for spec in specs}
    own = []
    others = []
    for server in fleet.servers():
        if not (server.present and server.node in nodes):
            continue
        is_replaced = any(spec.is_at(draft.replaces, server) or spec.has_owner_of(server) for spec in specs)
        if (draft.name and server.name == draft.name) or (
            is_replaced and not _belongs_to_another_profile(server, draft)
        ):
            own.append(server)
        elif is_replaced or _holds_a_port(server, specs):
            others.append(server)
    try:
        return [server for server in await deployment_of(fleet, [*own, *others]) if server.present], others
    except UnreachableError as problem:
        raise UnreachableError(
            f"A server of the running deployment is out of reach. {problem.problem}", problem.next_step
        ) from None


def _holds_a_port(server: Server, specs: list[ServerSpec]) -> bool:
    return (server.alive or server.reading.is_retried) and any(spec.is_at(spec.address, server) for spec in specs)


def _belongs_to_another_profile(server: Server, draft: Draft) -> bool:
    """Two profiles can name the same container or unit, so a shared owner does not make a server ours."""
    return bool(server.name) and server.address != draft.replaces


def _predecessor(node: Node, name: str, spec: ServerSpec) -> Server | None:
    """The server whose place a launch takes; one that runs comes first."""
    for server in node.state.servers:
        is_same_profile = bool(name) and server.name == name and server.record.role == spec.role
        if is_same_profile or spec.is_at(spec.address, server) or spec.has_owner_of(server):
            return server
    return None


async def _check_server(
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
        predictor = await make_predictor(node, spec, draft.profile, found, replaced)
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


def _prefill_decode_mismatches(specs: list[ServerSpec]) -> list[Problem]:
    """Warns of settings that must agree. The servers would notice only on their first request, or never."""
    settings = {spec.role: {**spec.settings, **spec.env} for spec in specs}
    prefill = settings.get("prefill", {})
    decode = settings.get("decode", {})
    must_agree = specs[0].engine.topology.must_agree
    return [
        warning("kv_transfer_failure", f"{name} differs between prefill and decode, and should agree.")
        for name in {**prefill, **decode}
        if must_agree and must_agree.fullmatch(name) and not same_value(prefill.get(name), decode.get(name))
    ]
