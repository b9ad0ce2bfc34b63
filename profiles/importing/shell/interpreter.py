"""Finds the commands that a script would run."""

import re
from dataclasses import dataclass, replace

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Source
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.shell import builtins, nodes
from servedeck.profiles.importing.shell.branches import Command
from servedeck.profiles.importing.shell.conditions import SUCCESS, Outcome, decide
from servedeck.profiles.importing.shell.nodes import Node, Simple
from servedeck.profiles.importing.shell.parser import parse
from servedeck.profiles.importing.shell.scopes import Scopes
from servedeck.profiles.importing.shell.simple_commands import DECLARATIONS
from servedeck.profiles.importing.shell.variables import ARGUMENTS, FOLDER, VIRTUALENV, Variable, Variables

_LEAST_STEPS = 30_000
_LONGEST_EXPRESSION = 4096
_CHANGED_NUMBER = re.compile(r"([A-Za-z_]\w*)\s*(?:[-+*/]?=(?!=)|\+\+|--)|(?:\+\+|--)([A-Za-z_]\w*)")
_EXPECTED_TO_SUCCEED = (
    "echo",
    "printf",
    "mkdir",
    "touch",
    "source",
    ".",
    "sleep",
    "pip",
    "pip3",
    "uv",
    "apt-get",
    "unset",
)
"""Commands that are there for what they do, and are expected to succeed."""
_USUALLY_FAIL = ("getopts", "read", "pgrep", "lsof", "false")


@dataclass(frozen=True)
class Start:
    """How a script begins."""

    line: int = 1
    env: dict[str, str] | None = None
    arguments: list[str] | None = None
    """The arguments, starting with `$0`. None for a file, whose arguments are not known."""
    in_container: bool = False


