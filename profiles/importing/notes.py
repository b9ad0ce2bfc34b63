"""The warnings of an import: what it could not carry over, or had to guess."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

MOST_SUBJECTS = 12
NOT_INCLUDED = "Files under include were not read; if the server is in one of them, import that"


class Severity(IntEnum):
    """How serious a note is."""

    UNSAFE = -1
    """The profile must be edited, and the easiest edit would give the server more rights than it had."""
    BROKEN = 0
    """The profile will not launch as the file does until it is edited."""
    GUESSED = 1
    """The command may differ from the file's."""
    LEFT_OUT = 2
    """Something around the command is missing."""
    REMARK = 3


@dataclass(frozen=True, order=True)
class Note:
    """One warning. Notes that have a subject and the same text are shown as one list of subjects."""

    severity: Severity
    line: int
    text: str
    subject: str = ""


def default_taken(name: str, line: int) -> Note:
    return Note(Severity.REMARK, line, "Not set in the file, so the default was taken", f"${name}")


def as_sentences(notes: Iterable[Note]) -> list[str]:
    """The notes as sentences: the most serious first, and then by line."""
    groups: dict[tuple[str, int], dict[str, int]] = {}
    for note in sorted(notes):
        subjects = groups.setdefault((note.text, 0 if note.subject else note.line), {})
        if note.subject:
            subjects.setdefault(note.subject, note.line)
    return [_sentence(text, line, subjects) for (text, line), subjects in groups.items()]


def _sentence(text: str, line: int, subjects: dict[str, int]) -> str:
    if not subjects:
        return f"Line {line}: {text}" if line else text
    named = [f"{subject} (line {number})" if number else subject for subject, number in subjects.items()]
    more = f" and {len(named) - MOST_SUBJECTS:,} more" if len(named) > MOST_SUBJECTS else ""
    return f"{text}: {', '.join(named[:MOST_SUBJECTS])}{more}."
