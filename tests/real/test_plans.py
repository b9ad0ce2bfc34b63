"""What a plan says is what happens, and a launch that cannot run stops nothing."""

import socket

import pytest

from tests.support import rigs
from tests.support.box import SCRIPTED, SCRIPTED_VLLM, is_alive
from tests.support.waiting import wait_for

SERVE = " ".join(SCRIPTED)


def wrapper_profile(box, text, **keys):
    path = box.root / "serve"
    path.write_bytes(text.encode())
    path.chmod(0o755)
    box.profile(flags={"model-path": str(box.root / "model")}, command=[str(path)], **keys)


def test_a_path_from_the_home_folder_is_no_change(box):
    box.write("local/serve", f'#!/bin/sh\nexec {SERVE} "$@"\n').chmod(0o755)
    (box.root / "local" / "model").symlink_to(box.root / "model")
    box.profile(flags={"model-path": "~/model"}, command=["~/serve"], env={"HF_HOME": "~/cache"})
    box.up()
    assert "→" not in box.run("check", "llm").stdout
    assert "max-running-requests unset → 3" in box.run("check", "llm", "--set=max-running-requests=3").stdout


@pytest.mark.parametrize("command", [["down"], ["up", "llm", "--replace"]])
def test_a_server_that_was_found_only_now_gets_the_drain_of_the_plan(box, command):
    gate = box.root / "may-exit"
    old = box.by_hand("--exit-gate", gate, "--faults", "hang-completions")
    box.profile()
    change = box.start(*command, "--drain=120", "--yes")
    assert "it has 120 s" in next(line for line in change.stderr if "TERM to" in line)
    gate.touch()
    assert change.wait() == 0 and old.wait() == 0


@pytest.mark.outside_ci
def test_a_poll_that_gets_no_answer_does_not_end_the_drain(box):
    box.profile(flags={"faults": "hang"}, engine="vllm", command=SCRIPTED_VLLM)
    pid = box.up()["pid"]
    with socket.create_connection(("127.0.0.1", box.port)):
        stop = box.start("down", "--drain=8", "--yes")
        first_step = next(line for line in stop.stderr if line.startswith("local:"))
        assert "draining for up to 8 s" in first_step and is_alive(pid)
    assert stop.wait() == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'#!/bin/sh\r\nexec {SERVE} "$@"\r\n', "Windows line endings"),
        (f'exec {SERVE} "$@"\n', "has no #! line"),
        (f'\ufeff#!/bin/sh\nexec {SERVE} "$@"\n', "byte order mark"),
        (f'#!/opt/gone/bash\nexec {SERVE} "$@"\n', "names /opt/gone/bash"),
        (f'#!/usr/bin/env gone-shell\nexec {SERVE} "$@"\n', "names gone-shell"),
    ],
    ids=["crlf", "no-line", "mark", "no-interpreter", "no-interpreter-on-path"],
)
def test_a_wrapper_that_cannot_run_is_refused_before_anything_stops(box, text, cause):
    box.profile()
    pid = box.up()["pid"]
    wrapper_profile(box, text)
    assert cause in box.run("up", "llm", "--yes", status=1).stderr and is_alive(pid)


def test_words_that_no_program_can_be_given_are_refused_before_anything_stops(box):
    box.profile()
    pid = box.up()["pid"]
    for edit in ('owned-by="a\\u0000b"', 'env.MINE="a\\u0000b"'):
        assert "NUL character" in box.run("up", "llm", f"--set={edit}", "--yes", status=2).stderr
    box.profile(flags={"owned-by": "x" * 200_000})
    assert "128 KiB" in box.run("up", "llm", "--yes", status=1).stderr
    box.profile(log_command=["no-such-follower"])
    assert "log_command, no-such-follower, was not found" in box.run("up", "llm", "--yes", status=1).stderr
    assert is_alive(pid)


@pytest.mark.parametrize(
    "line", [f'sleep 3; nohup {SERVE} "$@" &', f'(sleep 4; exec {SERVE} "$@") &'], ids=["late", "later-than-wrapper"]
)
def test_a_wrapper_that_leaves_the_server_in_the_background_is_ready(box, line):
    wrapper_profile(box, f"#!/bin/sh\n{line}\n")
    started = box.up()
    assert [(server["state"], server["pid"]) for server in box.servers()] == [("ready", started["pid"])]


