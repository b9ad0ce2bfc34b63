"""Which launcher a profile or a run has."""

from __future__ import annotations

from servedeck.backends.agent.launchers.kinds.base import Launcher
from servedeck.backends.agent.launchers.kinds.commands import CommandLauncher
from servedeck.backends.agent.launchers.kinds.compose import ComposeLauncher
from servedeck.backends.agent.launchers.kinds.container import ContainerLauncher
from servedeck.backends.agent.launchers.kinds.guest import GuestLauncher
from servedeck.backends.agent.launchers.kinds.process import ProcessLauncher
from servedeck.backends.agent.launchers.kinds.systemd import SystemdLauncher
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.launchers import LauncherSettings


def launcher_for(
    records: Records,
    settings: LauncherSettings | None,
    stop_command: list[str] | None = None,
    log_command: list[str] | None = None,
) -> Launcher:
    if stop_command or log_command:
        return CommandLauncher(stop_command or [], log_command or [])
    if settings is None:
        return ProcessLauncher()
    if settings.kind == "systemd":
        return SystemdLauncher(settings)
    if settings.kind == "compose":
        return ComposeLauncher(settings, records)
    if settings.is_guest:
        return GuestLauncher(settings)
    return ContainerLauncher(settings, records)
