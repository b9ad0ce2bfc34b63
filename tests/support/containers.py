"""A real rootless Podman for one test, with Docker's client and Compose on its socket."""

import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from servedeck.backends.agent.processes import procs
from tests.support import rigs
from tests.support.box import SITE, kill_all
from tests.support.images import Image, base_layer, tar
from tests.support.registry import Registry
from tests.support.waiting import wait_for

RIG = rigs.REPOSITORY / "tests" / "rigs" / "rig-podman.sh"
STAND_IN = Path(__file__).with_name("docker_stand_in") / "client.py"
LLAMA_MODEL = "/models/smollm2.gguf"
SCRIPTED_MODEL = "/models/scripted"
TORCH_PYTHON = "/opt/torch/bin/python"
LISTENING = "0A"
NOT_THE_LOOPBACK = "127.0.0.2"
"""As under Docker, a published port does not reach a server that listens on 127.0.0.1 inside."""


def _output(argv, env, data=None):
    done = subprocess.run(list(map(str, argv)), env=env, input=data or b"", capture_output=True)
    assert done.returncode == 0, f"{argv} exited with {done.returncode}\n{(done.stdout + done.stderr).decode()}"
    return done.stdout.decode()


def _share(sources, folder):
    """Hard links where the file system allows, and copies elsewhere. Never write to them: they are the rig's files."""
    folder.mkdir(parents=True)
    if subprocess.run(["cp", "--archive", "--link", *sources, folder], stderr=subprocess.DEVNULL).returncode:
        subprocess.run(["cp", "--archive", "--remove-destination", *sources, folder], check=True)


def _listens(pid, port):
    """In that process's network, which may be its own."""
    rows = [row.split() for table in ("tcp", "tcp6") for row in procs.read(f"/proc/{pid}/net/{table}").splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == LISTENING for row in rows)


