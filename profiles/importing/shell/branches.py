"""Follows a script's conditions and loops.

If a condition cannot be decided from the text, every branch is run and then undone. The likeliest one that does not
exit is kept. Each variable that any branch changed gets a doubt: a note that is shown if the launch uses its value.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.shell import builtins, nodes
from servedeck.profiles.importing.shell.conditions import SUCCESS, Outcome, assumed, matches
from servedeck.profiles.importing.shell.expansion import Expander
from servedeck.profiles.importing.shell.nodes import EMPTY_BLOCK, Node
from servedeck.profiles.importing.shell.variables import Variable, Variables

Jump = Literal["", "exit", "exec", "fail", "return", "break", "continue"]
"""How control is leaving the current block, if it is. `fail` is a `return` with an error."""
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


@dataclass
class Command:
    """A command that the script would run, with what it had set up by then."""

    node: nodes.Simple
    argv: list[str]
    own_env: dict[str, str]
    """The assignments in front of it."""
    export_position: int
    """Gives its exported variables, through `Variables.exported_at`."""
    cwd: str
    virtualenv: str
    stdin: str | None
    output_file: str
    """Where it copies `stdin` to, if it is redirected."""
    doubts: frozenset[Note]
    is_in_main_text: bool
    """False within a function, a substitution or `eval`."""
    is_alternative: bool


@dataclass(frozen=True)
class _Tried:
    """What a branch did."""

    changes: dict[str, Variable]
    commands: list[Command]
    output: list[str]
    jump: Jump
    outcome: Outcome


def guessed_value_note(name: str, line: int) -> Note:
    return Note(
        Severity.GUESSED, line, "Check these values, which depend on a condition that the file does not decide", name
    )


class Branching(ABC):
    """The part of the interpreter that chooses what runs."""

    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.expander = Expander(variables, self.output_of)
        self.commands: list[Command] = []
        self.output: list[str] = []
        self.jump: Jump = ""
        self.is_alternative = False
        self.uncertain_jump_line = 0
        """The line of a `return` or `break` that may have skipped what runs now."""

    @abstractmethod
    def run(self, node: Node) -> Outcome: ...

    @abstractmethod
    def output_of(self, substitution: nodes.Substitution) -> str: ...

    def run_if(self, node: nodes.If) -> Outcome:
        condition = self.run(node.condition)
        if self.jump:
            return condition
        branches = [node.then, node.otherwise] if condition.ok else [node.otherwise, node.then]
        return self._choose(branches, condition, node.line)

    def run_chain(self, chain: nodes.Chain) -> Outcome:
        outcome = self.run(chain.first)
        for operator, node in chain.rest:
            if self.jump:
                break
            is_run = outcome.ok == (operator == "&&")
            result = self._choose([node, EMPTY_BLOCK] if is_run else [EMPTY_BLOCK, node], outcome, chain.line)
            outcome = replace(result, ok=result.ok if is_run else outcome.ok)
        return outcome

    def run_case(self, case: nodes.Case) -> Outcome:
        with self.variables.statement():
            subject = self.expander.text(case.subject)
            arms = [([self.expander.text(word) for word in words], body) for words, body in case.arms]
            condition = Outcome(True, bool(unknowns.within(subject)), frozenset(self.variables.statement_doubts))
        value = assumed(subject)
        chosen = next((body for patterns, body in arms if any(matches(value, one) for one in patterns)), EMPTY_BLOCK)
        return self._choose([chosen, *(body for _, body in arms if body is not chosen)], condition, case.line)

    def run_loop(self, loop: nodes.Loop) -> Outcome:
        outer_jump_line = self.uncertain_jump_line
        with self.variables.statement():
            items = [item for word in self.expander.words(loop.words) for item in _in_range(word, loop.line)]
            doubts = frozenset(self.variables.statement_doubts)
        if len(items) > builtins.MOST_ITERATIONS:
            items = [unknowns.other(f"${loop.name}", loop.line)]
        for item in items if loop.name else [""]:
            self.variables.put(loop.name, Variable((item,), doubts=doubts))
            unknown = unknowns.only_unknown(item)
            is_absent = unknown is not None and unknown.kind == "optional"
            branches = [EMPTY_BLOCK, loop.body] if is_absent else [loop.body, EMPTY_BLOCK]
            self._choose(branches, Outcome(True, is_guess=unknown is not None), loop.line)
            if self.jump == "continue":
                self.jump = ""
            if self.jump:
                break
        if self.jump == "break":
            self.jump = ""
        self.uncertain_jump_line = outer_jump_line
        return SUCCESS

    def _choose(self, branches: list[Node], condition: Outcome, line: int) -> Outcome:
        """Runs one of the branches, which are listed with the likeliest first."""
        if condition.is_sure:
            return self.run(branches[0])
        tried = [self._try(branch) for branch in branches]
        kept = next((one for one in tried if one.jump in ("", "exec", "break")), tried[0])
        is_guess = condition.is_guess or kept is not tried[0]
        for name, variable in kept.changes.items():
            self.variables.put(name, variable)
        for one in tried:
            if one is not kept:
                for command in one.commands:
                    command.is_alternative = True
            if one.jump in ("return", "continue") and one is not kept:
                self.uncertain_jump_line = line
            if one.jump not in ("exit", "fail"):
                self._doubt(one.changes, condition, line if is_guess else 0)
        self.output += kept.output
        if is_guess and any(one.output != kept.output for one in tried if one.jump not in ("exit", "fail")):
            self.variables.statement_doubts.add(guessed_value_note("a command's output", line))
        # What follows an `exec` that may not happen is another way to launch.
        self.is_alternative = self.is_alternative or kept.jump == "exec"
        self.jump = "" if kept.jump == "exec" else kept.jump
        return Outcome(kept.outcome.ok, is_guess or kept.outcome.is_guess, condition.doubts)

    def _try(self, branch: Node) -> _Tried:
        first_command = len(self.commands)
        was_alternative = self.is_alternative
        outer_output, self.output = self.output, []
        with self.variables.trial() as changes:
            outcome = self.run(branch)
        tried = _Tried(changes, self.commands[first_command:], self.output, self.jump, outcome)
        self.output = outer_output
        self.is_alternative = was_alternative
        self.jump = ""
        return tried

    def _doubt(self, changes: dict[str, Variable], condition: Outcome, guessed_at: int) -> None:
        """Marks the variables that a branch changed as uncertain.

        `guessed_at` is the condition's line, or 0 if no guess.
        """
        for name, changed in changes.items():
            current = self.variables.peek(name)
            doubts = [guessed_value_note(name, guessed_at)] if guessed_at and name != "PWD" else []
            # One that only another branch exports stays out of the environment, but its doubt must reach the launch.
            is_exported = current.exported or (changed.exported and current.values is None)
            self.variables.put(name, replace(current, exported=is_exported).with_doubts([*doubts, *condition.doubts]))


def _in_range(word: str, line: int) -> list[str]:
    if bounds := _RANGE.fullmatch(word):
        return builtins.number_range([bounds[1], bounds[2]]) or [unknowns.other(word, line)]
    return [word]
