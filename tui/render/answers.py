"""How two servers' answers compare, with the largest differences side by side."""

import itertools

from servedeck.backends.measure.answers import AnswersCheck
from servedeck.backends.protocol.answers import AnswersComparison, AnswersVerdict, Fork
from servedeck.tui.render.text import Line, dim, fit, line, rule, wrapped

SHARED_CHARACTERS = 40
_STYLES: dict[AnswersVerdict, str] = {"same": "good", "changed": "bad", "unknown": "warn"}


def _in_one_line(text: str) -> str:
    return text.replace("\n", " ")


def _fork_lines(fork: Fork, names: tuple[str, str], width: int) -> list[Line]:
    shared = _in_one_line(fork.shared)
    if len(shared) > SHARED_CHARACTERS:
        shared = "…" + shared[-SHARED_CHARACTERS:]
    column = (width - 2) // 2
    sides = []
    for name, text in zip(names, (fork.a, fork.b), strict=True):
        sides.append([line(dim(f" {name}")), *wrapped(f"{shared}›{_in_one_line(text)}", column)])
    rows = wrapped(fork.prompt, width, "accent")
    for left, right in itertools.zip_longest(*sides, fillvalue=[]):
        rows.append([*fit(left, column), (" │", "rule"), *right])
    return rows


def verdict_lines(comparison: AnswersComparison, width: int) -> list[Line]:
    rows = wrapped(comparison.sentence, width, _STYLES[comparison.verdict])
    if comparison.verdict != "unknown":
        rows += wrapped("; ".join(comparison.not_compared), width, "dim", dim(" Not compared: "))
    return rows


def difference_lines(comparison: AnswersComparison, names: tuple[str, str], width: int) -> list[Line]:
    if not comparison.examples:
        return []
    about = "load alone can cause these" if comparison.verdict == "same" else "› marks where they diverge"
    rows = [[], rule("Largest differences", width, dim(about))]
    for fork in comparison.examples:
        rows += [*_fork_lines(fork, names, width), []]
    return rows[:-1]


def answers_lines(comparison: AnswersComparison, names: tuple[str, str], width: int) -> list[Line]:
    return verdict_lines(comparison, width) + difference_lines(comparison, names, width)


def answers_check_lines(check: AnswersCheck, width: int) -> list[Line]:
    return wrapped(check.heading, width) + answers_lines(check.comparison, check.names, width)
