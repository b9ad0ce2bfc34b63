"""Settings that only OpenSSH applies: servedeck logs in exactly where `ssh` does, and asks its questions in dialogs."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.support.box import free_port
from tests.support.sshd import Link, Sshd, key_agent, make_key
from tests.support.waiting import wait_for


@pytest.fixture
def sshd(box):
    return Sshd(box, "box1")


@pytest.fixture
def restricted(box):
    """A setting that refuses no host, and that only the system ssh can apply."""
    return {"RevokedHostKeys": box.write("no_revoked_keys", "")}


def agree(box, sshd, name, connects, env=None):
    """Checks that both clients come to the expected outcome, and returns servedeck's errors."""
    words = ["ssh", "-F", sshd.ssh_config, "-oBatchMode=yes", "-oUpdateHostKeys=no", name, "true"]
    assert (box.spawn(words, env).wait() == 0) == connects
    errors = box.run("status", name, sshd.option, status=0 if connects else 3, env=env).stderr
    assert sshd.logins() == (2 if connects else 0)
    return errors


@pytest.mark.parametrize("form", ["list", "krl"])
def test_a_key_in_revoked_host_keys_is_refused(box, sshd, form):
    revoked = box.write("revoked", sshd.host_key)
    if form == "krl":
        subprocess.run(["ssh-keygen", "-q", "-k", "-f", revoked, box.root / "box1/host_key.pub"], check=True)
    sshd.alias("node", RevokedHostKeys=revoked, LogLevel="QUIET")
    assert "revoked" in agree(box, sshd, "node", False)


def test_a_jump_hosts_revoked_key_is_refused(box, sshd):
    jump = Sshd(box, "jump")
    jump.alias("gate", RevokedHostKeys=box.write("revoked", jump.host_key))
    sshd.alias("node", ProxyJump="gate")
    assert "revoked" in agree(box, sshd, "node", False)
    assert jump.logins() == 0


@pytest.mark.parametrize(
    ("setting", "value", "words"),
    [
        ("HostKeyAlgorithms", "rsa-sha2-512", "no matching host key type"),
        ("Ciphers", "aes128-cbc", "no matching cipher"),
        ("PubkeyAuthentication", "no", "was refused"),
        ("PubkeyAcceptedAlgorithms", "rsa-sha2-512", "was refused"),
        ("RevokedHostKeys", "/nonexistent/revoked", "/nonexistent/revoked"),
        ("KnownHostsCommand", "/bin/false", "KnownHostsCommand"),
    ],
)
def test_a_setting_that_rules_the_host_out(box, sshd, setting, value, words):
    sshd.alias("node", **{setting: value})
    assert words in agree(box, sshd, "node", False)


def test_required_rsa_size(box):
    (box.root / "box1").mkdir()
    make_key(box.root / "box1/host_key", kind="rsa")
    sshd = Sshd(box, "box1")
    sshd.alias("node", RequiredRSASize=4096)
    assert "key length" in agree(box, sshd, "node", False)


def test_a_host_certificate_signed_with_sha1(box):
    key = box.root / "certified"
    make_key(key)
    authority = make_key(box.root / "authority", kind="rsa")
    signing = ["-s", box.root / "authority", "-t", "ssh-rsa", "-I", "test", "-n", "box1", "-h", f"{key}.pub"]
    subprocess.run(["ssh-keygen", "-q", *signing], check=True)
    settings = f"HostKey {key}\nHostCertificate {key}-cert.pub\nCASignatureAlgorithms +ssh-rsa"
    sshd = Sshd(box, "box1", settings=settings, known=False)
    box.write("known_hosts", f"@cert-authority box1 {authority}")
    agree(box, sshd, "box1", False)


def test_a_host_known_through_a_command(box, sshd):
    command = f"/bin/cat {box.root / 'known_hosts'}"
    sshd.alias("node", UserKnownHostsFile="/dev/null", KnownHostsCommand=command)
    agree(box, sshd, "node", True)


