"""A server that is the command of a container of its own, under Docker or Podman."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import shlex
import shutil
import subprocess
import time
from dataclasses import replace
from typing import Callable

from servedeck.backends.agent.containers import keeping, pulling, sites
from servedeck.backends.agent.containers.details import Container, Image
from servedeck.backends.agent.containers.entry_points import EntryPointSplit, split_command
from servedeck.backends.agent.containers.runtime import Runtime
from servedeck.backends.agent.installs.site import Site
from servedeck.backends.agent.launchers.kinds.base import Launch, Launcher, Started, Stopping
from servedeck.backends.agent.launchers.kinds.owned import OwnedStart
from servedeck.backends.agent.logs.sources import NANOSECONDS, ContainerLog, OwnerLog, nanoseconds
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.procs import SCOPE_VARIABLE
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import (
    RUN_LABEL,
    Instance,
    LauncherSettings,
    OwnerStatus,
    Preview,
    Surroundings,
    option_name,
    option_values,
    with_gpus,
)
from servedeck.backends.protocol.records import RunStatus
from servedeck.backends.protocol.report import Progress

START_S = 600
EVENTS_S = 5
MOST_RUNS_SEARCHED = 500
_LEFT_OUT = ("rm", "detach", "interactive", "tty", "replace", "entrypoint")
"""Options of `docker run` that are not passed on.

With `--rm`, a crash would take its log along and a rollback would have no container.
"""


def runtime_for(settings: LauncherSettings) -> Runtime:
    """Compose is a plugin of Docker or of Podman. Docker is preferred."""
    if settings.kind == "compose":
        return Runtime("podman" if shutil.which("podman") and not shutil.which("docker") else "docker")
    return Runtime(settings.kind)


def container_variables(launch: Launch) -> dict[str, str]:
    scope = {SCOPE_VARIABLE: os.environ[SCOPE_VARIABLE]} if SCOPE_VARIABLE in os.environ else {}
    return {**launch.own_env, **scope}


def describe_lost_files(container: Container) -> str:
    """The start of a sentence about the files that would be lost with a container. Empty if there are none."""
    paths = keeping.written_paths(container)
    if not paths:
        return ""
    where = paths[0] if len(paths) == 1 else f"{len(paths)} files, such as {paths[0]}"
    return f"The container {container.name} has files that its image lacks ({where})"


def preview_deletion(container: Container, how: str, is_ours: bool) -> Preview:
    """The preview of a stop that deletes the container. Lost files are only a warning if it `is_ours`."""
    lost = describe_lost_files(container)
    if not lost:
        return Preview(how)
    message = f"{lost}. They will be deleted, and a rollback cannot bring them back."
    return (
        Preview(how, warnings=[message])
        if is_ours
        else Preview(how, errors=[f"{message} Copy them out or mount them."])
    )


class ContainerOwner(Launcher):
    """What Docker, Podman and Compose have in common."""

    def __init__(self, settings: LauncherSettings, records: Records) -> None:
        self.settings = settings
        self.records = records
        self.runtime = runtime_for(settings)

    def why_not_allowed(self) -> str:
        try:
            self.runtime.run("ps", "--quiet")
        except AgentError as error:
            return f"{self.settings.title} cannot be used: {error}"
        return ""

    def status(self, instance: Instance) -> OwnerStatus:
        container = Runtime(instance.runtime).find_container(instance.id)
        if container is None:
            return OwnerStatus()
        return replace(container.status, will_restart=True) if container.is_between_tries else container.status

    def was_asked_to_end(self, instance: Instance) -> bool:
        """Its exit status does not tell `docker stop` from a crash."""
        with contextlib.suppress(AgentError):
            container = Runtime(instance.runtime).find_container(instance.id)
            if container is None and self.settings.kind == "compose":  # only `down` or `up` removes one
                return True
            if container and container.was_stopped_by_hand(instance.start):
                return True
        return self._has_stop_event(instance)

    def _has_stop_event(self, instance: Instance) -> bool:
        """Whether the engine's event log has a stop or a kill since this start. Podman 4 logs neither."""
        since = (nanoseconds(instance.start) or 0) // NANOSECONDS
        words = ["events", f"--since={since}", f"--filter=container={instance.id}", "--format={{json .}}"]
        end = "--stream=false" if instance.runtime == "podman" else f"--until={time.time():.6f}"
        with contextlib.suppress(AgentError, ValueError):
            events = map(json.loads, Runtime(instance.runtime).run(*words, end, timeout=EVENTS_S).splitlines())
            actions = [event.get("Action") or event.get("Status") for event in events]
            # Podman also says `restart` when its policy starts a container again.
            return any(action in ("kill", "stop") for action in actions)
        return False

    def _container(self, status: RunStatus) -> Container | None:
        return Runtime(status.instance.runtime).find_container(status.instance.id) if status.instance else None

    def _stop_container(self, container: Container, stopping: Stopping) -> None:
        seconds = round(stopping.drain())
        stopping.step(f"{container.runtime} stop {container.name}; it has {seconds} s to exit")
        keeping.stop_for_good(container, seconds)
        if stopping.is_replaced and not container.host_config.get("AutoRemove"):
            keeping.keep_from_restarting(container)

    def log(self, instance: Instance) -> OwnerLog | None:
        return ContainerLog(instance.runtime, instance.id, instance.log_since_ns)

    def start_attached(self, container_id: str, log: int, is_new: bool) -> Started:
        """Starts a container with a client attached, which writes its output to the run's log.

        `docker logs` would hold back a progress bar until its line ends. The client inherits the lock on the run's log,
        so that no agent copies into that file meanwhile.
        """
        before = self.runtime.container(container_id).status.start
        fcntl.flock(log, fcntl.LOCK_EX)
        argv = [self.runtime.program, "start", "--attach", container_id]
        client = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", start_new_session=True
        )
        deadline = time.monotonic() + START_S
        while time.monotonic() < deadline:
            has_ended = client.poll() is not None
            container = self.runtime.container(container_id)
            if container.status.start != before:
                return self.started(container, is_new, client)
            if has_ended:
                break
            time.sleep(0.1)
        client.kill()
        client.wait()
        said = procs.read(f"/proc/self/fd/{log}").strip()
        raise AgentError(f"The container did not start: {' '.join(said.split())[-400:] or 'no reason was given'}")

    def started(self, container: Container, is_new: bool, attached: subprocess.Popen[bytes] | None = None) -> Started:
        image = Runtime(container.runtime).find_image(container.image_id)
        instance = container.instance(image)
        if is_new:
            instance = replace(instance, log_since_ns=0)
        if is_new and container.status.restarts:  # its first start has failed already
            instance = replace(instance, start="")
        return OwnedStart(self, instance, container.status, attached)


