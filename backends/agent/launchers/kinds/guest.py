"""A server inside a container that is there for other things, such as a development container. That never stops."""

from __future__ import annotations

import functools
import os
import subprocess
from dataclasses import replace

from servedeck.backends.agent.containers import inside, sites
from servedeck.backends.agent.containers.details import Container
from servedeck.backends.agent.containers.rebuilding import gpu_options
from servedeck.backends.agent.containers.runtime import Runtime
from servedeck.backends.agent.launchers.kinds.base import Launch, Launcher, Started, Stopping
from servedeck.backends.agent.launchers.kinds.container import container_variables
from servedeck.backends.agent.launchers.kinds.process import Child, detach
from servedeck.backends.agent.processes import ownership, procs
from servedeck.backends.agent.processes.procs import Process
from servedeck.backends.agent.store.parts import ExactCommand
from servedeck.backends.protocol import variables
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import LauncherSettings, Preview, Surroundings
from servedeck.backends.protocol.records import RunStatus

_LEFT_OUT = ("--detach", "--interactive", "--tty")


class _Exec(Child):
    """The client stays as long as the server does, and writes its output to the run's log."""

    is_supervised = True

    def __init__(self, client: subprocess.Popen[bytes], container: str) -> None:
        super().__init__(client)
        self.container = container


class GuestLauncher(Launcher):
    def __init__(self, settings: LauncherSettings) -> None:
        self.settings = settings
        self.runtime = Runtime(settings.kind)

    @functools.cached_property
    def container(self) -> Container:
        container = self.runtime.container(self.settings.container)
        if not container.status.is_running:
            raise AgentError(f"The container {container.name} is not running. Start it first.", "refused")
        return container

    def site(self) -> sites.RunningSite:
        return sites.RunningSite(self.container, [one for one in self.settings.options if one not in _LEFT_OUT])

    def surroundings(self) -> Surroundings:
        return Surroundings(
            self.container.network, options=gpu_options(self.container), env=variables.shown(self.container.env)
        )

    def preview(self, launch: Launch) -> Preview:
        return Preview(f"inside the container {self.container.name}, through `{self.runtime.program} exec`")

    def start(self, launch: Launch, log: int) -> Started:
        site = self.site()
        env = {**container_variables(launch), ownership.RUN_VARIABLE: launch.token}
        passed, hidden = sites.variable_options(env, launch.secrets)
        argv = site.command(launch.command.argv, passed, site.folder(launch.command.cwd))
        client = replace(launch, command=ExactCommand(argv, {**os.environ, **hidden}, "/"))
        return _Exec(detach(argv, client, log), self.container.id)

    def preview_stop(self, status: RunStatus, is_replaced: bool) -> Preview:
        return Preview(f"with signals inside the container {self.settings.container}, which keeps running")

    def stop(self, stopping: Stopping) -> None:
        stopping.signal_tree()

    def send_signal(self, status: RunStatus, process: Process, number: int) -> None:
        try:
            procs.send_signal(process.pid, process.start, number)
        except PermissionError:
            if status.network is None:
                raise
            inside.send_signal(status.network, process, number)
