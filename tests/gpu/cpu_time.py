"""The CPU that whole process trees use, from /proc."""

import os
import time
from collections import defaultdict
from pathlib import Path


def _tree_seconds(roots):
    """For each root, the CPU seconds of it and all below it, with the children that they have reaped."""
    children = defaultdict(list)
    ticks = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text(errors="replace").rpartition(")")[2].split()
        except OSError:  # it has just ended
            continue
        pid = int(path.parent.name)
        children[int(fields[1])].append(pid)
        ticks[pid] = sum(int(field) for field in fields[11:15])  # utime, stime, cutime, cstime

    def ticks_below(pid):
        return ticks[pid] + sum(ticks_below(child) for child in children[pid])

    return [ticks_below(root) / os.sysconf("SC_CLK_TCK") for root in roots]


def percent_of_a_core(roots, seconds):
    """What each tree uses over the same span."""
    before = _tree_seconds(roots)
    time.sleep(seconds)  # the span is the measurement
    after = _tree_seconds(roots)
    return [100 * (end - start) / seconds for start, end in zip(before, after, strict=True)]
