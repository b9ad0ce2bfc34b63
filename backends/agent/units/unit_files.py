"""The files that give a unit another command and other variables. The unit's own file is never touched."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from servedeck.backends.protocol.launchers import WrittenFile

DROP_IN = "zz-servedeck.conf"
"""Drop-ins are read in the order of their names, and this one must come last."""
VARIABLES = "zz-servedeck.env"
_HEADER = "# Written by servedeck. Remove it and run daemon-reload to go back to the unit's own command.\n"
_OWN_UNIT = "# Written by servedeck. Its command is in the drop-in.\n[Unit]\nDescription=LLM server\n\n[Service]\n"
_PLAIN_WORD = re.compile(r"[\w@+=:,./-]+", re.ASCII)
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(\w+)[ \t]*=[ \t]*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|(.*?))[ \t\r]*$""", re.MULTILINE | re.DOTALL
)


def folder_of(scope: str) -> str:
    if scope == "system":
        return "/etc/systemd/system"
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "systemd", "user")


def read_variables(text: str) -> dict[str, str]:
    """Parses an EnvironmentFile."""
    return {
        name: re.sub(r'\\([\\"$`])', r"\1", quoted) or literal or bare
        for name, quoted, literal, bare in _ASSIGNMENT.findall(text)
    }


def _variable_line(name: str, value: str) -> str:
    escaped = re.sub(r'([\\"$`])', r"\\\1", value)
    return f'{name}="{escaped}"\n'


def _exec_word(word: str) -> str:
    if _PLAIN_WORD.fullmatch(word):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("$", "$$")
    return '"{}"'.format(re.sub(r"[\x00-\x1f\x7f]", lambda found: f"\\x{ord(found[0]):02x}", escaped))


@dataclass(frozen=True)
class UnitFiles:
    """The paths and the contents of servedeck's files for one unit."""

    scope: str
    unit: str

    @property
    def unit_path(self) -> str:
        return os.path.join(folder_of(self.scope), self.unit)

    @property
    def drop_in_path(self) -> str:
        return os.path.join(f"{self.unit_path}.d", DROP_IN)

    @property
    def variables_path(self) -> str:
        return os.path.join(f"{self.unit_path}.d", VARIABLES)

    def own_unit(self) -> WrittenFile:
        return WrittenFile(self.unit_path, _OWN_UNIT)

    def for_launch(
        self,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        secrets: list[str],
        settings: list[str],
        references: dict[str, str] | None = None,
    ) -> list[WrittenFile]:
        """Any user can read a unit's settings, so variables and secret words go into a private file.

        That file also wins over the unit's own EnvironmentFile, as `Environment=` would not.
        """
        variables = {"PYTHONUNBUFFERED": "1", **env}  # or Python's lines reach the journal late
        words = []
        for number, word in enumerate(argv):
            flag = argv[number - 1].lstrip("-") if number else ""
            variable = references.get(flag) if references else None
            if variable:  # so that the unit's own file still decides it
                words.append(f"${{{variable}}}")
            elif any(secret and secret in word for secret in secrets):
                variables[f"SERVEDECK_WORD_{number}"] = word
                words.append(f"${{SERVEDECK_WORD_{number}}}")
            else:
                words.append(_exec_word(word))
        lines = ["[Service]", *settings, f"EnvironmentFile={self.variables_path.replace('%', '%%')}"]
        if cwd:
            lines.append(f"WorkingDirectory={cwd.replace('%', '%%')}")
        lines += ["ExecStart=", f"ExecStart={' '.join(words)}"]
        return [
            WrittenFile(self.drop_in_path, _HEADER + "\n".join(lines) + "\n"),
            WrittenFile(self.variables_path, "".join(_variable_line(*pair) for pair in variables.items())),
        ]
