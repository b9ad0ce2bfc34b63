"""Assignments, declarations, functions and `eval`."""

from abc import abstractmethod
from dataclasses import replace

from servedeck.profiles.errors import InputError
from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Source
from servedeck.profiles.importing.shell import nodes
from servedeck.profiles.importing.shell.branches import Branching, guessed_value_note
from servedeck.profiles.importing.shell.conditions import Outcome
from servedeck.profiles.importing.shell.nodes import Node, Simple
from servedeck.profiles.importing.shell.parser import parse
from servedeck.profiles.importing.shell.variables import ARGUMENTS, Variable, Variables

_LONGEST_SETTING = 4096


class Scopes(Branching):
    """The part of the interpreter that knows where a variable lives."""

    def __init__(self, variables: Variables, source: Source) -> None:
        super().__init__(variables)
        self._source = source
        self._functions: dict[str, Node] = {}
        self._called: set[str] = set()
        self._calls: dict[str, dict[str, Variable]] = {}
        """The functions that are running, each with the values that its local variables hide."""
        self._nesting = 0

    @abstractmethod
    def _record(self, node: Simple, argv: list[str], own_env: dict[str, str], stdin: str | None) -> None: ...

    def call_other_functions(self) -> None:
        """Runs the functions that were never called, for a file that only defines them or calls the one its argument
        names.
        """
        self.is_alternative = True
        for name in list(self._functions):
            if name not in self._called:
                self.jump = ""
                with self.variables.trial():
                    self._call(name, None)

    def _assign(self, assignment: nodes.Assignment, line: int) -> None:
        name = assignment.name
        self.expander.assign(assignment, line)
        if self.uncertain_jump_line:
            self.variables.put(
                name, self.variables.peek(name).with_doubts([guessed_value_note(name, self.uncertain_jump_line)])
            )
        value = self.variables.peek(name).text
        if len(value) < _LONGEST_SETTING:
            self._source.settings.add((name, value))

    def _declare(self, node: Simple, argv: list[str]) -> None:
        options = "".join(word for word in argv[1:] if word.startswith("-"))
        assignments = list(node.assignments)
        names = []
        for word in argv[1:]:
            name, equals, value = word.partition("=")
            if name.isidentifier() and equals:
                assignments.append(nodes.Assignment(name, None, False, (nodes.Text(value, True),)))
            elif name.isidentifier():
                names.append(name)
            elif not word.startswith("-"):
                self._record(node, argv[:1], {}, None)  # it sets variables whose names are not known
        names += [assignment.name for assignment in assignments]
        is_local = self._calls and argv and argv[0] not in ("export", "readonly") and "g" not in options
        for name in names:
            if is_local:
                next(reversed(self._calls.values())).setdefault(name, self.variables.peek(name))
            if "A" in options or (is_local and all(name != assignment.name for assignment in assignments)):
                self.variables.put(name, Variable((), keys=() if "A" in options else None))
        for assignment in assignments:
            self._assign(assignment, node.line)
        if argv[:1] == ["export"] or "x" in options:
            for name in names:
                self.variables.put(name, replace(self.variables.peek(name), exported="n" not in options))

    def _run_within(self, argv: list[str], own: dict[str, Variable], line: int) -> Outcome:
        """Runs a function or `eval`, with the assignments in front of it (`own`) in force."""
        hidden = {name: self.variables.peek(name) for name in own}
        for name, variable in own.items():
            self.variables.put(name, replace(variable, exported=True))
        first = len(self.commands)
        doubts = frozenset(self.variables.statement_doubts)
        self._nesting += 1
        if argv[0] != "eval":
            outside = unknowns.only_unknown(argv[1]) if len(argv) == 2 else None
            outcome = self._call(argv[0], None if outside and outside.name == "@" else argv[1:])
        else:
            outcome = self._eval(" ".join(argv[1:]), line)
            for command in self.commands[first:]:
                command.doubts |= doubts
        self._nesting -= 1
        for name, variable in hidden.items():
            self.variables.put(name, variable)
        return outcome

    def _eval(self, text: str, line: int) -> Outcome:
        self.variables.count_work(steps=len(text) // 4)
        try:
            body = parse(text, line)
        except InputError:  # an unknown value may have held the other quote
            body = parse(unknowns.other("eval", line), line)
        return self.run(body)

    def _call(self, name: str, arguments: list[str] | None) -> Outcome:
        if name in self._calls:
            return Outcome(True, is_guess=True)
        self._called.add(name)
        self._calls[name] = {ARGUMENTS: self.variables.peek(ARGUMENTS)}
        self.variables.put(
            ARGUMENTS,
            Variable(None if arguments is None else tuple(arguments)).with_doubts(self.variables.statement_doubts),
        )
        outer_jump_line = self.uncertain_jump_line
        outcome = self.run(self._functions[name])
        for local, hidden in self._calls.pop(name).items():
            self.variables.put(local, hidden)
        if self.jump in ("return", "fail"):
            self.jump = ""
        is_guess = outcome.is_guess or self.uncertain_jump_line != outer_jump_line or self._has_branches(name)
        self.uncertain_jump_line = outer_jump_line
        return replace(outcome, is_guess=is_guess)

    def _has_branches(self, name: str) -> bool:
        """A function with branches may have failed in one that was not kept."""
        body = self._functions[name]
        return not isinstance(body, nodes.Block) or not all(isinstance(one, Simple) for one in body.statements)
