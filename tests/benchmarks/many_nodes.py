"""The console on many nodes over real SSH. Each node is an agent of its own on this machine, with 8 stand-in GPUs."""

import contextlib
import getpass
import time
from typing import NamedTuple

from servedeck.backends.agent.processes import procs
from tests.benchmarks.console import child_of, serve
from tests.benchmarks.measuring import Figure, cpu_seconds, megabytes, proc_field, rates
from tests.support.sshd import Sshd
from tests.support.tmux import Tmux

MOST_NODES = 256
KEY_LOOKUP_S = 3
"""Spreads the logins out. Agents that all start at once on one machine take too long to greet the console."""
CONNECT_S = 600
SETTLE_S = 15
MEASURE_S = 30
LINEAR = 1.25
"""How much more each further node may cost among 256 than among 64."""


class Use(NamedTuple):
    cpu: float
    console_mb: float
    agent_mb: float
    sent_by_each: float
    """It falls if this machine cannot keep all the agents going, which would flatter the console."""


def _watch(box, sshd, count):
    with contextlib.closing(Tmux(box, (160, 47))) as tmux:
        tmux.open(*(f"gpu{number}" for number in range(count)), sshd.option)
        all_connected = f"{count} of {count} nodes connected" if count > 1 else "ssh ok"
        tmux.see(all_connected, CONNECT_S)
        time.sleep(SETTLE_S)
        console = child_of(tmux.pids()[1])
        agents = [pid for pid in procs.descendants([sshd.process.pid], procs.table()) if "python" in procs.title(pid)]
        assert len(agents) == count

        def kilobytes_sent():
            return sum(proc_field(agent, "io", "wchar") for agent in agents) / 1000

        cpu, sent = rates([lambda: 100 * cpu_seconds(console), kilobytes_sent], MEASURE_S)
        assert all_connected in tmux.screen()
        return Use(cpu, megabytes(console), max(map(megabytes, agents)), sent / count)


def _one_sshd_for_all(box, name, *more_settings):
    driver = {key: value for key, value in box.env.items() if "NVML" in key or "LD_" in key}
    settings = [
        f"MaxStartups {MOST_NODES}",
        "AuthorizedKeysFile none",
        f'AuthorizedKeysCommand /bin/sh -c "sleep {KEY_LOOKUP_S}; cat {box.root}/{name}/authorized_keys"',
        f"AuthorizedKeysCommandUser {getpass.getuser()}",
        *more_settings,
    ]
    sshd = Sshd(box, name, driver, "\n".join(settings))
    for number in range(MOST_NODES):
        sshd.alias(f"gpu{number}")
    return sshd


def _figures(title, use):
    yield Figure(f"{title}: console CPU", use.cpu, "%", 25)
    yield Figure(f"{title}: console memory", use.console_mb, "MB", 250)
    yield Figure(f"{title}: each agent sends", use.sent_by_each, "kB/s", 2)


def nodes(box):
    """Each agent has a process namespace of its own, and so sees neither a server nor the other agents."""
    box.env |= {**box.gpu_env(8), "FAKE_NVML_PIDS": "1"}  # only the values of a GPU that is in use keep changing
    alone = 'ForceCommand exec unshare --map-root-user --pid --fork --mount-proc sh -c "$SSH_ORIGINAL_COMMAND"'
    sshd = _one_sshd_for_all(box, "idle", alone)
    uses = {}
    for count in (8, 64, MOST_NODES):
        uses[count] = _watch(box, sshd, count)
        yield from _figures(f"{count} nodes", uses[count])
    among_64 = (uses[64].cpu - uses[8].cpu) / (64 - 8)
    among_most = (uses[MOST_NODES].cpu - uses[64].cpu) / (MOST_NODES - 64)
    yield Figure("CPU of a further node: beyond 64, and up to it", among_most, "%", LINEAR, among_64)


def nodes_with_servers(box):
    """The agents share one server, and see each other's processes. Two cores carry fewer than 200 such agents."""
    serve(box)
    sshd = _one_sshd_for_all(box, "local")
    for count in (1, 8, 64):
        use = _watch(box, sshd, count)
        yield from _figures(f"{count} nodes with a server", use)
        yield Figure(f"{count} nodes with a server: agent memory", use.agent_mb, "MB", 40)