class Shell(Scopes):
    """A script that has been followed to its end. `commands` holds what it would have run."""

    def __init__(self, text: str, source: Source, start: Start) -> None:
        super().__init__(Variables(_LEAST_STEPS + len(text)), source)
        for name, value in (start.env or {}).items():
            self.variables.put(name, Variable((value,), exported=True))
        if start.in_container and not self.variables.peek("HOME").values:
            self.variables.set("HOME", unknowns.other("${HOME}", start.line))  # a container's is not the node's
        if start.arguments is not None:
            self.variables.set("0", *start.arguments[:1])
            self.variables.set(ARGUMENTS, *start.arguments[1:])
        elif source.path:
            self._set_script_location(source)
        self.run(parse(text, start.line))

    def _set_script_location(self, source: Source) -> None:
        text = f"The script's own folder was taken to be {source.folder}, where it is on this machine."
        doubts = frozenset([Note(Severity.GUESSED, 0, text)])
        for name, value in (("0", str(source.path)), ("BASH_SOURCE", str(source.path)), ("PWD", source.folder)):
            self.variables.put(name, Variable((value,), doubts=doubts))

    def run(self, node: Node) -> Outcome:
        self.variables.count_work()
        match node:
            case Simple():
                with self.variables.statement():
                    return self._run_simple(node)
            case nodes.Block():
                outcome = SUCCESS
                for statement in node.statements:
                    if not self.jump:
                        outcome = self.run(statement)
                return outcome
            case nodes.Subshell():
                return self._in_subshell(node.body)
            case nodes.Pipeline():
                return self._run_pipeline(node)
            case nodes.Negation():
                return self.run(node.body).negated()
            case nodes.Chain():
                return self.run_chain(node)
            case nodes.If():
                return self.run_if(node)
            case nodes.Case():
                return self.run_case(node)
            case nodes.Loop():
                return self.run_loop(node)
            case nodes.Function():
                self._functions[node.name] = node.body
                return SUCCESS
        with self.variables.statement():
            return replace(self._test(node), doubts=frozenset(self.variables.statement_doubts))

    def _test(self, node: nodes.Test | nodes.Arithmetic) -> Outcome:
        if isinstance(node, nodes.Test):
            return decide([self.expander.text(word) for word in node.words], has_patterns=True)
        number = self.expander.number(node)
        self._forget_numbers(self.expander.text(node.expression), node.line)
        return Outcome(number != 0, is_guess=number is None)

    def _forget_numbers(self, expression: str, line: int) -> None:
        for changed in _CHANGED_NUMBER.finditer(expression[:_LONGEST_EXPRESSION]):
            name = changed[1] or changed[2]
            self.variables.set(name, unknowns.other(f"${name}", line))

    def _in_subshell(self, node: Node) -> Outcome:
        with self.variables.trial():
            outcome = self.run(node)
        self.jump = ""
        return outcome

    def _run_pipeline(self, pipeline: nodes.Pipeline) -> Outcome:
        start = len(self.output)
        for command in pipeline.commands:
            self._in_subshell(command)
        self.output[start:] = [unknowns.other("$(... | ...)", pipeline.line)]
        return Outcome(True, is_guess=True)

    def output_of(self, substitution: nodes.Substitution) -> str:
        outer, self.output = self.output, []
        self._nesting += 1
        self._in_subshell(substitution.body)
        self._nesting -= 1
        printed, self.output = self.output, outer
        return "".join(printed).rstrip("\n")

    def _run_simple(self, node: Simple) -> Outcome:
        self.variables.statement_doubts.update(node.notes)
        argv = self.expander.words(node.words)
        if not argv or argv[0] in DECLARATIONS:
            self._declare(node, argv)
            return SUCCESS
        with self.variables.trial() as own:
            for assignment in node.assignments:
                self._assign(assignment, node.line)
        own_env = {name: variable.text for name, variable in own.items()}
        name = argv[0]
        if name in self._functions or name == "eval":
            return self._run_within(argv, own, node.line)
        if name in ("[", "test"):
            words = argv[1:-1] if name == "[" else argv[1:]
            return replace(decide(words), doubts=frozenset(self.variables.statement_doubts))
        if name in ("exit", "return", "break", "continue"):
            return self._leave(argv)
        if not builtins.apply_builtin(argv, self.variables, node.line):
            return self._run_program(node, argv, own_env)
        return SUCCESS

    def _leave(self, argv: list[str]) -> Outcome:
        is_ok = argv[1:] in ([], ["0"])
        if argv[0] == "exit":
            self.jump = "exit"
        elif argv[0] == "return":
            self.jump = "return" if is_ok else "fail"
        else:
            self.jump = "break" if argv[0] == "break" else "continue"
        return Outcome(is_ok)

    def _run_program(self, node: Simple, argv: list[str], own_env: dict[str, str]) -> Outcome:
        name = argv[0]
        stdin = None if node.stdin is None else self.expander.text(node.stdin)
        self._record(node, argv, own_env, stdin)
        if name in ("read", "mapfile", "readarray"):
            builtins.read_into(argv, stdin, own_env.get("IFS", ""), self.variables, node.line)
        elif name == "let":
            self._forget_numbers(" ".join(argv[1:]), node.line)
        elif argv[:2] == ["printf", "-v"] and argv[3:]:
            self.variables.set(argv[2], builtins.output_of([name, *argv[3:]], None, self.variables, node.line))
        elif name == "unset":
            for variable in argv[1:]:
                self.variables.put(variable, Variable(()))
        elif name == "exec" and argv[1:]:
            self.jump = "exec"
        elif self._nesting and node.output_file is None:
            self.output.append(builtins.output_of(argv, stdin, self.variables, node.line))
        return Outcome(name not in _USUALLY_FAIL, is_guess=name not in (*_EXPECTED_TO_SUCCEED, "false"))

    def _record(self, node: Simple, argv: list[str], own_env: dict[str, str], stdin: str | None) -> None:
        folder = self.variables.peek(FOLDER)
        virtualenv = self.variables.peek(VIRTUALENV)
        command = Command(
            node=node,
            argv=argv,
            own_env=own_env,
            export_position=self.variables.export_position,
            cwd=folder.text,
            virtualenv=virtualenv.text,
            stdin=stdin,
            output_file=self.expander.text(node.output_file or ()) if stdin else "",
            doubts=folder.doubts.union(virtualenv.doubts, self.variables.statement_doubts),
            is_in_main_text=not self._nesting,
            is_alternative=self.is_alternative,
        )
        self.commands.append(command)
