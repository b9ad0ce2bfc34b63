"""What the known_hosts files say of one host. Only the system ssh adds to them."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import asyncssh

from servedeck.backends.transports.ssh_config import Host

ALGORITHMS = (
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "rsa-sha2-512",
    "rsa-sha2-256",
)
"""OpenSSH's default for plain keys. asyncssh's own includes SHA-1."""


@dataclass(frozen=True)
class KnownKeys:
    """The entries of known_hosts that match one host."""

    trusted: Sequence[asyncssh.SSHKey]
    authorities: Sequence[asyncssh.SSHKey]
    revoked: Sequence[asyncssh.SSHKey]

    def algorithms(self) -> list[str]:
        """The trusted keys' algorithms come first, so that a host with several keys offers the known one."""
        known = {name.decode() for key in self.trusted for name in key.sig_algorithms}
        return sorted(ALGORITHMS, key=lambda name: name not in known)


def known_keys(host: Host) -> KnownKeys:
    known = asyncssh.SSHKnownHosts()
    for path in host.known_hosts_files:
        with contextlib.suppress(OSError):
            for line in Path(path).read_text(errors="replace").splitlines():
                with contextlib.suppress(ValueError):  # one damaged line must not hide the others
                    known.load(line)
    # The port is part of the name, so that an entry for port 22 vouches for no other.
    trusted, authorities, revoked, *_ = known.match(host.key_name, "", None)
    return KnownKeys(trusted, authorities, revoked)
