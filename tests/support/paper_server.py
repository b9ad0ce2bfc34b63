"""A server that exists only as numbers on a clock that a test moves. A real monitor watches it, as a keeper would."""

from servedeck.backends.agent.monitoring.alarms import Alarms
from servedeck.backends.agent.monitoring.instruments import Effort, GpuNews, Instruments, LogNews
from servedeck.backends.agent.monitoring.monitor import LOOK_S, Monitor
from servedeck.backends.agent.processes.connections import Client
from servedeck.backends.agent.server_api.client import NoAnswerError
from servedeck.backends.demo.simulated_metrics import histogram_of, histogram_series
from servedeck.backends.protocol.alerts import Limits
from servedeck.backends.protocol.counts import Histogram
from servedeck.backends.protocol.engines import Metering
from servedeck.backends.protocol.readings import GpuReading

TICK_S = 0.25
EPOCH = 1_800_000_000


class PaperServer(Instruments):
    """It speaks as vLLM does, whose gauges show nothing of a request that its engine has not taken."""

    def __init__(self, limits=None, has_log=True, launch=None):
        super().__init__()
        self.now = 1000.0
        self.streams = 0
        self.tok_s = 50
        """Of each stream."""
        self.is_frozen = False
        self.is_deaf = False
        self.unanswered = 0
        """Requests that are not streamed, and that only their connections show."""
        self.idle_connections = 0
        self.gpu = None
        self.work = Effort()
        self.has_log = has_log
        self.tokens = self.answered = self.refused = self.polls = 0
        self.ttft = Histogram()
        self.itl = Histogram()
        self.periods = []
        self.events = []
        self._log = 'INFO:     127.0.0.1:1 - "GET /health HTTP/1.1" 200 OK\n'
        self._spoke_at = self.now
        self._running = 0
        self._alarms = Alarms()
        self.watch(limits, launch)

    def watch(self, limits=None, launch=None):
        self.monitor = Monitor(self, Metering("vllm"), limits or Limits(), launch, self.periods.append)
        self._next_look = self.now + LOOK_S

    @property
    def serving(self):
        return self.monitor.serving

    def look(self):
        """As `status` would."""
        self.monitor.look(is_wanted=True, is_urgent=True)
        return self.serving

    def log_request(self, status=200):
        self._log += f'INFO:     127.0.0.1:1 - "POST /v1/chat/completions HTTP/1.1" {status} Words\n'

    def begin_streams(self, count):
        self.streams += count
        self._spoke_at = self.now
        for _ in range(count):
            self.log_request()

    def answer(self, count=1, ttft_s=0.05):
        for _ in range(count):
            self.answered += 1
            self.tokens += 10
            self.ttft += histogram_of(ttft_s)
            self.log_request()

    def refuse(self, count=1):
        self.refused += count
        for _ in range(count):
            self.log_request(400)

    def run(self, seconds, each_second=lambda: None):
        for tick in range(round(seconds / TICK_S)):
            if tick % round(1 / TICK_S) == 0:
                each_second()
            self.now += TICK_S
            if not self.is_frozen:
                self._decode()
            if self.now >= self._next_look:
                self._next_look += LOOK_S
                self.monitor.look()
                self.events += self._alarms.on_serving(self.now, self.serving)

    def seconds_until(self, health, most=600):
        began = self.now
        while self.serving.health != health:
            assert self.now - began < most, self.serving
            self.run(TICK_S)
        return self.now - began

    def _decode(self):
        self._running = self.streams
        if not self.unanswered:
            self._spoke_at = self.now
        self.tokens += self.streams * self.tok_s * TICK_S
        self.itl += histogram_of(1 / self.tok_s, round(self.streams * self.tok_s * TICK_S))

    def _get(self, path):
        self.polls += 1
        if self.is_deaf:
            raise NoAnswerError(f"{path} did not answer in 3 s")
        self._log += f'INFO:     127.0.0.1:1 - "GET {path} HTTP/1.1" 200 OK\n'
        series = {
            "vllm:num_requests_running": self._running,
            "vllm:num_requests_waiting": 0,
            "vllm:generation_tokens_total": self.tokens,
            'http_requests_total{handler="/v1/chat/completions",status="2xx"}': self.answered,
            'http_requests_total{handler="/v1/chat/completions",status="4xx"}': self.refused,
            'http_requests_total{handler="/v1/models",status="4xx"}': self.polls,
            **histogram_series("vllm:time_to_first_token_seconds", self.ttft),
            **histogram_series("vllm:inter_token_latency_seconds", self.itl),
        }
        return 200, "".join(f"{name} {value}\n" for name, value in series.items())

    # What the monitor reads.

    def clock(self):
        return self.now

    def wall_clock(self):
        return EPOCH + self.now

    def getter(self):
        return self._get

    def read_log(self):
        text, self._log = self._log, ""
        return LogNews(text) if self.has_log else None

    def clients(self):
        silent_s = self.now - self._spoke_at
        return [
            *[Client(silent_s, is_unanswered=False)] * self.streams,
            *[Client(silent_s, is_unanswered=True)] * self.unanswered,
            *[Client(500, is_unanswered=False)] * self.idle_connections,
        ]

    def gpus(self):
        if self.gpu is None:
            return GpuNews()
        util, power_w = self.gpu
        return GpuNews((GpuReading(0, util=util, power_w=power_w, power_limit_w=700),), frozenset([0]))

    def effort(self):
        return self.work
