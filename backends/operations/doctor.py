"""What works on a node and what is missing."""

from dataclasses import dataclass

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.inventory import installed_engines
from servedeck.backends.protocol.operations.launching import TakeSurvey
from servedeck.backends.protocol.operations.measuring import FindTorch
from servedeck.backends.runs.lookup import interpreters

GIB = 1 << 30


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str


def _either(name: str, ok: object, if_ok: str | None, if_not: str) -> Finding:
    return Finding(name, True, if_ok or "") if ok else Finding(name, False, if_not)


def _gpus(node: Node) -> Finding:
    gpus = node.state.gpus
    if not gpus:
        return Finding("GPUs", False, node.state.gpu_note or "")
    troubles = [f"GPU {gpu.index}: {gpu.trouble}" for gpu in gpus if gpu.trouble]
    cards = f"{len(gpus)} x {gpus[0].name}, driver {node.snapshot.node.driver}"
    return Finding("GPUs", not troubles, "; ".join([cards, *troubles]))


async def _shell(node: Node) -> list[Finding]:
    pythons = [python for engine in ENGINES.values() for python in await interpreters(node, engine)]
    survey = await node.ask(TakeSurvey(pythons, {name: engine.program.command[0] for name, engine in ENGINES.items()}))
    torch = await node.ask(FindTorch({}, tuple(pythons), also_defaults=True))
    space = survey.space
    shm_free = space.shm_free or 0
    programs = dict(survey.engines)
    for installed in await installed_engines(node):
        programs[installed.engine] = programs.get(installed.engine) or installed.program
    not_found = "not on the login's PATH or in the usual folders; a profile's `command` can name it"
    return [
        _either("processes", node.hello.has_proc, "/proc can be read", "no /proc: servers need Linux"),
        Finding("run records", space.state_writable, f"{space.state_dir}, {(space.disk_free or 0) // GIB} GiB free"),
        Finding("/dev/shm", shm_free >= GIB, f"{shm_free >> 20} MiB free; several GPUs want 1 GiB"),
        *(_either(ENGINES[name].title, where, where, not_found) for name, where in programs.items()),
        _either("probe", torch.python, f"torch in {torch.python}", "no torch found; give --python"),
        _either("py-spy", survey.py_spy, survey.py_spy, "optional: shows the stacks of a stuck launch"),
        _either(
            "logout",
            not survey.kills_at_logout,
            "detached servers outlive the login",
            "logind ends servers at logout; use the systemd example",
        ),
    ]


def _server(node: Node, server: Server) -> Finding:
    details = [f"{server.label} is {server.state}"]
    if not (server.has_log or node.spec.url):
        details.append("its output goes to no file")
    details += server.engine.checks.suggestions(server.settings)
    return Finding("server", server.state != "failed", "; ".join(details))


async def examine(node: Node) -> list[Finding]:
    agent = f"the agent runs on Python {node.hello.python} as {node.hello.login}"
    findings = [Finding("connection", True, f"{node.state.link}; {agent}"), _gpus(node)]
    if not node.spec.url:
        findings += await _shell(node)
    return findings + [_server(node, server) for server in node.state.shown_servers]
