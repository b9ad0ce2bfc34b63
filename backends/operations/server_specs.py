"""The servers that a profile describes, each with its node, flags and variables."""

from dataclasses import dataclass, field, replace
from typing import Any, Final

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.engines.syntax import secret_reference
from servedeck.backends.engines.topology import host_and_port
from servedeck.backends.nodes.server import Address, Server
from servedeck.backends.operations import launchers
from servedeck.backends.protocol import states
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.launchers import LauncherSettings, Network, Surroundings, with_gpus
from servedeck.backends.protocol.masking import ASSIGNMENT, MASK, UNNAMED, is_secret_variable, split_argv
from servedeck.backends.protocol.words import Expansion, SecretReference, Variable, Word
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile, Role
from servedeck.profiles.run_options import container_command, in_long_form
from servedeck.profiles.values import KEEP, Flags, flag_name, is_expansion, is_reference, whole

START_ORDER: Final = ("prefill", "decode", "router")


@dataclass(frozen=True)
class ServerSpec:
    """One server of a profile, on one node."""

    engine: Engine
    node: str
    role: states.Role
    command: list[str]
    flags: Flags
    env: dict[str, Any]
    gpus: list[int]
    rank: int = 0
    ranks: int = 1
    config_file_flags: Flags = field(default_factory=dict)
    """The flags in the engine's own config file, once that has been read."""
    file_problem: str = ""
    launcher: LauncherSettings | None = None
    surroundings: Surroundings | None = None
    """What the node has said of its launcher."""

    @property
    def all_flags(self) -> Flags:
        return _merged(self.engine, self.config_file_flags, self.flags) if self.config_file_flags else self.flags

    @property
    def masked_command(self) -> list[str]:
        return split_argv(self.command)[0]

    @property
    def settings(self) -> Settings:
        flags = {**self.config_file_flags, **self.engine.requested(self.command), **self.flags}
        return {**self.engine.program.variant(self.command).implies, **self.engine.flags.settings(flags)}

    @property
    def container_options(self) -> list[str]:
        """Its container's settings as options of `docker run`, however the container is started."""
        launcher = self.launcher
        if launcher and launcher.image:
            return with_gpus(launcher.options, launcher.kind, launcher.gpus)
        if launcher and launcher.is_container:
            return with_gpus(self.surroundings.options if self.surroundings else [], "docker", launcher.gpus)
        run = container_command(self.command)
        return run.options if run else []

    @property
    def network(self) -> Network:
        launcher = self.launcher
        if launcher and launcher.is_container and not launcher.image:
            return self.surroundings.network if self.surroundings else Network()
        run = container_command(self.command)
        is_new_container = (launcher and launcher.image) or (run and run.verb == "run")
        return launchers.network_of(self.container_options) if is_new_container else Network()

    @property
    def port(self) -> int:
        """The port on the node. For a container it is the published one."""
        return self.network.node_port(self.inner_port)

    @property
    def has_node_port(self) -> bool:
        published = self.network.publishing(self.inner_port)
        return not self.network.is_own or bool(published and published.port)

    @property
    def _owners_env(self) -> dict[str, str]:
        return self.surroundings.env if self.surroundings else {}

    @property
    def inner_port(self) -> int:
        program = self.engine.program
        env = {**self._owners_env, **self.env}
        return whole(self.settings.get("port") or env.get(program.port_variable), program.port_of(self.command))

    @property
    def address(self) -> Address:
        return Address(self.node, self.port)

    def is_at(self, address: Address | None, server: Server) -> bool:
        """Whether `server` is at `address`. Containers without a published port must also be the same container."""
        if server.address != address:
            return False
        if self.has_node_port and not server.status.has_no_node_port:
            return True
        own = self.launcher
        others = server.record.launcher
        return bool(own and others and own.target == others.target)

    def has_owner_of(self, server: Server) -> bool:
        """Whether it would be the same container, service or unit."""
        own = self.launcher
        others = server.record.launcher
        return server.node == self.node and bool(own and others and own.is_same_target(others))

    @property
    def label(self) -> str:
        label = f"{self.node} {self.role}" if self.role else self.node
        return f"{label} rank {self.rank}" if self.ranks > 1 else label

    @property
    def is_router(self) -> bool:
        return self.role == "router" or self.engine.topology.role_of(self.settings) == "router"

    @property
    def is_direct(self) -> bool:
        """Whether the command is the engine itself. A wrapper may add flags and variables that we cannot see."""
        return bool(self.engine.program.entry.match("\0".join(self.command) + "\0"))

    @property
    def _private_key_flag(self) -> str | None:
        """The api-key flag, if its value is a reference.

        It is then passed as a variable, since all can read a command line.
        """
        if not (self.engine.program.key_variable and self.is_direct) or self.config_file_flags:
            return None
        for name, value in self.flags.items():
            if self.engine.flags.syntax.canonical(name) == "api-key" and is_reference(value) and value != KEEP:
                is_the_units = self.launcher and self.launcher.unit and value.get("env") in self._owners_env
                return None if is_the_units else name
        return None

    def argv(self, catalog: Catalog | None = None) -> list[Word]:
        syntax = self.engine.flags.syntax
        if not self.engine.program.variant(self.command).takes_positional:
            syntax = replace(syntax, writes_positional=False)
        flags = {name: value for name, value in self.flags.items() if name != self._private_key_flag}
        return [*with_references(self.command), *syntax.words(flags, catalog)]

    def variables(self) -> dict[str, Variable]:
        env = dict(self.env)
        if self.gpus:
            # NVML numbers GPUs by bus, and CUDA by speed unless it is told otherwise.
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
            env["CUDA_VISIBLE_DEVICES"] = ",".join(
                map(str, launchers.gpu_numbers_in_container(self.gpus, self.container_options))
            )
        if key_flag := self._private_key_flag:
            env[self.engine.program.key_variable] = self.flags[key_flag]
        return {name: _variable_word(name, value) for name, value in env.items()}


