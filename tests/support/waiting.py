"""Tests wait on conditions. The time limit only turns a hang into a failure."""

import asyncio
import time


def wait_for(condition, seconds=60, explain=lambda: "", pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it never came true\n{explain()}"
        time.sleep(pause)
    return result


async def until(condition, seconds=60, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it never came true\n{explain()}"
        await asyncio.sleep(0.02)
    return result
