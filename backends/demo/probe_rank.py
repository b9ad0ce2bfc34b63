"""Takes the place of the probe's rank on a simulated node: a latency, a bandwidth and some noise."""

import json
import os
import random
import sys
import time
from dataclasses import dataclass
from typing import Any

LAUNCH_US = 14
LARGEST_GRAPH_BYTES = 1 << 20


@dataclass(frozen=True)
class Job:
    """What the supervisor tells a rank. This file is sent alone, so it cannot import the real rank's."""

    backend: str
    world: int
    sizes: list[int]
    repeats: int
    rendezvous: str
    timeout_s: float
    rank: int
    local_rank: int


def say(**fields: Any) -> None:
    print("@probe " + json.dumps(fields), flush=True)


def is_direct() -> bool:
    return os.environ.get("NCCL_P2P_LEVEL") == "SYS"


def is_through_host() -> bool:
    return os.environ.get("NCCL_P2P_DISABLE") == "1"


def latency_us(world: int) -> float:
    usual = 10 + 9 * world
    if is_direct():
        return usual * 0.55
    if is_through_host():
        return usual * 1.25
    if os.environ.get("NCCL_PROTO"):
        return usual * 0.9
    return usual


def uses_narrow_gpu() -> bool:
    with open(os.path.join(os.environ["SERVEDECK_SCOPE"], "gpus.json")) as file:
        narrow = json.load(file)["narrow"]
    return any(uuid.endswith(f"-{narrow}") for uuid in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))


def bandwidth_gb_s() -> float:
    if is_direct():
        full = 22
    elif os.environ.get("NCCL_PROTO"):
        full = 9
    else:
        full = 14
    return full / 2 if uses_narrow_gpu() else full


def write_nccl_log(job: Job, path: str) -> None:
    peer = (job.rank + 1) % job.world
    shares_switch = job.rank // 2 == peer // 2
    via = "P2P/CUMEM" if is_direct() or (shares_switch and not is_through_host()) else "SHM/direct/direct"
    with open(path, "w") as log:
        log.write(f"NCCL INFO Channel 00 : {job.rank}[{job.rank}] -> {peer}[{peer}] via {via}\n")


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    gb_s = bandwidth_gb_s()
    if "NCCL_DEBUG_FILE" in os.environ:
        write_nccl_log(job, os.environ["NCCL_DEBUG_FILE"])
    say(phase="init", torch="simulated", nccl="simulated")
    for size in job.sizes:
        say(phase="measure", bytes=size)
        time.sleep(0.15 * float(os.environ.get("SERVEDECK_DEMO_PACE", 1)))
        typical_us = latency_us(job.world) + size / gb_s / 1000
        graph_us = [typical_us * random.uniform(0.98, 1.03) for _ in range(job.repeats)]
        say(size=size, eager_us=[each + LAUNCH_US for each in graph_us], correct=True)
        if size <= LARGEST_GRAPH_BYTES:
            say(size=size, graph_us=graph_us)
    say(phase="done")
    sys.stdin.read()


if __name__ == "__main__":
    main()
