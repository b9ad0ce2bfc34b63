"""Restarts of several servers that lost their console, or their keeper, half way."""

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.records import DeploymentServer, RunRecord


def unfinished(fleet: Fleet) -> dict[str, str]:
    """A sentence for each deployment whose restart was cut short, by its name."""
    servers = fleet.servers()
    found = {}
    for server in servers:
        record = server.stop.next if server.stop else server.record
        if record is None or len(record.deployment_servers) < 2:
            continue
        started = [other for other in servers if other.record.deployment_id == record.deployment_id]
        missing = _not_started(fleet, record, started)
        if missing and not _is_under_way(server, started, missing):
            names = ", ".join(f"{planned.node} {planned.role}".strip() for planned in missing)
            found[record.name] = f"The restart of {record.name} was left half done: {names} not started."
    return found


def _not_started(fleet: Fleet, record: RunRecord, started: list[Server]) -> list[DeploymentServer]:
    """The deployment's servers that are missing, on the nodes that have sent a sample."""
    heard_from = {name for name, node in fleet.nodes.items() if node.state.age_s is not None}
    there = {(server.node, server.record.port) for server in started}
    return [
        planned
        for planned in record.deployment_servers
        if planned.node in heard_from and (planned.node, planned.port) not in there
    ]


def _is_under_way(server: Server, started: list[Server], missing: list[DeploymentServer]) -> bool:
    """Whether the restart is still in progress, or has failed. Neither counts as half done."""
    if any(other.state in ("stopping", "failed") for other in [server, *started]):
        return True
    if any(other.reading.has_keeper and other.restart and other.restart.stage != "done" for other in started):
        return True
    lacks_only_router = all(planned.role == "router" for planned in missing)
    return lacks_only_router and any(other.state == "starting" for other in started)
