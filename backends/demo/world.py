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
from typing import Self

from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import locks
from servedeck.backends.agent.store.records import Records
from servedeck.backends.demo.model_files import write_model
from servedeck.backends.demo.past_measurements import write_measurements
from servedeck.backends.demo.past_night import NIGHT_RUN_S
from servedeck.backends.demo.past_runs import PastRuns
from servedeck.backends.demo.scenes import MODELS, SCENES, UPGRADED_SITE, USUAL_SITE, Scene
from servedeck.backends.demo.simulated_launch import Launch
from servedeck.backends.demo.simulated_nvml import HARDWARE_FILE, SimulatedNode
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.spec import NodeSpec
from servedeck.backends.operations import execution
from servedeck.backends.operations.choosing import Selection, selected_server
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.planning import plan_launch
from servedeck.backends.protocol.records import ProcessId
from servedeck.backends.serving.history import History, read_history
from servedeck.backends.serving.spans import TypedSpan
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile
from servedeck.profiles.store import write_profile

HERE = Path(__file__).parent
HOUR = 3600
KEEPERS_END_S = 6
BASELINE_RUN = 1
_DEMO = "from servedeck.backends.demo"
USUAL_FILES = {
    "sglang/__init__.py": "",
    "sglang/launch_server.py": f"{_DEMO}.server import sglang\nsglang()",
    "sglang/srt/server_args.py": f"{_DEMO}.sglang_launch import ServerArgs",
    "sglang_router/launch_router.py": f"{_DEMO}.server import RouterArgs, router\nif __name__ == '__main__': router()",
    "vllm/__init__.py": "",
    "vllm/entrypoints/cli/main.py": f"{_DEMO}.server import vllm\nvllm()",
    "vllm/entrypoints/common/cli_args.py": f"{_DEMO}.vllm_launch import make_arg_parser",
    "vllm/utils/argparse_utils.py": "from argparse import ArgumentParser as FlexibleArgumentParser",
    "torch/__init__.py": "",
    "torch/distributed.py": "def is_nccl_available(): return True",
}
USUAL_VERSIONS = {"sglang": "0.5.11+simulated", "vllm": "0.16.0+simulated"}
UPGRADED_FILES = USUAL_FILES | {"sglang/launch_server.py": f"{_DEMO}.server import sglang\nsglang(is_upgraded=True)"}
UPGRADED_VERSIONS = USUAL_VERSIONS | {"sglang": "0.5.12+simulated"}
ENTRY_MODULES = {"sglang": ["sglang.launch_server"], "vllm": ["vllm.entrypoints.cli.main", "serve"]}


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


def _wheel_digest(text: str) -> str:
    digest = hashlib.sha256(text.encode()).digest()
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()


def _write_site(site: Path, files: dict[str, str], versions: dict[str, str]) -> None:
    for name, text in files.items():
        _write(site / name, text)
    for package, version in versions.items():
        names = [name for name in files if name.startswith(f"{package}/")]
        rows = [f"{name},sha256={_wheel_digest(files[name])},1\n" for name in names]
        _write(site / f"{package}-{version}.dist-info" / "RECORD", "".join(rows))


