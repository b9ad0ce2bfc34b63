"""What works on a node and what is missing."""

from typing import Any

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.node import Node
from servedeck.backends.protocol.operations.measuring import FindTorch
from servedeck.backends.runs.history import interpreters

Json = dict[str, Any]


async def examine(node: Node) -> list[Json]:
    state = node.state
    findings = [
        ("connection", True, f"{state.link}; the agent runs on Python {node.hello['python']} as {node.hello['login']}")
    ]
    troubles = [f"GPU {gpu.index}: {gpu.trouble}" for gpu in state.gpus if gpu.trouble]
    cards = (
        f"{len(state.gpus)} x {state.gpus[0].name}, driver {node.facts.get('driver')}"
        if state.gpus
        else state.gpu_note or ""
    )
    findings.append(("GPUs", bool(state.gpus) and not troubles, "; ".join([cards, *troubles])))
    if not node.spec.url:
        pythons = [python for engine in ENGINES.values() for python in await interpreters(node, engine)]
        seen = await node.call(
            "survey",
            pythons=pythons,
            engines={name: [e.program.package, e.program.command[0]] for name, e in ENGINES.items()},
        )
        torch = await node.ask(FindTorch({}, tuple(pythons), also_defaults=True))
        elsewhere = "not on the login's PATH; a profile's `command` can name it"
        findings += [
            (
                "processes",
                node.hello["has_proc"],
                "/proc can be read" if node.hello["has_proc"] else "no /proc: servers need Linux",
            ),
            ("run records", seen["state_writable"], f"{seen['state_dir']}, {(seen['disk_free'] or 0) >> 30} GiB free"),
            (
                "/dev/shm",
                (seen["shm_free"] or 0) >= 1 << 30,
                f"{(seen['shm_free'] or 0) >> 20} MiB free; several GPUs want 1 GiB",
            ),
            *((ENGINES[name].title, bool(found), found or elsewhere) for name, found in seen["engines"].items()),
            (
                "probe",
                bool(torch.python),
                f"torch in {torch.python}" if torch.python else "no torch found; give --python",
            ),
            ("py-spy", bool(seen["py_spy"]), seen["py_spy"] or "optional: shows the stacks of a stuck launch"),
            (
                "logout",
                not seen["kills_at_logout"],
                "logind ends servers at logout; use the systemd example"
                if seen["kills_at_logout"]
                else "detached servers outlive the login",
            ),
        ]
    for server in state.shown_servers:
        advice = ["its output goes to no file"] * (
            not server.has_log and not node.spec.url
        ) + server.engine.advisor.suggestions(server.settings)
        findings.append(("server", server.state != "failed", "; ".join([f"{server.label} is {server.state}", *advice])))
    return [{"name": name, "ok": ok, "detail": detail} for name, ok, detail in findings]
