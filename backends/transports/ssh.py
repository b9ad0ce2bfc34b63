"""SSH by asyncssh: one connection a node, and one for each jump host that nodes share.

It takes known hosts with ordinary settings, and hands all others to the system ssh.
"""

import asyncio
import contextlib
import os
import shutil
import socket
from collections.abc import Callable, Sequence
from typing import Any

import asyncssh

from servedeck.backends.transports.host_keys import KnownKeys, known_keys
from servedeck.backends.transports.logins import CONNECT_S, LoginSlots, changed_key_error, revoked_key_error
from servedeck.backends.transports.pipe import Pipe, Prompter, shell_command
from servedeck.backends.transports.ssh_choice import needs_system_ssh
from servedeck.backends.transports.ssh_config import Host, resolve, resolve_route, run_ssh, ssh_arguments
from servedeck.backends.transports.system_ssh import SystemSsh
from servedeck.profiles.errors import LoginError, UnreachableError

LOGIN_S = 120


class _Client(asyncssh.SSHClient):
    """Answers asyncssh's questions during one login."""

    def __init__(
        self, host: Host, prompter: Prompter | None, deadline: asyncio.Timeout, free_slot: Callable[[], None]
    ) -> None:
        self.host = host
        self.keys: KnownKeys = known_keys(host)
        self.prompter = prompter
        self.deadline = deadline
        self.free_slot = free_slot
        self.asked_password = False
        self.asked_interactive = False

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        return key in self.keys.trusted

    async def ask(self, prompt: str, secret: bool = True) -> str | None:
        if self.prompter is None:
            return None
        self.deadline.reschedule(asyncio.get_running_loop().time() + LOGIN_S)  # typing is not connecting
        self.free_slot()
        return await self.prompter.ask(self.host.alias, prompt, secret)

    async def password_auth_requested(self) -> str | None:
        if self.asked_password:
            return None
        self.asked_password = True
        return await self.ask(f"Password for {self.host.user}:")

    def kbdint_auth_requested(self) -> str | None:
        if self.asked_interactive or self.prompter is None:
            return None
        self.asked_interactive = True
        return ""  # the server chooses the method

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        answers = []
        for prompt, echo in prompts:
            answer = await self.ask(f"{instructions} {prompt}".strip(), secret=not echo)
            if answer is None:
                return None
            answers.append(answer)
        return answers


