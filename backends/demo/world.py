"""Builds the demo's nodes in a temporary folder, opens its scenes, and removes it all afterwards."""

import asyncio
import base64
import glob
import hashlib
import json
import os
import shutil
import socket
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import locks
from servedeck.backends.agent.store.records import Records
from servedeck.backends.demo import sglang_launch
from servedeck.backends.demo.scenes import MODELS, SCENES, Scene
from servedeck.backends.demo.simulated_nvml import HARDWARE_FILE, SimulatedNode
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.spec import NodeSpec
from servedeck.backends.operations import deploy
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.members import members_of
from servedeck.backends.operations.plans import plan_launch
from servedeck.backends.protocol import variables
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile
from servedeck.profiles.store import write_profile

Json = dict[str, Any]
HERE, HOUR = Path(__file__).parent, 3600
_DEMO = "from servedeck.backends.demo"
SITE = {
    "sglang/__init__.py": "",
    "sglang/launch_server.py": f"{_DEMO}.server import sglang\nsglang()",
    "sglang/srt/server_args.py": f"{_DEMO}.sglang_launch import ServerArgs",
    "sglang_router/launch_router.py": f"{_DEMO}.server import router\nrouter()",
    "vllm/__init__.py": "",
    "vllm/entrypoints/cli/main.py": f"{_DEMO}.server import vllm\nvllm()",
    "vllm/entrypoints/common/cli_args.py": f"{_DEMO}.vllm_launch import make_arg_parser",
    "vllm/utils/argparse_utils.py": "from argparse import ArgumentParser as FlexibleArgumentParser",
    "torch/__init__.py": "",
    "torch/distributed.py": "def is_nccl_available(): return True",
}
VERSIONS = {"sglang": "0.5.11+simulated", "vllm": "0.16.0+simulated"}
ENTRIES = {"sglang": ["sglang.launch_server"], "vllm": ["vllm.entrypoints.cli.main", "serve"]}


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _free_port() -> int:
    """From below the kernel's own range, where no client connection can take it while its server is down."""
    for port in range(20000 + int.from_bytes(os.urandom(2)) % 9000, 32768):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return port
    raise InputError("No port is free for the demo.")


