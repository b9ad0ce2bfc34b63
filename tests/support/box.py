"""An operator with a node of their own: private configuration and records, and an agent that sees only its servers."""

import contextlib
import glob
import itertools
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import tomlkit

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import locks
from tests.support import rigs
from tests.support.waiting import wait_for

SERVEDECK = str(Path(sys.executable).with_name("servedeck"))
SITE = {
    "sglang/__init__.py": "",
    "sglang/launch_server.py": "import sys, scripted; scripted.main(sys.argv[1:])",
    "sglang/srt/server_args.py": "from scripted import ServerArgs",
    "sglang_router/launch_router.py": (
        "import sys, scripted\nRouterArgs = scripted.ServerArgs\nif __name__ == '__main__': scripted.main(sys.argv[1:])"
    ),
    "vllm/entrypoints/cli/main.py": "import sys, scripted; scripted.main(sys.argv[2:])",
    "scripted.py": Path(__file__).with_name("scripted.py").read_text(),
}
SCRIPTED = [sys.executable, "-S", "-m", "sglang.launch_server"]
SCRIPTED_VLLM = [sys.executable, "-S", "-m", "vllm.entrypoints.cli.main", "serve"]
# Below the kernel's own range. Of each block the first half is handed out, so `box.port + 150` is free too.
PORT_BLOCKS = range(10000, 19000, 300)
PORTS_HANDED_OUT = 150


def _own_ports():
    """Goes round a block of ports that no other test process has: holding its first port claims it."""
    for first in PORT_BLOCKS:
        with socket.socket() as claim:
            try:
                claim.bind(("127.0.0.1", first))
            except OSError:
                continue
            yield from itertools.cycle(range(first + 1, first + PORTS_HANDED_OUT))
    raise RuntimeError("every block of test ports is taken")


_PORTS = _own_ports()


