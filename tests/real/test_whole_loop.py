"""The whole loop on real llama-server, and one launch of real vLLM. The slow tier has the loop on the other two."""

import pytest

from tests.support.whole_loop import KEY, import_restart_bench_roll_back_and_stop, llamacpp, vllm

# A group starts before single tests, so these do not trail at the end.
pytestmark = [pytest.mark.xdist_group("engines"), pytest.mark.timeout(900)]


def test_vllm_is_launched_measured_and_stopped(box):
    command, env, edit, _ = vllm()
    box.profile(engine="vllm", command=command, env=env, flags={"api-key": KEY})
    launched = box.up(edit)
    assert (launched["state"], launched["flags"]["max_num_seqs"]) == ("ready", 4) and launched["kv_tokens"]
    (level,) = box.json("bench", "--concurrency=2", "--requests=2", "--max-tokens=12", "--ignore-eos")["levels"]
    assert (level["errors"], level["output_tokens"]) == (0, 24)
    assert KEY not in box.run("logs").stdout
    assert box.json("down", "--yes")["state"] == "stopped"
    box.wait_until_empty()


def test_the_whole_loop(box):
    import_restart_bench_roll_back_and_stop(box, llamacpp)
