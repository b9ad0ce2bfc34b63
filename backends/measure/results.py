"""Stored results, kept on the node beside its runs."""

import hashlib
import time
from typing import Any

from servedeck.backends.nodes.node import Node
from servedeck.profiles.errors import ServedeckError

Json = dict[str, Any]


def stamp(node: Node, run: int | None) -> Json:
    """What every result carries. Results from other hardware are not comparable."""
    machine = [node.spec.url or node.hello.get("hostname"), *(gpu.uuid for gpu in node.state.gpus)]
    hardware = hashlib.sha256(repr(machine).encode()).hexdigest()[:12]
    return {"time": node.now(), "node": node.name, "run": run, "hardware": hardware, "simulated": node.spec.simulated}


async def store(node: Node, kind: str, result: Json, activity: str = "") -> None:
    """A result that cannot be stored is still shown, and says so."""
    moment = time.strftime("%Y%m%dT%H%M%S", time.gmtime(result["time"])) + f"{result['time'] % 1:.3f}"[1:]
    try:
        await node.call("save_result", name=f"{kind}-{moment}", document=result, summary=activity)
    except ServedeckError as error:
        result["notes"] = [*result.get("notes", []), f"This result could not be stored: {error.problem}"]


async def stored(node: Node, kind: str, limit: int | None = None, **where: Any) -> list[Json]:
    """Newest first, out of all the node's results that have these values."""
    if node.spec.url:  # its agent runs here, beside this machine's own results
        where["node"] = node.name
    wanted = {key: [value] for key, value in where.items()}
    return list(await node.call("results", kind=kind, where=wanted, limit=limit, distinct=False))


def comparable(a: Json, b: Json) -> str | None:
    """Why two benchmarks cannot be compared, if they cannot."""
    if a["workload"]["id"] != b["workload"]["id"]:
        return "another workload"
    return "other hardware" if a["hardware"] != b["hardware"] else None
