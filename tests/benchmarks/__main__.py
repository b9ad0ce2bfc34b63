"""Measures every budget beside its peer: .venv/bin/python -m tests.benchmarks [NAME...]"""

import contextlib
import sys
import tempfile

from tests.benchmarks import agreement, capacity, console, keeping, load, logs, many_nodes, trials
from tests.support.box import Box

BENCHMARKS = [console.live, console.refresh, console.start, console.latency, console.runs]
BENCHMARKS += [many_nodes.nodes, many_nodes.nodes_with_servers]
BENCHMARKS += [logs.explain, logs.attach, load.generator, keeping.keeper, keeping.history, trials.queue]
BENCHMARKS += [load.open_loop, capacity.known, capacity.simulated]
BENCHMARKS += [agreement.paced, agreement.llama, agreement.llama_4_streams]
BENCHMARKS += [agreement.llama_short_prompts, agreement.llama_own_clock]
BENCHMARKS += [console.day]  # last: it grows this process, and a child's peak memory starts at its parent's

missed = 0
for benchmark in BENCHMARKS:
    if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(Box(folder)) as box:
            for figure in benchmark(box):
                print(figure, flush=True)
                missed += not figure.is_met
sys.exit(missed > 0)
