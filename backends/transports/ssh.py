"""The SSH transport: one connection a node, and one for each jump host that nodes share."""

import asyncio
import contextlib
import os
import socket
import warnings
from typing import Any

with warnings.catch_warnings(action="ignore"):  # its import warns about DSA, over the screen
    import asyncssh

from servedeck.backends.transports.host_keys import HostKeys, is_refusal
from servedeck.backends.transports.pipe import Pipe, Prompter, open_command, shell_command
from servedeck.backends.transports.ssh_config import Host, resolve, run_ssh, ssh_arguments
from servedeck.profiles.errors import LoginError, UnreachableError

CONNECT_S, LOGIN_S = 15, 120
LOGINS_AT_ONCE = 8
"""sshd's default MaxStartups drops connections beyond ten."""
MAX_HOPS = 6


class _Client(asyncssh.SSHClient):
    def __init__(self, keys: HostKeys, prompter: Prompter | None, deadline: asyncio.Timeout, slot: "_Slot") -> None:
        self.keys, self.host, self.prompter, self.deadline, self.slot = keys, keys.host, prompter, deadline, slot
        self.asked_password = self.asked_interactive = False

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        return self.keys.trusts(key)

    async def ask(self, prompt: str, secret: bool = True) -> str | None:
        if self.prompter is None:
            return None
        self.deadline.reschedule(asyncio.get_running_loop().time() + LOGIN_S)  # typing is not connecting
        self.slot.release()
        return await self.prompter.ask(self.host.alias, prompt, secret)

    async def password_auth_requested(self) -> str | None:
        if self.asked_password:
            return None
        self.asked_password = True
        return await self.ask(f"Password for {self.host.get('user')}:")

    def kbdint_auth_requested(self) -> str | None:
        first, self.asked_interactive = not self.asked_interactive, True
        return "" if first and self.prompter else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Any
    ) -> list[str] | None:
        answers = [await self.ask(f"{instructions} {prompt}".strip(), not echo) for prompt, echo in prompts]
        return None if None in answers else [answer or "" for answer in answers]


class _Slot:
    """A place among the logins in progress, given up early by one that waits for a person."""

    def __init__(self, logins: asyncio.Semaphore) -> None:
        self.logins: asyncio.Semaphore | None = logins

    def release(self) -> None:
        if self.logins:
            self.logins.release()
        self.logins = None


