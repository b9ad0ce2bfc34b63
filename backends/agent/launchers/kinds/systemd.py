"""A server that is a systemd service. Its flags and variables go into a drop-in of servedeck's own."""

from __future__ import annotations

import contextlib
import functools
import os

from servedeck.backends.agent.installs.programs import find_program
from servedeck.backends.agent.installs.site import Site
from servedeck.backends.agent.launchers.kinds.base import Launch, Launcher, Started, Stopping
from servedeck.backends.agent.launchers.kinds.owned import OwnedStart
from servedeck.backends.agent.logs.sources import Journal, OwnerLog
from servedeck.backends.agent.processes import procs, supervisors
from servedeck.backends.agent.store.folder import nearest_existing, write_file
from servedeck.backends.agent.units.site import UnitSite
from servedeck.backends.agent.units.systemctl import Systemctl, Unit
from servedeck.backends.agent.units.unit_files import UnitFiles
from servedeck.backends.protocol import variables
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import (
    Instance,
    LauncherSettings,
    OwnerStatus,
    Preview,
    Surroundings,
    WrittenFile,
)
from servedeck.backends.protocol.records import RunStatus

JOB_S = 900
"""Only a backstop: systemd has its own, shorter limits for a start and a stop."""


def _ends_at_logout() -> bool:
    lingers = os.path.exists(f"/var/lib/systemd/linger/{procs.user_name(os.getuid())}")
    return supervisors.has_systemd("system") and not lingers


class SystemdLauncher(Launcher):
    def __init__(self, settings: LauncherSettings) -> None:
        self.settings = settings
        self.systemctl = Systemctl(settings.scope)
        self.files = UnitFiles(settings.scope, settings.unit)
        self.program = "systemctl --user" if settings.scope == "user" else "systemctl"

    @functools.cached_property
    def unit(self) -> Unit:
        return self.systemctl.unit(self.settings.unit)

    def site(self) -> Site:
        try:
            return UnitSite({**self.systemctl.manager_env(), **self.unit.own_env}, self.unit.cwd, self.unit.get("User"))
        except AgentError as error:
            raise AgentError(f"systemd cannot be used: {error}", "refused") from None

    def surroundings(self) -> Surroundings:
        return Surroundings(env=variables.shown(self.unit.own_env))

    def why_not_allowed(self) -> str:
        """A system unit needs root. polkit cannot be asked in advance, and writing a drop-in needs root anyway."""
        if self.settings.scope == "system" and os.geteuid() != 0:
            me = procs.user_name(os.geteuid())
            return f"{self.settings.unit} is a system unit, which {me} may not stop or change. Connect as root."
        return ""

    def _why_not_writable(self) -> str:
        folder = os.path.dirname(self.files.drop_in_path)
        existing = nearest_existing(folder)
        return "" if os.path.isdir(existing) and os.access(existing, os.W_OK) else f"{folder} cannot be written."

    def _why_not_startable(self) -> str:
        name = self.settings.unit
        if self.unit.get("LoadState") not in ("loaded", "not-found"):
            return f"systemd cannot start {name}, whose state is {self.unit.get('LoadState')}."
        if self.settings.scope == "system" and not self.unit.has_file:  # a minimal one would run the server as root
            return f"The node has no file for the system unit {name}. Install one, with its User=."
        return ""

    def _takes_drop_in(self, launch: Launch) -> bool:
        """A relaunch of a run that had no drop-in gets none, so that it runs exactly as its unit says."""
        return launch.returning is None or launch.returning.has_drop_in or not self.unit.has_file

    def _files_for(self, launch: Launch) -> list[WrittenFile]:
        if not self._takes_drop_in(launch):
            return []
        command = launch.command
        site = self.site()
        # systemd does not look on the unit's PATH.
        program = find_program(command.argv[0], command.env, site.folder(command.cwd)) or command.argv[0]
        stays_in_foreground = self.unit.get("Type") not in ("forking", "oneshot")
        settings = [] if stays_in_foreground else ["Type=simple", "PIDFile="]
        argv = [program, *command.argv[1:]]
        files = self.files.for_launch(argv, launch.own_env, command.cwd, launch.secrets, settings, launch.references)
        return files if self.unit.has_file else [self.files.own_unit(), *files]

    def preview(self, launch: Launch) -> Preview:
        name = self.settings.unit
        refusal = self.why_not_allowed() or self._why_not_writable() or self._why_not_startable()
        warnings = []
        named = [word.strip("${}") for word in self.unit.command if word.startswith("$")]
        fixed = [word for word in named if word not in launch.references.values() and not word.startswith("SERVEDECK_")]
        if fixed and self._takes_drop_in(launch):
            warnings.append(f"The unit takes flags from ${', $'.join(fixed)}. With the drop-in it no longer will.")
        if self.unit.get("NeedDaemonReload") == "yes":
            warnings.append(
                f"The files of {name} have changed since systemd read them. This start applies the changes."
            )
        if self.settings.scope == "user" and _ends_at_logout():
            warnings.append("A user's units end at their last logout. `loginctl enable-linger` keeps them running.")
        if not self.unit.has_file:
            warnings.append(f"The node has no file for {name}, so a minimal one is written.")
        return Preview(f"through `{self.program} start {name}`", self._files_for(launch), warnings, refusal)

    def start(self, launch: Launch, log: int) -> Started:
        name = self.settings.unit
        files = self._files_for(launch)
        for file in files:
            os.makedirs(os.path.dirname(file.path), exist_ok=True)
            write_file(file.path, file.text, 0o600 if file.path == self.files.variables_path else 0o644)
        if not files:
            self._remove_drop_in()
        self.systemctl.run("daemon-reload", timeout=JOB_S)
        with contextlib.suppress(AgentError):  # or a crash loop's count of starts would refuse this one
            self.systemctl.run("reset-failed", name)
        try:
            self.systemctl.run("restart", name, timeout=JOB_S)
        except AgentError:
            if self.systemctl.unit(name).get("InvocationID") in ("", self.unit.get("InvocationID")):
                raise
        unit = self.systemctl.unit(name)
        return OwnedStart(self, unit.instance, unit.status)

    def _remove_drop_in(self) -> None:
        for path in (self.files.drop_in_path, self.files.variables_path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        with contextlib.suppress(OSError):  # it may hold the user's own
            os.rmdir(os.path.dirname(self.files.drop_in_path))

    def status(self, instance: Instance) -> OwnerStatus:
        return self.systemctl.unit(instance.id).status

    def log(self, instance: Instance) -> OwnerLog | None:
        scope = ["--user"] if self.settings.scope == "user" else []
        if instance.start:
            return Journal([*scope, f"_SYSTEMD_INVOCATION_ID={instance.start}"])
        return Journal([*scope, f"--unit={instance.id}"])

    def preview_stop(self, status: RunStatus, is_replaced: bool) -> Preview:
        return Preview(f"through `{self.program} stop {self.settings.unit}`", refusal=self.why_not_allowed())

    def stop(self, stopping: Stopping) -> None:
        if self.unit.get("LoadState") == "not-found":
            return
        stopping.drain()
        stopping.step(f"{self.program} stop {self.settings.unit}")
        self.systemctl.run("stop", self.settings.unit, timeout=JOB_S)