class Containers:
    def __init__(self, box):
        rigs.require(os.geteuid() == 0, "root, to run Podman as another user,")
        for name in ("podman", "runc", "busybox"):
            rigs.program(name)
        self.box, self.real_docker, self._registry = box, rigs.rig("docker/env/bin/docker"), None
        plugins = rigs.rig("docker/config/cli-plugins")
        # Podman's user cannot read the test's own folder, whose path is also too long for a socket.
        self.root = Path(tempfile.mkdtemp(prefix="podman-", dir="/tmp"))
        self.folder, self.socket = self.root / "folder", self.root / "docker.sock"
        self.engine_env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(self.root)}
        for name in ("bin", "folder", "docker", "forwarders"):
            (self.root / name).mkdir()
        self.folder.chmod(0o777)
        (self.root / "docker" / "cli-plugins").symlink_to(plugins)

    def open(self):
        _output(["bash", RIG, "start", self.root], self.engine_env)
        self._install_docker(self.real_docker)
        self.box.env["PATH"] = f"{self.root / 'bin'}:{self.box.env['PATH']}"
        self.box.env["DOCKER_HOST"] = f"unix://{self.socket}"

    def _install_docker(self, *argv):
        variables = f'DOCKER_CONFIG={self.root}/docker DOCKER_HOST="${{DOCKER_HOST:-unix://{self.socket}}}"'
        program = self.root / "bin" / "docker"
        program.write_text(f'#!/bin/sh\nexport {variables}\nexec {shlex.join(map(str, argv))} "$@"\n')
        program.chmod(0o755)

    def with_published_ports(self):
        """From now on `docker` honours --publish and a bridge network, and remembers --gpus and --ipc."""
        self._install_docker(sys.executable, "-ES", STAND_IN, self.root, self.real_docker, NOT_THE_LOOPBACK)
        return self

    def podman(self, *words):
        return _output([self.root / "bin" / "podman", *words], self.box.env)

    def docker(self, *words):
        return _output([self.root / "bin" / "docker", *words], self.box.env)

    def inspect(self, name, client="docker"):
        return json.loads(getattr(self, client)("container", "inspect", name))[0]

    def load(self, image):
        _output([self.root / "bin" / "podman", "load", "--quiet"], self.engine_env, image.archive())
        return image

    @functools.cached_property
    def llama(self):
        """The real llama-server is its entry point. Like the official image, it has no Python."""
        program, model = map(Path, rigs.llama())
        _share([program], self.root / "llama" / "bin")
        _share([*program.parents[1].glob("lib/*.so*")], self.root / "llama" / "lib")
        _share([model], self.root / "models")
        (self.root / "models" / model.name).rename(self.root / "models" / Path(LLAMA_MODEL).name)
        mounts = ["/usr/lib:/usr/lib", f"{self.root}/llama:/opt/llama", f"{self.root}/models:/models"]
        options = ["--network=host", *(f"--volume={mount}:ro" for mount in mounts)]
        settings = {"Env": ["PATH=/opt/llama/bin:/bin"], "Entrypoint": ["/opt/llama/bin/llama-server"]}
        return self.load(Image("localhost/llama:1", options, ["--model", LLAMA_MODEL], settings, [base_layer()]))

    @functools.cached_property
    def scripted(self):
        """It has no entry point, and `python3 -m sglang.launch_server` in it is the scripted server."""
        _share([self.box.root / "model" / "config.json"], self.root / "scripted-model")
        site = tar({f"opt/site/{name}": text.encode() for name, text in SITE.items()})
        options = [
            "--network=host",
            "--volume=/usr:/usr:ro",
            f"--volume={self.root}/scripted-model:{SCRIPTED_MODEL}:ro",
        ]
        command = ["python3", "-m", "sglang.launch_server", "--model-path", SCRIPTED_MODEL]
        settings = {"Env": ["PATH=/bin:/usr/bin", "PYTHONPATH=/opt/site", "PYTHONDONTWRITEBYTECODE=1"]}
        return self.load(Image("localhost/scripted:1", options, command, settings, [base_layer(), site]))

    @functools.cached_property
    def torch_options(self):
        """With these, the scripted image has the rig's packages in TORCH_PYTHON."""
        environment = self.root / "torch"
        _share([Path(rigs.torch_python()).parents[1] / "lib"], environment)
        (environment / "bin").mkdir()
        (environment / "bin" / "python").symlink_to("/usr/bin/python3")
        (environment / "pyvenv.cfg").write_text("home = /usr/bin\n")
        return [f"--volume={environment}:/opt/torch:ro"]

    def by_hand(self, image, *flags, client="docker", name="llm", port=None, options=()):
        """Starts the image's server as an operator would. Returns the container's id once it listens on `port` inside.

        A --network or --publish among the options takes the place of the host's network.
        """
        port = port or self.box.port
        has_network = any(option.startswith(("--network=", "--publish=")) for option in options)
        needed = [option for option in image.options if not (has_network and option == "--network=host")]
        if has_network:
            needed.append("--env=SCRIPTED_ADDRESS=0.0.0.0")
        scope = f"--env=SERVEDECK_SCOPE={self.box.env['SERVEDECK_SCOPE']}"
        words = [f"--name={name}", scope, *needed, *options, image.name, *image.command, "--port", port, *flags]
        container = getattr(self, client)("run", "--detach", *words).strip()
        pid = self.inspect(container)["State"]["Pid"]
        wait_for(lambda: _listens(pid, port) or not os.path.exists(f"/proc/{pid}"), explain=lambda: self.log(container))
        assert _listens(pid, port), self.log(container)
        return container

    def log(self, name):
        """Both of its streams."""
        argv = [self.root / "bin" / "podman", "logs", name]
        return subprocess.run(
            argv, env=self.engine_env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ).stdout

    def registry(self):
        self._registry = self._registry or Registry()
        return self._registry

    def _processes(self):
        """Podman's own, its clients and the forwarders, and all below them."""
        table, root = procs.table(), str(self.root)

        def is_ours(pid):
            variables = procs.environ(pid) or {}
            return any(
                variables.get(name, "").startswith(root) for name in ("HOME", "XDG_RUNTIME_DIR", "DOCKER_CONFIG")
            )

        return [pid for pid in procs.descendants(set(filter(is_ours, table)), table) if table[pid].alive]

    def _end_processes(self):
        kill_all(left := self._processes())
        return not left

    def _remove_folder(self):
        """A clean-up that Podman started a moment ago can still write there."""
        self._end_processes()
        shutil.rmtree(self.root, ignore_errors=True)
        return not self.root.exists()

    def close(self):
        """All mounts are in Podman's own namespace, and go with its last process."""
        if self._registry:
            self._registry.close()
        kill_all(self.box.processes())  # or they would start more clients
        wait_for(self._end_processes, explain=self._processes)
        wait_for(self._remove_folder)
