"""What a queue of trials costs beyond its engine and its load."""

import time

from tests.benchmarks.measuring import Figure

TRIALS = 8


def queue(box):
    """The scripted server starts and answers almost at once, so the whole time is counted as servedeck's own."""
    box.profile()
    box.up()
    values = ",".join(str(value) for value in range(1, TRIALS + 1))
    words = [f"--sweep=max-running-requests={values}", "--launches=0", "--requests=1", "--max-tokens=8"]
    began = time.monotonic()
    box.run("ab", "llm", *words, "--no-rollback", "--yes")
    seconds = time.monotonic() - began
    yield Figure(f"Launches for {TRIALS} trials", box.json("runs")["total"] - 1, "launches", TRIALS)
    yield Figure("Own time for each trial", seconds / TRIALS, "s", 3)
