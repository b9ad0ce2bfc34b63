"""A host's SSH settings as OpenSSH itself resolves them. asyncssh's own parser rejects valid files."""

import asyncio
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


@dataclass(frozen=True)
class Host:
    """One host with its settings, under the names that `ssh -G` prints."""

    alias: str
    options: Options

    def get(self, name: str) -> str:
        value = self.options.get(name, [""])[0]
        return "" if value == "none" else value

    @property
    def port(self) -> int:
        return int(self.get("port") or 22)

    @property
    def key_name(self) -> str:
        """The name that known_hosts has it under."""
        name = self.get("hostname")
        return self.get("hostkeyalias") or (name if self.port == 22 else f"[{name}]:{self.port}")

    def paths(self, *names: str, split: bool = False) -> list[str]:
        values = [value for name in names for value in self.options.get(name, []) if value != "none"]
        # `ssh -G` joins a list with spaces, and does not quote a path that has one.
        words = [word for value in values for word in re.split(r" +(?=[/~%$]|\.+/)", value)] if split else values
        return [os.path.expanduser(word) for word in words]

    def jump_targets(self) -> list[str]:
        tokens = {"%h": self.get("hostname"), "%p": str(self.port), "%r": self.get("user"), "%n": self.alias}
        jumps = re.sub("%.", lambda token: tokens.get(token[0], token[0]), self.get("proxyjump"))
        return jumps.split(",") if jumps else []


def split_target(target: str) -> tuple[str, str, int | None]:
    """`alias`, `user@host` or `ssh://user@host:port` as user, host and port."""
    try:
        parts = urlsplit(target if "://" in target else f"ssh://{target}")
        host = re.sub(r":\d*$", "", parts.netloc.rpartition("@")[2]).strip("[]")
        if (
            re.fullmatch(r"\w[\w.:+%-]*|::[\w:]*", host)
            and not parts.netloc.startswith("-")
            and parts.path in ("", "/")
        ):
            return parts.username or "", host, parts.port
    except ValueError:
        pass
    raise InputError(f"{target!r} is not a node.", "Give an SSH alias, user@host, ssh://user@host:port or an http URL.")


def ssh_arguments(target: str, config_file: str | None) -> list[str]:
    user, host, port = split_target(target)
    return [
        *(["-F", config_file] if config_file else []),
        *(["-l", user] if user else []),
        *(["-p", str(port)] if port else []),
        host,
    ]


async def run_ssh(*arguments: str) -> tuple[int | None, str, str]:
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
    return process.returncode, output.decode(errors="replace"), errors.decode(errors="replace")


async def resolve(target: str, config_file: str | None) -> Host:
    if not shutil.which("ssh"):
        return _host_without_ssh(target, config_file)
    status, output, errors = await run_ssh("-G", "-T", *ssh_arguments(target, config_file))
    if status != 0:
        raise InputError(
            f"the SSH config cannot be read: {' '.join(errors.split())[:300]}", "Try `ssh -G` with this host."
        )
    options: Options = {}
    for line in output.splitlines():
        key, _, value = line.partition(" ")
        options.setdefault(key, []).append(value)
    return Host(split_target(target)[1], options)


def _host_without_ssh(target: str, config_file: str | None) -> Host:
    """OpenSSH's defaults. A config file may restrict trust, so it is never passed over."""
    config_file = config_file or os.path.expanduser("~/.ssh/config")
    if os.path.exists(config_file):
        raise InputError(f"{config_file} cannot be applied without the `ssh` program.", "Install OpenSSH's client.")
    user, name, port = split_target(target)
    options = {
        "hostname": [name],
        "user": [user or getpass.getuser()],
        "port": [str(port or 22)],
        "identityfile": ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"],
        "userknownhostsfile": ["~/.ssh/known_hosts"],
        "globalknownhostsfile": ["/etc/ssh/ssh_known_hosts"],
    }
    return Host(name, options)


async def resolve_route(target: str, config_file: str | None, depth: int = 0) -> list[Host]:
    """The jump hosts in the order in which they are passed, then the target."""
    if depth > MAX_HOPS:
        raise LoginError("its ProxyJump hosts lead in a circle.", "Exclude the jump host from that Host block.")
    host = await resolve(target, config_file)
    jumps = host.jump_targets()
    if not jumps:
        return [host]
    # As in ssh, only the first jump host's own ProxyJump counts.
    route = await resolve_route(jumps[0], config_file, depth + 1)
    for jump in jumps[1:]:
        route.append(await resolve(jump, config_file))
    return [*route, host]
