"""The whole loop on real SGLang and vLLM."""

import pytest

from tests.support.whole_loop import import_restart_bench_roll_back_and_stop, sglang, vllm


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", [sglang, vllm])
def test_the_whole_loop(box, engine):
    import_restart_bench_roll_back_and_stop(box, engine)
