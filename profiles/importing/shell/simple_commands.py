"""Reads one command: its assignments, words and redirections. A continuation that is broken is mended."""

import re
from dataclasses import dataclass

from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.shell.nodes import Assignment, Simple, Text, Word
from servedeck.profiles.importing.shell.scanner import BLANK, PLACEHOLDER, Scanner
from servedeck.profiles.run_options import RUNTIMES

SPACE = re.compile(rf"(?:{BLANK}|\\{BLANK}*(?:\n|\Z)|\\{BLANK}+#[^\n]*\n?)*")
COMMENT = re.compile(r"#[^\n]*")
DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_ASSIGNED = re.compile(r"([A-Za-z_]\w*)(?=(?:\[[^\]\n]{1,200}\])?\+?=)", re.ASCII)
_REDIRECTION = re.compile(r"(\d*)(<<<|<<-?|&>>?|>>|[<>][&|>]?)(?!\()")
_NEXT_LINE = re.compile(rf"(?:{BLANK}*(?:#[^\n]*)?\n)+({BLANK}*)(?=\S)")
_FLAG = re.compile(r"""["']?[-—–−]{1,2}[A-Za-z]""")
_INDENT = re.compile(rf"{BLANK}*")
_RUNTIME_WORDS = [(Text(runtime, False),) for runtime in RUNTIMES]
_LONGEST_LEAD = 200


@dataclass(frozen=True)
class _Document:
    """A here-document, whose body begins on the next line."""

    command: Simple
    delimiter: str
    is_literal: bool


class CommandScanner(Scanner):
    """Reads whole commands, with the blanks, comments and here-documents between their words."""

    def __init__(self, text: str, first_line: int) -> None:
        super().__init__(text, first_line)
        self._documents: list[_Document] = []

    def skip_lines(self) -> None:
        """Skips blank lines and comments, and reads the here-documents that begin among them."""
        while True:
            self.take(SPACE)
            self.take(COMMENT)
            if not self.skip("\n"):
                return
            documents, self._documents = self._documents, []
            for document in documents:
                self._read_document(document)

    def _read_document(self, document: _Document) -> None:
        last_line = re.compile(rf"^{BLANK}*{re.escape(document.delimiter)}(?:{BLANK}*$\n?|(?=\)))", re.MULTILINE)
        end = last_line.search(self.text, self.position)
        body = self.text[self.position : end.start() if end else len(self.text)]
        command = document.command
        command.stdin_line = self.line
        command.stdin = (Text(body, True),) if document.is_literal else type(self)(body, self.line).document()
        self.position = end.end() if end else len(self.text)

    def redirection(self, command: Simple) -> bool:
        found = None if self.at(PLACEHOLDER) else self.take(_REDIRECTION)
        if not found:
            return False
        self.take(SPACE)
        target = self.word()
        if ">" in found[2] and not found[2].endswith("&") and found[1] in ("", "1", "2"):
            command.writes_to_file = True
        if found[2] == "<<<":
            command.stdin = target
            command.stdin_line = self.line
        elif found[2].startswith("<<"):
            texts = [part for part in target if isinstance(part, Text)]
            delimiter = "".join(part.text for part in texts)
            self._documents.append(_Document(command, delimiter, any(part.quoted for part in texts)))
        elif ">" in found[2] and found[1] in ("", "1"):
            command.output_file = target
        return True

    def simple_command(self) -> Simple:
        command = Simple(self.line, self.position, self.position)
        outer_notes, self.notes = self.notes, command.notes
        while True:
            space = self.take(SPACE)
            if self.at(COMMENT) or self.text.startswith("\n", self.position):
                if not self._continue_below(command, after_backslash=bool(space and "\\" in space[0])):
                    break
            elif not (self.redirection(command) or self._assignment_or_word(command)):
                break
            command.end = self.position
        self.notes = outer_notes
        return command

    def _continue_below(self, command: Simple, after_backslash: bool) -> bool:
        """Repairs a broken continuation, and returns whether it did.

        The next line is taken as part of this command if it begins with a flag, or is indented as a container's image
        would be.
        """
        below = self.at(_NEXT_LINE)
        if not (below and command.words) or self._documents:
            return False
        is_flag = _FLAG.match(self.text, below.end())
        may_lack_image = any(word in _RUNTIME_WORDS for word in command.words[:2])
        is_indented = len(below[1]) > self._indent_at(command.start)
        spans_lines = self.line > command.line
        if not (is_flag or (is_indented and (after_backslash or (may_lack_image and spans_lines)))):
            return False
        cause = "A comment or blank line breaks the command" if after_backslash else "A \\ is missing"
        text = f"{cause}, so a shell would stop here. The lines below were read as part of the command."
        command.notes.append(Note(Severity.GUESSED, self.line, text))
        self.position = below.end()
        return True

    def _indent_at(self, position: int) -> int:
        earliest = max(0, position - _LONGEST_LEAD)
        indent = _INDENT.match(self.text, max(self.text.rfind("\n", earliest, position) + 1, earliest))
        return len(indent[0]) if indent else 0

    def _assignment_or_word(self, command: Simple) -> bool:
        may_assign = not command.words or command.words[0] in [(Text(name, False),) for name in DECLARATIONS]
        if may_assign and (name := self.take(_ASSIGNED)):
            index = self.index()
            appends = self.skip("+")
            self.skip("=")
            value = self._array() if self.skip("(") else self.word()
            command.assignments.append(Assignment(name[1], index, appends, value))
            return True
        start = self.position
        if word := self.word():
            command.words.append(word)
        return self.position > start

    def _array(self) -> list[Word]:
        line = self.line
        words = []
        self.skip_lines()
        while word := self.word():
            words.append(word)
            self.skip_lines()
        self.close(")", "an array", line)
        return words
