"""Watching changes nothing: it asks no stranger, loads no model and wakes none. Every wait has an end."""

import os
import signal
import subprocess
import sys

import httpx
import pytest

from servedeck.backends.agent.processes import procs
from tests.support import rigs
from tests.support.box import SCRIPTED, SCRIPTED_VLLM
from tests.support.waiting import wait_for

KEY = "the-containers-own-key"
OWN_NETWORK = """import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))  # brings its loopback up
os.execv(sys.argv[1], sys.argv[1:])"""


def in_a_network_of_its_own(box, *flags, log="container.log"):
    """Under a parent with the name of a container runtime's."""
    unshare = [rigs.program("unshare"), "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    rigs.require(subprocess.run([*unshare, "true"], capture_output=True).returncode == 0, "a network namespace")
    box.write("conmon", f'#!/bin/sh\n"$@" > {log} 2>&1\n').chmod(0o755)
    server = [*SCRIPTED, "--port", box.port, *flags]
    return box.spawn([box.root / "conmon", *unshare, sys.executable, "-c", OWN_NETWORK, *server])


def test_a_containers_key_never_goes_to_the_hosts_server_on_the_same_port(box):
    asked = box.write("asked", "")
    box.by_hand("--requests-file", asked, env={"SERVEDECK_SCOPE": box.node_env("elsewhere")["SERVEDECK_SCOPE"]})
    in_a_network_of_its_own(box, "--api-key", KEY)
    server = box.json("wait", "--timeout=30")
    assert asked.read_text() == ""
    assert server["state"] == "ready" and "ready by its log" in server["note"]
    assert "cannot be proved to be this server's" in box.run("bench", status=4).stderr
    assert box.servers()[0]["state"] == "ready" and asked.read_text() == ""


def test_a_server_that_can_neither_be_asked_nor_read_is_not_called_ready(box):
    in_a_network_of_its_own(box, log="/dev/null")
    wait_for(lambda: [server["state"] for server in box.servers()] == ["unknown"])
    assert "whether it is ready cannot be known" in box.run("wait", status=1).stderr


def test_a_stranger_that_takes_a_closed_port_gets_no_request(box, tmux):
    """A server can close its port long before its process ends."""
    script = "import asyncio, scripted, signal, sys\nstart = asyncio.start_server\n"
    script += "async def start_server(*a, **k):\n    server = await start(*a, **k)\n"
    script += "    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, server.close)\n"
    box.write(
        "site/sglang/launch_server.py", script + "asyncio.start_server = start_server\nscripted.main(sys.argv[1:])"
    )
    old = box.by_hand("--api-key", KEY, "--enable-metrics", shell="exec {} > /dev/null 2>&1")
    tmux.open()
    tmux.see("Decode +0 tok/s")
    old.send_signal(signal.SIGUSR1)
    wait_for(lambda: procs.port_holder(box.port) is None)
    asked = box.write("asked", "")
    box.by_hand("--requests-file", asked, env={"SERVEDECK_SCOPE": box.node_env("elsewhere")["SERVEDECK_SCOPE"]})
    wait_for(lambda: asked.read_text() or "port is closed" in tmux.screen(), explain=tmux.screen)
    assert asked.read_text() == ""


def llama_get(box, path):
    return httpx.get(f"http://127.0.0.1:{box.port}{path}", trust_env=False).json()


def start_llama(box, *flags):
    with (box.root / "hand.log").open("w") as log:
        box.spawn([rigs.llama()[0], "--port", box.port, "-t", 1, *flags], stdout=log, stderr=log)
    wait_for(lambda: "listening on" in (box.root / "hand.log").read_text())


@pytest.fixture
def two_models(box):
    (box.root / "models").mkdir()
    for name in ("first", "second"):
        (box.root / "models" / f"{name}.gguf").symlink_to(rigs.llama()[1])
    return box.root / "models"


def test_a_router_is_ready_with_its_models_and_keeps_the_one_that_is_loaded(box, two_models):
    start_llama(box, "--models-dir", two_models, "--models-max", 1)
    url = f"http://127.0.0.1:{box.port}"
    body = {"model": "second", "prompt": "Hello", "max_tokens": 1}
    httpx.post(f"{url}/v1/completions", json=body, trust_env=False, timeout=60).raise_for_status()
    expected = {"first": "unloaded", "second": "loaded"}
    for node in ("local", url):
        (server,) = box.servers(node)
        assert {model["id"]: model["status"]["value"] for model in llama_get(box, "/v1/models")["data"]} == expected
        assert server["state"] == "ready" and {model["name"]: model["status"] for model in server["models"]} == expected
    assert box.json("bench", "--requests=1", "--max-tokens=4")["levels"][0]["errors"] == 0
    assert "name=first" not in (box.root / "hand.log").read_text()


def test_a_router_that_loads_nothing_by_itself_is_launched_and_not_measured(box, two_models):
    flags = {"models-dir": str(two_models), "no-models-autoload": True}
    box.profile(flags=flags, engine="llamacpp", command=[rigs.llama()[0]])
    box.up(options=["--detach"])
    assert box.json("wait", "--timeout=30")["state"] == "ready"
    assert "first is unloaded" in box.run("status").stdout
    assert "none of its models is loaded" in box.run("bench", status=1).stderr


def test_a_server_that_sleeps_stays_asleep_and_a_console_does_not_keep_it_awake(box, tmux):
    start_llama(box, "-m", rigs.llama()[1], "--sleep-idle-seconds", 7, "--metrics")
    tmux.open()
    tmux.see("READY")
    tmux.see("asleep")
    for node in ("local", f"http://127.0.0.1:{box.port}"):
        (server,) = box.servers(node)
        assert (server["state"], server["note"]) == ("ready", "the next request wakes it")
    box.run("down", "--yes")
    assert "exiting sleeping state" not in (box.root / "hand.log").read_text()


def test_a_sleeping_vllm_gets_no_request_for_a_token(box):
    asked = box.write("asked", "")
    box.spawn(
        [*SCRIPTED_VLLM, "--port", box.port, "--faults", "asleep", "--requests-file", asked], stdout=subprocess.DEVNULL
    )
    assert box.json("wait", "--timeout=30")["state"] == "ready"
    assert "completions" not in asked.read_text()
    assert "asleep" in box.run("bench", status=4).stderr and "completions" not in asked.read_text()


def test_another_kind_of_server_is_not_made_to_load_a_model(box):
    asked = box.write("asked", "")
    box.by_hand("--owned-by", "library", "--requests-file", asked)
    assert box.servers(f"http://127.0.0.1:{box.port}")[0]["state"] == "ready"
    assert set(asked.read_text().split()) == {"/v1/models"}


@pytest.mark.timeout(60)
@pytest.mark.outside_ci
def test_status_of_a_url_whose_completions_hang_ends_and_says_so(box):
    box.by_hand("--faults", "hang-completions")
    (server,) = box.servers(f"http://127.0.0.1:{box.port}")
    assert server["state"] == "unknown" and "/v1/completions did not answer" in server["note"]
    assert "is not answering" in box.run("status", f"http://127.0.0.1:{box.port}", "--check", status=1).stderr


def test_a_stream_of_nothing_but_pings_ends_the_benchmark(box):
    box.profile(flags={"faults": "pings"})
    box.up()
    box.shorten("backends.measure.loader", QUIET_S=1, STALL_S=5)
    result = box.run("bench", "--concurrency=1,2", status=1)
    assert "s of the 5 s allowed" in result.stderr and "stalled for 5 s" in result.stdout


def test_a_routers_failed_model_is_no_failure_of_the_router(box):
    lines = [
        "0.00.010.000 I log_info: verbosity = 3",
        "0.00.020.000 I srv          main: router server is listening on http://127.0.0.1:8080",
        "0.09.000.000 I srv          load: spawning server instance with name=big on port 40111",
        "[40111] 0.00.010.000 I log_info: verbosity = 3",
        "[40111] 0.01.000.000 E llama_model_load: error loading model: unable to allocate CUDA0 buffer",
        "[40111] 0.01.100.000 E srv          main: exiting due to model loading error",
        "0.11.000.000 I srv    operator(): instance name=big exited with status 1",
    ]
    report = box.json("explain", box.write("router.log", "\n".join(lines) + "\n"))
    assert (report["state"], report["cause"]) == ("ready", None) and "big" in report["hints"][0]