class World:
    def __init__(self, pace: float = 1, scenes: list[Scene] = SCENES) -> None:
        if not os.path.exists("/proc/self/stat"):
            raise InputError(
                "The demo runs simulated servers on this machine, which takes Linux.", "WSL or a container will do."
            )
        self.root, self.scenes, self.pace = Path(tempfile.mkdtemp(prefix="servedeck-demo-")), scenes, pace
        self._install()
        specs = {name: self._node(name, card) for scene in scenes for name, card in scene.nodes.items()}
        self.fleet = Fleet(self.root / "config", specs=specs)
        self.specs = specs
        for scene in scenes:
            write_profile(self.fleet.profiles.path_of(scene.profile), self._profile(scene))
        past = [scene for scene in scenes if scene.past]
        self._code = facts.code(None, sys.executable, "sglang", self._env(next(iter(specs))), "") if past else None
        for scene in past:
            for age, edits in enumerate(reversed(scene.past)):
                self._record_past_run(scene, edits, len(scene.past) - age, time.time() - (0.1 + 22 * age) * HOUR)

    def _install(self) -> None:
        for name, text in SITE.items():
            _write(self.root / "site" / name, text)
        for package, version in VERSIONS.items():
            digests = {
                n: base64.urlsafe_b64encode(hashlib.sha256(t.encode()).digest()).rstrip(b"=") for n, t in SITE.items()
            }
            rows = [
                f"{name},sha256={digest.decode()},1\n"
                for name, digest in digests.items()
                if name.startswith(f"{package}/")
            ]
            _write(self.root / "site" / f"{package}-{version}.dist-info" / "RECORD", "".join(rows))
        for name, config in MODELS.items():
            _write(self.root / "models" / name / "config.json", json.dumps(config))

    def _node(self, name: str, card: SimulatedNode) -> NodeSpec:
        _write(self.root / name / HARDWARE_FILE, json.dumps(asdict(card)))
        env = {
            "SERVEDECK_SCOPE": str(self.root / name),
            "SERVEDECK_DEMO_OWNER": str(os.getpid()),
            "SERVEDECK_DEMO_PACE": str(self.pace),
        }
        env |= {
            "PYTHONPATH": str(self.root / "site"),
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath]),
        }
        replaced = (
            ("pynvml", HERE / "simulated_nvml.py"),
            ("servedeck.backends.agent.probe.rank", HERE / "probe_rank.py"),
        )
        # `env -i` keeps the operator's own variables and secrets out of the simulated records.
        clean = ("env", "-i", f"HOME={self.root}")
        state = str(self.root / name / "state")
        return NodeSpec(
            name,
            command=clean,
            python=sys.executable,
            state_dir=state,
            address="127.0.0.1",
            env=env,
            replaced_modules=replaced,
            simulated=True,
        )

    def _env(self, node: str) -> dict[str, str]:
        return {"HOME": str(self.root), **self.specs[node].env}

    def _profile(self, scene: Scene) -> Profile:
        profile = scene.template.model_copy(deep=True)
        for name, value in profile.flags.items():
            if value in MODELS:
                profile.flags[name] = f"models/{value}"
        for part in list(profile.roles.values()) or [profile]:
            part.flags["port"] = _free_port()
        command = [os.path.basename(sys.executable), "-m", *ENTRIES[profile.engine]]
        nodes = [] if profile.roles else list(scene.nodes)
        return profile.model_copy(update={"description": scene.description, "command": command, "nodes": nodes})

    def _record_past_run(self, scene: Scene, edits: list[str], number: int, began: float) -> None:
        """Write the record that the keeper would have written, from the simulated engine's own lines."""
        node, card = next(iter(scene.nodes.items()))
        draft = Draft.of_file(self.fleet.profiles.load(scene.profile), edits=edits)
        member, now = members_of(draft.profile, None, {})[0], [began]
        argv = [str(word) for word in member.argv()]
        flags = vars(sglang_launch.parse_flags(argv[3:]))
        model = facts.model(flags["model_path"], {}, str(self.root))
        launch = sglang_launch.SGLangLaunch(flags, {}, card.gpu_mib / 1024, lambda: now[0], home=self.root)
        log = ""
        for step in launch.steps():
            now[0], log = now[0] + step.seconds, log + step.text
        place = {
            "engine": "sglang",
            "name": scene.profile,
            "role": "",
            "port": member.port,
            "argv": argv,
            "cwd": str(self.root),
        }
        record = {**place, "profile": draft.profile.document(), "edits": edits, "user": "ops", "started": began}
        gpus = [
            {"index": i, "uuid": f"GPU-simulated-{node}-{i}", "name": card.gpu_name, "total_mib": card.gpu_mib}
            for i in range(card.gpu_count)
        ]
        hardware = {"driver": "simulated", "kernel": os.uname().release, "cpus": os.cpu_count(), "gpus": gpus}
        ending = (
            {"exit": 1, "ended": now[0]} if launch.failed else {"exit": 0, "ready_at": now[0], "ended": now[0] + 200}
        )
        parts: dict[str, Json] = {
            "run": {**record, "run": number, "env": variables.shown(self._env(node))},
            "status": {"port": member.port, "boot": procs.boot_id(), "launched": began, **ending},
            "facts": {"code": self._code, "models": {"model": model}, "hardware": hardware},
        }
        records = Records(self.specs[node].state_dir)
        for part, document in parts.items():
            records.write(number, part, document)
        Path(records.log_path(number)).write_text(log)

    async def _open(self, scene: Scene) -> None:
        plan = await plan_launch(self.fleet, Draft.of_file(self.fleet.profiles.load(scene.profile)))
        for launch in plan.launches:
            launch.request["env"].update(scene.inherited)
            if scene.opening == "serving":
                (self.root / launch.member.node / "hurry").touch()
        await deploy.carry_out(self.fleet, plan, lambda step: None, force=True)

    async def open_scenes(self) -> None:
        scenes = [scene for scene in self.scenes if scene.opening != "as left"]
        for together in (scenes[:1], scenes[1:]):  # the first is the one in view
            await asyncio.gather(*map(self._open, together))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """The simulated servers end by themselves once their node's GPUs are gone, and their keepers with them."""
        keepers = [
            (records.read(run, "status") or {}).get("keeper", (None, None))
            for records in (Records(spec.state_dir) for spec in self.specs.values())
            for run in records.active()
        ]
        for name in self.specs:
            (self.root / name / HARDWARE_FILE).unlink()
        deadline = time.monotonic() + 6
        while any(procs.is_running(*keeper) for keeper in keepers) and time.monotonic() < deadline:
            time.sleep(0.05)
        shutil.rmtree(self.root, ignore_errors=True)
        for spec in self.specs.values():
            for path in glob.glob(locks.prefix(spec.env["SERVEDECK_SCOPE"]) + "*"):
                os.unlink(path)
