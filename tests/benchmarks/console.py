"""The console and the agent, on 8 stand-in GPUs whose values keep changing."""

import asyncio
import contextlib
import gc
import json
import os
import random
import shutil
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from servedeck.backends.agent.processes import procs
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.protocol.messages import LogGrew, LogPiece, LogPosition
from servedeck.tui.app import Console
from servedeck.tui.panes import preload_panes
from tests.benchmarks.measuring import (
    Figure,
    Terminal,
    cpu_seconds,
    medians,
    megabytes,
    proc_field,
    rates,
    run_quietly,
    seconds_of,
)
from tests.support.box import SERVEDECK
from tests.support.still import NOW, node_in
from tests.support.tmux import Tmux

BIN, SECONDS = Path(sys.executable).parent, 40
EMPTY_APP = "from textual.app import App\nfrom textual.widgets import Label\nclass Empty(App):\n"
EMPTY_APP += "    def compose(self):\n        yield Label('drawn')\nEmpty().run()"

CHARTS_FILL_S = 240


class Use(NamedTuple):
    console_cpu: float
    agent_cpu: float
    keeper_cpu: float
    peer_cpu: float
    drawn: float
    peer_drawn: float
    logged: float
    sent: float
    console_mb: float
    agent_mb: float


def serve(box, **flags):
    box.profile(flags={"enable-metrics": True, "tok-s": 80, **flags})
    pid = box.up(options=["--detach"] * ("gate" in flags))["pid"]
    box.env |= {**box.gpu_env(8), "FAKE_NVML_PIDS": str(pid)}


def child_of(pid):
    return next(process.pid for process in procs.table().values() if process.parent == pid)


def _watch(box, options):
    """The console's and nvitop's use of the machine and of the terminal, side by side."""
    serve(box)
    box.start("bench", "--concurrency=4", "--max-tokens=1000", "--requests=1000")
    with contextlib.closing(Tmux(box, (160, 47))) as ours, contextlib.closing(Tmux(box, (160, 47))) as theirs:
        ours.open(*options)
        theirs.shell(f"{BIN}/nvitop -m full --interval 1")
        ours.see("(?s)tok/s now.*tokens a second")
        theirs.see("Processes")
        time.sleep(CHARTS_FILL_S)
        console, nvitop = child_of(ours.pids()[1]), child_of(theirs.pids()[1])
        agent, log = child_of(console), box.record(1) / "log"
        keeper = json.loads((box.record(1) / "status.json").read_text())["keeper"][0]
        outputs = [box.write(name, "") for name in ("ours", "theirs")]
        for tmux, output in zip((ours, theirs), outputs, strict=True):
            tmux("pipe-pane", f"cat >> {output}")
        counters = [lambda pid=pid: 100 * cpu_seconds(pid) for pid in (console, agent, keeper, nvitop)]
        counters += [lambda path=path: path.stat().st_size / 1000 for path in (*outputs, log)]
        counters += [lambda: proc_field(agent, "io", "wchar") / 1000]
        return Use(*rates(counters, SECONDS), megabytes(console), megabytes(agent))


def live(box):
    use = _watch(box, [])
    yield Figure("Console and agent: CPU", use.console_cpu + use.agent_cpu, "%", 1, use.peer_cpu)
    yield Figure("Console: terminal bytes", use.drawn, "kB/s", 2, use.peer_drawn)
    yield Figure("Console: memory", use.console_mb, "MB", 100)
    yield Figure("Agent: CPU", use.agent_cpu, "%", 0.3, use.peer_cpu)
    yield Figure("Agent: memory", use.agent_mb, "MB", 40)
    yield Figure("Agent: bytes beside the log's", use.sent - use.logged, "kB/s", 2)
    yield Figure("Keeper, answering a console: CPU", use.keeper_cpu, "%")


def refresh(box):
    use = _watch(box, ["--refresh=5"])
    yield Figure("With --refresh 5, console and agent: CPU", use.console_cpu + use.agent_cpu, "%", 0.5, use.peer_cpu)
    yield Figure("With --refresh 5: terminal bytes", use.drawn, "kB/s", 0.5, use.peer_drawn)


