"""The whole loop on real vLLM and llama-server. SGLang's takes longest, and is in the slow tier."""

import pytest

from tests.support.whole_loop import import_restart_bench_roll_back_and_stop, llamacpp, vllm


@pytest.mark.xdist_group("engines")  # a group starts before single tests, so these do not trail at the end
@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", [vllm, llamacpp])
def test_the_whole_loop(box, engine):
    import_restart_bench_roll_back_and_stop(box, engine)
