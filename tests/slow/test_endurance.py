import json
import random
import statistics
import subprocess

import pytest

from tests.support import rigs
from tests.support.box import SCRIPTED, free_port

PLAIN_LOOP = """import sys, time, torch, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo", "file://" + sys.argv[2], world_size=2, rank=int(sys.argv[1]))
tensor = torch.zeros(7168, dtype=torch.bfloat16)
for calls in (20, 350):
    began = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor)
print((time.perf_counter() - began) / calls * 1e6, flush=True)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.timeout(1800)
def test_100_restarts_leak_no_process_and_signal_no_bystander(box):
    # A bystander dies of any signal: one has a worker's name, and one is the same engine on another port.
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    bystanders = [
        box.spawn(["sglang::scheduler_TP0", "3600"], executable="sleep"),
        box.spawn([*SCRIPTED, "--port", free_port()], **quiet),
    ]
    box.profile()
    choices = random.Random(5)
    for _ in range(100):
        faults = ["fork", *choices.sample(["ignore-term", "crash", "die-silently", "fork"], choices.randint(0, 2))]
        fails = bool({"crash", "die-silently"} & set(faults))
        box.up(f"faults={json.dumps(faults)}", options=["--drain=0.2"], status=int(fails))
        assert list(box.processes().values()).count("sleep") == 2
    box.run("down", "--profile=llm", "--yes", "--drain=0.2")
    box.wait_until_empty(but=[bystander.pid for bystander in bystanders])
    assert [bystander.poll() for bystander in bystanders] == [None, None]


def test_the_probes_latency_is_within_the_spread_of_a_plain_torch_loop(box):
    ours, plain = [], []
    for number in range(9):
        ours.append(box.json("probe", f"--python={rigs.torch_python()}", "--sizes=14KiB")["sizes"][0]["latency_us"])
        argv = [[rigs.torch_python(), "-c", PLAIN_LOOP, rank, box.root / f"store{number}"] for rank in (0, 1)]
        ranks = [box.spawn(words, {"GLOO_SOCKET_IFNAME": "lo"}, stdout=subprocess.PIPE) for words in argv]
        plain.append(max(float(rank.communicate()[0]) for rank in ranks))
    print("probe", sorted(ours), "plain", sorted(plain))
    assert min(plain) <= statistics.median(ours) <= max(plain)
