"""Who can reach a server, and whether a restart would open one that is protected."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, replace

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.checks import Problem
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.install import Install
from servedeck.backends.operations.launch_env import launch_env
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.launchers import Network
from servedeck.backends.protocol.report import Fix

UNPUBLISHED = "its container's network"
ON_LOOPBACK = Fix(("host=127.0.0.1",), "Only users of the node can then reach it.")


@dataclass(frozen=True)
class Exposure:
    """The address that a server listens on, and whether it asks for a key."""

    host: str
    has_key: bool
    certain: bool = True
    """False behind a wrapper that has not run yet, which may set either."""

    @property
    def is_local(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host in ("localhost", UNPUBLISHED) or self.host.endswith(".sock")

    @property
    def is_open(self) -> bool:
        return not (self.is_local or self.has_key)

    def __str__(self) -> str:
        who = "any user of the node" if self.is_local else "anyone who can reach the node"
        key = "who has its API key" if self.has_key else "with no API key"
        text = f"{who} ({self.host}), {key}"
        return text if self.certain else f"{text}, unless its command changes that"


def _exposure(engine: Engine, command: Sequence[str], settings: Settings, env: dict[str, str]) -> Exposure:
    host = settings.get("host") or env.get(engine.program.host_variable) or engine.program.host_of(command)
    has_key = settings.get("api_key") or settings.get("api_key_file") or env.get(engine.program.key_variable)
    return Exposure("localhost" if settings.get("uds") else str(host), bool(has_key))


def _behind_network(network: Network | None, inner_port: int, exposure: Exposure) -> Exposure:
    """The exposure as seen from outside a container, which only a published port leads into."""
    if network is None or not network.is_own or exposure.is_local:
        return exposure
    published = network.publishing(inner_port)
    if published is None:
        return replace(exposure, host=UNPUBLISHED)
    return replace(exposure, host=published.bound_to)


def of_launch(spec: ServerSpec, install: Install) -> Exposure:
    if "--publish-all" in spec.container_options:
        return of_engine(spec, install)
    return _behind_network(spec.network, spec.inner_port, of_engine(spec, install))


def of_engine(spec: ServerSpec, install: Install) -> Exposure:
    """The exposure by the engine's own host and key, whatever network it runs in."""
    exposure = _exposure(spec.engine, spec.command, install.settings, launch_env(spec, install).variables)
    # A key file can be empty, which only the node sees. It does not see a key that a wrapper adds.
    gives_key_itself = "api_key" in spec.settings or "api_key_file" in spec.settings
    has_key = install.inspection.has_key if gives_key_itself else exposure.has_key
    return Exposure(exposure.host, has_key, install.knows_all_flags)


def of_server(server: Server) -> Exposure:
    """Takes the key from the command line and the node. Some engines log a masked key even if they have none."""
    settings = server.engine.flags.settings(server.engine.requested(list(server.argv)))
    settings = {**settings, "host": server.settings.get("host")}
    exposure = _exposure(server.engine, server.argv, settings, server.env or {})
    exposure = Exposure(exposure.host, exposure.has_key or server.reading.has_key)
    return _behind_network(server.status.network, server.status.inner_port or 0, exposure)


def problems(old: Server, new: Exposure) -> list[Problem]:
    before = of_server(old)
    if before.has_key and new.is_open:
        message = f"{old.label} has an API key and the new server has none, so it would be open to {new}."
        return [Problem("error", None, f"{message} Give it api-key, or host=127.0.0.1.", ON_LOOPBACK)]
    if before.has_key and not new.has_key:
        return [Problem("warning", None, f"{old.label} has an API key, and the new server has none.")]
    if before.is_local and new.is_open:
        message = f"{old.label} listens on loopback, and the new server is open to {new}."
        return [Problem("warning", None, message, ON_LOOPBACK)]
    return []
