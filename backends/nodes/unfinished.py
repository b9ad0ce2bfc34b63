"""Restarts of several servers that lost their console half way."""

from servedeck.backends.nodes.fleet import Fleet


def unfinished(fleet: Fleet) -> dict[str, str]:
    """For each deployment of several servers whose restart was cut short, where it stands."""
    servers = fleet.servers()
    found = {}
    for server in servers:
        record = (server.stop.get("next") if server.stop else server.record) or {}
        deployment = record.get("deployment", {"members": []})
        started = [s for s in servers if s.deployment == deployment.get("id")]
        missing = [
            f"{member['node']} {member['role']}".strip()
            for member in deployment["members"]
            if member["node"] in fleet.nodes
            and fleet.nodes[member["node"]].state.age_s is not None
            and not any((s.node, s.record.get("port")) == (member["node"], member["port"]) for s in started)
        ]
        busy = any(s.state in ("stopping", "failed") for s in [server, *started])
        waiting = any(s.state == "starting" for s in started) and all(name.endswith("router") for name in missing)
        if len(deployment["members"]) > 1 and missing and not busy and not waiting:
            found[record["name"]] = (
                f"The restart of {record['name']} was left half done: {', '.join(missing)} not started."
            )
    return found