def test_the_plan_names_the_variables_that_the_server_would_gain(box):
    box.profile()
    shell = {"CUDA_VISIBLE_DEVICES": "3"}
    assert (
        "gain variables from the login or your shell: CUDA_VISIBLE_DEVICES=3"
        in box.run("check", "llm", env=shell).stdout
    )
    box.json("up", "llm", "--yes", env=shell)
    assert "gain" not in box.run("check", "llm", env=shell).stdout
    told = box.run("check", "llm", env={"CUDA_VISIBLE_DEVICES": "5", "MINE": "not-for-any-screen"}).stdout
    assert "CUDA_VISIBLE_DEVICES=5, MINE." in told


def test_a_restart_that_would_open_a_protected_server_is_refused_unless_forced(box):
    """The scripted server listens on loopback whatever its flag says."""
    box.profile(flags={"host": "0.0.0.0"})
    started = box.run("up", "llm", "--set=api-key=a-long-enough-key", "--yes").stderr
    assert "open to anyone who can reach the node (0.0.0.0), who has its API key" in started
    pid = box.servers()[0]["pid"]
    assert "has an API key and the new server has none" in box.run("up", "llm", "--yes", status=1).stderr
    assert is_alive(pid)
    assert "any user of the node (127.0.0.1), with no API key" in box.run("check", "llm", "--set=host=").stdout
    assert box.up(options=["--force"])["state"] == "ready"


def test_a_key_in_a_variable_or_a_wrapper_counts_and_vllm_listens_everywhere(box):
    wrapper = box.write("serve", f'#!/bin/sh\nVLLM_API_KEY=a-long-enough-key exec {" ".join(SCRIPTED_VLLM)} "$@"\n')
    wrapper.chmod(0o755)
    box.profile(engine="vllm", command=[str(wrapper)])
    box.up()
    wait_for((box.record(1) / "process.json").exists)
    assert "(0.0.0.0), who has its API key" in box.run("check", "llm").stdout
    box.profile(engine="vllm", command=SCRIPTED_VLLM)
    assert "the new server has none" in box.run("check", "llm", status=1).stdout


def test_every_example_listens_on_loopback_or_has_a_key(box):
    for example in box.json("profile", "list")["examples"]:
        profile = box.json("profile", "import", example["name"], f"--example={example['name']}")
        for role in profile.get("roles", {"": {}}).values():
            flags = {**profile["flags"], **role.get("flags", {})}
            host = flags.get("host", "0.0.0.0" if profile["engine"] == "vllm" else "127.0.0.1")
            assert host == "127.0.0.1" or "api-key" in flags, example["name"]


@pytest.mark.parametrize(
    ("command", "engine", "flags"),
    [
        (SCRIPTED_VLLM, "vllm", {"faults": "reranker"}),
        (SCRIPTED_VLLM, "vllm", {"headless": True}),
        (SCRIPTED, "sglang", {"node-rank": 1, "nnodes": 2, "tp-size": 2, "faults": "no-ready-line"}),
    ],
    ids=["reranker", "vllm-follower", "silent-sglang-follower"],
)
def test_a_server_that_completes_no_text_becomes_ready(box, command, engine, flags):
    box.profile(flags=flags, engine=engine, command=command)
    box.up(options=["--detach"])
    assert box.json("wait", "--timeout=30")["state"] == "ready"


def test_the_plan_of_a_follower_does_not_say_that_it_can_be_reached(box):
    box.profile(flags={"headless": True}, engine="vllm", command=SCRIPTED_VLLM)
    assert box.json("check", "llm")["reach"] == [None]


@pytest.mark.parametrize("edits", [["api-key=", "api-key-file=~/no-keys"], ['api-key=","']], ids=["file", "list"])
def test_an_empty_set_of_keys_counts_as_no_key(box, edits):
    program, model = rigs.llama()
    box.write("local/no-keys", "# none yet\n")
    box.profile(flags={"m": model, "t": 1, "api-key": "a-long-enough-key"}, engine="llamacpp", command=[program])
    box.up()
    words = [f"--set={edit}" for edit in [*edits, "host=0.0.0.0"]]
    assert "the new server has none" in box.run("check", "llm", *words, status=1).stdout


def test_a_mistyped_reference_does_not_become_the_key(box):
    box.profile(flags={"api-key": {"path": "/etc/key"}})
    assert "not a reference to a secret" in box.run("up", "llm", "--yes", status=2).stderr
