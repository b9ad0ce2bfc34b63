"""The servers that a profile describes, each with its node, flags and variables."""

from dataclasses import dataclass, field, replace
from typing import Any

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.engines.syntax import secret_reference
from servedeck.backends.protocol.masking import ASSIGNMENT, MASK, UNNAMED, is_secret_variable, split_argv
from servedeck.backends.protocol.words import SecretReference, Word
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile, Role
from servedeck.profiles.values import KEEP, Flags, flag_name, is_reference, whole

Json = dict[str, Any]


@dataclass(frozen=True)
class Member:
    engine: Engine
    node: str
    role: str
    command: list[str]
    flags: Flags
    env: Json
    gpus: list[int]
    rank: int = 0
    ranks: int = 1
    config_file_flags: Flags = field(default_factory=dict)
    """The flags in the engine's own config file, once that has been read."""
    file_problem: str = ""

    @property
    def all_flags(self) -> Flags:
        return _merged(self.engine, self.config_file_flags, self.flags) if self.config_file_flags else self.flags

    @property
    def masked_command(self) -> list[str]:
        return split_argv(self.command)[0]

    @property
    def settings(self) -> Json:
        return self.engine.flags.settings(
            {**self.config_file_flags, **self.engine.requested(self.command), **self.flags}
        )

    @property
    def port(self) -> int:
        return whole(
            self.settings.get("port") or self.env.get(self.engine.program.port_variable),
            self.engine.program.default_port,
        )

    @property
    def label(self) -> str:
        return " ".join(filter(None, [self.node, self.role, f"rank {self.rank}" * (self.ranks > 1)]))

    @property
    def is_direct(self) -> bool:
        """Whether the command is the engine itself. A wrapper may add flags and variables that we cannot see."""
        return bool(self.engine.program.entry.match("\0".join(self.command) + "\0"))

    @property
    def _private_key_flag(self) -> str | None:
        """The flag of a key from a file or a variable, which must not end up on a command line that all can read."""
        if not (self.engine.program.key_variable and self.is_direct) or self.config_file_flags:
            return None
        for name, value in self.flags.items():
            if self.engine.flags.syntax.canonical(name) == "api-key" and is_reference(value) and value != KEEP:
                return name
        return None

    def argv(self, catalog: Catalog | None = None) -> list[Word]:
        syntax = self.engine.flags.syntax
        if syntax.writes_positional and self.command[-1].endswith("api_server"):  # that entry point has no positional
            syntax = replace(syntax, writes_positional=False)
        flags = {name: value for name, value in self.flags.items() if name != self._private_key_flag}
        return [*with_references(self.command), *syntax.words(flags, catalog)]

    def variables(self) -> dict[str, Word]:
        def word(name: str, value: Any) -> Word:
            if is_reference(value):
                return secret_reference(f"env.{name}", value)
            return SecretReference(f"env.{name}", value=str(value)) if is_secret_variable(name, value) else str(value)

        # NVML numbers GPUs by bus, and CUDA by speed unless it is told otherwise.
        chosen = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, self.gpus))}
        env = self.env | (chosen if self.gpus else {})
        if key_flag := self._private_key_flag:
            env[self.engine.program.key_variable] = self.flags[key_flag]
        return {name: word(name, value) for name, value in env.items()}


def with_references(command: list[str]) -> list[Word]:
    """A word that was masked gets the secret that the node has kept for it."""
    words: list[Word] = []
    flag = UNNAMED
    for previous, word in zip(["", *command], command, strict=False):
        variable = ASSIGNMENT.fullmatch(word)
        flag = flag_name(word.partition("=")[0]) if word.startswith("-") and not variable else flag
        if not word.endswith(MASK):
            words.append(word)
        elif not word == previous == MASK:  # one reference stands for all of a flag's values
            words.append(SecretReference(f"env.{variable[2]}" if variable else flag, prefix=word[: -len(MASK)]))
    return words


def _merged(engine: Engine, *tables: Flags) -> Flags:
    """A later table wins, whichever spelling it uses."""
    latest = {engine.flags.syntax.canonical(name): (name, value) for table in tables for name, value in table.items()}
    return dict(latest.values())


def nodes_of(profile: Profile, on: str | None = None) -> list[str]:
    named = [
        node for role in profile.roles.values() for node in role.nodes or profile.nodes or ["local"]
    ] or profile.nodes
    if on and len(set(named)) > 1:
        raise InputError(
            f"The profile spans {', '.join(dict.fromkeys(named))}; --on can move only a profile of one node."
        )
    return [on] if on else list(dict.fromkeys(named or ["local"]))


def members_of(profile: Profile, on: str | None, addresses: dict[str, str]) -> list[Member]:
    """In the order of starting: rank 0 before its followers, and the router last."""
    engine = ENGINES[profile.engine]
    command = profile.command or [profile.python or engine.program.command[0], *engine.program.command[1:]]
    if not profile.command and profile.python and "-m" not in engine.program.command:
        command = [profile.python.rpartition("/")[0] + "/" + engine.program.command[0], *engine.program.command[1:]]
    if profile.roles and set(profile.roles) != {"prefill", "decode", "router"}:
        raise InputError("A deployment with roles needs all three: prefill, decode and router.")
    roles: dict[str, Role] = {
        name: profile.roles[name] for name in ("prefill", "decode", "router") if name in profile.roles
    }
    members: list[Member] = []
    peers: dict[str, list[tuple[str, Json]]] = {}
    for name, role in (roles or {"": Role()}).items():
        nodes, router = [on] if on else role.nodes or profile.nodes or ["local"], name == "router"
        flags = _merged(
            engine,
            {} if router else profile.flags,
            engine.topology.flags_for_role(name, peers) if name else {},
            role.flags,
        )
        own_command = role.command or (engine.topology.router_command(command) if router else command)
        gpus = [] if router else role.gpus or profile.gpus
        first = Member(engine, nodes[0], name, own_command, flags, profile.env | role.env, gpus)
        address = addresses.get(nodes[0], nodes[0])
        peers[name] = [(f"http://{address}:{first.port}", first.settings)]
        if router or len(nodes) == 1:
            members.append(first)
            continue
        for rank, node in enumerate(nodes):
            spread = engine.topology.across_nodes(rank, len(nodes), address, 20000 + (first.port + 500) % 10000)
            members.append(replace(first, node=node, flags=_merged(engine, spread, flags), rank=rank, ranks=len(nodes)))
    places = [(member.node, member.port) for member in members]
    if len(set(places)) < len(places):
        raise InputError("Two servers of this profile have the same node and port.", "Give each role its own port.")
    return members