@pytest.mark.parametrize("named", ["id.pub", "id"])
def test_a_public_key_chooses_the_agents_key(box, sshd, named):
    sshd.alias("node", IdentityFile=box.root / named)
    with key_agent(box, box.root / "id") as agent:
        (box.root / "id").unlink()
        agree(box, sshd, "node", True, agent)


def test_an_unparsable_key_before_a_good_one(box, sshd):
    broken = box.write("broken", "not a key\n")
    broken.chmod(0o600)
    sshd.alias("node", IdentityFile=broken)
    sshd.alias("node")
    agree(box, sshd, "node", True)


def test_a_token_in_proxy_jump(box, sshd):
    jump = Sshd(box, "jump")
    sshd.alias("node", ProxyJump="%r@jump")
    agree(box, sshd, "node", True)
    assert jump.logins() == 2


def test_the_host_key_alias_as_a_token(box, sshd):
    shutil.copy(box.root / "id", box.root / "key-of-box1")
    shutil.copy(box.root / "known_hosts", box.root / "hosts-of-box1")
    sshd.alias("node", IdentityFile=box.root / "key-of-%k", UserKnownHostsFile=box.root / "hosts-of-%k")
    agree(box, sshd, "node", True)


def test_jump_hosts_that_lead_in_a_circle(box, sshd):
    sshd.alias("one", ProxyJump="two")
    sshd.alias("two", ProxyJump="one")
    assert "form a loop" in box.run("status", "one", sshd.option, status=3).stderr


def test_settings_for_a_shell_do_not_disturb_the_agent(box, sshd, restricted):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        forward = f"127.0.0.1:{taken.getsockname()[1]} 127.0.0.1:{sshd.port}"
        shell = {"RequestTTY": "force", "RemoteCommand": "false", "StdinNull": "yes", "SessionType": "none"}
        sshd.alias("node", LocalForward=forward, ExitOnForwardFailure="yes", **shell, **restricted)
        box.run("status", "node", sshd.option)


@pytest.mark.parametrize("changed", ["box1", "jump"])
def test_a_changed_key_is_refused_even_where_ssh_would_go_on(box, sshd, restricted, changed):
    jump = Sshd(box, "jump")
    keys = {"box1": sshd.host_key, "jump": jump.host_key, changed: make_key(box.root / "earlier")}
    box.write("known_hosts", "".join(f"{name} {key}" for name, key in keys.items()))
    jump.alias("gate", StrictHostKeyChecking="no")
    sshd.alias("node", StrictHostKeyChecking="no", ProxyJump="gate", **restricted)
    errors = box.run("status", "node", sshd.option, status=3).stderr
    assert f"the host key of {changed} has CHANGED" in errors


def test_trouble_is_named(box, sshd, restricted):
    sshd.alias("closed", Port=free_port(), **restricted)
    sshd.alias("node", **restricted)
    box.configure(nodes={"bare": {"ssh": "node", "python": "/opt/none/python3"}})
    errors = box.run("status", "closed", "bare", sshd.option, status=3).stderr
    assert "Connection refused" in errors
    assert "bare: the node has no usable python3" in errors


@pytest.mark.parametrize("route", ["node", "behind", "by-command"])
def test_no_password_is_tried_where_nobody_can_be_asked(box, restricted, route):
    sshd = Sshd(box, "box1", settings="PasswordAuthentication yes\nLogLevel VERBOSE")
    sshd.authorized.write_text("")
    sshd.alias("node", **restricted)
    sshd.alias("behind", ProxyJump="node")
    box.configure(nodes={"by-command": {"command": f"ssh -F {sshd.ssh_config} node"}})
    box.run("status", route, sshd.option, status=3)
    wait_for(lambda: "Connection closed" in sshd.log() or "Connection reset" in sshd.log(), explain=sshd.log)
    assert "Failed password" not in sshd.log()
    box.wait_until_empty(but=[sshd.process.pid])