def _variable_word(name: str, value: Any) -> Variable:
    if is_expansion(value):
        return Expansion(value["expand"])
    if is_reference(value):
        return secret_reference(f"env.{name}", value)
    if is_secret_variable(name, value):
        return SecretReference(f"env.{name}", value=str(value))
    return str(value)


def with_references(command: list[str]) -> list[Word]:
    """Replaces each masked word with a reference to the secret that the node has kept for it."""
    words: list[Word] = []
    flag = UNNAMED
    for previous, word in zip(["", *command], command, strict=False):
        variable = ASSIGNMENT.fullmatch(word)
        if word.startswith("-") and not variable:
            flag = flag_name(word.partition("=")[0])
        if not word.endswith(MASK):
            words.append(word)
        elif word != MASK or previous != MASK:  # one reference stands for all of a flag's values
            name = f"env.{variable[2]}" if variable else flag
            words.append(SecretReference(name, prefix=word.removesuffix(MASK)))
    return words


def _merged(engine: Engine, *tables: Flags) -> Flags:
    """Merges tables of flags. A later table wins, whichever spelling it uses."""
    latest = {engine.flags.syntax.canonical(name): (name, value) for table in tables for name, value in table.items()}
    return dict(latest.values())


def _nodes_of_role(profile: Profile, role: Role) -> list[str]:
    return role.nodes or profile.nodes or ["local"]


def nodes_of(profile: Profile, on: str | None = None) -> list[str]:
    roles = list(profile.roles.values()) or [Role()]
    nodes = list(dict.fromkeys(node for role in roles for node in _nodes_of_role(profile, role)))
    if on and len(nodes) > 1:
        raise InputError(f"The profile spans {', '.join(nodes)}; --on can move only a profile of one node.")
    return [on] if on else nodes


def port_of(profile: Profile) -> int:
    """The port of the profile's first server."""
    engine = ENGINES[profile.engine]
    role = next(iter(profile.roles.values()), Role())
    flags = _merged(engine, profile.flags, role.flags)
    launcher = None
    if profile.launcher:
        options = in_long_form(profile.launcher.options) if profile.launcher.image else []
        launcher = LauncherSettings(profile.launcher.kind, profile.launcher.image, options=options)
    return ServerSpec(engine, "", "", _command_of(profile), flags, profile.env | role.env, [], launcher=launcher).port


def server_specs(
    profile: Profile, on: str | None, addresses: dict[str, str], profile_name: str = ""
) -> list[ServerSpec]:
    """The profile's servers in the order of starting: rank 0 before its followers, and the router last."""
    engine = ENGINES[profile.engine]
    specs: list[ServerSpec] = []
    peers: dict[str, list[tuple[str, Settings]]] = {}
    for name, role in _roles_of(profile).items():
        nodes = [on] if on else _nodes_of_role(profile, role)
        role_flags = engine.topology.flags_for_role(name, peers, role.flags) if name else {}
        if name == "router":
            command = role.command or engine.topology.router_command(_command_of(profile))
            flags = _merged(engine, role_flags, role.flags)
            gpus = []
        else:
            command = role.command or _command_of(profile)
            flags = _merged(engine, profile.flags, role_flags, role.flags)
            gpus = role.gpus or profile.gpus
        has_own_command = name == "router" or role.command or profile.command or profile.python
        launcher = launchers.settings_of(profile, profile_name, name, gpus, 0 if has_own_command else len(command))
        command = launchers.with_gpu_options(command, gpus)
        first = ServerSpec(engine, nodes[0], name, command, flags, profile.env | role.env, gpus, launcher=launcher)
        first = replace(first, command=launchers.with_variables_passed(command, first.variables()))
        address = addresses.get(first.node, first.node)
        peers[name] = [(f"http://{host_and_port(address, first.port)}", first.settings)]
        if name == "router" or len(nodes) == 1:
            specs.append(first)
        else:
            specs += _across_nodes(first, nodes, address)
    if len({spec.address for spec in specs}) < len(specs):
        raise InputError("Two servers of this profile have the same node and port.", "Give each role its own port.")
    return specs


def _roles_of(profile: Profile) -> dict[states.Role, Role]:
    if not profile.roles:
        return {"": Role()}
    if set(profile.roles) != set(START_ORDER):
        raise InputError("A deployment with roles needs all three: prefill, decode and router.")
    return {name: profile.roles[name] for name in START_ORDER}


def _command_of(profile: Profile) -> list[str]:
    """The profile's command, or else the engine's usual one in the environment of the profile's `python`."""
    if profile.command:
        return profile.command
    program, *arguments = ENGINES[profile.engine].program.command
    if not profile.python:
        return [program, *arguments]
    if "-m" in arguments:
        return [profile.python, *arguments]
    folder = profile.python.rpartition("/")[0]
    return [f"{folder}/{program}", *arguments]


def _across_nodes(first: ServerSpec, nodes: list[str], first_address: str) -> list[ServerSpec]:
    rendezvous_port = 20000 + (first.port + 500) % 10000
    specs = []
    for rank, node in enumerate(nodes):
        rank_flags = first.engine.topology.across_nodes(rank, len(nodes), first_address, rendezvous_port)
        flags = _merged(first.engine, rank_flags, first.flags)
        specs.append(replace(first, node=node, flags=flags, rank=rank, ranks=len(nodes)))
    return specs
