"""A profile's `[launcher]`: the container engine, Compose or systemd, which then starts and stops its server."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from servedeck.profiles.run_options import in_long_form, name_of
from servedeck.profiles.values import split_words

LauncherKind = Literal["docker", "podman", "compose", "systemd"]
_KEYS: dict[LauncherKind, tuple[str, ...]] = {
    "docker": ("image", "name", "container", "options"),
    "podman": ("image", "name", "container", "options"),
    "compose": ("files", "service", "project", "options"),
    "systemd": ("unit", "scope"),
}
_ELSEWHERE = {"name": "name", "env": "[env]", "workdir": "cwd"}
"""Options of `docker run` that have their own place in a profile, each with that place."""
_NAME = re.compile(r"\w[\w.:@\\-]*", re.ASCII)


def _one_or_several(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _checked_name(value: str) -> str:
    if value and not _NAME.fullmatch(value):
        raise ValueError("is not a name; it takes letters, digits, '.', '_' and '-'")
    return value


def _checked_image(value: str) -> str:
    if value.startswith("-") or re.search(r"[\s\0]", value):
        raise ValueError("is not the name of an image")
    return value


Name = Annotated[str, AfterValidator(_checked_name)]


class Launcher(BaseModel):
    """Who starts and stops the server, in place of servedeck."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Annotated[LauncherKind, BeforeValidator(_lower_case)]
    image: Annotated[str, AfterValidator(_checked_image)] = ""
    name: Name = ""
    """The name for the container that is made from the image."""
    container: Name = ""
    """A running container to start the server in. The container itself is never stopped."""
    files: Annotated[list[str], BeforeValidator(_one_or_several)] = []
    service: Name = ""
    project: Name = ""
    unit: Name = ""
    scope: Annotated[Literal["system", "user"], BeforeValidator(_lower_case)] = "system"
    options: Annotated[list[str], BeforeValidator(split_words)] = []
    """Options for `docker run`, for `docker exec`, or for `docker compose` itself."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        keys = _KEYS[self.kind]
        if foreign := [key for key in self.model_dump(exclude_defaults=True) if key not in ("kind", *keys)]:
            raise ValueError(f"{foreign[0]} is not a key of the kind {self.kind}, which takes {', '.join(keys)}")
        if self.kind == "systemd" and not self.unit:
            raise ValueError('needs unit, as in unit = "llm.service"')
        if self.kind == "compose" and not (self.files and self.service):
            raise ValueError("needs files and service")
        if any("\0" in word for word in (*self.options, *self.files)):
            raise ValueError("holds a NUL character")
        if self.kind in ("docker", "podman"):
            self._check_container()
        return self

    def _check_container(self) -> None:
        if bool(self.image) == bool(self.container) or (self.container and self.name):
            raise ValueError(
                "needs either image (and optionally name) for a new container, or container for a running one"
            )
        try:
            options = in_long_form(self.options)
        except ValueError as error:
            raise ValueError(f"in options, {error}") from None
        for name in map(name_of, options):
            if name in _ELSEWHERE:
                raise ValueError(f"--{name} does not belong in options; write it as {_ELSEWHERE[name]}")
