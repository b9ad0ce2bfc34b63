"""`${NAME:-default}` in a Compose file, filled in from the `.env` beside it."""

import re

from servedeck.profiles.files import read_text
from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Source
from servedeck.profiles.importing.notes import Note, Severity, default_taken
from servedeck.profiles.importing.words import LONGEST_COMMAND
from servedeck.profiles.importing.yaml_nodes import Item

_TOKEN = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(:?[-+?])?|\}", re.ASCII)
_SETTING = re.compile(r"""(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(?:'([^']*)'|"((?:[^"\\]|\\.)*)"|(.*))""", re.ASCII)


class Interpolation:
    """Fills in variables as Compose does, and collects a note for each value that the file itself does not give."""

    def __init__(self, source: Source) -> None:
        self.notes: list[Note] = []
        self._values = {"PWD": source.folder} if source.path else {}
        env_file = source.path.with_name(".env") if source.path else None
        if env_file and env_file.is_file():
            self._read(read_text(env_file))
            source.settings.update(self._values.items())
            self.notes = []

    def _read(self, text: str) -> None:
        for line in text.split("\n"):
            if setting := _SETTING.match(line.strip()):
                name, single, double, bare = setting.groups()
                if single is not None:
                    self._values[name] = single
                elif double is not None:
                    self._values[name] = self._filled(double.replace('\\"', '"'), 0)
                else:
                    self._values[name] = self._filled(re.split(r"(?:^|\s)#", bare)[0].strip(), 0)

    def text(self, item: Item) -> str:
        return self._filled(item.text, item.text_line)

    def _filled(self, text: str, line: int) -> str:
        levels: list[list[str]] = [[]]
        opened: list[re.Match[str]] = []
        position = 0
        length = 0
        for token in _TOKEN.finditer(text):
            levels[-1].append(text[position : token.start()])
            if line:
                line += text.count("\n", position, token.start())
            position = token.end()
            if token[2]:
                opened.append(token)
                levels.append([])
                continue
            if token[0] == "}" and opened:
                start = opened.pop()
                value = self._value(start[2], start[3] or "", "".join(levels.pop()), line)
            elif token[1]:
                value = self._value(token[1], "", "", line)
            else:  # `$$` is a dollar sign, and a `}` that closes nothing is itself
                value = token[0][0]
            length += len(value)
            levels[-1].append(value)
            if length > LONGEST_COMMAND:
                return unknowns.other("${...}", line)
        return text if opened else "".join([*levels[0], text[position:]])

    def _value(self, name: str, operator: str, operand: str, line: int) -> str:
        value = self._values.get(name)
        if value is not None:
            self.notes.append(Note(Severity.REMARK, line, "Taken from the file's folder and its .env", f"${name}"))
        is_set = bool(value) or (value is not None and not operator.startswith(":"))
        if operator.endswith("+"):
            if value is None:
                self.notes.append(default_taken(name, line))
            return operand if is_set else ""
        if operator.endswith("-") and not is_set and name != "HOME":
            self.notes.append(default_taken(name, line))
            return operand
        return unknowns.variable(name, line) if value is None else value
