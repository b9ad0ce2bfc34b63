"""Traffic, health and alerts on one GPU. One launch with few slots and a small KV pool serves all, in this order."""

import contextlib
import subprocess
import time

import pytest

from tests.gpu.steps import ON_ONE_GPU
from tests.support import after_ready
from tests.support.after_ready import KEY, Pager, limit_of_kind
from tests.support.load import Client
from tests.support.waiting import wait_for

pytestmark = ON_ONE_GPU
SLOTS = 16
KV_TOKENS = 12000
ENERGY_TOLERANCE = 0.15


@pytest.fixture(scope="module")
def pager(commands):
    return Pager(commands.box)


@pytest.fixture(scope="module")
def box(commands, launcher, settings, pager):
    box = commands.box
    flags = {"model-path": settings.model, "host": "127.0.0.1", "enable-metrics": True, "api-key": KEY}
    box.profile(flags=flags, command=settings.command, gpus=[settings.gpu_index], on_alert=pager.command)
    edits = [
        f"mem-fraction-static={settings.fraction}",
        f"max-running-requests={SLOTS}",
        f"max-total-tokens={KV_TOKENS}",
    ]
    launcher.up("few-slots", edits).require_ready()
    with Client(box.port, KEY).load(2 * SLOTS, tokens=32) as warm_up:  # kernels are compiled when a shape is first met
        wait_for(lambda: len(warm_up.ttfts_ms) > 4 * SLOTS, 120)
    commands.json("history")
    return box


@contextlib.contextmanager
def energy_counter(settings):
    """The driver's own count, in joules."""
    import pynvml

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(settings.gpu_index)
    yield lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000
    pynvml.nvmlShutdown()


def test_connect_and_ask_reach_the_model(box, note):
    connection = box.json("connect")
    answer = box.json("ask", "Hello", "--max-tokens=128", "--temperature=0")
    note(f"First token {answer['ttft_ms']} ms, {answer['decode_tok_s']} tok/s.")
    assert answer["text"] and answer["model"] == connection["model"] and connection["needs_key"]
    if subprocess.run(["sh", "-c", "command -v curl"], capture_output=True).returncode == 0:
        env = {**box.env, "SERVEDECK_API_KEY": KEY}
        assert b'"choices"' in subprocess.check_output(["sh", "-c", connection["curl"]], env=env)


def test_recorded_figures_agree_with_a_client(box, settings, note):
    with energy_counter(settings) as joules:
        began = time.time()
        before = joules()
        note(after_ready.recorded_figures_agree_with_a_client(box, streams=SLOTS + 8, tokens=256))
        summary = box.json("history", f"--since={began:.2f}")["summary"]
        counted = (joules() - before) / (summary["decode_tok_s"] * summary["window_s"])
    note(f"{summary['joules_per_token']} J a token, against {counted:.3f} by the driver's energy counter.")
    assert summary["joules_per_token"] == pytest.approx(counted, rel=ENERGY_TOLERANCE)


def test_no_request_is_in_flight_once_the_last_has_ended(box, note):
    with Client(box.port, KEY).load(SLOTS, tokens=256) as measured:
        wait_for(lambda: measured.tokens, 60)
        assert any("in flight" in problem["message"] for problem in box.json("check", "llm")["problems"])
    assert not any("in flight" in problem["message"] for problem in box.json("check", "llm")["problems"])


@pytest.mark.parametrize(
    ("kinds", "streams", "words", "tokens"),
    [(["slots"], 3 * SLOTS, 0, 256), (["kv", "preemption"], SLOTS, 2400, 1024)],
    ids=["slots", "kv"],
)
def test_it_names_what_limits_it(box, commands, note, kinds, streams, words, tokens):
    with Client(box.port, KEY).load(streams, tokens, words):
        found = wait_for(lambda: limit_of_kind(box, *kinds), 30, box.servers)
        commands.servedeck("status").output()
    note(f"{found['evidence']} Offered `{' '.join(found['edits'])}`.")
    assert found["edits"]


def test_refusals_are_counted_exactly(box, note):
    note(after_ready.refusals_are_counted_exactly(box, too_long_words=3 * KV_TOKENS))


def test_a_frozen_scheduler_is_stalled_and_recovers(box, pager, note):
    note(after_ready.a_frozen_scheduler_is_stalled_and_recovers(box, pager, streams=4, tokens=512))


def test_a_crash_runs_the_hook_once(box, commands, pager, note):
    note(after_ready.a_crash_runs_the_hook_once(box, pager))
    commands.servedeck("history").output()
