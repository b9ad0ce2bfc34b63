"""Turns a node's name, or a URL, into the way that it is reached."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from servedeck.backends.protocol.operations.base import UrlEndpoint
from servedeck.backends.transports.ssh_config import split_target
from servedeck.profiles.errors import InputError, RefusedError

if TYPE_CHECKING:
    from servedeck.profiles.config import NodeConfig

KEY_VARIABLE = "SERVEDECK_API_KEY"


@dataclass(frozen=True)
class NodeSpec:
    """How a node is reached. With no `ssh`, `command` or `url`, it is this machine."""

    name: str
    ssh: str = ""
    command: tuple[str, ...] = ()
    url: str = ""
    api_key: str = field(default="", repr=False)
    key_advice: str = ""
    """What to do where a URL's server refuses the key."""
    python: str = ""
    state_dir: str = ""
    address: str = ""
    env: dict[str, str] = field(default_factory=dict)
    replaced_modules: tuple[tuple[str, Path], ...] = ()
    simulated: bool = False

    @property
    def link(self) -> str:
        if self.command and not self.simulated:
            return os.path.basename(self.command[0])
        if self.ssh:
            return "ssh"
        return "url" if self.url else "local"

    def no_shell(self) -> RefusedError:
        return RefusedError(
            f"{self.name} is a URL: it can only be shown, asked and benchmarked.", "Reach its node over SSH."
        )

    def endpoint(self) -> UrlEndpoint:
        parts = urlsplit(self.url)
        tls = parts.scheme == "https"
        default_port = 443 if tls else 80
        return UrlEndpoint(parts.hostname or "", parts.port or default_port, self.api_key, tls, parts.path)


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _url(text: str, advice: str) -> str:
    try:
        parts = urlsplit(text)
        if parts.hostname and parts.port != 0 and not parts.username and not parts.query:
            return text.rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise InputError("That is not a server's URL.", f"Write http://host:port. {advice}")


def _key(variable: str) -> str:
    """Reads a key, and refuses odd characters. An HTTP library would print such a key in its error."""
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"${variable} holds a character that no API key can have.", "Copy the key again.")
    return key


def _url_spec(name: str, url: str, key_variable: str, key_advice: str) -> NodeSpec:
    url = _url(url, key_advice)
    key = _key(key_variable) if key_variable else ""
    return NodeSpec(name or url, url=url, api_key=key, key_advice=key_advice)


def typed_url_spec(url: str) -> NodeSpec:
    """A URL on the command line. No other node gets the key in $SERVEDECK_API_KEY."""
    return _url_spec("", url, KEY_VARIABLE, f"Put its API key in ${KEY_VARIABLE}.")


def grouped_url_spec(url: str) -> NodeSpec:
    """A bare URL in a group of config.toml, which has no way to name a key."""
    return _url_spec("", url, "", "To send it a key, make it a node in config.toml with `url` and `api_key_env`.")


def require_one_server_for_key(specs: list[NodeSpec]) -> None:
    """Refuses URLs that would send the one key in $SERVEDECK_API_KEY to different servers."""
    endpoints = [spec.endpoint() for spec in specs if spec.api_key]
    origins = {(endpoint.tls, endpoint.host, endpoint.port) for endpoint in endpoints}
    if len(origins) > 1:
        raise InputError(
            f"${KEY_VARIABLE} holds one key, and these URLs are {len(origins)} servers. Nothing was sent.",
            "Make each a node in config.toml with `url` and its own `api_key_env`, or unset the variable.",
        )


def _configured_url_spec(name: str, configured: "NodeConfig") -> NodeSpec:
    variable = configured.api_key_env
    if not variable:
        advice = "Put its API key in a variable, and name that in the node's `api_key_env` in config.toml."
    elif variable.isidentifier():
        advice = f"Put its API key in ${variable}, which the node's `api_key_env` names."
    else:  # it may be the key itself, so it is not quoted
        raise InputError(f"config.toml: nodes.{name}: api_key_env takes the name of a variable, not a key.")
    spec = _url_spec(name, configured.url, variable, advice)
    return replace(spec, python=configured.python, state_dir=configured.state_dir)


def spec_for(name: str, configured: "NodeConfig | None" = None) -> NodeSpec:
    """A node by its name. A bare URL is refused, since the callers need a shell, as in `diff` or a profile's nodes."""
    if configured is None and is_url(name):
        raise grouped_url_spec(name).no_shell()
    if configured is None:
        if name != "local":
            split_target(name)
        return NodeSpec(name, ssh="" if name == "local" else name)
    ways = [configured.ssh, configured.command, configured.url]
    if sum(map(bool, ways)) > 1:
        raise InputError(f"config.toml: nodes.{name}: give only one of ssh, command and url.")
    if configured.url:
        return _configured_url_spec(name, configured)
    is_reached_by_name = not any(ways) and name != "local"
    return NodeSpec(
        name,
        ssh=name if is_reached_by_name else configured.ssh,
        command=tuple(configured.command),
        python=configured.python,
        state_dir=configured.state_dir,
        address=configured.address,
    )