class Ssh:
    """Opens pipes to SSH hosts."""

    def __init__(self, config_file: str | None, prompter: Prompter | None, system_ssh: SystemSsh) -> None:
        self.config_file = config_file
        self.prompter = prompter
        self.system_ssh = system_ssh
        self._defaults: Host | None = None
        self._defaults_lock = asyncio.Lock()
        self._jumps: dict[tuple[str, ...], asyncssh.SSHClientConnection] = {}
        self._jump_locks: dict[tuple[str, ...], asyncio.Lock] = {}
        self._slots = LoginSlots()
        self._passphrases: dict[str, str] = {}

    async def open(self, target: str, python: str) -> Pipe:
        route = await resolve_route(target, self.config_file)
        arguments = ssh_arguments(target, self.config_file)
        if await self._is_for_system_ssh(route, arguments):
            return await self.system_ssh.open_route(route, arguments, python)
        *jumps, host = route
        tunnel = await self._tunnel_through(jumps)
        connection = await self._connect(host, tunnel)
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

        return Pipe(_ChannelReader(process.stdout), _ChannelReader(process.stderr), write, close)

    def close(self) -> None:
        for connection in self._jumps.values():
            connection.close()

    async def _is_for_system_ssh(self, route: list[Host], arguments: list[str]) -> bool:
        if not shutil.which("ssh"):
            return False
        async with self._defaults_lock:
            if self._defaults is None:
                self._defaults = await resolve("localhost", os.devnull)
        if any(needs_system_ssh(host, self._defaults) for host in route):
            return True
        if not route[-1].has_control_path:
            return False
        # A login that is already open spares the operator a second prompt.
        check = await run_ssh("-O", "check", *arguments)
        return check.succeeded

    async def _tunnel_through(self, jumps: list[Host]) -> asyncssh.SSHClientConnection | None:
        tunnel = None
        path: tuple[str, ...] = ()
        for jump in jumps:
            path += (f"{jump.user}@{jump.alias}:{jump.port}",)
            async with self._jump_locks.setdefault(path, asyncio.Lock()):
                if path not in self._jumps or self._jumps[path].is_closed():
                    self._jumps[path] = await self._connect(jump, tunnel)
            tunnel = self._jumps[path]
        return tunnel

    def _login_options(self, host: Host, client: _Client) -> dict[str, Any]:
        """Keyword arguments for asyncssh, which takes `()` for "your default" and None for "none"."""

        async def passphrase(path: str) -> str:
            if not self._passphrases.get(path):
                self._passphrases[path] = await client.ask(f"Passphrase for {path}:") or ""
            return self._passphrases[path]

        key_files = [path for path in host.identity_files if os.path.isfile(path)]
        options: dict[str, Any] = {
            "config": None,
            "username": host.user or (),
            "client_keys": key_files or (),
            "agent_path": host.agent_socket,
            "agent_forwarding": False,
            "login_timeout": LOGIN_S,
            "keepalive_interval": 5,
            "keepalive_count_max": 3,
            "compression_algs": ["none", "zlib@openssh.com"],
        }
        if self.prompter:
            options["passphrase"] = passphrase
        else:
            options["ignore_encrypted"] = True
        if host.identities_only:
            options["agent_identities"] = _public_halves(key_files) or None
        return options

    async def _connect(self, host: Host, tunnel: asyncssh.SSHClientConnection | None) -> asyncssh.SSHClientConnection:
        async with self._slots.take(host.key_name) as free_slot:
            deadline = asyncio.timeout(host.connect_timeout_s or CONNECT_S)
            client = _Client(host, self.prompter, deadline, free_slot)
            try:
                async with deadline:
                    return await asyncssh.connect(
                        host.hostname,
                        host.port,
                        tunnel=tunnel or (),
                        client_factory=lambda: client,
                        # Told of a trusted key, asyncssh asks for no other kind; so the client is left to decide.
                        known_hosts=([], [], client.keys.revoked),
                        server_host_key_algs=client.keys.algorithms(),
                        **self._login_options(host, client),
                    )
            except asyncssh.HostKeyNotVerifiable as error:
                raise _host_key_error(error, host, client.keys) from None
            except (OSError, ValueError, asyncssh.Error) as error:
                if isinstance(error, ValueError | asyncssh.PermissionDenied):
                    self._passphrases.clear()
                raise _connection_error(error, host) from None


def _public_halves(files: list[str]) -> list[asyncssh.SSHKey]:
    keys = []
    for file in files:
        for path in (file, f"{file}.pub"):
            with contextlib.suppress(OSError, ValueError):
                keys.append(asyncssh.read_public_key(path))
    return keys


def _host_key_error(error: Exception, host: Host, keys: KnownKeys) -> LoginError:
    if "is revoked" in str(error):
        return revoked_key_error(host.key_name)
    if keys.trusted:
        return changed_key_error(host.key_name)
    return LoginError(
        f"the host key of {host.key_name} is not known.", "Install OpenSSH's client, which checks and records new keys."
    )


def _connection_error(error: Exception, host: Host) -> UnreachableError:
    address = f"{host.hostname} port {host.port}"
    retry = f"Try `ssh {host.alias}`."
    if isinstance(error, asyncssh.PermissionDenied) or "authentication failures" in str(error):
        return LoginError(f"SSH login as {host.user} was refused by {address}.", f"Load your key with ssh-add. {retry}")
    if isinstance(error, ValueError):
        return LoginError(f"an SSH key or setting cannot be used: {error}.", retry)
    if isinstance(error, asyncssh.KeyExchangeFailed):
        return LoginError(f"SSH to {address} failed: {error}.", retry)
    if isinstance(error, socket.gaierror):
        return UnreachableError(f"unknown host {host.hostname}.", "Check the name, or add it to ~/.ssh/config.")
    reason = str(error)
    if isinstance(error, TimeoutError):
        reason = "no answer"
    elif isinstance(error, OSError) and error.errno:
        reason = os.strerror(error.errno)
    return UnreachableError(f"SSH to {address} failed: {reason}.", retry)


class _ChannelReader:
    """A channel that ends, instead of raising, when its connection is lost."""

    def __init__(self, reader: asyncssh.SSHReader[bytes]) -> None:
        self.reader = reader

    async def read(self, n: int = -1) -> bytes:
        try:
            return await self.reader.read(n)
        except (OSError, asyncssh.Error):
            return b""
