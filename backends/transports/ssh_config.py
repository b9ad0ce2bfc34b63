"""A host's SSH settings as OpenSSH itself resolves them. asyncssh's own parser rejects valid files."""

import asyncio
import contextlib
import getpass
import os
import re
import shutil
from dataclasses import dataclass
from urllib.parse import urlsplit

from servedeck.backends.transports.pipe import kill_group
from servedeck.profiles.errors import InputError, LoginError, UnreachableError

Options = dict[str, list[str]]
MAX_HOPS = 6
RESOLVE_S = 60
"""`Match exec` can run anything."""
_HOST_NAME = re.compile(r"\w[\w.:+%-]*|::[\w:]*")


@dataclass(frozen=True)
class Host:
    """One host with its settings, under the names that `ssh -G` prints."""

    alias: str
    options: Options

    def _value(self, name: str) -> str:
        value = self.options.get(name, [""])[0]
        return "" if value == "none" else value

    def _values(self, name: str) -> list[str]:
        return [value for value in self.options.get(name, []) if value != "none"]

    @property
    def hostname(self) -> str:
        return self._value("hostname")

    @property
    def user(self) -> str:
        return self._value("user")

    @property
    def port(self) -> int:
        return int(self._value("port") or 22)

    @property
    def connect_timeout_s(self) -> int | None:
        seconds = self._value("connecttimeout")
        return int(seconds) if seconds else None

    @property
    def has_proxy(self) -> bool:
        return bool(self._value("proxyjump") or self._value("proxycommand"))

    @property
    def has_control_path(self) -> bool:
        return bool(self._value("controlpath"))

    @property
    def accepts_changed_keys(self) -> bool:
        return self._value("stricthostkeychecking") in ("false", "no")

    @property
    def identities_only(self) -> bool:
        return self._value("identitiesonly") == "yes"

    @property
    def identity_files(self) -> list[str]:
        return [os.path.expanduser(path) for path in self._values("identityfile")]

    @property
    def agent_socket(self) -> str | None:
        if "identityagent" not in self.options or self._value("identityagent") == "SSH_AUTH_SOCK":
            return os.environ.get("SSH_AUTH_SOCK") or None
        return os.path.expanduser(self._value("identityagent")) or None

    @property
    def known_hosts_files(self) -> list[str]:
        paths = []
        for value in self._values("userknownhostsfile") + self._values("globalknownhostsfile"):
            # `ssh -G` joins a list with spaces, and does not quote a path that has one.
            paths += re.split(r" +(?=[/~%$]|\.+/)", value)
        return [os.path.expanduser(path) for path in paths]

    @property
    def key_name(self) -> str:
        """The name that known_hosts has it under."""
        if alias := self._value("hostkeyalias"):
            return alias
        return self.hostname if self.port == 22 else f"[{self.hostname}]:{self.port}"

    def jump_targets(self) -> list[str]:
        tokens = {"%h": self.hostname, "%p": str(self.port), "%r": self.user, "%n": self.alias}
        jumps = re.sub("%.", lambda token: tokens.get(token[0], token[0]), self._value("proxyjump"))
        return jumps.split(",") if jumps else []


@dataclass(frozen=True)
class Target:
    """A node's SSH name as it was typed, in its parts."""

    user: str
    host: str
    port: int | None


@dataclass(frozen=True)
class SshOutput:
    """What a finished ssh has left."""

    succeeded: bool
    output: str
    errors: str


def split_target(target: str) -> Target:
    """Takes `alias`, `user@host` or `ssh://user@host:port`, and nothing that ssh would read as an option."""
    with contextlib.suppress(ValueError):
        url = urlsplit(target if "://" in target else f"ssh://{target}")
        host_and_port = url.netloc.rpartition("@")[2]
        host = re.sub(r":\d*$", "", host_and_port).strip("[]")  # url.hostname is in lower case, and an alias may not be
        if _HOST_NAME.fullmatch(host) and not url.netloc.startswith("-") and url.path in ("", "/"):
            return Target(url.username or "", host, url.port)
    raise InputError(f"{target!r} is not a node.", "Give an SSH alias, user@host, ssh://user@host:port or an http URL.")


def ssh_arguments(target: str, config_file: str | None) -> list[str]:
    parts = split_target(target)
    arguments = []
    if config_file:
        arguments += ["-F", config_file]
    if parts.user:
        arguments += ["-l", parts.user]
    if parts.port:
        arguments += ["-p", str(parts.port)]
    return [*arguments, parts.host]


async def run_ssh(*arguments: str) -> SshOutput:
    """Runs an ssh that makes no connection. Its own session keeps it away from the terminal."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        "ssh", *arguments, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
    )
    try:
        async with asyncio.timeout(RESOLVE_S):
            output, errors = await process.communicate()
    except TimeoutError:
        raise UnreachableError(f"`ssh {' '.join(arguments)}` did not finish in {RESOLVE_S} s.") from None
    finally:
        if process.returncode is None:
            kill_group(process)
            await process.wait()
    return SshOutput(process.returncode == 0, output.decode(errors="replace"), errors.decode(errors="replace"))


async def resolve(target: str, config_file: str | None) -> Host:
    if not shutil.which("ssh"):
        return _host_without_ssh(target, config_file)
    ssh = await run_ssh("-G", "-T", *ssh_arguments(target, config_file))
    if not ssh.succeeded:
        raise InputError(
            f"the SSH config cannot be read: {' '.join(ssh.errors.split())[:300]}", "Try `ssh -G` with this host."
        )
    options: Options = {}
    for line in ssh.output.splitlines():
        key, _, value = line.partition(" ")
        options.setdefault(key, []).append(value)
    return Host(split_target(target).host, options)


def _host_without_ssh(target: str, config_file: str | None) -> Host:
    """OpenSSH's defaults. A config file may restrict trust, so it is never passed over."""
    config_file = config_file or os.path.expanduser("~/.ssh/config")
    if os.path.exists(config_file):
        raise InputError(f"{config_file} cannot be applied without the `ssh` program.", "Install OpenSSH's client.")
    parts = split_target(target)
    options = {
        "hostname": [parts.host],
        "user": [parts.user or getpass.getuser()],
        "port": [str(parts.port or 22)],
        "identityfile": ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"],
        "userknownhostsfile": ["~/.ssh/known_hosts"],
        "globalknownhostsfile": ["/etc/ssh/ssh_known_hosts"],
    }
    return Host(parts.host, options)


async def resolve_route(target: str, config_file: str | None, depth: int = 0) -> list[Host]:
    """The jump hosts in the order in which they are passed, then the target."""
    if depth > MAX_HOPS:
        raise LoginError("its ProxyJump hosts form a loop.", "Exclude the jump host from that Host block.")
    host = await resolve(target, config_file)
    jumps = host.jump_targets()
    if not jumps:
        return [host]
    # As in ssh, only the first jump host's own ProxyJump counts.
    route = await resolve_route(jumps[0], config_file, depth + 1)
    for jump in jumps[1:]:
        route.append(await resolve(jump, config_file))
    return [*route, host]
