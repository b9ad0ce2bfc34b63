"""A server that is a Compose service. Its flags and variables go into an override file of servedeck's own."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from dataclasses import replace
from typing import Callable

from servedeck.backends.agent.containers import compose_files, keeping, pulling, sites
from servedeck.backends.agent.containers.compose_files import Service
from servedeck.backends.agent.containers.details import COMPOSE_LABEL, Container, Image
from servedeck.backends.agent.containers.entry_points import EntryPointSplit, split_command
from servedeck.backends.agent.installs.site import Site
from servedeck.backends.agent.launchers.kinds.base import Launch, Started, Stopping
from servedeck.backends.agent.launchers.kinds.container import (
    START_S,
    ContainerOwner,
    container_variables,
    preview_deletion,
)
from servedeck.backends.agent.store.folder import write_file
from servedeck.backends.protocol import variables
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import Preview, Surroundings, WrittenFile, with_gpus
from servedeck.backends.protocol.records import RunStatus
from servedeck.backends.protocol.report import Progress


class ComposeLauncher(ContainerOwner):
    def _words(self, *more_files: str) -> list[str]:
        settings = self.settings
        files = [f"--file={os.path.expanduser(path)}" for path in [*settings.files, *more_files]]
        project = [f"--project-name={settings.project}"] if settings.project else []
        return ["compose", *project, *files, *settings.options]

    @functools.cached_property
    def service(self) -> Service:
        name = self.settings.service
        try:
            service = Service(name, json.loads(self.runtime.run(*self._words(), "config", "--format=json", name)))
            replicas = service.replicas
        except AgentError as error:
            raise AgentError(f"Compose cannot read the service {name}: {error}", "refused") from None
        except (ValueError, LookupError):
            raise AgentError("The output of `compose config` cannot be read. Compose 2 or later is needed.") from None
        if replicas > 1:
            raise AgentError(f"The service {name} has {replicas} replicas, but a profile runs only one.", "refused")
        return service

    @functools.cached_property
    def image(self) -> Image | None:
        return self.runtime.find_image(self.service.image)

    def site(self) -> Site:
        options = with_gpus(self.service.options, self.runtime.program, self.settings.gpus)
        return sites.ImageSite(self.runtime, self.image, options, self.service.env, self.service.cwd)

    def _entry_point(self) -> list[str]:
        if self.service.entry_point is not None:
            return self.service.entry_point
        image = self.runtime.find_image(self.service.image)  # not `self.image`, which may date from before the pull
        return image.entry_point if image else []

    def surroundings(self) -> Surroundings:
        service = self.service
        return Surroundings(
            service.network,
            self._entry_point(),
            service.project_name,
            service.options,
            variables.shown(self.site().env),
        )

    def _split(self, launch: Launch) -> EntryPointSplit:
        return split_command(launch.command.argv, self._entry_point(), self.settings.entry_words, launch.engine)

    def whole_argv(self, launch: Launch) -> list[str]:
        return self._split(launch).argv

    def _earlier_image(self, launch: Launch) -> str:
        """The id of the image that a rollback must use because the service's tag has moved, or else nothing."""
        earlier = self.runtime.find_image(launch.returning.image_id) if launch.returning else None
        return earlier.id if earlier and (self.image is None or earlier.id != self.image.id) else ""

    def _override(self, launch: Launch, env: dict[str, str]) -> WrittenFile:
        service = self.service
        name = f"{service.project_name}-{service.name}{compose_files.OVERRIDE_SUFFIX}"
        text = compose_files.override_text(
            service, self._split(launch), env, launch.command.cwd, self.settings.gpus, self._earlier_image(launch)
        )
        return WrittenFile(self.records.path("compose", name), text)

    def preview(self, launch: Launch) -> Preview:
        service = self.service
        warnings = []
        if self.image is None and service.keys.get("build"):
            return Preview(refusal=f"The image of {service.name} is not built. Run `docker compose build` first.")
        if self.image is None:
            warnings.append(f"The image {service.image} is not on the node. It is pulled before anything stops.")
        how = f"through `{self.runtime.program} compose up {service.name}`, with your files and this one"
        return Preview(how, [self._override(launch, launch.own_env)], warnings)

    def fetch(self, launch: Launch, on_progress: Callable[[Progress], None]) -> None:
        if self.image is None and not self._earlier_image(launch):
            pulling.pull([self.runtime.program, "pull", self.service.image], on_progress)

    def start(self, launch: Launch, log: int) -> Started:
        override = self._override(launch, container_variables(launch))
        self.records.make_folder(os.path.dirname(override.path))
        write_file(override.path, override.text, 0o600)
        words = self._words(override.path)
        name = self.service.name
        has_hooks = bool(self.service.keys.get("post_start"))  # only Compose's own start runs those
        self.runtime.run(
            *words,
            "up",
            "--detach" if has_hooks else "--no-start",
            "--no-deps",
            "--no-build",
            "--force-recreate",
            name,
            timeout=START_S,
        )
        ids = self.runtime.run(*words, "ps", "--all", "--quiet", name).split()
        containers = [one for one in map(self.runtime.container, ids) if one.compose_label("oneoff") != "True"]
        if not containers:
            raise AgentError(f"Compose has made no container for {name}.")
        if has_hooks:
            return self.started(containers[0], is_new=True)
        return self.start_attached(containers[0].id, log, is_new=True)

    def _has_changed(self, container: Container) -> bool:
        """Whether the service's files have changed since the container was made. Compose keeps their digest."""
        as_started = ComposeLauncher(replace(self.settings, files=container.compose_files), self.records)
        with contextlib.suppress(AgentError):
            digests = self.runtime.run(*as_started._words(), "config", f"--hash={self.settings.service}")
            return container.compose_label("config-hash") not in digests
        return False

    def _has_replicas(self, container: Container) -> bool:
        """Asks the container engine, since `--scale` makes replicas that the files do not show."""
        same = [
            f"label={COMPOSE_LABEL}{key}={container.compose_label(key)}" for key in ("project", "service", "oneoff")
        ]
        return len(self.runtime.list_containers(*same)) > 1

    def preview_stop(self, status: RunStatus, is_replaced: bool) -> Preview:
        container = self._container(status)
        if container is None:
            return Preview()
        name = self.settings.service
        if self._has_replicas(container):
            refusal = f"The service {name} has several replicas, and Compose would replace them all."
            how = f"through `{self.runtime.program} stop {container.name}`, which leaves the other replicas"
            return Preview(how, refusal=refusal if is_replaced else "")
        self.runtime.run("compose", "version")  # raises if Compose is not installed
        how = f"through `{self.runtime.program} compose stop {name}`"
        if not is_replaced:
            return Preview(how)
        is_ours = compose_files.OVERRIDE_SUFFIX in container.compose_label("project.config_files")
        preview = preview_deletion(container, f"{how}; Compose then deletes the old container", is_ours)
        changed = (
            "The Compose files, or the variables that fill them in, differ from when the container was made. "
            "The new container, and that of a rollback, get them as they are now."
        )
        return replace(preview, warnings=[*preview.warnings, changed]) if self._has_changed(container) else preview

    def stop(self, stopping: Stopping) -> None:
        """Finds the project by the container's labels, so that a broken or missing file cannot prevent the stop."""
        container = self._container(stopping.status)
        if container is None:
            return
        if self._has_replicas(container):
            self._stop_container(container, stopping)
            return
        seconds = round(stopping.drain())
        name = self.settings.service
        stopping.step(f"{self.runtime.program} compose stop {name}; it has {seconds} s to exit")
        words = ["compose", f"--project-name={container.compose_label('project')}", "stop", f"--timeout={seconds}"]
        self.runtime.run(*words, name, timeout=seconds + keeping.STOP_MARGIN_S)
        if container.status.restarts:
            keeping.stop_for_good(container, 1)
