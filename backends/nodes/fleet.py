"""The nodes that one console or command works with."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from servedeck.backends.nodes.node import Node, operator_name
from servedeck.backends.nodes.server import Server, ServerId
from servedeck.backends.nodes.spec import (
    NodeSpec,
    grouped_url_spec,
    is_url,
    require_one_server_for_key,
    spec_for,
    typed_url_spec,
)
from servedeck.backends.protocol.messages import SAMPLE_S
from servedeck.backends.transports.pipe import Pipe, Prompter, open_command
from servedeck.profiles import locations
from servedeck.profiles.errors import InputError

if TYPE_CHECKING:
    from servedeck.backends.transports.ssh import Ssh
    from servedeck.backends.transports.system_ssh import SystemSsh
    from servedeck.profiles.config import Config
    from servedeck.profiles.store import ProfileStore


class Fleet:
    """Makes and holds the nodes' connections, with the operator's config and profiles.

    pydantic and asyncssh are imported only when needed: each takes longer than a local `status`.
    """

    def __init__(
        self,
        config_dir: Path | None = None,
        ssh_config: str | None = None,
        readonly: bool = False,
        specs: dict[str, NodeSpec] | None = None,
        open_pipe: Callable[[NodeSpec], Awaitable[Pipe]] | None = None,
    ) -> None:
        self.config_dir = config_dir or locations.config_dir()
        self.ssh_config = ssh_config
        self.readonly = readonly
        self.user = operator_name()
        self.specs = specs
        """Given by the demo, whose nodes are then the only ones."""
        self.prompter: Prompter | None = None
        self.sample_s = SAMPLE_S
        """For the nodes that are made from now on."""
        self.nodes: dict[str, Node] = {}
        self.on_change: Callable[[Node], None] = lambda node: None
        self.config: Config | None = None
        self.rolling_back = asyncio.Lock()
        """Held while this console itself starts a rollback, which a plan must wait for."""
        self.early_agent: Pipe | None = None
        """From `start_local_agent`, until a node takes it."""
        self._open_pipe = open_pipe or self._open_transport
        self._ssh: Ssh | None = None
        self._system_ssh: SystemSsh | None = None
        self._urls: dict[str, NodeSpec] = {}
        """The bare URLs that `expand` has met, as they were written and under their nodes' names."""
        self._salt = os.urandom(16).hex()
        if (self.config_dir / "config.toml").exists():
            from servedeck.profiles.config import read_config

            self.config = read_config(self.config_dir / "config.toml")

    @property
    def simulated(self) -> bool:
        return any(spec.simulated for spec in (self.specs or {}).values())

    @property
    def profiles(self) -> "ProfileStore":
        from servedeck.profiles.store import ProfileStore

        return ProfileStore(self.config_dir / "profiles")

    def expand(self, names: list[str]) -> list[str]:
        """The nodes for a command line's NODE arguments: groups as their nodes; by default the configured ones.

        A bare URL becomes a node only here, so that one from elsewhere is never sent $SERVEDECK_API_KEY.
        """
        groups = self.config.groups if self.config else {}
        for name in names:
            if name in groups and self.config and name in self.config.nodes:
                raise InputError(f"{name} is both a node and a group.", "Rename one in config.toml.")
        named = [node for name in names for node in groups.get(name, [name])]
        configured = self.config.nodes if self.config else {}
        for name in named:
            if is_url(name) and name not in configured:
                spec = typed_url_spec(name) if name in names else grouped_url_spec(name)
                self._urls[name] = spec
                self._urls.setdefault(spec.name, spec)
        require_one_server_for_key(list(self._urls.values()))
        return list(dict.fromkeys(named or self.specs or configured or ["local"]))

    def _spec(self, name: str) -> NodeSpec:
        if self.specs is not None:
            if name not in self.specs:
                raise InputError(f"There is no simulated node {name}.", f"The demo has {', '.join(self.specs)}.")
            return self.specs[name]
        if name in self._urls:
            return self._urls[name]
        return spec_for(name, self.config.nodes.get(name) if self.config else None)

    def node(self, name: str) -> Node:
        spec = self._spec(name)
        if spec.name not in self.nodes:
            kind = Node
            if spec.url:
                from servedeck.backends.nodes.url import UrlNode

                kind = UrlNode
            node = kind(spec, self._open_pipe, self.readonly)
            node.salt = self._salt
            node.sample_s = self.sample_s
            node.user = self.user
            node.on_change = lambda changed: self.on_change(changed)
            self.nodes[spec.name] = node
        return self.nodes[spec.name]

    async def connect(self, name: str) -> Node:
        node = self.node(name)
        await node.connected()
        return node

    async def connect_all(self, names: list[str]) -> list[Node]:
        return list(await asyncio.gather(*map(self.connect, dict.fromkeys(names))))

    def servers(self) -> list[Server]:
        return [server for node in self.nodes.values() for server in node.servers]

    def find(self, ids: Iterable[ServerId]) -> list[Server]:
        """The servers with these ids, including replaced ones that are still followed. Unknown ids are skipped."""
        found = (self.nodes[node].state.server(key) for node, key in ids if node in self.nodes)
        return [server for server in found if server]

    async def _open_transport(self, spec: NodeSpec) -> Pipe:
        python = spec.python or "python3"
        if spec.ssh:
            return await self._ssh_transport().open(spec.ssh, python)
        if not spec.command:
            return self._take_early_agent(spec) or await open_command([], spec.python or sys.executable)
        if os.path.basename(spec.command[0]) == "ssh":
            return await self._system_ssh_transport().open_command(list(spec.command), spec.name, python)
        return await open_command(list(spec.command), python)

    def _take_early_agent(self, spec: NodeSpec) -> Pipe | None:
        if spec.python or spec.replaced_modules:
            return None
        pipe = self.early_agent
        self.early_agent = None
        return pipe

    def _ssh_transport(self) -> "Ssh":
        if self._ssh is None:
            from servedeck.backends.transports.ssh import Ssh

            self._ssh = Ssh(self.ssh_config, self.prompter, self._system_ssh_transport())
        return self._ssh

    def _system_ssh_transport(self) -> "SystemSsh":
        if self._system_ssh is None:
            from servedeck.backends.transports.system_ssh import SystemSsh

            self._system_ssh = SystemSsh(self.prompter)
        return self._system_ssh

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.gather(*(node.close() for node in self.nodes.values()))
        if self.early_agent:
            await self.early_agent.close()
        if self._ssh:
            self._ssh.close()