class ContainerLauncher(ContainerOwner):
    def __init__(self, settings: LauncherSettings, records: Records) -> None:
        super().__init__(settings, records)
        self.options = with_gpus(settings.options, settings.kind, settings.gpus)

    @functools.cached_property
    def image(self) -> Image | None:
        return self.runtime.find_image(self.settings.image)

    def site(self) -> Site:
        return sites.ImageSite(self.runtime, self.image, self.options, {})

    def _entry_point(self, image: Image | None) -> list[str] | None:
        given = option_values(self.options, "entrypoint")
        if given:
            return given[-1:] if given[-1] else None
        return image.entry_point if image else []

    def surroundings(self) -> Surroundings:
        return Surroundings(entry_point=self._entry_point(self.image) or [], env=variables.shown(self.site().env))

    def _split(self, launch: Launch, image: Image | None) -> EntryPointSplit:
        return split_command(launch.command.argv, self._entry_point(image), self.settings.entry_words, launch.engine)

    def whole_argv(self, launch: Launch) -> list[str]:
        return self._split(launch, self.image).argv

    def _image_for(self, launch: Launch) -> Image | None:
        """A relaunch uses the earlier run's image, since the tag may have moved."""
        earlier = self.runtime.find_image(launch.returning.image_id) if launch.returning else None
        return earlier or self.runtime.find_image(self.settings.image)

    def _kept_container(self, launch: Launch) -> Container | None:
        return self.runtime.find_container(launch.returning.id) if launch.returning else None

    def _run_of(self, container: Container) -> int | None:
        for run in self.records.numbers()[:MOST_RUNS_SEARCHED]:
            status = self.records.status(run)
            if status.instance and status.instance.id == container.id:
                return run
            if status.network and status.network.container == container.id:
                return run
        label = container.labels.get(RUN_LABEL, "")
        return int(label) if label.isdigit() and not container.status.is_running else None

    def preview(self, launch: Launch) -> Preview:
        settings = self.settings
        namesake = self.runtime.find_container(settings.name)
        if namesake and self._run_of(namesake) is None:
            return Preview(
                refusal=f"A container named {settings.name} exists, and is no server that servedeck knows. "
                "Remove it, or give [launcher] another name."
            )
        if self._kept_container(launch):
            return Preview(f"{settings.title} starts the same container {settings.name} again")
        missing = sites.missing_sources([sites.with_home(option) for option in self.options])
        warnings = [f"The mount source {path} does not exist on the node." for path in missing]
        if namesake and not namesake.status.is_running:
            warnings += self._preview_replacement(namesake).warnings
        if self._image_for(launch) is None:
            warnings.append(f"The image {settings.image} is not on the node. It is pulled before anything stops.")
        options = shlex.join(masking.mask_options(self._passed_options()))
        return Preview(f"{settings.kind} run --name={settings.name} {options} {settings.image}", warnings=warnings)

    def _passed_options(self) -> list[str]:
        return [option for option in self.options if option_name(option) not in _LEFT_OUT]

    def fetch(self, launch: Launch, on_progress: Callable[[Progress], None]) -> None:
        if self._image_for(launch) is None:
            platform = [option for option in self.options if option.startswith(("--platform=", "--tls-verify"))]
            pulling.pull([self.runtime.program, "pull", *platform, self.settings.image], on_progress)

    def start(self, launch: Launch, log: int) -> Started:
        kept = self._kept_container(launch)
        self._free_the_name(kept)
        if kept:
            policies = option_values(self.options, "restart")
            keeping.bring_back(kept, self.settings.name, policies[-1] if policies else "no")
        container_id = kept.id if kept else self._create(launch)
        try:
            return self.start_attached(container_id, log, is_new=not kept)
        except AgentError:
            if not kept:
                with contextlib.suppress(AgentError):
                    self.runtime.run("rm", "--force", container_id)
            raise

    def _free_the_name(self, kept: Container | None) -> None:
        namesake = self.runtime.find_container(self.settings.name)
        if namesake is None or (kept and namesake.id == kept.id):
            return
        run = self._run_of(namesake)
        if run is None or (namesake.status.is_running and not self.records.status(run).ended):
            raise AgentError(f"The name {self.settings.name} is taken by another container.")
        if namesake.labels.get(RUN_LABEL) == str(run) and not self.records.status(run).ready_at:
            self.runtime.run("rm", "--force", namesake.id, timeout=START_S)  # nothing goes back to a failed launch
            return
        if namesake.restart_policy != "no":
            keeping.stop_for_good(namesake, 1)
        keeping.set_aside(namesake, run)

    def _create(self, launch: Launch) -> str:
        image = self._image_for(launch)
        if image is None:
            raise AgentError(f"The image {self.settings.image} is not on the node.")
        split = self._split(launch, image)
        options = [f"--name={self.settings.name}", f"--label={RUN_LABEL}={launch.run}"]
        options += map(sites.with_home, self._passed_options())
        if split.entry_point != image.entry_point:
            options.append(f"--entrypoint={split.entry_point[0]}")
        if launch.command.cwd:
            options.append(f"--workdir={launch.command.cwd}")
        passed, hidden = sites.variable_options(container_variables(launch), launch.secrets)
        current = self.runtime.find_image(self.settings.image)
        name = self.settings.image if current and current.id == image.id else image.id
        created = self.runtime.run("create", *options, *passed, name, *split.words, timeout=START_S, env=hidden)
        return created.split()[-1]

    def _preview_replacement(self, container: Container) -> Preview:
        """What happens to an old container when a new one takes its name."""
        lost = describe_lost_files(container)
        if lost and RUN_LABEL not in container.labels:
            return Preview(
                "the old container is kept, and never removed",
                warnings=[f"{lost}. The new container will not have them."],
            )
        warnings = [f"{lost}. They are deleted once the new container is ready."] if lost else []
        return Preview("the old container is kept until the new one is ready", warnings=warnings)

    def preview_stop(self, status: RunStatus, is_replaced: bool) -> Preview:
        container = self._container(status)
        if container is None:
            return Preview()
        how = f"through `{self.runtime.program} stop {container.name}`"
        if container.host_config.get("AutoRemove"):
            return preview_deletion(
                container, f"{how}; it was started with --rm, so that removes it", is_ours=not is_replaced
            )
        if not is_replaced:
            return Preview(f"{how}, which keeps the container")
        fate = self._preview_replacement(container)
        return replace(fate, how=f"{how}; {fate.how}")

    def stop(self, stopping: Stopping) -> None:
        container = self._container(stopping.status)
        if container:
            self._stop_container(container, stopping)

    def tidy(self, is_needed: Callable[[int], bool]) -> list[str]:
        return keeping.remove_unneeded(self.runtime, self.settings.name, is_needed)
