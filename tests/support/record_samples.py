"""Uses each part of the product that stores files of its own, for `record_release.py` to keep them."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import httpx

from servedeck.backends.agent.store import locks
from tests.support import owners, releases
from tests.support.containers import SCRIPTED_MODEL, Containers
from tests.support.systemd import Systemd
from tests.support.tmux import Tmux
from tests.support.waiting import wait_for

FIXED_LOAD = ["--concurrency=4", "--requests=4", "--max-tokens=16"]


def launch(box, *edits, name="llm", node="local"):
    server = box.up(*edits, name=name)
    wait_for((box.record(server["run"], node) / "facts.json").exists)
    return server


def measurements(box, replacements):
    """Trials with their answers, a tuning, a capacity search and an open loop, in that order."""
    flags = {"step-ms": 40, "max-running-requests": 1, "enable-metrics": True}
    box.profile(flags=flags, slo={"ttft": "400ms", "target": 90})
    launch(box)
    trials = ["--try=faults=crash", "--try=step-ms=10 faults=other-answers", "--try=step-ms=20"]
    box.run("ab", "llm", *trials, "--launches=1", *FIXED_LOAD, "--yes")
    box.run("experiments", "--accept=3", "--hide=2")
    box.run("tune", "llm", "--launches=2", *FIXED_LOAD, "--no-answers", "--yes")
    launch(box, "max-running-requests=3")
    box.run("capacity", "--max-tokens=16", "--requests=6", "--concurrency=4", "--yes")
    box.run("bench", "--rate=20", "--requests=6", "--input-tokens=90", "--output-tokens=4", "--yes")
    box.run("down", "--yes")
    box.wait_until_empty()
    shutil.rmtree(releases.machine_folder(box) / "history")  # `serving` has a sample of it


def serving(box, replacements):
    """A crash that a console has shown, then a relaunch that is held, and that still runs when it is kept."""
    pager = ["sh", "-c", f"cat >> {box.root}/pages"]
    flags = {"tok-s": 400, "api-key": "made-up-api-key", "enable-metrics": True}
    box.profile(flags=flags, slo={"ttft": "2s", "tpot": "50ms", "errors": 5}, on_alert=pager)
    server = launch(box)
    for _ in range(3):
        url = f"http://127.0.0.1:{box.port}/v1/chat/completions"
        headers = {"Authorization": "Bearer made-up-api-key"}
        httpx.post(url, json={"max_tokens": 8}, headers=headers, trust_env=False).raise_for_status()
    wait_for(lambda: box.servers()[0]["traffic"]["requests"] == 3)
    os.kill(server["pid"], signal.SIGKILL)
    box.wait_until_empty()
    box.run("history", "--run=1", "--export=night.csv")

    presences = Path(locks.prefix(box.env["SERVEDECK_SCOPE"]) + "presences")
    with contextlib.closing(Tmux(box)) as tmux:
        tmux.open()
        tmux.see("Missed 1 alert")
        tmux.type("2atok-s=50\r")
        wait_for(lambda: presences.exists() and "tok-s" in presences.read_text(), explain=tmux.screen)
        box.write("kept/presences", presences.read_text())
    launch(box)
    wait_for(lambda: "recovered" in (box.root / "pages").read_text())
    box.run("hold", "an eval", "--for=2h")
    for name in ("holds", "activity"):
        shutil.copy(locks.prefix(box.env["SERVEDECK_SCOPE"]) + name, box.root / "kept" / name)
    shutil.copy(box.root / "night.csv", box.root / "kept")
    for name in ("exports", "seen", "shown"):
        shutil.copytree(releases.operator_folder(box) / name, box.root / "kept" / name)


def _import_and_restart(box, name):
    box.run("wait", f"--port={box.port}")
    box.run("profile", "import", name, "--from=local", f"--port={box.port}")
    launch(box, "max-running-requests=8", "env.NCCL_DEBUG=INFO", name=name)
    box.run("down", f"--profile={name}", "--yes")


def launchers(box, replacements):
    """A container that servedeck makes; then a Compose service and a unit, each found, imported and restarted."""
    with contextlib.closing(Containers(box)) as containers:
        containers.open()
        replacements[str(containers.root)] = "/srv/containers"
        image = containers.scripted
        launcher = {"kind": "podman", "image": image.name, "name": "llm", "options": image.options}
        command = ["python3", "-m", "sglang.launch_server"]
        box.profile("boxed", {"model-path": SCRIPTED_MODEL}, command=command, launcher=launcher)
        launch(box, name="boxed")
        box.run("down", "--yes")
        containers.docker("compose", "--file", owners.write_compose_file(box, containers), "up", "--detach")
        owners.listening(box)
        _import_and_restart(box, "stack")
    with contextlib.closing(Systemd(box)) as systemd:
        owners.write_unit(box, systemd)
        systemd.systemctl("start", "llm.service")
        owners.listening(box)
        _import_and_restart(box, "unit")
        box.run("runs")
    shutil.rmtree(releases.machine_folder(box) / "history", ignore_errors=True)
