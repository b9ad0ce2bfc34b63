"""A Compose service as its files define it, and the override that gives it another command."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass
from typing import Any

from servedeck.backends.agent.containers.entry_points import EntryPointSplit
from servedeck.backends.protocol.launchers import Network, PublishedPort, gpu_devices

OVERRIDE_SUFFIX = ".servedeck.yaml"


def _literal(text: object) -> str:
    """Undoes the `$$` with which `compose config` escapes a dollar sign."""
    return str(text).replace("$$", "$")


@dataclass(frozen=True)
class Service:
    """One service, from the output of `compose config`. That has filled in variables, `env_file` and `extends`."""

    name: str
    project: dict[str, Any]

    @property
    def keys(self) -> dict[str, Any]:
        service: dict[str, Any] = self.project["services"][self.name]
        return service

    @property
    def project_name(self) -> str:
        return str(self.project["name"])

    @property
    def image(self) -> str:
        """An image that Compose builds is named after the project and the service."""
        return self.keys.get("image") or f"{self.project_name}-{self.name}"

    @property
    def env(self) -> dict[str, str]:
        given = self.keys.get("environment") or {}
        return {name: _literal(value) for name, value in given.items() if value is not None}

    @property
    def cwd(self) -> str:
        return self.keys.get("working_dir") or ""

    @property
    def entry_point(self) -> list[str] | None:
        given = self.keys.get("entrypoint")
        words = shlex.split(given) if isinstance(given, str) else given
        return None if words is None else list(map(_literal, words))

    @property
    def replicas(self) -> int:
        return int(self.keys.get("scale") or (self.keys.get("deploy") or {}).get("replicas") or 1)

    @property
    def network(self) -> Network:
        published = []
        for port in self.keys.get("ports") or []:
            written = str(port.get("published") or "")
            node_port = int(written) if written.isdigit() else 0
            if port.get("protocol", "tcp") == "tcp":
                published.append(PublishedPort.on(port.get("host_ip"), int(port["target"]), node_port))
        return Network(self.keys.get("network_mode") != "host", published)

    @property
    def options(self) -> list[str]:
        """The options of `docker run` that give a container the same files and GPUs as the service has."""
        options = [f"--{key}={self.keys[key]}" for key in ("user", "runtime", "ipc") if self.keys.get(key)]
        if self.keys.get("shm_size"):
            options.append(f"--shm-size={self.keys['shm_size']}")
        if self.keys.get("privileged"):
            options.append("--privileged")
        for volume in self.keys.get("volumes") or []:
            if volume.get("source"):
                named = (self.project.get("volumes") or {}).get(volume["source"]) or {}
                source = _literal(named.get("name") or volume["source"])
                mode = ":ro" if volume.get("read_only") else ""
                options.append(f"--volume={source}:{_literal(volume['target'])}{mode}")
        return options + self._gpu_options()

    def _gpu_options(self) -> list[str]:
        resources = (self.keys.get("deploy") or {}).get("resources") or {}
        requests = [*((resources.get("reservations") or {}).get("devices") or []), *(self.keys.get("gpus") or [])]
        options = []
        for request in requests:
            ids = request.get("device_ids") or []
            count = request.get("count", -1)
            if request.get("driver") == "cdi":
                options += [f"--device={name}" for name in ids]
            elif ids:
                options.append(f"--gpus={gpu_devices(ids)}")
            else:
                options.append(f"--gpus={'all' if count in (-1, 'all') else count}")
        return options


def _written(value: object) -> str:
    """A value as YAML, of which JSON is a subset. Dollar signs are escaped, or Compose would expand them."""
    return json.dumps(value, ensure_ascii=False).replace("$", "$$")


def override_text(
    service: Service, split: EntryPointSplit, env: dict[str, str], cwd: str, gpus: list[int], image: str
) -> str:
    """The Compose file that overrides a service's command, and any of its other settings that are given."""
    lines = [f"image: {_written(image)}"] if image else []
    if split.replaces_entry_point:
        lines.append(f"entrypoint: {_written(split.entry_point)}")
    lines.append(f"command: {_written(split.words)}")
    if cwd:
        lines.append(f"working_dir: {_written(cwd)}")
    if env:
        lines += ["environment:", *(f"  {_written(name)}: {_written(value)}" for name, value in env.items())]
    if gpus:  # without its tag, a list is added to the file's own
        request = {"driver": "nvidia", "device_ids": [str(gpu) for gpu in sorted(gpus)], "capabilities": ["gpu"]}
        lines += ["deploy:", "  resources:", "    reservations:", f"      devices: !override {_written([request])}"]
        if service.keys.get("gpus"):
            lines.append("gpus: !reset []")
    return "".join(["services:\n", f"  {_written(service.name)}:\n", *(f"    {line}\n" for line in lines)])
