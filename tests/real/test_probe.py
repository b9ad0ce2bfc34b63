"""Real torch.distributed with gloo."""

import inspect
import json
import os
import re
import signal
import subprocess

import pytest

from servedeck.backends.agent.probe import rank as probe_rank
from tests.support import rigs
from tests.support.box import is_alive
from tests.support.sshd import Sshd
from tests.support.waiting import wait_for

WRONG_SUM = """import torch.distributed as dist
real = dist.all_reduce
def all_reduce(tensor):
    real(tensor)
    if dist.get_rank() == 1 and tensor.numel() > 1000:
        tensor[-1] += 1
dist.all_reduce = all_reduce
"""


MOCKED_CUDA = """import torch, torch.distributed as dist
from unittest.mock import create_autospec
for module, names in (
    (torch.cuda, "is_available set_device synchronize Event Stream CUDAGraph graph"),
    (torch.cuda.nccl, "version"),
    (dist, "is_nccl_available init_process_group barrier all_reduce"),
):
    for name in names.split():
        setattr(module, name, create_autospec(getattr(module, name)))
torch.cuda.stream = create_autospec(torch.cuda.stream)
torch.cuda.current_stream = create_autospec(torch.cuda.current_stream, return_value=torch.cuda.Stream())
torch.cuda.Event().elapsed_time.return_value = 5.0
zeros = torch.zeros
torch.zeros = lambda *size, dtype, device: zeros(*size, dtype=dtype)
"""


@pytest.fixture
def torch():
    return f"--python={rigs.torch_python()}"


def patched_torch(box, patch):
    """The option for an interpreter whose ranks run `patch` first."""
    script = box.write(
        "patch.py", f"{patch}import sys\nscript, sys.argv = sys.argv[2], ['-c', sys.argv[3]]\nexec(script)"
    )
    wrapper = f'#!/bin/sh\n[ $# = 3 ] && exec {rigs.torch_python()} {script} "$@"\nexit 0'
    box.write("python", wrapper).chmod(0o755)
    return f"--python={box.root}/python"


def test_sums_are_verified_and_bandwidths_follow_the_nccl_tests_formulas(box, torch):
    result = box.json("probe", torch, "--ranks=3", "--sizes=14KiB,1MiB", "--export=probe.csv")
    assert (result["backend"], result["world_size"]) == ("gloo", 3)
    assert [(row["bytes"], row["correct"]) for row in result["sizes"]] == [(14336, True), (1048576, True)]
    for row in result["sizes"]:
        assert row["algbw_gb_s"] == pytest.approx(row["bytes"] / 1e9 / (row["latency_us"] / 1e6))
        assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"] * 4 / 3)
    assert "says nothing about GPUs" in result["interpretation"]["sentence"]
    assert (box.root / "probe.csv").read_text().count("gloo") == 2
    box.wait_until_empty()


@pytest.mark.outside_ci
def test_no_nccl_setting_wins_under_gloo(box):
    slow = "import os, time, torch.distributed as dist\nreal = dist.all_reduce\n"
    slow += "dist.all_reduce = lambda tensor: (real(tensor), time.sleep(0.03 * ('NCCL_PROTO' not in os.environ)))\n"
    result = box.json("probe", patched_torch(box, slow), "--sizes=14KiB", "--variant=NCCL_PROTO=LL")
    assert result["variants"][0]["sizes"][0]["latency_us"] < 0.9 * result["sizes"][0]["latency_us"]
    assert result["winner"] is None and "no variant can win" in " ".join(result["notes"])


def test_two_nodes_over_ssh(box, torch):
    nodes = [Sshd(box, name, {"GLOO_SOCKET_IFNAME": "lo"}) for name in ("box1", "box2")]
    box.configure(nodes={"box1": {"address": "127.0.0.1"}})
    result = box.json("probe", "box1", "box2", nodes[0].option, torch, "--sizes=14KiB")
    assert (result["world_size"], result["nodes"], result["sizes"][0]["correct"]) == (2, ["box1", "box2"], True)
    box.wait_until_empty(but=[node.process.pid for node in nodes])


def test_a_wrong_sum_outranks_any_speed(box):
    result = box.json("probe", patched_torch(box, WRONG_SUM), "--sizes=1KiB,14KiB", status=1)
    assert [(row["correct"], row["wrong_ranks"]) for row in result["sizes"]] == [(True, []), (False, [1])]
    assert result["interpretation"]["sentence"].startswith("WRONG SUMS")


