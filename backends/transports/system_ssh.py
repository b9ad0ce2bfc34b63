"""The transport over OpenSSH's own `ssh`. It has no terminal: its questions go to the prompter."""

import asyncio
import re
import shlex
from collections.abc import Callable

from servedeck.backends.transports.askpass import Askpass, open_askpass
from servedeck.backends.transports.logins import CONNECT_S, LoginSlots, changed_key_error, revoked_key_error
from servedeck.backends.transports.pipe import (
    ErrorTail,
    Pipe,
    Prompter,
    close_process,
    kill_group,
    shell_command,
    start_process,
)
from servedeck.backends.transports.ssh_config import Host
from servedeck.profiles.errors import LoginError, UnreachableError

LOGIN_S = 60
"""The time limit for each step of a login. The time that a person takes to answer does not count."""
EXIT_S = 1
"""ssh stays for long on a dead link, and the agent ends its work without it."""
LOGGED_IN = "servedeck-logged-in"
SSH_FAILED = 255
OPTIONS = [
    *("-T", "-a", "-x", "-oClearAllForwardings=yes", "-oRemoteCommand=none", "-oPermitLocalCommand=no"),
    "-oControlMaster=no",  # it uses an open master, but the user's own sessions must not come to depend on ours
    "-oLogLevel=INFO",  # a refusal is told from a lost link by its message
]
NEWER_OPTIONS = {"sessiontype": "default", "stdinnull": "no", "forkafterauthentication": "no"}
"""OpenSSH before 8.7 rejects these."""

_NEW_HOST = re.compile(r"The authenticity of host '(\S+?)[ '].*?\n(\S+) key fingerprint is:? (\S+?)\.?\n", re.DOTALL)
_REVOKED_KEY = re.compile(r"REVOKED HOST KEY|revoked by file")
_DENIED = re.compile(r"Permission denied \(|Too many authentication failures")
_NETWORK = re.compile(
    r"Connection (refused|reset|closed)|closed by remote host|timed out|No route to host|unreachable|Host is down"
    r"|Could not resolve|Broken pipe|open failed|kex_exchange_identification|mux_client|not responding"
)
_UNTRUSTED = re.compile(r"verification failed|Unable to negotiate|Bad server host key|revoked keys|KnownHostsCommand")
_AFTERMATH = re.compile(r"UNKNOWN port|kex_exchange_identification|stdio forwarding failed|Permanently added")
"""Lines that say nothing of the cause, most of them printed after a jump host has failed."""


class SystemSsh:
    """Opens pipes through `ssh`, and asks the operator each question only once for all of them."""

    def __init__(self, prompter: Prompter | None) -> None:
        self.prompter = prompter
        self._slots = LoginSlots()
        self._asking = asyncio.Lock()
        self._passphrases: dict[str, str] = {}
        self._accepted_keys: set[tuple[str, str]] = set()

    async def open_route(self, route: list[Host], arguments: list[str], python: str) -> Pipe:
        """`route` is the host after its jump hosts; `arguments` name it to ssh."""
        host = route[-1]
        options = [f"-o{name}={value}" for name, value in NEWER_OPTIONS.items() if name in host.options]
        if host.accepts_changed_keys:
            options.append("-oStrictHostKeyChecking=accept-new")  # `no` would let a changed key pass
        # Behind a proxy, ConnectTimeout would include the time that a person takes to log in to the proxy.
        if host.connect_timeout_s is None and not host.has_proxy:
            options.append(f"-oConnectTimeout={CONNECT_S}")
        command = ["ssh", *options, *arguments]
        return await self._open(command, python, host.alias, first_hop=route[0].key_name, by_hand=f"ssh {host.alias}")

    async def open_command(self, command: list[str], name: str, python: str) -> Pipe:
        """`command` is a node's own, and begins with ssh."""
        return await self._open(command, python, name, first_hop=name, by_hand=shlex.join(command))

    async def _open(self, command: list[str], python: str, name: str, first_hop: str, by_hand: str) -> Pipe:
        """Returns once `command` has logged in and started Python."""
        program, *arguments = command
        prompts = f"-oNumberOfPasswordPrompts={1 if self.prompter else 0}"
        argv = [program, *OPTIONS, prompts, *arguments, shell_command(python, announce=LOGGED_IN)]
        async with self._slots.take(first_hop) as free_slot, open_askpass() as askpass:
            process = await start_process(argv, askpass.environment())
            errors = ErrorTail(process)
            try:
                await _Login(self, name, by_hand, process, errors, free_slot).run(askpass)
            except BaseException as error:
                kill_group(process)
                if isinstance(error, LoginError):
                    self._passphrases.clear()
                await close_process(process, EXIT_S)
                raise
        assert process.stdin and process.stdout
        return Pipe(process.stdout, errors, process.stdin.write, lambda: close_process(process, EXIT_S))

    async def accepts_key(self, host: str, description: str) -> bool:
        async with self._asking:
            if (host, description) in self._accepted_keys:  # a jump host that several nodes share
                return True
            if self.prompter and await self.prompter.trust_host(host, description):
                self._accepted_keys.add((host, description))
                return True
        return False

    async def passphrase(self, name: str, question: str) -> str:
        """Asks once for each key. An empty passphrase makes ssh go on to its next key."""
        async with self._asking:
            if self.prompter and question not in self._passphrases:
                self._passphrases[question] = await self.prompter.ask(name, question, secret=True) or ""
            return self._passphrases.get(question, "")


