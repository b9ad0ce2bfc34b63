"""Turns a script's words into the words that a command gets."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.notes import default_taken
from servedeck.profiles.importing.shell.conditions import calculate
from servedeck.profiles.importing.shell.nodes import Arithmetic, Assignment, Parameter, Part, Substitution, Text, Word
from servedeck.profiles.importing.shell.string_operators import apply_operator
from servedeck.profiles.importing.shell.variables import ARGUMENTS, Variables

LONGEST_VALUE = 128 << 10
"""Linux passes no longer word to a program."""
_ALWAYS_SET = ("HOME", "PATH", "USER", "#")
_SEARCH_PATH = re.compile(r"(\w*LIBRARY_|\w*INCLUDE_|PYTHON|PKG_CONFIG_|CMAKE_PREFIX_|C|MAN)?PATH|LD_PRELOAD")
_KEYED = re.compile(r"\[([^\]]*)\]=(.*)", re.DOTALL)
_SPACES = re.compile(r"[ \t\n]+")


@dataclass(frozen=True)
class _Piece:
    """Part of a word after expansion. With `splits`, it is split at white space."""

    text: str
    splits: bool = False
    begins_word: bool = False
    """True for each item of `"${ARRAY[@]}"` after the first."""


class Expander:
    """Fills in variables and substitutions, and splits what is not in quotes."""

    def __init__(self, variables: Variables, output_of: Callable[[Substitution], str]) -> None:
        self.variables = variables
        self._output_of = output_of

    def words(self, words: list[Word]) -> list[str]:
        return [field for word in words for field in self._fields(word)]

    def text(self, word: Word, is_assigned: bool = False) -> str:
        pieces = self._pieces(word, is_assigned)
        return "".join(f" {piece.text}" if piece.begins_word else piece.text for piece in pieces)

    def number(self, arithmetic: Arithmetic) -> int | None:
        return calculate(self.text(arithmetic.expression), self.variables.text)

    def assign(self, assignment: Assignment, line: int) -> None:
        name = assignment.name
        keeps_old = assignment.appends or assignment.index is not None
        old = self.variables.read(name) if keeps_old else self.variables.peek(name)
        if isinstance(assignment.value, list):
            items = self.words(assignment.value)
            if old.keys is None:
                kept = old.values if keeps_old and old.values else ()
                self.variables.set(name, *kept, *items)
                return
            pairs = {keyed[1]: keyed[2] for item in items if (keyed := _KEYED.fullmatch(item))}
        else:
            value = self.text(assignment.value, is_assigned=True)
            if assignment.index is None:
                before = self._value(Parameter(name, line, True), optional=True)[:1] if assignment.appends else []
                value = "".join([*before, value])
                self.variables.set(name, value if len(value) <= LONGEST_VALUE else unknowns.other(f"${name}", line))
                return
            pairs = {self.text(assignment.index): value}
        self.variables.count_work(steps=len(old.values or ()) // 20)
        old_keys = old.keys or map(str, range(len(old.values or ())))
        table = dict(zip(old_keys, old.values or (), strict=False)) if keeps_old else {}
        table |= pairs
        self.variables.set(name, *table.values(), keys=tuple(table))

    def _fields(self, word: Word) -> list[str]:
        fields: list[list[str]] = [[]]
        for piece in self._pieces(word, False):
            if piece.begins_word:
                fields.append([])
            if not piece.splits:
                fields[-1].append(piece.text)
                continue
            for position, text in enumerate(_SPACES.split(unknowns.replaced(piece.text, self._unless_optional))):
                if position:
                    fields.append([])
                if text:
                    fields[-1].append(text)
        self.variables.count_work(steps=len(fields) // 4)
        return ["".join(texts) for texts in fields if texts]

    def _unless_optional(self, unknown: unknowns.Unknown) -> str:
        if unknown.kind != "optional" or unknown.name == "@" or _SEARCH_PATH.fullmatch(unknown.name):
            return unknown.mark
        self.variables.statement_doubts.add(default_taken(unknown.name, unknown.line))
        return ""

    def _pieces(self, word: Word, is_assigned: bool) -> list[_Piece]:
        pieces = []
        for position, part in enumerate(word):
            if isinstance(part, Text) and not part.quoted and "~" in part.text:
                pieces.append(_Piece(self._with_home(part.text, position == 0, is_assigned)))
            else:
                pieces += self._expand(part)
        self.variables.count_work(steps=len(pieces) // 4, characters=sum(len(piece.text) for piece in pieces))
        return pieces

    def _with_home(self, text: str, is_first: bool, is_assigned: bool) -> str:
        home = self.variables.text("HOME") or unknowns.variable("~", 0)
        if is_first:
            text = re.sub(r"^(\w+=)?~(?=/|$)", lambda found: (found[1] or "") + home, text)
        return re.sub(r"(?<=:)~(?=[/:]|$)", lambda found: home, text) if is_assigned else text

    def _expand(self, part: Part) -> list[_Piece]:
        match part:
            case Text():
                return [_Piece(part.text, splits=not (part.text or part.quoted))]
            case Substitution():
                return [_Piece(self._output_of(part), not part.quoted)]
            case Arithmetic():
                number = self.number(part)
                return [_Piece(unknowns.other("$((...))", part.line) if number is None else str(number))]
        if part.operator.lstrip(":") in ("-", "=", "+"):
            return self._conditional(part)
        return self._as_pieces(part, self._with_operator(part))

    def _as_pieces(self, parameter: Parameter, values: list[str]) -> list[_Piece]:
        if parameter.name == "*" or parameter.index == (Text("*", False),):
            values = [" ".join(values)]
        return [_Piece(value, not parameter.quoted, position > 0) for position, value in enumerate(values)]

    def _conditional(self, parameter: Parameter) -> list[_Piece]:
        """Expands `${NAME:-default}`, `:=` and `:+`. A variable from outside the script is taken to be unset."""
        values = self._value(parameter)
        outside = unknowns.only_unknown(values[0]) if len(values) == 1 else None
        if outside and (not outside.is_outside or outside.is_home or outside.name in _ALWAYS_SET):
            outside = None
        is_set = bool(values) and (any(values) or not parameter.operator.startswith(":"))
        if parameter.operator.endswith("+"):
            if outside and not _SEARCH_PATH.fullmatch(outside.name):  # the node drops a search path's empty entries
                self.variables.statement_doubts.add(default_taken(outside.name, parameter.line))
            elif is_set:
                return self._operand(parameter)
            return [_Piece("", not parameter.quoted)]
        if is_set and not outside:
            return self._as_pieces(parameter, values)
        pieces = self._operand(parameter)
        if outside and not any(piece.text for piece in pieces):
            pieces = [_Piece(replace(outside, kind="optional").mark, not parameter.quoted)]
        elif outside:
            self.variables.statement_doubts.add(default_taken(outside.name, parameter.line))
        if parameter.operator.endswith("="):
            self.variables.set(parameter.name, "".join(piece.text for piece in pieces))
        return pieces or [_Piece("", not parameter.quoted)]

    def _operand(self, parameter: Parameter) -> list[_Piece]:
        pieces = []
        for position, part in enumerate(parameter.operand):
            if isinstance(part, Text) and not part.quoted:
                pieces.append(_Piece(self._with_home(part.text, position == 0, False), splits=True))
            else:
                pieces += self._expand(part)
        return pieces

    def _with_operator(self, parameter: Parameter) -> list[str]:
        values = self._value(parameter)
        is_list = parameter.name in "@*" or parameter.index in ((Text("@", False),), (Text("*", False),))
        unknown = unknowns.other(f"${{{parameter.prefix}{parameter.name}{parameter.operator}...}}", parameter.line)
        has_unknowns = any(unknowns.MARK.search(value) for value in values)
        if parameter.prefix == "#":
            if is_list and not any(map(unknowns.only_unknown, values)):
                return [str(len(values))]
            return [unknown if has_unknowns else str(len("".join(values)))]
        if parameter.operator in ("", "?", ":?"):
            return values if is_list else values or [""]
        operand = self.text(parameter.operand)
        if is_list and parameter.operator == ":":
            is_script_arguments = values == [unknowns.Unknown("optional", "@", parameter.line).mark]
            if is_script_arguments:
                return values
            if not re.fullmatch(r"[1-9]\d{0,5}", operand):
                return [unknown]
            first_index = 1 if parameter.name in "@*" else 0  # arguments count from 1, and arrays from 0
            return values[int(operand) - first_index :]
        self.variables.count_work(steps=sum(map(len, values)) // 10)
        results = [apply_operator(value, parameter.operator, operand) for value in values]
        return [unknown if result is None else result for result in results]

    def _value(self, parameter: Parameter, optional: bool = False) -> list[str]:
        name = parameter.name
        if parameter.prefix == "!" and parameter.index is None:
            name = self.variables.text(name)
            if not name.isidentifier():
                return [unknowns.other(f"${{!{parameter.name}}}", parameter.line)]
        if name in ("@", "*", "#") or (name.isdigit() and name != "0"):
            return self._arguments(name, parameter.line)
        variable = self.variables.read(name)
        index = "0" if parameter.index is None else self.text(parameter.index)
        if variable.values is None:
            if name in ("?", "$", "!", "-", "0", "RANDOM", "BASH_SOURCE", "PWD", "UID", "EUID", "HOSTNAME"):
                return [unknowns.other(f"${name}", parameter.line)]
            is_optional = optional or index in ("@", "*")
            return [unknowns.Unknown("optional" if is_optional else "variable", name, parameter.line).mark]
        if index in ("@", "*"):
            keys = variable.keys or map(str, range(len(variable.values)))
            return list(keys if parameter.prefix == "!" else variable.values)
        if variable.keys is not None and index in variable.keys:
            return [variable.values[variable.keys.index(index)]]
        position = 0 if index == "0" else calculate(index, self.variables.text)
        if position is None:
            return [unknowns.other(f"${{{name}[...]}}", parameter.line)]
        return list(variable.values[position:][:1]) if variable.keys is None else []

    def _arguments(self, name: str, line: int) -> list[str]:
        arguments = self.variables.read(ARGUMENTS).values
        if name in ("@", "*"):
            return [unknowns.Unknown("optional", "@", line).mark] if arguments is None else list(arguments)
        if arguments is None:
            return [unknowns.variable(name, line)]
        return [str(len(arguments))] if name == "#" else list(arguments[int(name[:9]) - 1 :][:1])
