"""The nodes that the guides speak of: real sshd on loopback, the stand-in GPU driver, and the demo's SGLang."""

import contextlib
import json
import math
import os
import re
import site
import sysconfig
import threading
import time
import venv
from dataclasses import asdict

import tomlkit

from servedeck.backends.agent.processes import procs
from servedeck.backends.demo.simulated_nvml import HARDWARE_FILE, SimulatedNode
from tests.support import model_files, rigs
from tests.support.box import free_port, is_alive
from tests.support.sshd import Sshd
from tests.support.waiting import wait_for

GPU_COUNT = 8
GPU_MIB = 81559
LAUNCH_PACE = 0.01
WRITTEN_PORTS = (30000, 30001, 30002)
MODELS = {
    "chat-32b": model_files.dense(64, 5120, 25600, 64, 8, 151936, 40960, head_dim=128),
    "coder-8b": model_files.LLAMA_8B,
    "big-70b": model_files.LLAMA_70B,
}
LAUNCH_SERVER = """import os, sys
from servedeck.backends.demo.server import sglang
if "FOLLOWER_PORT" in os.environ:
    sys.argv += ["--port", os.environ["FOLLOWER_PORT"]]
sglang(is_upgraded={is_upgraded})
"""


def morning_time_zone():
    """One in which it is now between 09:00 and 10:00, so that 03:00 was last night."""
    hours_west = (time.gmtime().tm_hour - 9 + 12) % 24 - 12
    return f"LOCAL{hours_west:+d}"


def write_model(folder, config):
    tensors = model_files.tensors_of(config)
    weights_gib = sum(2 * math.prod(shape) for _, shape in tensors.values()) / model_files.GIB
    costs = {"weights_gib": weights_gib, "step_ms": 40, "workspace_gib": 3.4}
    model_files.write_model(folder, {**config, "architectures": ["LlamaForCausalLM"], "simulated": costs}, tensors)


class GpuNode:
    """An SSH host whose stand-in GPUs show the memory that its simulated servers claim."""

    def __init__(self, box, name, env):
        self.box = box
        self.name = name
        self.home = box.root / name
        self.env = {
            **box.node_env(name),
            "PYTHONPATH": "",
            "LD_LIBRARY_PATH": rigs.nvml_library(),
            "FAKE_NVML_GPUS": str(GPU_COUNT),
            "FAKE_NVML_MIB": str(GPU_MIB),
            "FAKE_NVML_PIDS": "",
            "FAKE_NVML_STATE": str(self.home / "driver-state"),
            "SERVEDECK_DEMO_OWNER": str(os.getpid()),
            "SERVEDECK_DEMO_PACE": str(LAUNCH_PACE),
            **env,
        }
        self._driver_state = None
        self.update_gpus()
        self.set_users(0)
        self.sshd = Sshd(box, name, self.env)

    def set_users(self, count):
        """About so many requests are always running on each server that is started from now on."""
        self.hardware = SimulatedNode("stand-in", GPU_MIB, GPU_COUNT, memory_mhz=2619, users=count)
        (self.home / HARDWARE_FILE).write_text(json.dumps(asdict(self.hardware)))

    def install_sglang(self, folder, version, is_upgraded=False):
        """Into a virtual environment in the node's home. Returns its Python."""
        environment = self.home / folder
        venv.create(environment, symlinks=True)
        packages = sysconfig.get_path("purelib", "venv", {"base": str(environment)})
        files = {
            "servedeck.pth": f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n",
            "sglang/__init__.py": "",
            "sglang/launch_server.py": LAUNCH_SERVER.format(is_upgraded=is_upgraded),
            "sglang/srt/server_args.py": "from servedeck.backends.demo.sglang_launch import ServerArgs\n",
            f"sglang-{version}.dist-info/RECORD": "",
        }
        for name, text in files.items():
            self.box.write(f"{packages}/{name}", text)
        return str(environment / "bin" / "python")

    def update_gpus(self):
        rules = []
        for path in sorted(self.home.glob("claim-*.json")):
            with contextlib.suppress(FileNotFoundError):
                claim = json.loads(path.read_text())
                gpu = path.name.split("-")[1]
                if is_alive(claim["pid"]):
                    rules += [f"{gpu} used {claim['mib']}", f"{gpu} proc {claim['pid']} {claim['mib']}"]
        if rules != self._driver_state:
            self._driver_state = rules
            self.box.write(f"{self.name}/driver-state.new", "\n".join([*rules, ""])).replace(self.home / "driver-state")


