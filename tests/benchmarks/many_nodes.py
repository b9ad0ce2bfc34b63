"""The console on many nodes over real SSH. Each node is an agent of its own on this machine, with 8 stand-in GPUs."""

import contextlib
import time
from typing import NamedTuple

from servedeck.backends.agent.processes import procs
from tests.benchmarks.console import child_of, serve
from tests.benchmarks.measuring import Figure, cpu_seconds, megabytes, rates
from tests.support.sshd import Sshd
from tests.support.tmux import Tmux

MOST_NODES = 256
CONNECT_S = 900
SETTLE_S = 15
MEASURE_S = 30
LINEAR = 1.25
"""How much more each further node may cost among 256 than among 64."""


class Use(NamedTuple):
    connect_s: float
    cpu: float
    console_mb: float
    agent_mb: float


def _watch(box, sshd, count):
    with contextlib.closing(Tmux(box, (160, 47))) as tmux:
        began = time.monotonic()
        tmux.open(*(f"gpu{number}" for number in range(count)), sshd.option)
        all_connected = f"{count} of {count} nodes connected" if count > 1 else "ssh ok"
        tmux.see(all_connected, CONNECT_S)
        connect_s = time.monotonic() - began
        time.sleep(SETTLE_S)
        console = child_of(tmux.pids()[1])
        (cpu,) = rates([lambda: 100 * cpu_seconds(console)], MEASURE_S)
        assert all_connected in tmux.screen()
        agents = [pid for pid in procs.descendants([sshd.process.pid], procs.table()) if "python" in procs.title(pid)]
        return Use(connect_s, cpu, megabytes(console), max(map(megabytes, agents)))


def nodes(box):
    serve(box)
    driver = {key: value for key, value in box.env.items() if "NVML" in key or "LD_" in key}
    sshd = Sshd(box, "local", driver, f"MaxStartups {MOST_NODES}")  # one sshd stands for them all
    for number in range(MOST_NODES):
        sshd.alias(f"gpu{number}")
    uses = {}
    for count in (1, 8, 64, MOST_NODES):
        use = uses[count] = _watch(box, sshd, count)
        yield Figure(f"{count} nodes over SSH: all connected", use.connect_s, "s")
        yield Figure(f"{count} nodes over SSH: console CPU", use.cpu, "%", 25)
        yield Figure(f"{count} nodes over SSH: console memory", use.console_mb, "MB", 250)
    yield Figure("Agent over SSH: memory", uses[1].agent_mb, "MB", 40)
    among_64 = (uses[64].cpu - uses[8].cpu) / (64 - 8)
    among_most = (uses[MOST_NODES].cpu - uses[64].cpu) / (MOST_NODES - 64)
    yield Figure("CPU of a further node: beyond 64, and up to it", among_most, "%", LINEAR, among_64)