class _Login:
    """One ssh process, from its start until Python runs on the node."""

    def __init__(
        self,
        ssh: SystemSsh,
        name: str,
        by_hand: str,
        process: asyncio.subprocess.Process,
        errors: ErrorTail,
        free_slot: Callable[[], None],
    ) -> None:
        self.ssh = ssh
        self.name = name
        self.process = process
        self.errors = errors
        self.free_slot = free_slot
        self.by_hand = by_hand
        """The command with which the operator would log in."""
        self.advice = f"Try `{by_hand}`."

    async def run(self, askpass: Askpass) -> None:
        tasks = [asyncio.create_task(work) for work in (self._wait_for_python(), self._answer_questions(askpass))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _wait_for_python(self) -> None:
        assert self.process.stdout
        output = b""
        while LOGGED_IN.encode() not in output:
            data = await self.process.stdout.read(65536)
            if not data:
                await self._check_exit()
                return
            output = output[-len(LOGGED_IN) :] + data
        # A jump host's ssh only warns, under its own StrictHostKeyChecking.
        self._check_host_keys(await self.errors.text())

    async def _check_exit(self) -> None:
        """Raises where ssh itself failed. Why the node's Python did not start is for the agent's client to say."""
        await close_process(self.process, EXIT_S)
        await self.errors.wait_for_end()
        stderr = await self.errors.text()
        self._check_host_keys(stderr)
        if self.process.returncode == SSH_FAILED:
            raise self._failure(stderr)

    def _check_host_keys(self, stderr: str) -> None:
        if _REVOKED_KEY.search(stderr):
            raise revoked_key_error(f"{self.name} or of its jump host" if "UNKNOWN port" in stderr else self.name)
        if "REMOTE HOST IDENTIFICATION HAS CHANGED" in stderr:
            named = re.search(r"""(?:-R ["']|Host key for )([^\s"']+)""", stderr)
            raise changed_key_error(named[1] if named else self.name)

    def _failure(self, stderr: str) -> UnreachableError:
        """Only a failure that is known to be the network's is tried again: a repeated login can lock an account."""
        lines = [line.strip().rstrip(".") for line in stderr.splitlines() if line.strip()]
        causes = [line for line in lines if not _AFTERMATH.search(line)] or lines
        reason = "; ".join(causes[-3:])[-400:] or "ssh gave no reason"
        if _DENIED.search(stderr):
            return LoginError(f"SSH login was refused: {reason}.", f"Load your key with ssh-add. {self.advice}")
        if _NETWORK.search(stderr) and not _UNTRUSTED.search(stderr):
            return UnreachableError(f"SSH failed: {reason}.", self.advice)
        return LoginError(f"SSH failed: {reason}.", self.advice)

    async def _answer_questions(self, askpass: Askpass) -> None:
        """Ends only by raising."""
        while True:
            try:
                async with asyncio.timeout(LOGIN_S):
                    question = await askpass.question()
            except TimeoutError:
                raise UnreachableError(f"SSH did not finish logging in within {LOGIN_S} s.", self.advice) from None
            if self.ssh.prompter:
                self.free_slot()
            askpass.answer(await self._answer(question))

    async def _answer(self, question: str) -> str:
        if new_host := _NEW_HOST.match(question):
            host, key_type, fingerprint = new_host.groups()
            await self._confirm_key(host, f"{key_type} {fingerprint}")
            return "yes"
        if question.startswith("Enter passphrase for key"):
            return await self.ssh.passphrase(self.name, question)
        if self.ssh.prompter is None:
            raise LoginError(
                f"SSH login needs an answer, and there is no terminal to ask on: {question[:200]}",
                f"Run servedeck in a terminal, or load your key with ssh-add. {self.advice}",
            )
        answer = await self.ssh.prompter.ask(self.name, question, secret="(yes/no" not in question)
        if answer is None:
            raise LoginError("SSH login was cancelled.")
        return answer

    async def _confirm_key(self, host: str, description: str) -> None:
        if fault := re.search(r"Certificate invalid: (.*\S)", await self.errors.text()):
            description += f"; its certificate was refused: {fault[1]}"
        if not await self.ssh.accepts_key(host, description):
            raise LoginError(
                f"the host key of {host} is not known ({description}).",
                f"Check the fingerprint, then log in once with `{self.by_hand}`.",
            )
