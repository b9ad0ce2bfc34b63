"""Talks to a container engine through its own program, `docker` or `podman`."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from servedeck.backends.agent.background import ASK_S, output_of
from servedeck.backends.agent.containers.details import Container, Image
from servedeck.backends.protocol.errors import AgentError

_NOT_THERE = ("no such", "not known", "not found", "no container with")


class NotThereError(AgentError):
    """The container or the image does not exist."""


@dataclass(frozen=True)
class Runtime:
    """A container engine's command-line client."""

    program: str

    def run(self, *words: str, timeout: float = ASK_S, env: dict[str, str] | None = None) -> str:
        return output_of([self.program, *words], timeout, env)

    def _inspect(self, kind: str, name: str) -> dict[str, Any]:
        try:
            document: dict[str, Any] = json.loads(self.run(kind, "inspect", name))[0]
        except (ValueError, LookupError):
            raise AgentError(f"The output of `{self.program} {kind} inspect {name}` cannot be read.") from None
        except AgentError as error:
            said = str(error).lower()
            if "connect" not in said and any(words in said for words in _NOT_THERE):
                raise NotThereError(f"{self.program} has no {kind} {name}.") from None
            raise
        return document

    def container(self, name: str) -> Container:
        return Container(self.program, self._inspect("container", name))

    def find_container(self, name: str) -> Container | None:
        try:
            return self.container(name)
        except NotThereError:
            return None

    def find_image(self, name: str) -> Image | None:
        try:
            return Image(self._inspect("image", name))
        except NotThereError:
            return None

    def list_containers(self, *filters: str) -> list[str]:
        return self.run("ps", "--all", "--quiet", "--no-trunc", *(f"--filter={one}" for one in filters)).split()
