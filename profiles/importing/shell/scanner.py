"""Reads the words of a script: quotes, variables and substitutions."""

import bisect
import re
from abc import ABC, abstractmethod

from servedeck.profiles.errors import InputError
from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.shell.nodes import Arithmetic, Node, Parameter, Part, Substitution, Text, Word

BLANK = r"(?:[^\S\n]|[\u200b\ufeff])"
PLACEHOLDER = re.compile(r"<[A-Za-z][\w./-]*(?: [A-Za-z][\w./-]*){0,5}>|\{\{ [^{}\n]{1,80} \}\}")
"""A placeholder as manuals and templates write it: `<model path>` or `{{ model }}`."""
_BARE = re.compile(r"""(?:[^\s'"“”‘\\$`;&|<>(){]|\{(?!\{ ))+""")
_IN_QUOTES = re.compile(r'[^"\\$`]+')
_IN_TYPOGRAPHIC_QUOTES = re.compile(r'[^"“”\\$`]+')
_IN_DOCUMENT = re.compile(r"[^\\$`]+")
_OPERAND = re.compile(r"""[^'"\\$`}]+""")
_QUOTED_OPERAND = re.compile(r"""[^"\\$`}]+""")
_INDEX = re.compile(r"""[^'"\\$`\]]+""")
_EXPRESSION = re.compile(r'[^"\\$`()]+')
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_TYPOGRAPHIC = re.compile(r"‘([^‘’'\n]*)[‘’']")
_ANSI_QUOTED = re.compile(r"\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_BACKTICKED = re.compile(r"`((?:[^`\\]|\\.)*)`", re.DOTALL)
_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])", re.ASCII)
_BRACED_NAME = re.compile(r"\$\{([#!](?=[\w@*]))?(\w+|[@*#?$!-])?", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|//?|\^\^?|,,?|[:@]")
_LONG_DASH = re.compile(r"(?:-?[—–−][—–−-]?)(?=[A-Za-z])")
_LINE_BREAK = re.compile(rf"\\{BLANK}*\n")
_CONTINUATION = re.compile(rf"\\(?:\n{BLANK}|{BLANK}+(?:#[^\n]*)?(?:\n|\Z)|\n?\Z)")
"""A backslash that ends a word as well as a line."""
_ESCAPE = re.compile(r"""\\(?:[0-7]{1,3}|x[\da-fA-F]{2}|[abfnrtv\\'"])""")


def unescaped(text: str) -> str:
    """As `printf` and `$'...'` read backslashes."""

    def character(match: re.Match[str]) -> str:
        code = match[0][1:]
        value = int(code, 8) & 0xFF if code.isdigit() else ord(match[0].encode().decode("unicode_escape"))
        return bytes([value]).decode(errors="surrogateescape").replace("\0", "")

    pieces = re.split("([\ud800\ud801])", _ESCAPE.sub(character, text))
    pieces[::2] = [piece.encode(errors="surrogateescape").decode(errors="surrogateescape") for piece in pieces[::2]]
    return "".join(pieces)


class Scanner(ABC):
    """A position in a script."""

    def __init__(self, text: str, first_line: int) -> None:
        self.text = text
        self.position = 0
        self.notes: list[Note] = []
        """Notes on what was repaired in the command that is being read."""
        self._first_line = first_line
        self._line_ends = [match.start() for match in re.finditer("\n", text)]

    @abstractmethod
    def commands_in_parentheses(self) -> Node: ...

    @abstractmethod
    def commands_of(self, text: str, line: int) -> Node: ...

    @property
    def line(self) -> int:
        return self._first_line + bisect.bisect_left(self._line_ends, self.position)

    def at(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.position)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = self.at(pattern)
        if match:
            self.position = match.end()
        return match

    def skip(self, text: str) -> bool:
        found = self.text.startswith(text, self.position)
        if found:
            self.position += len(text)
        return found

    def close(self, closer: str, what: str, line: int) -> None:
        if not self.skip(closer):
            raise InputError(f"line {line}: {what} is never closed.")

    def word(self) -> Word:
        """Reads the next word. Empty if none begins here."""
        parts: list[Part] = []
        if self.take(_LONG_DASH):
            self._note_repair("A long dash was read as --.")
            parts.append(Text("--", False))
        while not self.at(_CONTINUATION):
            line = self.line
            if plain := self.take(_BARE):
                parts.append(Text(plain[0].replace("\u200b", "").replace("\ufeff", ""), False))
            elif placeholder := self.take(PLACEHOLDER):
                parts.append(Text(unknowns.other(placeholder[0], line), True))
            elif self.skip("{"):
                parts.append(Text("{", False))
            elif self.skip("<(") or self.skip(">("):
                self.commands_in_parentheses()
                parts.append(Text(unknowns.other("<(...)", line), True))
            elif special := self._typographic() or self._special(quoted=False):
                parts += special
            else:
                break
        return tuple(parts)

    def document(self) -> Word:
        """Reads all the remaining text as the body of a here-document."""
        return self._parts(_IN_DOCUMENT, quoted=True, escapable="$`\\")

    def index(self) -> Word | None:
        line = self.line
        if not self.skip("["):
            return None
        index = self._parts(_INDEX, quoted=False)
        self.close("]", "a [", line)
        return index

    def arithmetic(self) -> Arithmetic:
        """Reads an arithmetic expression, whose `((` has been read already."""
        line = self.line
        parts: list[Part] = []
        depth = 2
        while depth:
            parts += self._parts(_EXPRESSION, quoted=True)
            if self.skip("("):
                depth += 1
                parts.append(Text("(", True))
            else:
                self.close(")", "a ((", line)
                depth -= 1
                parts.append(Text(")", True))
        return Arithmetic((Text("((", True), *parts), line)

    def _note_repair(self, text: str) -> None:
        self.notes.append(Note(Severity.REMARK, self.line, text))

    def _parts(self, plain: re.Pattern[str], quoted: bool, escapable: str = '$`"\\', ends: str = "") -> Word:
        parts: list[Part] = []
        while self.position < len(self.text) and self.text[self.position] not in ends:
            if text := self.take(plain):
                parts.append(Text(text[0], quoted))
            elif special := self._special(quoted, escapable):
                parts += special
            else:
                break
        return tuple(parts)

    def _typographic(self) -> Word:
        line = self.line
        if single := self.take(_TYPOGRAPHIC):
            parts: Word = (Text(re.sub("[“”]", '"', single[1]), True),)
        elif self.skip("“") or self.skip("”"):
            parts = (Text("", True), *self._parts(_IN_TYPOGRAPHIC_QUOTES, quoted=True, ends='"“”'))
            if not (self.skip("”") or self.skip("“")):
                self.close('"', "a typographic quote", line)
        else:
            return (Text("‘", False),) if self.skip("‘") else ()
        self._note_repair("Typographic quotes were read as plain ones.")
        return parts

    def _special(self, quoted: bool, escapable: str = "") -> Word:
        """Reads a part of a word that begins with a quote, a backslash or a dollar sign."""
        line = self.line
        character = self.text[self.position : self.position + 1]
        if character == "\\":
            return (self._escaped(quoted, escapable),)
        if character == "$":
            return (self._dollar(quoted),)
        if self.skip('"'):
            parts = self._parts(_IN_QUOTES, quoted=True, ends='"')
            self.close('"', 'a " quote', line)
            return parts or (Text("", True),)
        if single := self.take(_SINGLE_QUOTED):
            return (Text(single[1], True),)
        if backticked := self.take(_BACKTICKED):
            return (Substitution(self.commands_of(re.sub(r"\\([$`\\])", r"\1", backticked[1]), line), line, quoted),)
        if character in ("'", "`"):
            raise InputError(f"line {line}: a {character} quote is never closed.")
        return ()

    def _escaped(self, quoted: bool, escapable: str) -> Text:
        if self.take(_LINE_BREAK):
            return Text("", quoted)
        character = self.text[self.position + 1 : self.position + 2]
        self.position += 1 + len(character)
        return Text("\\" + character if quoted and character not in escapable else character, True)

    def _dollar(self, quoted: bool) -> Part:
        line = self.line
        if self.skip("$(("):
            return self.arithmetic()
        if self.skip("$("):
            return Substitution(self.commands_in_parentheses(), line, quoted)
        if not quoted and (ansi := self.take(_ANSI_QUOTED)):
            return Text(unescaped(ansi[1]), True)
        if plain := self.take(_NAME):
            return Parameter(plain[1], line, quoted)
        braced = self.take(_BRACED_NAME)
        if not braced:
            self.position += 1
            return Text("$", quoted)
        index = self.index()
        operator = self.take(_OPERATOR)
        operand = self._parts(_QUOTED_OPERAND if quoted else _OPERAND, quoted, escapable='$`"\\}')
        self.close("}", "a ${", line)
        if not braced[2] or (operand and not operator):
            return Text(unknowns.other("${...}", line), True)
        return Parameter(braced[2], line, quoted, braced[1] or "", index, operator[0] if operator else "", operand)