def test_the_nccl_path_fits_the_signatures_of_real_torch(box):
    """No GPU takes part: torch's CUDA calls are replaced by mocks that check their arguments."""
    job = {"backend": "nccl", "world": 1, "rank": 0, "local_rank": 0, "rendezvous": "", "sizes": [64], "repeats": 2}
    argv = [
        rigs.torch_python(),
        "-c",
        MOCKED_CUDA + inspect.getsource(probe_rank).replace("from __future__", "#"),
        json.dumps({**job, "timeout_s": 9}),
    ]
    output = box.spawn(argv, stdout=subprocess.PIPE, text=True).communicate()[0]
    messages = [json.loads(line.removeprefix("@probe ")) for line in output.splitlines() if line]
    assert {"size": 64, "eager_us": [100, 100], "correct": True} in messages  # 5 ms over 50 calls
    assert messages[-2:] == [{"size": 64, "graph_us": [50, 50]}, {"phase": "done"}]


def measuring(box, torch, *options):
    """A probe in the middle of its work, and its ranks."""
    sizes = ",".join(f"{size}MiB" for size in range(8, 64))
    probe = box.start("probe", torch, f"--sizes={sizes}", "--json", *options)
    ranks = json.loads(re.search(r"\[.*\]", next(line for line in probe.stderr if "ranks started" in line))[0])
    next(line for line in probe.stderr if line.startswith("timing"))
    return probe, ranks


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "Rank 1 was killed by signal 9"), (signal.SIGSTOP, "Rank 1 was suspended")]
)
@pytest.mark.outside_ci
def test_a_dead_or_hung_rank_is_reported_and_leaves_no_process(box, torch, number, words):
    probe, ranks = measuring(box, torch, "--timeout=35")
    os.kill(ranks[1], number)
    assert words in json.loads(probe.communicate()[0])["error"] and probe.returncode == 1
    assert not any(map(is_alive, ranks))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_cancel_or_a_lost_console_ends_every_rank(box, torch, number):
    probe, ranks = measuring(box, torch)
    os.kill(ranks[1], signal.SIGSTOP)  # so that it cannot end by finishing
    probe.send_signal(number)
    wait_for(lambda: not any(map(is_alive, ranks)), 20)


def test_what_is_missing_is_said_plainly(box, torch):
    assert "no Python with torch" in box.run("probe", status=1).stderr
    assert "has 0 GPUs" in box.run("probe", torch, "--backend=nccl", status=1).stderr
    assert "takes at least 2 ranks" in box.run("probe", torch, env=box.gpu_env(1), status=1).stderr
    assert "has no NCCL or sees no GPU" in box.json("probe", torch, env=box.gpu_env(2), status=1)["error"]


def test_a_server_that_was_stopped_for_a_probe_comes_back_although_the_console_is_lost(box, torch):
    box.env |= box.gpu_env()
    box.profile()
    pid = box.up()["pid"]
    box.gpu_state(f"* proc {pid} 100")
    assert "has no NCCL. Nothing was stopped" in box.run("probe", torch, "--restart", "--yes", status=1).stderr
    assert is_alive(pid)

    box.write("python", "#!/bin/sh\n[ $# = 2 ] || exec sleep 600").chmod(0o755)  # passes the checks; its ranks hang
    probe = box.start("probe", f"--python={box.root}/python", "--restart", "--yes")
    next(line for line in probe.stderr if "processes gone" in line)
    box.gpu_state()
    next(line for line in probe.stderr if "ranks started" in line)
    probe.kill()
    assert [box.json("wait")[key] for key in ("run", "state")] == [2, "ready"]
    wait_for(lambda: "sleep" not in box.processes().values())


@pytest.mark.outside_ci
def test_both_members_of_a_deployment_come_back_from_a_probe_although_the_console_is_lost(box):
    box.two_node_profile(env=box.gpu_env(1))
    pids = [member["pid"] for member in box.up()["members"]]
    box.gpu_state(*(f"* proc {pid} 100" for pid in pids))

    box.write("python", "#!/bin/sh\n[ $# = 2 ] || exec sleep 600").chmod(0o755)
    probe = box.start("probe", "a", "b", f"--python={box.root}/python", "--restart", "--yes")
    next(line for line in probe.stderr if "processes gone" in line)
    box.gpu_state()
    next(line for line in probe.stderr if "ranks started" in line)
    assert not any(map(is_alive, pids))
    probe.kill()
    assert [box.json("wait", name)["run"] for name in ("a", "b")] == [2, 2]


def test_busy_gpus_are_refused(box, torch):
    box.env |= box.gpu_env()
    box.gpu_state(f"1 proc {os.getpid()} 96000", "1 used 96000")
    assert "GPU 1 of local is in use" in box.run("probe", torch, status=4).stderr
    assert "could make the server run out" in box.run("probe", torch, "--force", status=4).stderr
