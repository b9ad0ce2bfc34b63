"""Decides `test`, `[[ ]]` and arithmetic where the text allows, and guesses where it does not."""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.notes import Note

_LONGEST = 500
_LARGEST = 1 << 63
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _divide(a: int, b: int) -> int:
    """A shell rounds toward zero, and Python downward."""
    quotient = abs(a) // abs(b)
    return quotient if (a < 0) == (b < 0) else -quotient


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda a, b: a - b * _divide(a, b),
    ast.Pow: lambda a, b: a**b if 0 <= b < 64 else _LARGEST,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass(frozen=True)
class Outcome:
    """Whether a command succeeds."""

    ok: bool
    is_guess: bool = False
    doubts: frozenset[Note] = frozenset()
    """The doubts of the values that decided it."""

    @property
    def is_sure(self) -> bool:
        return not (self.is_guess or self.doubts)

    def negated(self) -> "Outcome":
        return replace(self, ok=not self.ok)


SUCCESS = Outcome(True)


def assumed(text: str) -> str:
    """A value in a run with no arguments, and with none of the script's variables set beforehand."""
    return unknowns.replaced(text, _assumed_value)


def _assumed_value(unknown: unknowns.Unknown) -> str:
    if unknown.is_outside and not unknown.is_home:
        return "0" if unknown.name == "#" else ""
    return "?"


def matches(text: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(text, pattern[:_LONGEST])


def decide(words: list[str], has_patterns: bool = False) -> Outcome:
    """The outcome of a test's words. `has_patterns` is for `[[ ]]`, where the right side of `==` is a pattern."""
    if len(words) > _LONGEST:
        return Outcome(True, is_guess=True)
    for joiners, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        position = _joiner_position(words, joiners)
        if position:
            sides = [decide(words[:position], has_patterns), decide(words[position + 1 :], has_patterns)]
            deciding = [side for side in sides if side.ok == decisive]
            if deciding:
                return min(deciding, key=lambda side: side.is_guess)
            return Outcome(not decisive, any(side.is_guess for side in sides))
    if words[:1] == ["!"] and words[1:]:
        return decide(words[1:], has_patterns).negated()
    if words[:1] == ["("] and words[-1] == ")":
        return decide(words[1:-1], has_patterns)
    return _decide_one(words, has_patterns)


def _joiner_position(words: list[str], joiners: tuple[str, ...]) -> int:
    depth = 0
    for position, word in enumerate(words):
        if word == "(":
            depth += 1
        elif word == ")":
            depth -= 1
        if position and not depth and word in joiners:
            return position
    return 0


def _decide_one(words: list[str], has_patterns: bool) -> Outcome:
    is_guess = any(unknowns.MARK.search(word) for word in words)
    match [assumed(word) for word in words]:
        case []:
            return Outcome(False)
        case [_] | ["-n", _] | ["-z", _]:
            is_surely_set = bool(unknowns.MARK.sub("", words[-1]))
            is_set = Outcome(bool(assumed(words[-1])), is_guess and not is_surely_set)
            return is_set.negated() if words[:-1] == ["-z"] else is_set
        case [left, "=" | "==" | "!=" as sign, right]:
            is_same = Outcome(matches(left, right) if has_patterns else left == right, is_guess)
            return is_same.negated() if sign == "!=" else is_same
        case [left, sign, right] if sign in _COMPARISONS:
            if not all(re.fullmatch(r"\s*-?\d{1,18}\s*", side) for side in (left, right)):
                return Outcome(False, is_guess=True)
            return Outcome(_COMPARISONS[sign](int(left), int(right)), is_guess)
        case [_, path] if words[0] != "-v":  # a file that the script looks for is expected to be there
            return Outcome(bool(path), is_guess=bool(words[1]))
    return Outcome(False, is_guess=True)


def calculate(expression: str, value_of: Callable[[str], str]) -> int | None:
    """None where a value is unknown, or for more than plain arithmetic and comparisons."""
    numbers = re.sub(r"\b[A-Za-z_]\w*", lambda name: f"({value_of(name[0])})", expression[:_LONGEST])
    if len(numbers) >= _LONGEST or not re.fullmatch(r"[\d\s()+*/%<>=!-]+", numbers) or re.search(r"\d\s*\(", numbers):
        return None
    try:
        return _value(ast.parse(numbers, mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(number)):
            result = number
        case ast.UnaryOp(ast.USub(), operand):
            result = -_value(operand)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            result = int(_OPERATORS[type(sign)](_value(left), _value(right)))
        case _:
            raise ValueError("not plain arithmetic")
    if abs(result) >= _LARGEST:
        raise ValueError("too large for a shell")
    return result
