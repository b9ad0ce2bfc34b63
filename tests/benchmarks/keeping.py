"""A keeper with no console open, and the history that it leaves."""

import asyncio
import dataclasses
import json
import os
import random
import time

from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.period_files import DAY, PeriodWriter
from servedeck.backends.agent.store.records import Records
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.protocol.counts import Counts, Histogram
from servedeck.backends.protocol.traffic import GpuSample, Period
from servedeck.backends.serving.history import read_history
from servedeck.backends.serving.spans import TypedSpan
from servedeck.tui.render.history import history_lines
from tests.benchmarks.measuring import Figure, cpu_seconds, medians, megabytes, rates, run_quietly, seconds_of
from tests.support.box import SERVEDECK
from tests.support.load import Client
from tests.support.sshd import Sshd

SECONDS = 60
DAYS = 30


def _cost(box, sshd, what):
    keeper = json.loads((box.record(1, "box1") / "recording.json").read_text())["process"][0]
    with Client(box.port).load(streams=3, tokens=24):
        time.sleep(10)
        (cpu,) = rates([lambda: 100 * cpu_seconds(keeper)], SECONDS)
    assert len(box.json("history", "box1", sshd.option)["samples"][-1]["gpus"]) == 8
    yield Figure(f"{what}: CPU under load", cpu, "%", 0.2)
    yield Figure(f"{what}: memory", megabytes(keeper), "MB", 35)


def keeper(box):
    """On real SGLang, whose page of metrics has 100 kB. Over SSH it must compile its modules, which takes memory."""
    sshd = Sshd(box, "box1", box.gpu_env(8))
    box.sglang_profile(flags={"enable-metrics": True}, nodes=["box1"])
    pid = box.up(options=[sshd.option])["pid"]
    box.gpu_state(f"* proc {pid} 900")
    yield from _cost(box, sshd, "Keeper")
    time.sleep(30)
    log = box.record(1, "box1") / "log"
    (lines,) = rates([lambda: log.read_text().count("\n")], 70)
    yield Figure("Keeper: lines an hour in an idle log", 3600 * lines, "", 0)
    os.kill(json.loads((box.record(1, "box1") / "status.json").read_text())["keeper"][0], 9)
    box.run("watch", "box1", sshd.option)
    yield from _cost(box, sshd, "Keeper from `watch`")


def _histograms(chance, mean_s):
    """Each has samples in about ten buckets."""
    made = []
    for _ in range(997):
        times = (Histogram.of(chance.lognormvariate(0, 0.7) * mean_s, chance.randrange(1, 400)) for _ in range(25))
        made.append(sum(times, Histogram()))
    return made


def _busy_periods(start, end):
    chance = random.Random(1)
    latencies = {name: _histograms(chance, mean_s) for name, mean_s in (("ttft", 0.4), ("itl", 0.02), ("e2e", 9))}
    for moment in range(int(start), int(end), 10):
        gpus = [
            GpuSample(
                gpu, chance.randrange(200) / 2, 88000, chance.randrange(900, 7000) / 10, chance.randrange(80, 160) / 2
            )
            for gpu in range(8)
        ]
        tokens = {name: chance.randrange(10**5) for name in ("prefill_tokens", "cached_tokens", "decode_tokens")}
        times = {name: chance.choice(made) for name, made in latencies.items()}
        counts = Counts(requests=chance.randrange(500), errors=chance.randrange(3), preemptions=0, **tokens, **times)
        counts = dataclasses.replace(
            counts, queue=chance.choice(latencies["ttft"]), tpot=chance.choice(latencies["itl"])
        )
        yield Period(moment, moment + 10, 10, counts, 40.5, 2.5, chance.random(), 31234.5, tuple(gpus))


async def _week_on_screen(box, sshd):
    async with Fleet(box.root / "config" / "servedeck", str(sshd.ssh_config)) as fleet:
        node = await fleet.connect("box1")
        began = time.perf_counter()
        week = await read_history(node, node.state.servers[0], TypedSpan("7d"))
        history_lines(week, 160)
        assert week.summary.window_s > 6.99 * DAY
        return time.perf_counter() - began, len(week.periods)


def history(box):
    """An 8-GPU server that is busy for all of 30 days."""
    sshd = Sshd(box, "box1")
    box.profile(nodes=["box1"])
    box.up(options=[sshd.option])
    box.run("down", "box1", "--yes", sshd.option)
    records = Records(str(box.root / "box1" / "state" / "servedeck"))
    end = records.status(1).ready_at - 20
    records.write(1, parts.STATUS, dataclasses.replace(records.status(1), ready_at=end - DAYS * DAY))
    writer = PeriodWriter(records, 1)
    largest = 0
    for number, period in enumerate(_busy_periods(end - DAYS * DAY, end)):
        writer.add(period)
        if number % 360 == 0:
            largest = max(largest, sum(file.stat().st_blocks * 512 for file in os.scandir(records.path("history"))))
    yield Figure(f"History of {DAYS} days: most on disk", largest / 1e6, "MB", 20)
    seconds, periods = asyncio.run(_week_on_screen(box, sshd))
    yield Figure(f"A week over SSH, in {periods} samples", seconds, "s", 1)
    for span in ("7d", "24h"):
        argv = [SERVEDECK, "history", "box1", f"--since={span}", sshd.option]
        yield Figure(
            f"`history --since {span}` with its login", *medians([lambda argv=argv: run_quietly(box, argv)[0]], 3), "s"
        )
    export = ["history", "box1", "--since=30d", f"--export={box.root}/all.csv", sshd.option]
    yield Figure("Export of all 30 days", seconds_of(lambda: box.run(*export)), "s")
