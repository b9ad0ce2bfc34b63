"""One rank of the allreduce probe. Runs alone under the server's own Python, so it imports nothing of ours."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import json
import os
import signal
import sys
import time
from typing import Any, Callable

MARK = "@probe "
WARM_UPS = 5
GRAPH_CALLS = 100
LARGEST_GRAPH_BYTES = 1 << 20


def say(**fields: Any) -> None:
    os.write(1, f"\n{MARK}{json.dumps(fields)}\n".encode())


class Rank:
    def __init__(self, job: dict[str, Any]) -> None:
        import torch
        import torch.distributed as dist

        self.torch, self.dist, self.job = torch, dist, job
        self.rank, self.world = job["rank"], job["world"]
        self.cuda = job["backend"] == "nccl"
        self.device = torch.device("cuda", job["local_rank"]) if self.cuda else torch.device("cpu")
        self.checks = 0

    def join(self) -> None:
        torch, options = self.torch, {}
        if self.cuda:
            if not self.dist.is_nccl_available() or not torch.cuda.is_available():
                raise SystemExit(f"torch {torch.__version__} here has no NCCL or sees no GPU")
            torch.cuda.set_device(self.device)  # first, or every rank leaves a context on GPU 0
            options["device_id"] = self.device
        else:
            torch.set_num_threads(1)
        say(
            phase="init",
            torch=torch.__version__,
            nccl=".".join(map(str, torch.cuda.nccl.version())) if self.cuda else None,
        )
        timeout = datetime.timedelta(seconds=self.job["timeout_s"])
        self.dist.init_process_group(
            self.job["backend"], self.job["rendezvous"], timeout, self.world, self.rank, **options
        )

    def sums_are_right(self, tensor: Any) -> bool:
        """New values each time, so that stale data cannot pass; small, so that bf16 adds them exactly."""
        self.checks += 1
        largest = max(2, min(16, 256 // self.world))
        values = [(rank + self.checks) % largest + 1 for rank in range(self.world)]
        values[0] = self.checks % 7 + 1
        tensor.fill_(values[self.rank])
        self.dist.all_reduce(tensor)
        return bool((tensor == sum(values)).all().item())

    def seconds(self, work: Callable[[], Any]) -> float:
        self.dist.barrier()
        if not self.cuda:
            began = time.perf_counter()
            work()
            return time.perf_counter() - began
        start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.torch.cuda.synchronize()
        start.record()
        work()
        end.record()
        self.torch.cuda.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def repeats(self, work: Callable[[], Any], calls: int) -> list[float]:
        return [self.seconds(work) / calls * 1e6 for _ in range(self.job["repeats"])]

    def reduce(self, tensor: Any, calls: int) -> None:
        for _ in range(calls):
            self.dist.all_reduce(tensor)

    def in_graph(self, tensor: Any) -> list[float]:
        cuda = self.torch.cuda
        side = cuda.Stream()
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            self.reduce(tensor, WARM_UPS)
        cuda.current_stream().wait_stream(side)
        cuda.synchronize()
        graph = cuda.CUDAGraph()
        # NCCL's watchdog thread queries events meanwhile, which the default mode takes for an error.
        with cuda.graph(graph, capture_error_mode="thread_local"):
            self.reduce(tensor, GRAPH_CALLS)
        graph.replay()
        return self.repeats(graph.replay, GRAPH_CALLS)

    def measure(self, size: int) -> dict[str, Any]:
        tensor = self.torch.zeros(size // 2, dtype=self.torch.bfloat16, device=self.device)
        correct = self.sums_are_right(tensor)
        tensor.zero_()  # timed on zeros: in-place sums of anything else reach infinity
        # The count depends on the size alone. Ranks that disagreed about it would deadlock.
        calls = max(2, min(50, (256 << 20 if self.cuda else 4 << 20) // size))
        self.reduce(tensor, WARM_UPS)
        result = {"eager_us": self.repeats(lambda: self.reduce(tensor, calls), calls)}
        return {**result, "correct": self.sums_are_right(tensor) and correct}

    def run(self) -> None:
        self.join()
        for size in self.job["sizes"]:
            say(phase="measure", bytes=size)
            say(size=size, **self.measure(size))
        # Last, since a failed capture can leave the communicator unusable.
        for size in self.job["sizes"] if self.cuda else []:
            if size <= LARGEST_GRAPH_BYTES:
                say(phase="graph", bytes=size)
                try:
                    zeros = self.torch.zeros(size // 2, dtype=self.torch.bfloat16, device=self.device)
                    say(size=size, graph_us=self.in_graph(zeros))
                except RuntimeError as error:
                    say(graph_error=str(error).splitlines()[0][:200])
                    break
        say(phase="done")


def main() -> None:
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: never outlive the supervisor
    say(phase="import")
    Rank(json.loads(sys.argv[1])).run()
    sys.stdin.read()  # stay until all ranks are done; tearing NCCL down can hang, so it is left to the exit
    os._exit(0)


if __name__ == "__main__":
    main()
