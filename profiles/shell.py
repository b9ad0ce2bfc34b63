"""Reads the commands of a shell script without running any of it."""

import posixpath
import re
from dataclasses import dataclass, field

from servedeck.profiles.errors import InputError

_TOKEN = re.compile(
    r"""(?P<space>[ \t\u00a0]+|\\[ \t]*\n)
      | (?P<comment>\#[^\n]*)
      | (?P<redirect>\d*(?:&>>?|>>?&?|<<<|<&?)[ \t]*)
      | (?P<end>\n|;|&&|\|\||\|&?|&|\(|\))
      | (?P<word>(?:'[^']*'|"(?:[^"\\]|\\.)*"|\$\((?:[^()]|\([^()]*\))*\)|\$\{[^}]*\}|`[^`]*`
                   |\\\n(?![ \t])|\\(?![ \t]*\n).|[^\s\u00a0'"\\;&|<>()`])+)""",
    re.VERBOSE | re.DOTALL,
)
_PIECE = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)|((?:\$\{[^}]*\}|\$\([^)]*\)|[^'"\\])+)""", re.DOTALL)
_EXPANSION = re.compile(r"\\([$`\"\\\n])|\$\{(\w+)(?::?[-=]([^}]*))?\}|\$(\w+|[@*])|\$\{[^}]*\}|\$\([^)]*\)|`[^`]*`")
_PRINTED_BYTES = re.compile(r"\$\(printf '((?:\\[0-3][0-7]{2})+)'\)")
"""How `profile show --command` writes control characters."""
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PROMPT = re.compile(r"^[ \t]*(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[\w.-]+[: ][^\n$#]*[$#]|[$%❯]) +", re.MULTILINE)
_PREFIXES = {"nohup", "exec", "setsid", "time", "env", "then", "do", "else", "{", "command"}


@dataclass
class ShellCommand:
    argv: list[str]
    env: dict[str, str]
    cwd: str
    virtualenv: str
    unresolved: list[str]


@dataclass
class _Shell:
    variables: dict[str, str] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    cwd: str = ""
    virtualenv: str = ""
    unresolved: list[str] = field(default_factory=list)

    def substitute(self, match: re.Match[str]) -> str:
        escaped, name, default = match[1], match[2] or match[4], match[3]
        if escaped:
            return "" if escaped == "\n" else escaped
        if printed := _PRINTED_BYTES.fullmatch(match[0]):
            return bytes(int(octal, 8) for octal in printed[1].split("\\")[1:]).decode(errors="surrogateescape")
        if name in self.variables:
            return self.variables[name][:65536]
        if default is not None:
            return _EXPANSION.sub(self.substitute, default.strip("\"'"))
        if name == "HOME" and match.start() == 0:
            return "~"
        self.unresolved.append(f"{match[0]} has no known value")
        return "" if name in ("@", "*") else match[0]

    def expand(self, word: str) -> list[str]:
        if re.fullmatch(r"\$\w+|\$\{\w+\}", word) and word.strip("${}") in self.variables:
            return self.variables[word.strip("${}")].split()
        pieces = []
        for piece in _PIECE.finditer(word):
            literal = piece[1] if piece[1] is not None else piece[3]
            if literal is None:
                pieces.append(_EXPANSION.sub(self.substitute, piece[2] or piece[4] or ""))
            elif piece[3] != "\n":
                pieces.append(literal)
        return [] if word.strip('"') in ("$@", "$*") else ["".join(pieces)]

    def run(self, words: list[str]) -> ShellCommand | None:
        assigned: dict[str, str] = {}
        exporting = words[0] == "export"
        words = words[exporting:]
        while words and (_ASSIGNMENT.match(words[0]) or words[0] in _PREFIXES):
            if setting := _ASSIGNMENT.match(words.pop(0)):
                assigned[setting[1]] = " ".join(self.expand(f'""{setting[2]}'))
        argv = [part for word in words for part in self.expand(word)]
        if exporting or not argv:
            self.variables.update(assigned)
            self.exported.update([*assigned, *argv] if exporting else [])
        elif argv[0] == "cd" and argv[1:]:
            self.cwd = self.absolute(argv[1])
        elif argv[0] == "unset":
            self.exported.difference_update(argv[1:])
        elif argv[0] in ("source", ".") and argv[1:] and argv[1].endswith("bin/activate"):
            self.virtualenv = self.absolute(argv[1].removesuffix("bin/activate") or ".")
        elif argv[0] in ("source", ".", "module") or argv[1:2] == ["activate"]:
            self.unresolved.append(f"`{' '.join(argv)}` was not followed")
        elif argv[0] in ("if", "for", "while", "case"):
            self.unresolved.append(f"`{argv[0]}` was not evaluated: its body was read once")
        else:
            env = {name: value for name, value in self.variables.items() if name in self.exported} | assigned
            return ShellCommand(argv, env, self.cwd, self.virtualenv, list(dict.fromkeys(self.unresolved)))
        return None

    def absolute(self, path: str) -> str:
        return posixpath.normpath(path if path.startswith("~") else posixpath.join(self.cwd, path))


def _statements(text: str) -> list[list[str]]:
    statements: list[list[str]] = [[]]
    position, redirected = 0, False
    while position < len(text):
        token = _TOKEN.match(text, position)
        if not token:
            if not text[position:].strip("\\ \t\n") or text[position].isspace():
                position += 1
                continue
            line = text.count("\n", 0, position) + 1
            raise InputError(f"line {line}: a {text[position]} quote is never closed.")
        position = token.end()
        if token.lastgroup == "end":
            statements.append([])
        elif token.lastgroup == "word" and not redirected:
            statements[-1].append(token[0])
        redirected = token.lastgroup == "redirect"
    return [words for words in statements if words]


def read_commands(script: str) -> list[ShellCommand]:
    """Every simple command, with the variables, folder and virtual environment that it would run in."""
    text = _PROMPT.sub("", script.lstrip("\ufeff").replace("\r\n", "\n"))
    text = re.sub(r"\\\n> ", "\\\\\n ", text)  # the continuation prompt of a copied terminal
    shell = _Shell()
    return [command for words in _statements(text) if (command := shell.run(words))]