def free_port():
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def kill_all(pids):
    """The oldest first. One may end by itself as soon as it has lost another."""
    for pid in sorted(pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def is_alive(pid):
    found = procs.process(pid)
    return bool(found and found.alive)


class Output(str):
    """Finds a phrase wherever the lines were wrapped, which depends on the length of the test's folder."""

    def __contains__(self, phrase):
        return " ".join(phrase.split()) in " ".join(self.split())


class Box:
    def __init__(self, root):
        rigs.require_linux()
        self.root, self.port = Path(root), free_port()
        self.config, self.scopes, self.children = {"nodes": {}}, [], []
        self.program = SERVEDECK
        for name, text in {
            **{f"site/{n}": t for n, t in SITE.items()},
            "model/config.json": '{"hidden_size": 576}',
        }.items():
            self.write(name, text)
        self.env = {
            **self.node_env("local"),
            "XDG_CONFIG_HOME": str(self.root / "config"),
            "SERVEDECK_USER": "ops",
            "LANG": "C.UTF-8",
        }

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def node_env(self, name):
        self.scopes.append(str(self.root / name))
        (self.root / name).mkdir(exist_ok=True)
        return {
            "SERVEDECK_SCOPE": self.scopes[-1],
            "HOME": self.scopes[-1],
            "TMPDIR": self.scopes[-1],
            "XDG_STATE_HOME": str(self.root / name / "state"),
            "PYTHONPATH": str(self.root / "site"),
            "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        }

    def gpu_env(self, count=2):
        """Idle stand-in GPUs, which `gpu_state` then changes."""
        self.gpu_state()
        fake = {"GPUS": str(count), "PIDS": "", "STATE": str(self.root / "gpus")}
        return {"LD_LIBRARY_PATH": rigs.nvml_library(), **{f"FAKE_NVML_{name}": text for name, text in fake.items()}}

    def gpu_state(self, *rules):
        self.write("gpus.new", "\n".join(rules) + "\n").replace(self.root / "gpus")

    def small_disk(self, megabytes):
        """Mounts a file system in a namespace of its own. Returns the process that holds that, and the path."""
        folder = self.root / "disk"
        folder.mkdir()
        rigs.require(os.geteuid() == 0, "root, to mount a small file system,")
        script = f"mount -t tmpfs -o size={megabytes}m small {folder} && echo mounted && exec sleep 7200"
        holder = self.spawn([rigs.program("unshare"), "--mount", "sh", "-c", script], stdout=subprocess.PIPE)
        rigs.require(holder.stdout.readline(), "a mount namespace")
        return holder, folder

    def configure(self, **keys):
        self.config.update(keys)
        self.write("config/servedeck/config.toml", tomlkit.dumps(self.config))

    def shorten(self, module, **seconds):
        """Gives later commands other values for a module's time limits. It does not reach the node."""
        limits = f"import servedeck.{module} as module\nvars(module).update({seconds!r})\n"
        self.program = self.write("hasty-servedeck", f"#!{sys.executable}\n{limits}{Path(SERVEDECK).read_text()}")
        self.program.chmod(0o755)

    def add_node(self, name, env=None, **settings):
        """Another node, reached through the command transport."""
        variables = [f"{key}={value}" for key, value in {**self.node_env(name), **(env or {})}.items()]
        self.configure(nodes={**self.config["nodes"], name: {"command": ["env", *variables], **settings}})

    def profile(self, name="llm", flags=None, **keys):
        """A profile of the scripted server, unless `command` names another."""
        own = {} if "command" in keys else {"command": SCRIPTED}
        model = {"model-path": str(self.root / "model")} if own else {}
        document = {"engine": "sglang", **own, **keys, "flags": {**model, "port": self.port, **(flags or {})}}
        return self.write(f"config/servedeck/profiles/{name}.toml", tomlkit.dumps(document))

    def two_node_profile(self, flags=None, env=None):
        """Nodes a and b are both this machine, so a wrapper adds each one's file `extra`, which moves b's port."""
        for name in ("a", "b"):
            self.add_node(name, env, address="127.0.0.1")
        self.write("a/extra", "")
        self.write("b/extra", f"--port {free_port()}")
        wrapper = self.write("serve", f'#!/bin/sh\nexec {" ".join(SCRIPTED)} "$@" $(cat ~/extra)')
        wrapper.chmod(0o755)
        flags = {"model-path": str(self.root / "model"), "tp-size": 2, **(flags or {})}
        return self.profile(flags=flags, command=[str(wrapper)], nodes=["a", "b"])

    def sglang_profile(self, name="llm", flags=None, version="1.0.1", env=None, **keys):
        flags = {"sleep-on-idle": True, "decode-log-interval": 5, **(flags or {})}
        return self.profile(name, flags, command=[rigs.sglang(version)], env={**rigs.SGLANG_ENV, **(env or {})}, **keys)

    def spawn(self, argv, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "cwd": self.root, "start_new_session": True, **options}
        self.children.append(subprocess.Popen(list(map(str, argv)), env={**self.env, **(env or {})}, **options))
        return self.children[-1]

    def by_hand(self, *flags, shell="exec {} > hand.log 2>&1", env=None, port=None):
        """The scripted server as an operator would start it. Returns once it listens."""
        port = port or self.port
        words = [*SCRIPTED, "--model-path", self.root / "model", "--port", port, *flags]
        process = self.spawn(["sh", "-c", shell.format(shlex.join(map(str, words)))], env)
        wait_for(lambda: procs.port_holder(port))
        return process

    def stored_text(self, node="local"):
        """All that the node's records hold, apart from the servers' own logs."""
        files = [path for path in self.record(1, node).parents[1].rglob("*") if path.is_file() and path.name != "log"]
        return "\n".join(path.read_text() for path in files)

    def start(self, *words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return self.spawn([self.program, *words], **{**pipes, **options})

    def run(self, *words, status=0, **options):
        process = self.start(*words, **options)
        out, err = process.communicate()
        assert "hit a bug" not in err, [path.read_text() for path in self.root.rglob("crashes/*")]
        assert process.returncode == status, f"{words} exited with {process.returncode}\n{out[-3000:]}\n{err[-3000:]}"
        return subprocess.CompletedProcess(words, status, Output(out), Output(err))

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def up(self, *edits, name="llm", options=(), status=0):
        return self.json("up", name, "--yes", *(f"--set={edit}" for edit in edits), *options, status=status)

    def servers(self, node="local"):
        return self.json("status", node)["nodes"][0]["servers"]

    def record(self, run, node="local"):
        return self.root / node / "state" / "servedeck" / "machines" / socket.gethostname() / "runs" / str(run)

    def processes(self):
        """All that this box has started and that still runs, at whatever remove."""
        table = procs.table()
        marked = [pid for pid in table if (procs.environ(pid) or {}).get("SERVEDECK_SCOPE") in self.scopes]
        pids = procs.descendants(set(marked) - {os.getpid()}, table)
        return {pid: procs.title(pid) for pid in pids if table[pid].alive}

    def wait_until_empty(self, but=()):
        wait_for(lambda: set(self.processes()) <= set(but), 30, self.processes)

    def close(self):
        kill_all(self.processes())
        for child in self.children:
            with child:  # closes its pipes and waits
                child.kill()
        for path in [path for scope in set(self.scopes) for path in glob.glob(locks.prefix(scope) + "*")]:
            os.unlink(path)
