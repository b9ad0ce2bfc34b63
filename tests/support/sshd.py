"""A real OpenSSH server on loopback, and a link to it that can be cut."""

import contextlib
import getpass
import os
import re
import socket
import subprocess
import threading

from servedeck.backends.agent.processes import procs
from tests.support import rigs
from tests.support.box import free_port
from tests.support.waiting import wait_for


def make_key(path, passphrase="", kind="ed25519"):
    if not path.exists():
        subprocess.run([rigs.program("ssh-keygen"), "-q", "-t", kind, "-N", passphrase, "-f", path], check=True)
    return path.with_suffix(".pub").read_text()


@contextlib.contextmanager
def key_agent(box, key):
    """An ssh-agent that holds one key. Yields the variable that names it."""
    agent = {"SSH_AUTH_SOCK": f"/tmp/servedeck-test-agent-{box.port}"}
    box.spawn([rigs.program("ssh-agent"), "-D", "-a", agent["SSH_AUTH_SOCK"]], stdout=subprocess.DEVNULL)
    wait_for(lambda: box.spawn(["ssh-add", "-q", key], agent, stderr=subprocess.DEVNULL).wait() == 0)
    try:
        yield agent
    finally:
        os.unlink(agent["SSH_AUTH_SOCK"])


class Sshd:
    """A node of a box. The box's `ssh_config` has it under its name, with its host key known."""

    def __init__(self, box, name, env=None, settings="", known=True):
        self.box, self.name, self.port = box, name, free_port()
        rigs.require(os.geteuid() or os.path.isdir("/run/sshd"), "sshd's folder /run/sshd")
        variables = " ".join(f'"{key}={value}"' for key, value in {**box.node_env(name), **(env or {})}.items())
        self.host_key = make_key(box.root / name / "host_key")
        self.authorized = box.write(f"{name}/authorized_keys", make_key(box.root / "id"))
        self.config = box.write(
            f"{name}/sshd_config",
            f"{settings}\nListenAddress 127.0.0.1:{self.port}\nHostKey {box.root / name / 'host_key'}\n"
            f"AuthorizedKeysFile {self.authorized}\nStrictModes no\nUsePAM no\nPidFile none\n"
            f"PasswordAuthentication no\nKbdInteractiveAuthentication no\nSetEnv {variables}\n",
        )
        with (box.root / name / "sshd.log").open("a") as log:
            self.process = box.spawn([rigs.program("sshd"), "-D", "-e", "-f", self.config], stderr=log)
        wait_for(lambda: procs.port_holder(self.port), explain=(box.root / name / "sshd.log").read_text)
        with (box.root / "known_hosts").open("a") as file:
            file.write(f"{name} {self.host_key}" * known)
        self.ssh_config = box.root / "ssh_config"
        self.alias(name)

    def alias(self, name, **settings):
        settings = {
            "HostName": "127.0.0.1",
            "Port": self.port,
            "User": getpass.getuser(),
            "HostKeyAlias": self.name,
            "IdentityFile": self.box.root / "id",
            "IdentitiesOnly": "yes",
            "UserKnownHostsFile": self.box.root / "known_hosts",
            **settings,
        }
        with self.ssh_config.open("a") as file:
            file.write(f"Host {name}\n" + "".join(f"  {key} {value}\n" for key, value in settings.items() if value))

    @property
    def option(self):
        return f"--ssh-config={self.ssh_config}"

    def log(self):
        return (self.box.root / self.name / "sshd.log").read_text()

    def logins(self):
        return len(re.findall(r"Accepted \S+ for ", self.log()))


class Link:
    """A TCP relay. `down` ends its connections and refuses new ones; `silent` swallows what is sent."""

    def __init__(self, target):
        self.target, self.port, self.state, self.sockets = target, free_port(), "up", []
        self.listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self.listener.accept()[0]
                if self.state == "down":
                    client.close()
                    continue
                server = socket.create_connection(("127.0.0.1", self.target))
                self.sockets += [client, server]
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if self.state == "up":
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        self.state = "down"
        while self.sockets:
            with contextlib.suppress(OSError), self.sockets.pop() as one:
                one.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.sockets.append(self.listener)
        self.cut()
