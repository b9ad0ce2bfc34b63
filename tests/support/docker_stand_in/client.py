"""Stands in front of Docker's client, for what this Podman cannot do: a bridge network, --publish, --gpus and --ipc.

What was asked for is kept in a label, which `inspect` hides. Options must be in their one-word long form. Whatever
address a port is published on, it is only opened on 127.0.0.1.

Arguments: the engine's folder, the real client, the address to connect to inside, and then the client's own.
"""

import contextlib
import fcntl
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import engine
import formats

LABEL = "stand-in.asked"
FORWARDER = Path(__file__).with_name("forwarder.py")
ONLY_FOR_RUN = ("--detach", "-d", "--sig-proxy")


def refuse(message, status=125):
    print(message, file=sys.stderr)
    sys.exit(status)


def values(options, name):
    return [option.partition("=")[2] for option in options if option.startswith(f"{name}=")]


def without(options, *names):
    return [option for option in options if option.partition("=")[0] not in names]


def asked_of(container):
    return json.loads((container["Config"]["Labels"] or {}).get(LABEL, "null"))


def read_request(options):
    try:
        gpus = [formats.device_request(text) for text in values(options, "--gpus")]
    except ValueError as error:
        refuse(f'invalid argument for "--gpus" flag: {error}')
    if any(request["Count"] and request["DeviceIDs"] for request in gpus):
        refuse("docker: Error response from daemon: cannot set both Count and DeviceIDs on device request")
    network = ["bridge", *values(options, "--network")][-1].replace("default", "bridge")
    ports = formats.port_bindings(values(options, "--publish"))
    if ports and network == "host":
        print("WARNING: Published ports are discarded when using host network mode", file=sys.stderr)
    if not all(binding["HostPort"].isdigit() for outer in ports.values() for binding in outer):
        refuse("the stand-in for docker needs one host port in each --publish")
    is_bridged = network not in ("host", "none") and not network.startswith("container:")
    ipc = ["", *values(options, "--ipc")][-1]
    return {"gpus": gpus, "ipc": ipc, "ports": ports if is_bridged else {}, "bridge": is_bridged and network}


def listen(port):
    """The forwarder of a container that has just died may need a moment to let go."""
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            return socket.create_server(("127.0.0.1", port), backlog=1024)
        time.sleep(0.02)
    return refuse(
        "Error response from daemon: failed to set up container networking: driver failed programming external "
        f"connectivity: Bind for 0.0.0.0:{port} failed: port is already allocated"
    )


class Client:
    def __init__(self, root, real, inner_address):
        self.root, self.real, self.inner_address = root, real, inner_address

    def become_real(self, *words):
        os.execv(self.real, [self.real, *words])

    def named(self, words):
        return list(filter(None, (engine.inspect(self.root, word) for word in words if not word.startswith("-"))))

    def pid_file(self, container):
        """It is locked for as long as the forwarder lives."""
        return open(Path(self.root, "forwarders", container["Id"]), "a+")

    def start_forwarder(self, container):
        self.end_forwarder(container)
        ports = (asked_of(container) or {}).get("ports")
        if not ports:
            return
        inner_ports = {int(each["HostPort"]): inner.split("/")[0] for inner, outer in ports.items() for each in outer}
        listeners = {listen(outer).detach(): inner for outer, inner in inner_ports.items()}
        words = [self.root, container["Id"], container["State"]["StartedAt"], str(os.getpid()), self.inner_address]
        with self.pid_file(container) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            forwarder = subprocess.Popen(
                [sys.executable, "-ES", FORWARDER, *words, *(f"{fd}:{port}" for fd, port in listeners.items())],
                env={"HOME": self.root},
                pass_fds=[file.fileno(), *listeners],
                start_new_session=True,
                **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL),
            )
            file.truncate(0)
            file.write(str(forwarder.pid))
        for descriptor in listeners:
            os.close(descriptor)

    def end_forwarder(self, container):
        with self.pid_file(container) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(Path(file.name).read_text()), signal.SIGKILL)
                fcntl.flock(file, fcntl.LOCK_EX)

    def create(self, verb, words):
        options = list(itertools.takewhile(lambda word: word.startswith("-"), words))
        rest, asked = words[len(options) :], read_request(options)
        options = without(options, "--publish", "--gpus", "--ipc")
        if asked["bridge"]:
            options = [*without(options, "--network"), "--network=none"]
        if any(asked.values()):
            options.append(f"--label={LABEL}={json.dumps(asked)}")
        is_attached = not {"--detach", "-d"} & set(options)
        must_remove = is_attached and "--rm" in options
        if verb == "create" or not (asked["ports"] or must_remove):
            self.become_real(verb, *options, *rest)
        for_create = [*without(options, *ONLY_FOR_RUN, *["--rm"] * must_remove), *rest]
        created = subprocess.run([self.real, "create", *for_create], stdout=subprocess.PIPE, text=True)
        if created.returncode:
            sys.exit(125)
        container = created.stdout.strip()
        attach = ["--attach", *{"--interactive", "-i"} & set(options)] if is_attached else []
        if must_remove:
            self.run_and_remove(container, attach)
        else:
            self.start("start", [*attach, container])

    def run_and_remove(self, container, attach):
        """Podman's socket reports the status 0 for a container that it has removed itself."""
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            self.start_forwarder(engine.inspect(self.root, container))
            sys.exit(subprocess.call([self.real, "start", *attach, container]))
        finally:
            subprocess.run([self.real, "rm", "--force", container], capture_output=True)

    def start(self, verb, words):
        for container in self.named(words):
            if not container["State"]["Running"]:
                self.start_forwarder(container)
        self.become_real(verb, *words)

    def stop(self, verb, words):
        before = self.named(words)
        status = subprocess.call([self.real, verb, *words])
        for container in before:
            now = engine.inspect(self.root, container["Id"])
            if not (now and now["State"]["Running"]):
                self.end_forwarder(container)
        sys.exit(status)

    def inspect(self, words):
        if any(word.startswith(("--format", "-f")) for word in words):
            self.become_real(*words)
        done = subprocess.run([self.real, *words], stdout=subprocess.PIPE)
        documents = json.loads(done.stdout or "[]")
        for document in documents:
            if "HostConfig" in document and (asked := asked_of(document)):
                del document["Config"]["Labels"][LABEL]
                formats.add_to_inspect(document, asked)
        print(json.dumps(documents, indent=4))
        sys.exit(done.returncode)

    def main(self, words):
        verb, *rest = (words[1:] if words[:1] == ["container"] else words) or [""]
        actions = {"create": self.create, "run": self.create, "start": self.start, "stop": self.stop, "rm": self.stop}
        if verb == "inspect":
            self.inspect(words)
        elif verb in actions:
            actions[verb](verb, rest)
        else:
            self.become_real(*words)


if __name__ == "__main__":
    Client(*sys.argv[1:4]).main(sys.argv[4:])
