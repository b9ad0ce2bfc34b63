"""Recorded traffic, stalls and alerts on real SGLang and vLLM. Their timings need a CPU that does nothing else."""

import time

import pytest

from tests.support import after_ready, whole_loop
from tests.support.after_ready import KEY, Pager, limit_of_kind, server_of
from tests.support.load import Client, Measured
from tests.support.waiting import wait_for


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("engine", [whole_loop.sglang, whole_loop.vllm])
def test_a_keeper_records_judges_and_alerts(box, engine):
    command, env, more_slots, _ = engine()
    pager = Pager(box)
    flags = {"api-key": KEY, more_slots.partition("=")[0]: 2}
    box.profile(flags=flags, command=list(map(str, command)), env=env, engine=engine.__name__, on_alert=pager.command)
    box.up()
    assert (server_of(box)["health"], server_of(box)["traffic"]["requests"]) == ("ok", 0)
    print(after_ready.recorded_figures_agree_with_a_client(box, streams=3, tokens=12, seconds=40))

    client = Client(box.port, KEY)
    with client.load(streams=5, tokens=30):
        limit = wait_for(lambda: limit_of_kind(box, "slots"), 60, box.servers, pause=1)
    assert limit["edits"][0].startswith(more_slots.partition("=")[0])
    box.run("check", "llm", *(f"--set={edit}" for edit in limit["edits"]))

    long_prefill = Measured()
    client.stream(long_prefill, tokens=2, words=1800)
    print(f"A prefill of {time.time() - long_prefill.began:.0f} s raised {pager.events()}.")
    assert not pager.events()

    print(after_ready.refusals_are_counted_exactly(box, too_long_words=6000))
    assert server_of(box)["health"] == "degraded"
    print(after_ready.a_frozen_scheduler_is_stalled_and_recovers(box, pager, streams=2, tokens=30))
    print(after_ready.a_crash_runs_the_hook_once(box, pager))
