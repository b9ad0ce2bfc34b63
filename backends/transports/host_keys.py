"""Host keys, checked as `ssh` checks them. asyncssh alone cannot tell an unknown key from a changed one."""

import contextlib
from pathlib import Path
from typing import Any

import asyncssh

from servedeck.backends.transports.pipe import Prompter
from servedeck.backends.transports.ssh_config import Host
from servedeck.profiles.errors import LoginError

PLAIN_ALGORITHMS = (
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "rsa-sha2-512",
    "rsa-sha2-256",
)


def is_refusal(error: Exception) -> bool:
    """A host that has no key of a known kind fails earlier, in the key exchange."""
    return isinstance(error, asyncssh.HostKeyNotVerifiable) or (
        isinstance(error, asyncssh.KeyExchangeFailed) and "host key algorithm" in str(error)
    )


class HostKeys:
    """What is trusted of one host, over the attempts of one login."""

    def __init__(self, host: Host) -> None:
        self.host = host
        # The port is part of the name, so that an entry for port 22 vouches for no other.
        trusted, self.authorities, self.revoked = _known_hosts(host).match(host.key_name, "", None)[:3]
        self.trusted = list(trusted)
        self.offered: asyncssh.SSHKey | None = None
        self.plain_keys_only = False
        self.certificate_fault = ""

    def options(self) -> dict[str, Any]:
        """asyncssh's options for the next attempt."""
        if self.plain_keys_only:
            # Told of a trusted key, asyncssh asks for no other kind; so `trusts` is left to decide.
            known = {name.decode() for key in self.trusted for name in key.sig_algorithms}
            algorithms = sorted(PLAIN_ALGORITHMS, key=lambda name: name not in known)
            return {"known_hosts": ([], [], self.revoked), "server_host_key_algs": algorithms}
        if not self.host.resolved:
            return {"known_hosts": ()}  # the default files; None would turn checking off
        return {
            "known_hosts": (self.trusted, self.authorities, self.revoked),
            "host_key_alias": self.host.get("hostkeyalias") or None,  # the name that a certificate must have
        }

    def trusts(self, key: asyncssh.SSHKey) -> bool:
        self.offered = key
        return key in self.trusted

    async def refused(self, error: Exception, prompter: Prompter | None) -> None:
        """Returns where another attempt may be made, and raises otherwise."""
        key, self.offered = self.offered, None
        name, reason = self.host.key_name, str(error).partition(" for host ")[0]
        if "revoked" in reason:
            raise LoginError(f"the host key of {name}, or the authority that signed it, is revoked.")
        if key:
            await self._accept_new(key, prompter)
        elif self.plain_keys_only:
            raise LoginError(f"{name} has no host key that can be used: {reason}.", f"Try `ssh {self.host.alias}`.")
        else:
            self.plain_keys_only = True
            if self.authorities and isinstance(error, asyncssh.HostKeyNotVerifiable):
                self.certificate_fault = f"; its certificate was refused: {reason}"

    async def _accept_new(self, key: asyncssh.SSHKey, prompter: Prompter | None) -> None:
        name, policy = self.host.key_name, self.host.get("stricthostkeychecking")
        if self.trusted:
            raise LoginError(
                f"the host key of {name} has CHANGED; someone may be intercepting the connection.",
                f"If the change is expected: ssh-keygen -R '{name}'",
            )
        description = f"{key.get_algorithm()} {key.get_fingerprint()}{self.certificate_fault}"
        accepted = policy in ("accept-new", "false", "no", "off")
        if not accepted and policy == "ask" and prompter:
            accepted = await prompter.trust_host(name, description)
        if not accepted:
            raise LoginError(
                f"the host key of {name} is not known ({description}).",
                f"Check the fingerprint, then log in once with `ssh {self.host.alias}`.",
            )
        self.trusted.append(key)
        _remember(self.host, key)


def _known_hosts(host: Host) -> asyncssh.SSHKnownHosts:
    known = asyncssh.SSHKnownHosts()
    for path in host.paths("userknownhostsfile", "globalknownhostsfile", split=True):
        with contextlib.suppress(OSError):
            for line in Path(path).read_text(errors="replace").splitlines():
                with contextlib.suppress(ValueError):  # one damaged line must not hide the others
                    known.load(line)
    return known


def _remember(host: Host, key: asyncssh.SSHKey) -> None:
    entry = " ".join([host.key_name, *key.export_public_key().decode().split()[:2]])
    for path in map(Path, host.paths("userknownhostsfile", split=True)[:1]):
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            unfinished = path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
            with path.open("a") as file:
                file.write("\n" * unfinished + entry + "\n")
