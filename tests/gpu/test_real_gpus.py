"""What only a real NVIDIA GPU can show. SERVEDECK_TORCH names a Python with a CUDA torch; by default, this one."""

import inspect
import os
import subprocess
import sys

import pytest

from servedeck.backends.agent.probe import rank as probe_rank
from tests.gpu.nvidia_smi import read_gpus
from tests.support.waiting import wait_for

TORCH = os.environ.get("SERVEDECK_TORCH", sys.executable)
HOLD = "import sys, torch\nheld = []\nwhile sys.stdin.readline():\n"
HOLD += "    held.append(torch.ones(1 << 30, dtype=torch.uint8, device='cuda'))\n"
HOLD += "    torch.cuda.synchronize()\n    print(flush=True)"


pytestmark = [
    pytest.mark.skipif(not read_gpus(), reason="there is no NVIDIA GPU"),
    # On one worker with test_engine.py, whose server would upset these readings.
    pytest.mark.xdist_group("gpu"),
]


@pytest.fixture(autouse=True)
def driver(box):
    box.env |= {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    box.env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"


@pytest.fixture
def torch():
    if subprocess.run([TORCH, "-c", "import torch; assert torch.cuda.is_available()"], capture_output=True).returncode:
        pytest.skip("there is no CUDA torch; set SERVEDECK_TORCH")
    return TORCH


def gpus(box):
    return box.json("status")["nodes"][0]["gpus"]


def test_the_readings_agree_with_nvidia_smi(box):
    for ours, theirs in zip(gpus(box), read_gpus(), strict=True):
        assert (ours["uuid"], ours["name"]) == (theirs.uuid, theirs.name)
        assert ours["memory_used_mib"] == pytest.approx(theirs.used_mib, abs=64)
        assert ours["memory_total_mib"] == pytest.approx(theirs.total_mib, abs=64)


def test_a_known_allocation_shows_and_goes(box, torch):
    used = [gpus(box)[0]["memory_used_mib"]]
    holder = box.spawn([torch, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    for _ in range(2):
        holder.stdin.write(b"\n")
        holder.stdout.readline()
        used.append(gpus(box)[0]["memory_used_mib"])
    assert used[2] - used[1] == pytest.approx(1024, abs=16)
    holder.kill()
    wait_for(lambda: gpus(box)[0]["memory_used_mib"] <= used[0] + 64)


def test_one_rank_takes_the_cuda_path_with_events_and_a_graph(box, torch):
    job = f'"backend": "nccl", "world": 1, "rank": 0, "local_rank": 0, "rendezvous": "file://{box.root}/store"'
    job = f'{{{job}, "sizes": [14336], "repeats": 3, "timeout_s": 60}}'
    output = box.spawn(
        [torch, "-c", inspect.getsource(probe_rank), job], stdout=subprocess.PIPE, text=True
    ).communicate()[0]
    assert '"correct": true' in output and '"graph_us"' in output and '"phase": "done"' in output


@pytest.mark.skipif(len(read_gpus()) < 2, reason="an allreduce takes two GPUs")
def test_an_allreduce_across_gpus(box, torch):
    result = box.json("probe", f"--python={torch}", "--ranks=2", "--sizes=14KiB,64MiB", "--variant=NCCL_P2P_DISABLE=1")
    small, large = result["sizes"]
    assert (result["backend"], small["correct"], large["correct"]) == ("nccl", True, True)
    assert 0 < small["graph_latency_us"] < large["latency_us"] and result["transports"] and result["topology"]["links"]
    assert {via[:3] for _, _, via in result["variants"][0]["transports"]} <= {"SHM", "NET"}
    box.wait_until_empty()