class Site:
    """An operator's machine, from which `ssh box1` works."""

    def __init__(self, box):
        self.box = box
        self.time_zone = morning_time_zone()
        self.nodes = {}
        self.ports = dict(zip(WRITTEN_PORTS, sorted(free_port() for _ in WRITTEN_PORTS), strict=True))
        self.models = box.root / "box1" / "models"
        # All that differs between a guide's text and what is run.
        self.substitutions = {
            **{str(written): str(free) for written, free in self.ports.items()},
            "/models": str(self.models),
            "/opt/": f"{box.root}/box1/",
            # Tuning is hurried: shorter answers, a limit to match, and a target that fewer requests can prove.
            "--slo ttft=500ms": "--slo ttft=200ms --target 80",
            "ttft=500ms": "ttft=200ms,target=80",
            "--output-tokens 100": "--output-tokens 40",
            "out=100": "out=40",
        }

        # ssh takes its config from the account's real home, whatever HOME says.
        ssh = box.write("bin/ssh", f'#!/bin/sh\nexec {rigs.program("ssh")} -F {box.root}/ssh_config "$@"\n')
        ssh.chmod(0o755)
        box.env["PATH"] = f"{ssh.parent}:{box.env['PATH']}"
        (box.root / "config" / "servedeck" / "profiles").mkdir(parents=True)
        (box.root / "local" / ".config").symlink_to(box.root / "config")

        self._closing = threading.Event()
        self._driver = threading.Thread(target=self._keep_gpus_up_to_date)
        self._driver.start()

    def _keep_gpus_up_to_date(self):
        while not self._closing.wait(0.1):
            for node in list(self.nodes.values()):
                node.update_gpus()

    def substitute(self, text):
        pattern = "|".join(map(re.escape, self.substitutions))
        return re.sub(pattern, lambda match: self.substitutions[match[0]], text)

    def add_node(self, name, **env):
        self.nodes[name] = GpuNode(self.box, name, {"TZ": self.time_zone, **env})
        return self.nodes[name]

    def add_box1(self, users=0, **env):
        box1 = self.add_node("box1", **env)
        box1.set_users(users)
        self.command = [box1.install_sglang("sglang", "0.5.11"), "-m", "sglang.launch_server"]
        for name, config in MODELS.items():
            write_model(self.models / name, config)
        return box1

    def start_by_hand(self, model, port, gpus, *flags):
        box1 = self.nodes["box1"]
        port = self.ports[port]
        words = [*self.command, "--model-path", self.models / model, "--port", port, "--enable-metrics", *flags]
        log = box1.home / f"{model}.log"
        with log.open("w") as file:
            env = {**box1.env, "CUDA_VISIBLE_DEVICES": gpus}
            self.box.spawn(words, env, cwd=box1.home, stdout=file, stderr=file)
        wait_for(lambda: procs.port_holder(port), explain=log.read_text)

    def start_second_server(self):
        self.start_by_hand("coder-8b", 30001, "2")

    def save_chat_profile(self, flags=None, **keys):
        flags = {
            "model-path": str(self.models / "chat-32b"),
            "port": self.ports[30000],
            "tp-size": 2,
            "mem-fraction-static": 0.85,
            "enable-metrics": True,
            **(flags or {}),
        }
        profile = {"engine": "sglang", "command": self.command, "nodes": ["box1"], "gpus": [0, 1], **keys}
        self.box.write("config/servedeck/profiles/chat.toml", tomlkit.dumps({**profile, "flags": flags}))

    def close(self):
        self._closing.set()
        self._driver.join()
