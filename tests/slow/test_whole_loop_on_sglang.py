"""The whole loop on real SGLang."""

import pytest

from tests.support.whole_loop import import_restart_bench_roll_back_and_stop, sglang


@pytest.mark.timeout(900)
def test_the_whole_loop(box):
    import_restart_bench_roll_back_and_stop(box, sglang)
