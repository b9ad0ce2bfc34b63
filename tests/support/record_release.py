"""Runs an earlier commit and keeps what it stores: `python -m tests.support.record_release COMMIT [--PART]`.

The parts are the keys of PARTS. Each goes into a fixture of its own.
"""

import contextlib
import getpass
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support import record_samples, releases, rigs
from tests.support.box import Box, free_port
from tests.support.record_samples import launch
from tests.support.waiting import wait_for

WORKLOAD = ["--concurrency=1", "--requests=2", "--max-tokens=40"]
CRASH = "Scheduler hit an exception: Traceback (most recent call last):\ntorch.OutOfMemoryError: CUDA out of memory\n"


def write_profile(box):
    flags = {"tok-s": 400, "api-key": "made-up-api-key", "enable-metrics": True}
    env = {"NCCL_DEBUG": "WARN", "HF_TOKEN": "made-up-hub-token"}
    box.profile(flags=flags, env=env, description="The scripted server")


def record_restarts_and_results(box):
    write_profile(box)
    launch(box)
    box.run("bench", *WORKLOAD)
    box.run("runs", "--baseline=1", "--note", "1", "the first", "--cap-log", "1", "100")
    launch(box, "max-running-requests=8", "env.NCCL_DEBUG=INFO", "env.HF_TOKEN=another-made-up-token")
    box.up("faults=crash", options=["--rollback"], status=1)
    box.run("ab", "llm", "--b=tok-s=800", "--launches=2", *WORKLOAD, "--yes")
    box.run("down", "--yes")
    box.run("probe", "local", f"--python={rigs.torch_python()}", "--backend=gloo", "--ranks=2", "--sizes=14KiB")


def start_by_hand(box):
    port = free_port()
    server = box.by_hand("--api-key", "made-up-hand-key", port=port, env={"SITE_LICENCE": "made-up-licence"})
    wait_for(lambda: "ready" in [found["state"] for found in box.servers() if found["port"] == port])
    return server, port


def record_servers_started_by_hand(box):
    _, port = start_by_hand(box)
    box.run("profile", "import", "found", "--from=local", f"--port={port}")
    box.run("down", "local", f"--port={port}", "--yes")
    server, _ = start_by_hand(box)
    server.kill()
    server.wait()
    with (box.root / "hand.log").open("a") as log:
        log.write(CRASH)
    box.servers()


def record_two_nodes(box):
    profiles = box.root / "config" / "servedeck" / "profiles"
    single = (profiles / "llm.toml").read_text()
    box.two_node_profile(env=box.gpu_env()).rename(profiles / "pair.toml")
    (profiles / "llm.toml").write_text(single)
    launch(box, name="pair", node="a")
    box.run("down", "a", "--yes")


def record_an_unwatched_failure(box):
    """Nobody reads these two runs, so they have no summary."""
    launch(box)
    box.up("faults=die-silently", options=["--detach"])
    box.wait_until_empty()


def record_runs(box, replacements):
    record_restarts_and_results(box)
    record_servers_started_by_hand(box)
    box.run("runs", "local")
    record_two_nodes(box)
    box.configure(version=1, ignore_env=["SLURM_*"], groups={"both": ["a", "b"]})
    for example in box.json("profile", "list")["examples"]:
        box.run("profile", "import", example["name"], f"--example={example['name']}")
    record_an_unwatched_failure(box)


def record_running_server(box, replacements):
    write_profile(box)
    launch(box)


PARTS = {
    "": record_runs,
    "--running": record_running_server,
    "--measurements": record_samples.measurements,
    "--serving": record_samples.serving,
    "--launchers": record_samples.launchers,
}
"""Each takes the box, and a table to which it may add paths that must not stay in the fixture."""


def save(box, folder, replacements):
    replacements = {
        **replacements,
        **releases.stand_ins(box),
        str(rigs.RIGS): "/opt/rigs",
        platform.release(): "6.8.0",
        Path("/proc/sys/kernel/random/boot_id").read_text().strip(): "00000000-0000-4000-8000-000000000000",
        f'"{platform.node()}"': '"box1"',
        f'"user": "{getpass.getuser()}"': '"user": "ops"',
    }
    shutil.rmtree(folder, ignore_errors=True)
    releases.copy_replacing(box.root / "config" / "servedeck", folder / "config", replacements)
    for node in ("local", *box.config["nodes"]):
        releases.copy_replacing(releases.machine_folder(box, node), folder / "nodes" / node, replacements)

    if (box.root / "kept").exists():
        releases.copy_replacing(box.root / "kept", folder / "elsewhere", replacements)


def main(commit, part=""):
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Box(Path(scratch) / "box")) as box:
        box.program = releases.unpack(commit, Path(scratch) / "release")
        replacements = {releases.hardware_id(box): releases.HARDWARE}
        PARTS[part](box, replacements)
        save(box, rigs.FIXTURES / f"stored-{commit}{part.removeprefix('-')}", replacements)


if __name__ == "__main__":
    main(*sys.argv[1:])