@pytest.mark.parametrize("route", ["refusing", "by-command"])
def test_a_refused_login_is_not_repeated_while_a_lost_link_is(box, tmux, restricted, route):
    sshd = Sshd(box, "box1", settings="LogLevel VERBOSE")
    make_key(box.root / "stranger")
    sshd.alias("refusing", IdentityFile=box.root / "stranger", **restricted)
    box.configure(nodes={"by-command": {"command": f"ssh -F {sshd.ssh_config} refusing"}})
    with contextlib.closing(Link(sshd.port)) as link:
        sshd.alias("far", Port=link.port, **restricted)
        tmux.open("far", route, sshd.option)
        for logins in (1, 2, 3):  # each takes as long as a retry of the other node would
            wait_for(lambda logins=logins: sshd.logins() == logins, explain=tmux.screen)
            link.cut()
            link.state = "up"
    assert sshd.log().count("Failed publickey") == 1


def test_an_unknown_jump_host_and_a_passphrase_are_asked_for_once_in_dialogs(box, sshd, tmux, restricted):
    jump = Sshd(box, "jump", known=False)
    sshd.authorized.write_text(make_key(box.root / "locked", "open 'sesame' \\n"))
    for name in ("one", "two"):
        sshd.alias(name, IdentityFile=box.root / "locked", ProxyJump="jump", **restricted)
    assert "the host key of jump is not known" in box.run("status", "one", sshd.option, status=3).stderr
    tmux.open("one", "two", sshd.option)
    tmux.confirm(r"(?s)Trust jump\?.*SHA256:")
    tmux.see("(?i)passphrase for")
    tmux.press("C-u")  # a last y of the confirmation may have landed here
    tmux.type("open 'sesame' \\n")
    tmux.see("•{16}")
    tmux.press("Enter")
    wait_for(lambda: (jump.logins(), sshd.logins()) == (2, 2), explain=tmux.screen)


PASSWORD_SERVER = """
import asyncio, asyncssh, os, subprocess, sys

class Server(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def kbdint_auth_supported(self):
        return False

    def validate_password(self, username, password):
        print(repr(password), flush=True)
        return password == "hunter2"

async def run(process):
    agent = subprocess.Popen(process.command, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    await process.redirect(agent.stdin, agent.stdout)
    await process.wait_closed()

async def main():
    options = {"server_factory": Server, "server_host_keys": [sys.argv[2]], "process_factory": run, "encoding": None}
    await asyncssh.listen("127.0.0.1", int(sys.argv[1]), **options)
    print("listening", flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.mark.parametrize(("password", "status"), [("hunter2", 0), ("wrong", 3)])
def test_a_password_is_asked_for_once(box, sshd, tmux, restricted, password, status):
    """asyncssh is the server here, since sshd takes passwords only for real accounts."""
    port = free_port()
    words = [sys.executable, "-Wignore", "-c", PASSWORD_SERVER, port, box.root / "box1/host_key"]
    server = box.spawn(words, stdout=subprocess.PIPE, text=True)
    assert server.stdout.readline() == "listening\n"
    sshd.alias("guarded", Port=port, **restricted)
    tmux.open("status", "guarded", sshd.option)
    tmux.see(r"\(guarded\) .*:")
    tmux.wait_until_echo_is_off()
    tmux.type(password)
    tmux.press("Enter")
    tmux.see(f"exited {status}")
    server.kill()
    assert server.stdout.read().split() == [repr(password)]


def test_without_ssh_a_config_that_cannot_be_applied_is_refused(box, sshd):
    sshd.alias("node", RevokedHostKeys=box.write("revoked", sshd.host_key))
    without_ssh = {"PATH": os.path.dirname(sys.executable)}
    assert "Install OpenSSH" in box.run("status", "node", sshd.option, status=2, env=without_ssh).stderr
    assert sshd.logins() == 0

    box.write("local/.ssh/known_hosts", f"[127.0.0.1]:{sshd.port} {sshd.host_key}")
    shutil.copy(box.root / "id", box.root / "local/.ssh/id_ed25519")
    box.run("status", f"ssh://{getpass.getuser()}@127.0.0.1:{sshd.port}", env=without_ssh)
