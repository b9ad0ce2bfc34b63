"""What a unit's files said when they were last read."""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path

import syntax

DURATIONS = {
    "RestartSec": "restart_seconds",
    "TimeoutStopSec": "stop_seconds",
    "StartLimitIntervalSec": "limit_seconds",
    "StartLimitInterval": "limit_seconds",
}


@dataclass
class Unit:
    load_state: str = "loaded"
    files: dict = field(default_factory=dict)  # the text of each by its path, the unit's own first
    commands: list = field(default_factory=list)
    environment: dict = field(default_factory=dict)
    environment_files: list = field(default_factory=list)
    directory: str = ""
    user: str = ""
    restart: str = "no"
    restart_seconds: float = 0.1
    stop_seconds: float = 90
    limit_seconds: float = 10
    limit_burst: int = 5
    is_transient: bool = False
    is_collected: bool = False

    def set(self, key, value, specifiers):
        def resolved(text):
            return syntax.with_specifiers(text, specifiers)

        if key == "ExecStart":
            self.commands = [*self.commands, *split_commands(value, resolved)] if value else []
        elif key == "Environment":
            self.environment = self.environment if value else {}
            for word in syntax.words(value):
                with contextlib.suppress(ValueError):
                    if re.match(f"{syntax.NAME}=", word):
                        self.environment.update([resolved(word).split("=", 1)])
        elif key == "EnvironmentFile":
            if not value:
                self.environment_files = []
            elif resolved(value).removeprefix("-").startswith("/"):  # so a path in quotes is ignored
                self.environment_files.append(resolved(value))
        elif key == "WorkingDirectory":
            if value and not resolved(value).removeprefix("-").startswith(("/", "~")):
                raise ValueError("WorkingDirectory= path is not absolute")
            self.directory = resolved(value)
        elif key in ("User", "Restart"):
            setattr(self, key.lower(), value)
        elif key in DURATIONS:
            setattr(self, DURATIONS[key], syntax.seconds(value))
        elif key == "StartLimitBurst":
            self.limit_burst = int(value)


@dataclass
class Command:
    argv: list
    prefixes: str = ""


def split_commands(text, resolved):
    """A lone semicolon separates commands, unless it is quoted or escaped."""
    syntax.words(text)
    commands = [[]]
    for word in (match[0] for match in re.finditer(f"{syntax.PIECE}+", text)):
        if word == ";":
            commands.append([])
        else:
            commands[-1].append(";" if word == r"\;" else resolved(syntax.words(word)[0]))
    for first, *rest in filter(None, commands):
        program = first.lstrip("-:+!")
        if not program or ("/" in program and not program.startswith("/")):
            raise ValueError("Neither a valid executable name nor an absolute path")
        yield Command([program, *rest], first.removesuffix(program))


def read_files(folder, name):
    paths = [Path(folder, name), *sorted(Path(folder, f"{name}.d").glob("*.conf"))]
    return {str(path): path.read_text() for path in paths} if paths[0].exists() else {}


def load(folder, name, environment):
    unit = Unit(files=read_files(folder, name))
    home = environment["HOME"]
    specifiers = {"%": "%", "n": name, "N": name.removesuffix(".service"), "h": home, "i": ""}
    specifiers |= {"p": specifiers["N"], "t": environment["XDG_RUNTIME_DIR"], "u": environment["USER"]}
    for text in unit.files.values():
        for section, key, value in syntax.settings(text):
            try:
                if section == "Service" or (section == "Unit" and key.startswith("StartLimit")):
                    unit.set(key, value, specifiers)
            except ValueError:
                if key in ("ExecStart", "WorkingDirectory"):
                    unit.load_state = "bad-setting"
    if len(unit.commands) != 1:
        unit.load_state = "bad-setting" if unit.files else "not-found"
    return unit
