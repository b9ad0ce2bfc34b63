"""Chooses between asyncssh and the system ssh. Whatever is not known to work alike in both goes to the system ssh."""

import functools
import os
import shutil
from pathlib import Path

import asyncssh

from servedeck.backends.transports.host_keys import known_keys
from servedeck.backends.transports.ssh_config import Host

APPLIED = {
    *("host", "hostname", "port", "user", "connecttimeout", "proxyjump"),
    *("identityfile", "identitiesonly", "identityagent"),
    *("hostkeyalias", "userknownhostsfile", "globalknownhostsfile"),
}
"""The settings that our asyncssh login applies itself."""
IRRELEVANT_PREFIXES = (
    *("canonical", "control"),  # `ssh -G` has applied the first; an open master is looked for separately
    *("stricthostkeychecking", "hashknownhosts", "updatehostkeys", "visualhostkey"),  # they concern new keys
    *("forward", "localforward", "remoteforward", "dynamicforward", "exitonforwardfailure", "xauthlocation"),
    *("requesttty", "remotecommand", "sendenv", "escapechar", "localcommand", "permitlocalcommand"),
    *("serveralive", "tcpkeepalive", "compression", "ipqos", "loglevel", "addkeystoagent"),
)
"""The settings that bear neither on trust in a known host nor on the login."""
MAY_HOLD_TOKENS = ("proxyjump", "identityfile", "identityagent", "userknownhostsfile", "globalknownhostsfile")


def needs_system_ssh(host: Host, defaults: Host) -> bool:
    """`defaults` is a host that was resolved with no config file."""
    for name in {*host.options, *defaults.options}:
        if host.options.get(name) != defaults.options.get(name) and not _may_differ(name):
            return True
    for name in MAY_HOLD_TOKENS:
        if any("%" in value or "$" in value for value in host.options.get(name, [])):
            return True
    keys = known_keys(host)
    if keys.authorities or not keys.trusted:
        return True
    return not all(_is_ordinary_identity(path) for path in host.identity_files)


def _may_differ(name: str) -> bool:
    if name.startswith("gssapi"):
        # Debian and Red Hat turn GSSAPI on for everybody, and it does nothing on a machine without Kerberos.
        return not (os.environ.get("KRB5CCNAME") or shutil.which("klist"))
    return name in APPLIED or name.startswith(IRRELEVANT_PREFIXES)


def _is_ordinary_identity(path: str) -> bool:
    """Whether it is absent, or a private key that needs neither an agent nor a hardware token."""
    public = Path(f"{path}.pub")
    if not os.path.exists(path):
        return not os.path.exists(public)
    try:
        if public.exists() and public.read_bytes().startswith(b"sk-"):
            return False
        return _can_load(path, os.path.getmtime(path))
    except OSError:
        return False


@functools.cache
def _can_load(path: str, modified: float) -> bool:
    """Cached until the file changes, since loading an RSA key is slow and many nodes share one."""
    try:
        pairs = asyncssh.load_keypairs([path], ignore_encrypted=True)
    except ValueError:
        return False
    return not any(pair.get_algorithm().startswith("sk-") for pair in pairs)
