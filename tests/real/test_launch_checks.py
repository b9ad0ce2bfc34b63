"""Checks that depend on what the node's agent sees: the stand-in driver, a wrapper's last run, a missing package."""

import shutil

import pytest

from tests.support.box import SCRIPTED, free_port


@pytest.fixture
def box(box):
    box.env |= box.gpu_env(4)
    return box


def problems(box, *edits, status=0):
    found = box.json("check", "llm", *(f"--set={edit}" for edit in edits), status=status)["problems"]
    return [(problem["severity"], problem["cause"]) for problem in found]


def test_memory_that_the_driver_gives_no_size_for_is_the_running_servers(box):
    box.profile(flags={"device": "cuda", "tp-size": 2})
    pid = box.up()["pid"]
    box.gpu_state(f"0 proc {pid} -1", "0 used 70000", f"1 proc {pid} -1", "1 used 30000")
    assert problems(box) == []
    box.gpu_state()


def test_an_unknown_error_refuses_only_where_the_gpu_gives_no_memory(box):
    box.profile(flags={"device": "cuda"})
    box.gpu_state("0 error 999 PowerUsage")
    assert problems(box) == [("warning", "cuda_fault")]
    box.gpu_state("0 error 999")
    assert problems(box, status=1) == [("error", "cuda_fault")]


@pytest.mark.outside_ci
def test_a_wrapper_is_taken_at_its_last_run_until_it_is_edited(box):
    def write_wrapper(line):
        wrapper = box.write("serve", f'#!/bin/sh\n{line}\nexec {" ".join(SCRIPTED)} "$@"')
        wrapper.chmod(0o755)
        return str(wrapper)

    def run_once():
        box.gpu_state()
        box.up()
        box.run("down", "--yes")
        box.gpu_state(f"0 proc {other.pid} 70000", "0 used 70000")

    other = box.spawn(["sleep", "600"])
    flags = {"model-path": str(box.root / "model"), "device": "cuda", "tp-size": 2}
    box.profile(flags=flags, command=[write_wrapper("")])
    run_once()
    assert problems(box, status=1) == [("error", "gpu_occupied")]
    write_wrapper("export CUDA_VISIBLE_DEVICES=2,3")
    assert problems(box) == [("warning", "gpu_occupied")]
    run_once()
    assert problems(box) == []


def test_a_router_that_cannot_start_is_refused_before_its_workers_do(box):
    roles = {"prefill": {}, "decode": {"flags": {"port": free_port()}}, "router": {"flags": {"port": free_port()}}}
    box.profile(roles=roles)
    assert ("error", "bad_flag") in problems(box, "roles.router.polcy=random", status=1)
    shutil.rmtree(box.root / "site" / "sglang_router")
    assert "sglang-router is not installed" in box.run("up", "llm", "--yes", status=1).stderr
    assert box.json("runs")["total"] == 0
