"""Steps that several of the checks take."""

import pytest

from tests.gpu.nvidia_smi import read_gpus

ON_ONE_GPU = [
    pytest.mark.skipif(not read_gpus(), reason="there is no NVIDIA GPU"),
    pytest.mark.xdist_group("gpu"),
    pytest.mark.timeout(900),
    pytest.mark.usefixtures("report"),
]


def bench_level(commands, *options):
    # Any exit status: a model that is made to write past its end may look suspect, which is no concern here.
    (level,) = commands.servedeck("bench", *options, "--json").document(status=None)["levels"]
    assert level["errors"] == 0, level.get("error_messages")
    return level


def require_close(ours, theirs, tolerance, note):
    note(f"{round(ours, 1):,} against {round(theirs, 1):,}: {ours / theirs - 1:+.1%}; {tolerance:.0%} allowed.")
    assert ours == pytest.approx(theirs, rel=tolerance)
