"""Opening a log at a time, through the real agent."""

import json
import time

import pytest

from servedeck.backends.nodes.log_rows import Rows
from servedeck.backends.operations.logs import load_moment
from servedeck.backends.protocol.operations.watching import LogSource
from servedeck.backends.runs.lookup import open_run
from servedeck.profiles.errors import ServedeckError

START = 1_800_000_000
LINES = 30_000


def past_run(box, run, log):
    box.record(run).mkdir(parents=True)
    record = {"format": 1, "engine": "sglang", "port": box.port, "run": run, "started": START, "argv": ["serve"]}
    (box.record(run) / "run.json").write_text(json.dumps(record))
    (box.record(run) / "status.json").write_text(json.dumps({"format": 1, "ended": START + LINES}))
    (box.record(run) / "log").write_text(log)


def line_at(second):
    """Masking makes it longer, and its bytes are more than its characters."""
    clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(START + second))
    key = " api_key=k" if second % 1000 == 3 else ""
    return f"[{clock}] step {second} {'█' * 30}{key}\n"


async def test_the_row_of_a_time_is_found_whether_it_was_loaded_or_not(box, open_fleet):
    past_run(box, 1, "".join(map(line_at, range(LINES))))
    past_run(box, 2, "a line with no time\n")
    node = await open_fleet().connect("local")
    book = (await open_run(node, 1)).book
    rows = Rows(book)
    assert book.gaps and not any(row.text.startswith("step 15000 ") for row in rows.current())
    for second in (0, 50, 15_000, 15_007, LINES - 1):
        position = await load_moment(node, LogSource(run=1), book, START + second)
        assert next(row for row in rows.current() if row.offset >= position).text.startswith(f"step {second} ")
    assert await load_moment(node, LogSource(run=1), book, START + LINES) > rows.current()[-1].offset
    with pytest.raises(ServedeckError, match="no date and time"):
        await load_moment(node, LogSource(run=2), book, START)
