"""mypy catches a typo in the core's names, and no untyped dictionary takes their place."""

import ast
import importlib.util
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass

from tests.support import rigs

PROGRAM = """\
from dataclasses import replace

from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.context import Context
from servedeck.backends.agent.handlers.table import handles
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.checks import error
from servedeck.backends.protocol.operations import runs
from servedeck.backends.protocol.records import Restart


async def use(node: Node, server: Server) -> object:
    await node.ask(runs.SetNote(run=1, note="good"))
    stored = await node.ask(runs.ReadRun(2, node.salt))
    print(stored.status.ready_at)
    print(replace(server.record, port=1))
    print(replace(server.report, state="stopped"))
    print(error("port_in_use", "The port is held."))
    print(Restart("guarding", []))
    if server.state == "ready":
        print("It serves.")
    return server.report.cause == "oom_weights"


@handles(runs.DiskUse)
def disk_use(context: Context, request: runs.DiskUse, call: Call[None]) -> int:
    raise NotImplementedError
"""


@dataclass(frozen=True)
class Typo:
    """One change to PROGRAM, and the code of the error that mypy must give for it."""

    right: str
    wrong: str
    error: str


TYPOS = {
    "operation": Typo("runs.SetNote", "runs.SetNot", "attr-defined"),
    "argument_name": Typo('note="good"', 'notes="good"', "call-arg"),
    "argument_type": Typo("ReadRun(2,", 'ReadRun("2",', "arg-type"),
    "field_of_a_result": Typo("status.ready_at", "status.ready", "attr-defined"),
    "field_that_is_set": Typo("port=1", "prot=1", "call-arg"),
    "state_that_is_set": Typo('"stopped"', '"stoped"', "arg-type"),
    "state_that_is_compared": Typo('"ready"', '"redy"', "comparison-overlap"),
    "cause_that_is_set": Typo('"port_in_use"', '"port_in_used"', "arg-type"),
    "cause_that_is_compared": Typo('"oom_weights"', '"oom_weight"', "comparison-overlap"),
    "stage": Typo('"guarding"', '"gaurding"', "arg-type"),
    "result_of_a_handler": Typo("-> int:", "-> str:", "arg-type"),
}
UNTYPED_ALIASES = {
    "Settings",  # an engine's own flags, as it reports them
    "Flags",  # the same, as a profile gives them
    "ModelConfig",  # a model's own config.json
    "Delta",  # the changed fields of any record, on the wire
    "Table",  # one section of a diff, by the names that are shown
    "Row",  # one line of an export, by its columns
}
UNTYPED_DICTIONARY = re.compile(r"(\w+\.)?(dict|Dict|Mapping|MutableMapping)\[str, (\w+\.)?(Any|object)\]")


def errors_by_module(folder, modules):
    """One run, with the project's own settings and cache."""
    command = [sys.executable, "-m", "mypy", "--output=json", *(f"--module={module}" for module in modules)]
    env = {**os.environ, "MYPYPATH": str(folder)}
    done = subprocess.run(command, cwd=rigs.REPOSITORY, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    errors = {}
    for message in map(json.loads, done.stdout.splitlines()):
        module = os.path.basename(message["file"]).removesuffix(".py")
        if message["severity"] == "error" and module in modules:
            errors.setdefault(module, set()).add(message["code"])
    return errors


def test_mypy_reports_each_planted_typo_and_nothing_without_one(tmp_path):
    rigs.require(importlib.util.find_spec("mypy"), "mypy")
    programs = {"none": PROGRAM}
    for name, typo in TYPOS.items():
        assert PROGRAM.count(typo.right) == 1, name
        programs[name] = PROGRAM.replace(typo.right, typo.wrong)
    for name, program in programs.items():
        (tmp_path / f"typo_{name}.py").write_text(program)
    errors = errors_by_module(tmp_path, [f"typo_{name}" for name in programs])
    assert errors == {f"typo_{name}": {typo.error} for name, typo in TYPOS.items()}


def untyped_aliases(source):
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if UNTYPED_DICTIONARY.search(ast.unparse(statement.value)):
                yield ast.unparse(target)


def test_only_what_is_not_ours_to_type_has_an_alias_for_an_untyped_dictionary():
    found = []
    for package in ("backends", "profiles", "tui"):
        for path in (rigs.REPOSITORY / package).rglob("*.py"):
            source = path.read_text(encoding="utf-8")
            assert "TypedDict" not in source, path
            if UNTYPED_DICTIONARY.search(source):
                found += untyped_aliases(source)
    assert "Settings" in found
    assert set(found) <= UNTYPED_ALIASES
