"""Talks to systemd through `systemctl`."""

from __future__ import annotations

import contextlib
import re
import shlex
from dataclasses import dataclass
from typing import Literal

from servedeck.backends.agent.background import ASK_S, output_of
from servedeck.backends.agent.processes import procs, supervisors
from servedeck.backends.agent.units import unit_files
from servedeck.backends.protocol.launchers import Instance, OwnerStatus

Scope = Literal["system", "user"]
_PROPERTIES = (
    *("Id", "LoadState", "ActiveState", "SubState", "MainPID", "ExecMainCode", "ExecMainStatus", "Result"),
    *("NRestarts", "InvocationID", "DropInPaths", "Environment", "EnvironmentFiles", "WorkingDirectory"),
    *("Transient", "Type", "NeedDaemonReload", "ExecStart", "User"),
)
_EXITED = "1"
"""The ExecMainCode of a process that no signal ended."""


@dataclass(frozen=True)
class Unit:
    """What `systemctl show` says of a service. A property can stand on several lines."""

    scope: Scope
    properties: dict[str, list[str]]

    def get(self, name: str) -> str:
        return self.properties.get(name, [""])[-1]

    @property
    def name(self) -> str:
        return self.get("Id")

    @property
    def main_pid(self) -> int:
        return int(self.get("MainPID") or 0)

    @property
    def has_file(self) -> bool:
        """A transient unit is gone once it has stopped."""
        return self.get("LoadState") != "not-found" and self.get("Transient") != "yes"

    @property
    def status(self) -> OwnerStatus:
        code = self.get("ExecMainCode")
        number = int(self.get("ExecMainStatus") or 0)
        exit_status = number if code == _EXITED else -number
        return OwnerStatus(
            start=self.get("InvocationID"),
            is_running=bool(self.main_pid),
            will_restart=self.get("SubState").startswith("auto-restart"),
            pid=self.main_pid or None,
            exit=None if self.main_pid or code in ("", "0") else exit_status,
            is_oom_killed=self.get("Result") == "oom-kill",
            restarts=int(self.get("NRestarts") or 0),
        )

    @property
    def instance(self) -> Instance:
        has_drop_in = unit_files.DROP_IN in self.get("DropInPaths")
        return Instance(self.name, self.get("InvocationID"), has_drop_in=has_drop_in)

    @property
    def command(self) -> list[str]:
        """Its ExecStart. systemd prints that without quotes, so a word with a space in it comes as several."""
        found = re.search(r"argv\[\]=(.*?) ; ignore_errors", self.get("ExecStart"))
        return found[1].split() if found else []

    @property
    def cwd(self) -> str:
        return self.get("WorkingDirectory").lstrip("-!") or ("~" if self.scope == "user" else "/")

    @property
    def own_env(self) -> dict[str, str]:
        """The variables from the user's own files. An environment file wins over `Environment=`."""
        env: dict[str, str] = {}
        with contextlib.suppress(ValueError):
            env.update(word.partition("=")[::2] for word in shlex.split(self.get("Environment")))
        for line in self.properties.get("EnvironmentFiles", []):
            path = line.rpartition(" (ignore_errors")[0]
            if not path.endswith(unit_files.VARIABLES):
                env.update(unit_files.read_variables(procs.read(path)))
        return env


@dataclass(frozen=True)
class Systemctl:
    """The system's or the user's service manager."""

    scope: Scope

    def run(self, *words: str, timeout: float = ASK_S) -> str:
        scope = ["--user"] if self.scope == "user" else []
        # A login without a session lacks this variable, and systemctl then cannot find the user's manager.
        env = {"XDG_RUNTIME_DIR": supervisors.runtime_folder()}
        return output_of(["systemctl", *scope, "--no-ask-password", "--no-pager", *words], timeout, env)

    def units(self, pattern: str) -> list[Unit]:
        units = []
        for block in self.run("show", pattern, f"--property={','.join(_PROPERTIES)}").split("\n\n"):
            properties: dict[str, list[str]] = {}
            for name, _, value in (line.partition("=") for line in block.splitlines()):
                properties.setdefault(name, []).append(value)
            if "Id" in properties:
                units.append(Unit(self.scope, properties))
        return units

    def unit(self, name: str) -> Unit:
        return next(iter(self.units(name)), Unit(self.scope, {"Id": [name], "LoadState": ["not-found"]}))

    def waiting_to_restart(self) -> list[str]:
        listed = self.run("list-units", "--type=service", "--state=auto-restart", "--plain", "--no-legend")
        return [line.split()[0] for line in listed.splitlines() if line.strip()]

    def manager_env(self) -> dict[str, str]:
        return dict(line.partition("=")[::2] for line in self.run("show-environment").splitlines())
