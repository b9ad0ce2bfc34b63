"""A run on a node in memory: its record, its log, and whether it lives. The real reader and judge give its state."""

import enum
from dataclasses import dataclass, replace

from servedeck.backends.agent.servers.judge import Observation, judge
from servedeck.backends.engines.reading.registry import reader_for
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.messages import LogPiece
from servedeck.backends.protocol.operations.runs import StoredRun
from servedeck.backends.protocol.readings import ProcessInfo, ServerReading, server_id
from servedeck.backends.protocol.records import RunStatus

OUT_OF_MEMORY = """\
[2026-01-01 00:00:00] Scheduler hit an exception: Traceback (most recent call last):
  File "model.py", line 1, in load
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.
"""
FIRST_PID = 1000


class Launch(enum.Enum):
    """How a launch goes, unless it `Fails`. One that hangs stays in its weights phase until the test ends that."""

    READY = enum.auto()
    HANGS = enum.auto()


@dataclass(frozen=True)
class Fails:
    """A launch that writes this to its log, and exits."""

    log: str = OUT_OF_MEMORY


class MemoryRun:
    """Each method that changes it has the node send a sample."""

    def __init__(self, node, record, keeper=None):
        self.node = node
        self.record = record
        self.keeper = keeper
        self.number = record.run
        self.id = server_id(record.run)
        self.status = RunStatus(record.port)
        self.log = ""
        self.stop = None
        self.summary = None
        self.effective = None
        self.facts = Facts()
        self.requests = 0
        self.tok_s = 0
        self.tokens = 0
        self.ttft_s = None
        self.answered = []
        """The time to the first token of each request."""

    @property
    def alive(self):
        """A run that waits for its keeper to start it counts too."""
        return not self.status.ended

    @property
    def is_running(self):
        return self.alive and self.status.pid is not None

    @property
    def state(self):
        return self.verdict().report.state

    def update(self, **changes):
        self.status = replace(self.status, **changes)
        self.node.changed()

    def start(self, launch):
        """The opening lines are SGLang's."""
        engine = ENGINES[self.record.engine]
        settings = engine.flags.settings(engine.requested(self.record.argv))
        arguments = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        self._log_line(f"server_args=ServerArgs({arguments})")
        self._log_line("Load weight begin. avail mem=78.00 GB")
        self.update(pid=FIRST_PID + self.number, launched=self.node.now)
        if launch is Launch.READY:
            self.become_ready()
        elif isinstance(launch, Fails):
            self.fail(launch.log)

    def become_ready(self):
        self._log_line("The server is fired up and ready to roll!")
        self.update(ready_at=self.node.now)

    def fail(self, log=OUT_OF_MEMORY):
        self.log += log
        self.update(ended=self.node.now, exit=1)

    def terminate(self):
        self._log_line("SIGTERM received. Draining requests and shutting down...")
        self.update(ended=self.node.now, exit=0)

    def serve(self, requests, tok_s, ttft_s=None):
        """Its counters grow at this rate as the node's clock advances. With a time, it answers a request a second."""
        self.ttft_s = ttft_s
        self.requests = requests
        self.tok_s = tok_s

    def serve_a_second(self):
        self.tokens += self.tok_s
        if self.ttft_s:
            self.answered.append(self.ttft_s)

    def _log_line(self, text):
        self.log += f"[2026-01-01 00:00:00] {text}\n"

    def log_from(self, start):
        return LogPiece("text", start, len(self.log), self.log[start:])

    def metrics(self):
        lines = [f"num_running_reqs {self.requests}", f'realtime_tokens_total{{mode="decode"}} {self.tokens}']
        if self.ttft_s:
            name = "time_to_first_token_seconds"
            lines += [f"{name}_sum {sum(self.answered)}", f"{name}_count {len(self.answered)}"]
            for edge in ("0.1", "0.2", "0.4", "0.8", "+Inf"):
                lines.append(f'{name}_bucket{{le="{edge}"}} {sum(one <= float(edge) for one in self.answered)}')
            lines += [f"num_requests_total {len(self.answered)}", "num_queue_reqs 0", "token_usage 0.27"]
        return "".join(f"sglang:{line}\n" for line in lines)

    @property
    def has_keeper(self):
        return self.keeper is not None and self.keeper.is_running

    def verdict(self):
        reader = reader_for(self.record.engine)()
        reader.feed(self.log)
        if not self.alive:
            reader.finish()
        observed = Observation(self.record, self.status, self.alive, self.has_keeper, self.stop)
        return judge(reader.report(exited=bool(self.status.exit)), observed)

    @property
    def process(self):
        return ProcessInfo(self.status.pid, " ".join(self.record.argv), self.record.user, self.record.started)

    def reading(self, replaced):
        verdict = self.verdict()
        return ServerReading(
            self.id,
            self.record.port,
            self.record,
            self.status,
            verdict.report,
            verdict.note,
            alive=self.alive,
            has_keeper=self.has_keeper,
            replaced=replaced,
            stop=self.stop,
            argv=tuple(self.record.argv),
            env=self.record.env,
            processes=(self.process,) if self.is_running else (),
            has_log=True,
            log_written=self.status.launched,
        )

    def stored(self):
        return StoredRun(
            self.number, self.record, self.status, facts=self.facts, effective=self.effective, summary=self.summary
        )
