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
_PIECE = re.compile(
    r"""'(?P<single_quoted>[^']*)'
      | "(?P<double_quoted>(?:[^"\\]|\\.)*)"
      | \\(?P<escaped>.)
      | (?P<bare>(?:\$\{[^}]*\}|\$\([^)]*\)|[^'"\\])+)""",
    re.VERBOSE | re.DOTALL,
)
_EXPANSION = re.compile(
    r"""\\(?P<escaped>[$`"\\\n])
      | \$\{(?P<braced_name>\w+)(?::?[-=](?P<default>[^}]*))?\}
      | \$(?P<name>\w+|[@*])
      | \$\{[^}]*\} | \$\([^)]*\) | `[^`]*`""",
    re.VERBOSE,
)
_PRINTED_BYTES = re.compile(r"\$\(printf '((?:\\[0-3][0-7]{2})+)'\)")
"""How `profile show --command` writes control characters."""
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PROMPT = re.compile(r"^[ \t]*(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[\w.-]+[: ][^\n$#]*[$#]|[$%❯]) +", re.MULTILINE)
_PREFIXES = {"nohup", "exec", "setsid", "time", "env", "then", "do", "else", "{", "command"}
LONGEST_VALUE = 65536
"""A script can double a variable's length in every line."""


@dataclass
class ShellCommand:
    """One simple command, with what the script had set up by then."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    virtualenv: str
    unresolved: list[str]
    """What could not be known without running the script."""
    unknown_values: frozenset[str]
    """Each expansion, such as `$TOKEN`, that was left as it is written."""


@dataclass
class _Shell:
    """The state of the shell, as far as it follows from the script's text."""

    variables: dict[str, str] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    cwd: str = ""
    virtualenv: str = ""
    unresolved: list[str] = field(default_factory=list)
    unknown_values: set[str] = field(default_factory=set)

    def substitute(self, match: re.Match[str]) -> str:
        if escaped := match["escaped"]:
            return "" if escaped == "\n" else escaped
        if printed := _PRINTED_BYTES.fullmatch(match[0]):
            octals = printed[1].split("\\")[1:]
            return bytes(int(octal, 8) for octal in octals).decode(errors="surrogateescape")
        name = match["braced_name"] or match["name"]
        if name in self.variables:
            return self.variables[name][:LONGEST_VALUE]
        if match["default"] is not None:
            return _EXPANSION.sub(self.substitute, match["default"].strip("\"'"))
        if name == "HOME" and match.start() == 0:
            return "~"
        self.unresolved.append(f"{match[0]} has no known value")
        self.unknown_values.add(match[0])
        return "" if name in ("@", "*") else match[0]

    def expand(self, word: str) -> list[str]:
        """A variable without quotes can make several words, or none."""
        name = word.strip("${}")
        if re.fullmatch(r"\$\w+|\$\{\w+\}", word) and name in self.variables:
            return self.variables[name].split()
        text = self.unquote(word)
        return [] if word.strip('"') in ("$@", "$*") else [text]

    def unquote(self, word: str) -> str:
        text = ""
        for piece in _PIECE.finditer(word):
            if piece["single_quoted"] is not None:
                text += piece["single_quoted"]
            elif piece["escaped"] is not None:
                text += piece["escaped"].replace("\n", "")
            else:
                text += _EXPANSION.sub(self.substitute, piece["double_quoted"] or piece["bare"] or "")
        return text

    def run(self, words: list[str]) -> ShellCommand | None:
        """Returns None for a statement that only changes the shell."""
        exporting = words[0] == "export"
        remaining = words[1:] if exporting else list(words)
        assigned: dict[str, str] = {}
        while remaining and (_ASSIGNMENT.match(remaining[0]) or remaining[0] in _PREFIXES):
            if assignment := _ASSIGNMENT.match(remaining.pop(0)):
                name, value = assignment.groups()
                assigned[name] = self.unquote(value)
        argv = [part for word in remaining for part in self.expand(word)]
        if exporting:
            self.variables.update(assigned)
            self.exported.update(assigned, argv)
            return None
        if not argv:
            self.variables.update(assigned)
            return None
        if self.run_builtin(argv):
            return None
        env = {name: value for name, value in self.variables.items() if name in self.exported}
        unresolved = list(dict.fromkeys(self.unresolved))
        return ShellCommand(argv, env | assigned, self.cwd, self.virtualenv, unresolved, frozenset(self.unknown_values))

    def run_builtin(self, argv: list[str]) -> bool:
        """Returns whether the command is the shell's own business."""
        match argv:
            case ["cd", folder, *_]:
                self.cwd = self.absolute(folder)
            case ["unset", *names]:
                self.exported.difference_update(names)
            case ["source" | ".", script, *_] if script.endswith("bin/activate"):
                self.virtualenv = self.absolute(script.removesuffix("bin/activate") or ".")
            case ["source" | "." | "module", *_] | [_, "activate", *_]:
                self.unresolved.append(f"`{' '.join(argv)}` was not followed")
            case ["if" | "for" | "while" | "case" as keyword, *_]:
                self.unresolved.append(f"`{keyword}` was not evaluated: its body was read once")
            case _:
                return False
        return True

    def absolute(self, path: str) -> str:
        return posixpath.normpath(path if path.startswith("~") else posixpath.join(self.cwd, path))


def _statements(text: str) -> list[list[str]]:
    statements: list[list[str]] = [[]]
    position = 0
    redirected = False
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
    commands = []
    for words in _statements(text):
        if command := shell.run(words):
            commands.append(command)
    return commands