class World:
    """The demo's simulated nodes, with their engines, models and profiles."""

    def __init__(self, pace: float = 1, scenes: list[Scene] = SCENES) -> None:
        if not os.path.exists("/proc/self/stat"):
            raise InputError(
                "The demo runs simulated servers on this machine, which takes Linux.", "WSL or a container will do."
            )
        self.root = Path(tempfile.mkdtemp(prefix="servedeck-demo-"))
        self.scenes = scenes
        self.pace = pace
        self._baselines: dict[str, Launch] = {}
        self._install()
        self.specs = {name: self._node(name, hardware) for scene in scenes for name, hardware in scene.nodes.items()}
        self.fleet = Fleet(self.root / "config", specs=self.specs)
        for scene in scenes:
            write_profile(self.fleet.profiles.path_of(scene.profile), self._profile(scene))
        self._write_past_runs([scene for scene in scenes if scene.past])

    @property
    def stories(self) -> dict[str, str]:
        return {scene.profile: scene.story for scene in self.scenes}

    def _install(self) -> None:
        _write_site(self.root / USUAL_SITE, USUAL_FILES, USUAL_VERSIONS)
        _write_site(self.root / UPGRADED_SITE, UPGRADED_FILES, UPGRADED_VERSIONS)
        for name, config in MODELS.items():
            write_model(self.root / "models" / name, config)

    def _node(self, name: str, hardware: SimulatedNode) -> NodeSpec:
        _write(self.root / name / HARDWARE_FILE, json.dumps(asdict(hardware)))
        time_zone = [f"TZ={os.environ['TZ']}"] if "TZ" in os.environ else []  # the night is written by this clock
        return NodeSpec(
            name,
            # `env -i` keeps the operator's own variables and secrets out of the simulated records.
            command=("env", "-i", f"HOME={self.root}", *time_zone),
            python=sys.executable,
            state_dir=str(self.root / name / "state"),
            address="127.0.0.1",
            env={
                "SERVEDECK_SCOPE": str(self.root / name),
                "SERVEDECK_DEMO_OWNER": str(os.getpid()),
                "SERVEDECK_DEMO_PACE": str(self.pace),
                "PYTHONPATH": str(self.root / USUAL_SITE),
                "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath]),
            },
            replaced_modules=(
                ("pynvml", HERE / "simulated_nvml.py"),
                ("servedeck.backends.agent.host", HERE / "simulated_host.py"),
                ("servedeck.backends.agent.probe.rank", HERE / "probe_rank.py"),
            ),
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
        command = [os.path.basename(sys.executable), "-m", *ENTRY_MODULES[profile.engine]]
        nodes = [] if profile.roles else list(scene.nodes)
        return profile.model_copy(update={"description": scene.description, "command": command, "nodes": nodes})

    def _write_past_runs(self, scenes: list[Scene]) -> None:
        if not scenes:
            return
        code = facts.code(None, sys.executable, "sglang", self._env(next(iter(self.specs))), "")
        for scene in scenes:
            node, hardware = next(iter(scene.nodes.items()))
            past = PastRuns(self.specs[node], hardware, self.root, self._env(node), code)
            for number, edits in enumerate(scene.past, start=1):
                draft = Draft.of_file(self.fleet.profiles.load(scene.profile), edits=edits)
                hours_ago = 0.1 + 22 * (len(scene.past) - number)
                if scene.has_night and number == 1:
                    past.write(number, draft, edits, time.time() - NIGHT_RUN_S, served_until=time.time() - 0.11 * HOUR)
                    continue
                launch = past.write(number, draft, edits, began=time.time() - hours_ago * HOUR)
                if scene.has_baseline and number == BASELINE_RUN:
                    Records(self.specs[node].state_dir).set_baseline(number)
                    self._baselines[node] = launch

    async def _open(self, scene: Scene) -> None:
        for node in scene.nodes.keys() & self._baselines.keys():
            write_measurements(await self.fleet.connect(node), BASELINE_RUN, self._baselines[node], self.pace)
        draft = Draft.of_file(self.fleet.profiles.load(scene.profile), edits=scene.opening_edits)
        plan = await plan_launch(self.fleet, draft)
        for launch in plan.launches:
            launch.order.command.env.update(scene.inherited)
            if scene.opening == "serving":
                (self.root / launch.spec.node / "hurry").touch()
        await execution.execute(self.fleet, plan, lambda step: None, force=True)

    async def open_scenes(self) -> None:
        scenes = [scene for scene in self.scenes if scene.opening != "as left"]
        for together in (scenes[:1], scenes[1:]):  # the first is the one in view
            await asyncio.gather(*map(self._open, together))

    async def last_night(self, span: TypedSpan) -> History:
        scene = next(scene for scene in self.scenes if scene.has_night)
        async with self.fleet:
            server = await selected_server(self.fleet, Selection(profile=scene.profile))
            return await read_history(self.fleet.node(server.node), server, span)

    def _keepers(self) -> list[ProcessId]:
        statuses = []
        for spec in self.specs.values():
            records = Records(spec.state_dir)
            statuses += [records.status(run) for run in records.active()]
        return [status.keeper for status in statuses if status.keeper]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """The simulated servers end by themselves once their node's GPUs are gone, and their keepers with them."""
        keepers = self._keepers()
        for name in self.specs:
            (self.root / name / HARDWARE_FILE).unlink()
        deadline = time.monotonic() + KEEPERS_END_S
        while any(procs.is_running(*keeper) for keeper in keepers) and time.monotonic() < deadline:
            time.sleep(0.05)
        shutil.rmtree(self.root, ignore_errors=True)
        for spec in self.specs.values():
            for path in glob.glob(locks.prefix(spec.env["SERVEDECK_SCOPE"]) + "*"):
                os.unlink(path)
