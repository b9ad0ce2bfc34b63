"""tests/gpu/test_engine.py, unchanged, without a GPU. It says nothing about GPUs. `-s` shows each report."""

import pytest

from tests.support import rigs
from tests.support.gpu_rehearsal import Rehearsal

pytestmark = pytest.mark.timeout(1800)

CHECKS = 11


@pytest.fixture
def rehearsal(box):
    rigs.program("tmux")
    rigs.sglang()
    pytest.importorskip("nvitop", reason="nvitop comes with the dev extra")
    return Rehearsal(box)


def test_every_check_passes_on_a_replay_of_the_h200(rehearsal):
    rehearsal.use_h200_replay()
    # The stand-in driver spares nvitop the cost of a real one, so here a busy loop is the peer.
    rehearsal.install("nvitop", "#!/bin/sh\necho Processes\nwhile :; do :; done\n")
    assert [row.outcome for row in rehearsal.run()] == ["passed"] * CHECKS
    logs = {path.stem for path in (rehearsal.folder / "logs").iterdir()}
    assert logs == {"first", "too-low", "too-low-cured", "too-high", "too-high-cured"}


def test_every_check_fails_when_what_it_checks_is_wrong(rehearsal):
    rehearsal.use_h200_replay()
    rehearsal.env["REPLAY_MISBEHAVES"] = "1"
    rehearsal.install_nvidia_smi(error_mib=256)
    rehearsal.install("nvitop", "#!/bin/sh\necho Processes\nread line\n")
    rows = rehearsal.run()
    assert [row.outcome for row in rows] == ["FAILED"] * CHECKS
    # A first launch that failed would fail them all too, with nothing seen.
    assert all(row.seen for row in rows)


def test_what_a_cpu_can_do_runs_on_real_sglang(rehearsal):
    # The rig caps the pool, which would keep the fraction from sizing it.
    rehearsal.use_engine(rigs.sglang(), "--sleep-on-idle", "--max-total-tokens=100000000")
    rehearsal.env["SERVEDECK_GPU_FRACTION"] = "0.12"
    rehearsal.env["SERVEDECK_GPU_TOKENS"] = "32"
    # A CPU captures no graphs, and too high a fraction would take the host's memory.
    rows = rehearsal.run("-k", "not graph_capture and not too_high")
    assert len(rows) == CHECKS - 3
    for row in rows:
        if "engines benchmark" in row.check or "kv tokens" in row.check:
            # Here the speed and the free memory are the host's, and move with whatever else it runs. So these must
            # get as far as their comparison, whose verdict the replays test.
            assert "% allowed" in row.seen, row
        elif "nvitop" in row.check:
            assert "% of a core" in row.seen, row
        else:
            assert row.outcome == "passed", row
