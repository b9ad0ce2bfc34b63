"""The load generator beside aiohttp, against a server of known rate."""

import asyncio
import json
import statistics
import time

import aiohttp

from servedeck.backends.measure import arrivals
from tests.benchmarks.measuring import Figure, medians

RATE, CHUNK_TOKENS, TOKENS = 80, 4, 400


async def _aiohttp_cost(port, streams):
    """Microseconds of CPU for each event, doing the least that a benchmark must: parse it and note its time."""
    body, times = {"model": "scripted", "messages": [], "stream": True, "max_tokens": TOKENS}, []

    async def ask(session):
        async with session.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {") and json.loads(line[6:])["choices"]:
                    times.append(time.perf_counter())

    began = time.process_time()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(ask(session) for _ in range(streams)))
    assert len(times) >= streams * TOKENS / CHUNK_TOKENS
    return (time.process_time() - began) * 1e6 / (streams * TOKENS / CHUNK_TOKENS)


def generator(box):
    box.profile(flags={"tok-s": RATE, "chunk-tokens": CHUNK_TOKENS})
    box.up()

    def level(streams, tokens=TOKENS):
        return box.json("bench", f"--concurrency={streams}", f"--requests={streams}", f"--max-tokens={tokens}")[
            "levels"
        ][0]

    for streams in (1, 64, 256):
        found = level(streams, 4 * TOKENS)
        yield Figure(f"{streams} streams: error of decode tok/s", 100 * abs(found["decode_tok_s"] / RATE - 1), "%", 2)
        yield Figure(
            f"{streams} streams: error of total tok/s", 100 * abs(found["total_tok_s"] / RATE / streams - 1), "%", 2
        )

    def cost():
        found = level(256)
        return found["client_cpu"] * found["seconds"] * 1e6 / (found["output_tokens"] / CHUNK_TOKENS)

    ours, theirs = medians([cost, lambda: asyncio.run(_aiohttp_cost(box.port, 256))], 3)
    yield Figure("256 streams: CPU for each event", ours, "us", 1, theirs)


def open_loop(box):
    """By the times at which the server read the requests, which owe nothing to the generator's own clock."""
    seen = box.root / "arrivals"
    box.profile(flags={"step-ms": 20, "arrivals-file": str(seen)})
    box.up()
    count = 200 * 30
    (level,) = box.json("bench", "--rate=200", "--duration=30s", "--max-tokens=16", "--yes")["levels"]
    assert (level["requests"], level["errors"]) == (count, 0)
    yield Figure("Open loop at 200/s: p99 late, own clock", level["late_ms"]["p99"], "ms", 5)
    read_at = map(float, seen.read_text().split()[-count:])
    offsets = [read - due for read, due in zip(read_at, arrivals.poisson(200, count, seed=1), strict=True)]
    late_ms = [(offset - min(offsets)) * 1000 for offset in offsets]
    yield Figure("The same, as the server read them", statistics.quantiles(late_ms, n=100)[-1], "ms", 5)