class Ssh:
    def __init__(self, config_file: str | None, prompter: Prompter | None) -> None:
        self.config_file = config_file
        self.prompter = prompter
        self._jumps: dict[tuple[str, ...], asyncssh.SSHClientConnection] = {}
        self._jump_locks: dict[tuple[str, ...], asyncio.Lock] = {}
        self._logins: dict[str, asyncio.Semaphore] = {}
        self._passphrases: dict[str, str] = {}

    async def open(self, target: str, python: str) -> Pipe:
        host = await resolve(target, self.config_file)
        arguments = ssh_arguments(target, self.config_file)
        if host.get("controlpath") and (await run_ssh("-O", "check", *arguments))[0] == 0:
            # A login that is already open spares the operator a second prompt.
            return await open_command(
                ["ssh", "-T", "-a", "-oBatchMode=yes", "-oRemoteCommand=none", *arguments], python
            )
        connection = await self._connect(host, await self._tunnel_to(host, 0))
        process: asyncssh.SSHClientProcess[bytes]  # its types cannot tell that encoding=None means bytes
        try:
            process = await connection.create_process(shell_command(python), encoding=None, request_pty=False)
        except asyncssh.Error as error:
            connection.close()
            raise UnreachableError(f"SSH logged in but cannot run a command: {error}.") from None

        def write(data: bytes) -> None:
            with contextlib.suppress(OSError):
                process.stdin.write(data)

        async def close() -> None:
            connection.close()

        return Pipe(_Quiet(process.stdout), _Quiet(process.stderr), write, close)

    def close(self) -> None:
        for connection in self._jumps.values():
            connection.close()

    async def _tunnel_to(self, host: Host, depth: int) -> asyncssh.SSHClientConnection | None:
        tunnel, hops = None, tuple(filter(None, host.get("proxyjump").split(",")))
        if depth > MAX_HOPS:
            raise LoginError("its ProxyJump hosts lead in a circle.", "Exclude the jump host from that Host block.")
        for count, hop in enumerate(hops, 1):
            jump = await resolve(hop, self.config_file)
            tunnel = tunnel or await self._tunnel_to(jump, depth + 1)
            route = hops[:count]
            async with self._jump_locks.setdefault(route, asyncio.Lock()):
                if route not in self._jumps or self._jumps[route].is_closed():
                    self._jumps[route] = await self._connect(jump, tunnel)
            tunnel = self._jumps[route]
        return tunnel

    def _options(self, host: Host, client: _Client) -> dict[str, Any]:
        async def passphrase(path: str) -> str:
            answer = self._passphrases.get(path) or await client.ask(f"Passphrase for {path}:") or ""
            self._passphrases[path] = answer
            return answer

        options: dict[str, Any] = {"keepalive_interval": 5, "keepalive_count_max": 3, "agent_forwarding": False}
        options |= {
            "username": host.get("user") or (),
            "login_timeout": LOGIN_S,
            "compression_algs": ["none", "zlib@openssh.com"],
        }
        options |= {"passphrase": passphrase} if self.prompter else {"ignore_encrypted": True}
        if not host.resolved:
            return {**options, "config": [self.config_file] if self.config_file else ()}
        files = [path for path in host.paths("identityfile") if os.path.isfile(path)]
        agent = host.options.get("identityagent", ["SSH_AUTH_SOCK"])[0]
        socket_path = (
            os.environ.get("SSH_AUTH_SOCK", "") if agent == "SSH_AUTH_SOCK" else "".join(host.paths("identityagent"))
        )
        options |= {"config": None, "client_keys": files or (), "agent_path": socket_path or None}
        options |= {"client_certs": [path for path in host.paths("certificatefile") if os.path.isfile(path)]}
        if host.get("identitiesonly") == "yes":
            options["agent_identities"] = _public_halves(files) or None
        if host.get("proxycommand"):
            options["proxy_command"] = ["sh", "-c", host.expand(host.get("proxycommand"))]
        return options

    async def _connect(self, host: Host, tunnel: asyncssh.SSHClientConnection | None) -> asyncssh.SSHClientConnection:
        keys = HostKeys(host)
        for _ in range(3):  # with what is known, with the host's plain key, and once that has been accepted
            logins = self._logins.setdefault(host.key_name, asyncio.Semaphore(LOGINS_AT_ONCE))
            await logins.acquire()
            deadline = asyncio.timeout(int(host.get("connecttimeout") or CONNECT_S))
            client = _Client(keys, self.prompter, deadline, _Slot(logins))
            try:
                async with deadline:
                    return await asyncssh.connect(
                        host.get("hostname"),
                        host.port if host.get("port") else (),
                        tunnel=tunnel or (),
                        client_factory=lambda client=client: client,
                        **keys.options(),
                        **self._options(host, client),
                    )
            except (OSError, ValueError, asyncssh.Error) as error:
                if is_refusal(error):
                    client.slot.release()
                    await keys.refused(error, self.prompter)
                    continue
                if isinstance(error, ValueError | asyncssh.PermissionDenied):
                    self._passphrases.clear()
                raise _explained(error, host) from None
            finally:
                client.slot.release()
        raise LoginError(f"{host.key_name} offered another host key at each attempt.")


def _public_halves(files: list[str]) -> list[asyncssh.SSHKey]:
    keys = []
    for path in [name for file in files for name in (file, f"{file}.pub")]:
        with contextlib.suppress(OSError, ValueError):
            keys.append(asyncssh.read_public_key(path))
    return keys


def _explained(error: Exception, host: Host) -> UnreachableError:
    place, retry = f"{host.get('hostname')} port {host.port}", f"Try `ssh {host.alias}`."
    if isinstance(error, asyncssh.PermissionDenied) or "authentication failures" in str(error):
        return LoginError(
            f"SSH login as {host.get('user')} was refused by {place}.", f"Load your key with ssh-add. {retry}"
        )
    if isinstance(error, ValueError):
        return LoginError(f"an SSH key or setting cannot be used: {error}.", retry)
    if isinstance(error, socket.gaierror):
        return UnreachableError(f"unknown host {host.get('hostname')}.", "Check the name, or add it to ~/.ssh/config.")
    reason = (
        "no answer"
        if isinstance(error, TimeoutError)
        else os.strerror(error.errno)
        if isinstance(error, OSError) and error.errno
        else str(error)
    )
    return UnreachableError(f"SSH to {place} failed: {reason}.", retry)


class _Quiet:
    """A channel that ends, instead of raising, when its connection is lost."""

    def __init__(self, reader: asyncssh.SSHReader[bytes]) -> None:
        self.reader = reader

    async def read(self, n: int = -1) -> bytes:
        try:
            return await self.reader.read(n)
        except (OSError, asyncssh.Error):
            return b""