def start(box):
    serve(box)

    def first(argv, text):
        began = time.perf_counter()
        with contextlib.closing(Terminal(box, argv)) as terminal:
            terminal.see(text)
            return time.perf_counter() - began

    ours, empty = medians(
        [lambda: first([SERVEDECK], "/95.6"), lambda: first([sys.executable, "-c", EMPTY_APP], "drawn")]
    )
    yield Figure("First GPU figures on screen", ours, "s", 2, empty)
    commands = [[SERVEDECK, "status", "--json"], [BIN / "gpustat"]]
    ours, gpustat = medians([lambda argv=argv: run_quietly(box, argv)[0] for argv in commands])
    yield Figure("status --json", ours, "s", 0.5, gpustat)


def latency(box):
    serve(box, gate=str(box.root / "never"))
    with (
        contextlib.closing(Terminal(box, [SERVEDECK])) as terminal,
        (box.record(1) / "log").open("a", buffering=1) as log,
    ):
        terminal.see("Load weight begin")
        lines, keys = [], []
        for number in range(20):
            terminal.drain(random.uniform(0.1, 0.4))
            word = chr(ord("α") + number) * 12
            lines.append(seconds_of(lambda word=word: (log.write(word + "\n"), terminal.see(word))))
        terminal.drain(2)
        for _ in range(5):
            for key, text in (
                ("2", "origin"),
                ("3", "following"),
                ("4", "outcome"),
                ("5", "Press b"),
                ("1", "held by"),
            ):
                terminal.drain(0.2)
                keys.append(terminal.answer_time(key, text))
    yield Figure("Log line to screen, slowest of 20", 1000 * max(lines), "ms", 250)
    yield Figure("Key press, median", 1000 * statistics.median(keys), "ms", 50)
    yield Figure("Key press, slowest of 25", 1000 * max(keys), "ms", 50)


def runs(box):
    serve(box)
    box.run("down", "--yes", env={"FAKE_NVML_PIDS": ""})
    box.run("runs")
    record = json.loads((box.record(1) / "run.json").read_text())
    for number in range(2, 10_001):
        shutil.copytree(box.record(1), box.record(number))
        (box.record(number) / "run.json").write_text(json.dumps({**record, "run": number}))
    os.sync()
    with contextlib.closing(Terminal(box, [SERVEDECK])) as terminal:
        yield Figure("First GPU figures with 10,000 runs", seconds_of(lambda: terminal.see("/95.6")), "s")
        yield Figure("Their server's runs read, after that", seconds_of(lambda: terminal.see("Since run")), "s")
        terminal.drain(2)
        yield Figure("Runs pane with 10,000 runs", 1000 * terminal.answer_time("4", "outcome"), "ms", 50)


async def _day(box):
    fleet, sizes = Fleet(box.root), []
    node = fleet.nodes["box1"] = node_in("ready")
    app = Console(fleet, ["box1"])
    position = 10**6
    async with app.run_test(size=(160, 47)):
        preload_panes()  # which would else go on for simulated hours
        for second in range(86_400):
            stamp = time.strftime("[%Y-%m-%d %H:%M:%S]", time.gmtime(NOW + second))
            text = f"{stamp} Decode batch, #running-req: 9, gen throughput (token/s): {second}.5, #queue-req: 0\n"
            text += f'{stamp} INFO:     127.0.0.1:{second} - "POST /generate HTTP/1.1" 200 OK\n{stamp} note {second}\n'
            piece = LogPiece("text", position, position + len(text), text)
            position = piece.end
            node._on_event(LogGrew("run-42", [piece], LogPosition(position)))
            snapshot = node.snapshot
            used_mib = 80_000 + second % 9000
            gpus = tuple(replace(gpu, util=(second + gpu.index) % 100, used_mib=used_mib) for gpu in snapshot.gpus)
            node._on_event(replace(snapshot, time=NOW + second, gpus=gpus).changes_since(snapshot))
            if second % 10 == 0:
                app.update_now()
                await asyncio.sleep(0)
            if second % 3600 == 3599:
                gc.collect()
                sizes.append(megabytes(os.getpid()))
    assert app.crash is None, app.crash
    return max(sizes[-6:]) - max(sizes[:6])


def day(box):
    yield Figure("Memory growth, hour 6 to 24 of a simulated day", asyncio.run(_day(box)), "MB", 2)
