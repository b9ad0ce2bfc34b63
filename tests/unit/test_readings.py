"""Rates, sizes and hints, and which launch they belong to."""

import pytest

from servedeck.tui.render.launch import hint_lines
from tests.support.loglines import (
    AT,
    LLAMA,
    LLAMA_READY,
    OOM,
    crash,
    launch,
    logged,
    read,
    traceback,
)


def test_an_appended_launch_that_dies_before_its_flags_is_the_one_that_counts():
    frames = traceback("ValueError: bad page size", "server_args.py", "prepare_server_args").split("\n")
    frames.insert(1, '  File "sglang/launch_server.py", line 1, in <module>')
    report = read(launch("serving") + "\n".join(frames))
    assert (report.state, report.phase, report.flags) == ("failed", "init", {})


def test_the_notes_before_a_dump_belong_to_the_launch_that_follows():
    first, second = (f"{AT}Overlap is disabled, {which}\n" + launch("serving") for which in ("first", "second"))
    assert read(first + crash(OOM) + second).notes == ("Overlap is disabled, second",)


@pytest.mark.parametrize(("rank", "total"), [("DP{}", 200), ("MOE_DP{}", 100), ("TP{}", 100)])
def test_only_data_parallel_ranks_add_up(rank, total):
    line = "Decode batch, #running-req: 1, gen throughput (token/s): 100.0, #queue-req: 0"
    log = launch("serving") + "".join(logged(AT.replace("TP1", rank.format(n)), line) for n in (0, 1))
    assert read(log).throughput.total_tok_s == total


@pytest.mark.parametrize(
    "line", ["SWAKVPool mem usage: 9.00 GB, swa size: 4000, full size: 50000", "DSV4 pool sizes: full=50000, swa=4000"]
)
def test_a_pool_with_a_sliding_window_has_the_size_of_its_full_part(line):
    assert read(launch("weights") + logged(AT, "KV Cache is allocated. #tokens: 4000", line)).kv_tokens == 50000


def slot_rate(second, slot):
    return f"0.{second:02}.000.000 I slot print_timing: id  {slot} | task 1 | n_decoded = 200, tg =  50.00 t/s\n"


def test_a_llama_slot_that_has_ended_no_longer_counts():
    serving = LLAMA + LLAMA_READY + slot_rate(10, 0)
    assert read(serving + slot_rate(11, 1)).throughput.total_tok_s == 100
    released = "0.10.500.000 I slot      release: id  0 | task 1 | stop processing\n"
    assert read(serving + released + slot_rate(11, 1)).throughput.total_tok_s == 50
    short = "0.50.000.000 I        eval time = 100.00 ms /  8 tokens ( 12.50 ms per token,  80.00 tokens per second)\n"
    assert read(serving + short).throughput.total_tok_s == 80


def test_llama_hints_are_about_the_last_launch_and_the_last_trial():
    offloaded = "load_tensors: offloaded {}/33 layers to GPU\n".format
    assert "Only 20 of 33" in read(LLAMA + offloaded(20)).hints[0]
    assert not read(LLAMA + offloaded(20) + offloaded(33)).hints
    without_gpu = "warning: no usable GPU found, --gpu-layers option will be ignored\n" + LLAMA + LLAMA_READY
    assert "NO GPU" in read(LLAMA + LLAMA_READY + without_gpu).hints[0]
    assert not read(without_gpu + LLAMA + LLAMA_READY).hints


@pytest.mark.parametrize(
    "log",
    [
        "warning: no usable GPU found, --gpu-layers option will be ignored\n" + LLAMA + LLAMA_READY,
        launch("capture"),
        launch("init") + logged(AT, "Could not reserve 127.0.0.1:30000 for the HTTP server: [Errno 98]"),
    ],
    ids=["no GPU", "little room for graphs", "port taken"],
)
def test_a_hint_that_threatens_the_launch_is_shown_first_as_a_warning(log):
    (row,) = hint_lines(("A harmless remark.", *read(log).hints), width=200, limit=1)
    assert row[-1][1] == "warn"
