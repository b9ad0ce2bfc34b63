"""vLLM's traffic: from its metrics, or else from the lines that it logs every ten seconds."""

from __future__ import annotations

import re

from servedeck.backends.engines.reading.entries import wall_clock
from servedeck.backends.engines.reading.meter import Gauges, Get, Meter
from servedeck.backends.engines.reading.numbers import parse_number
from servedeck.backends.engines.reading.prometheus import MetricsPage
from servedeck.backends.engines.reading.responses import AccessLog, Responses
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.engines import Metering

USUAL_LINE_S = 10
_STATS = re.compile(r"(\d\d-\d\d \d\d:\d\d:\d\d)\S* \S+ (Engine \d+: )?(Avg prompt throughput: .*)")


class _StatsLines:
    """Adds up the periodic lines. Each gives rates and no counts, so the tokens are an estimate."""

    def __init__(self) -> None:
        self.latest: dict[str, str] = {}
        """The last line of each data-parallel engine."""
        self.prefill_tokens = 0.0
        self.decode_tokens = 0.0
        self.preemptions = 0.0
        self._logged_at: dict[str, float] = {}
        self._line_s: float | None = None

    def read(self, text: str) -> None:
        for clock, engine, line in _STATS.findall(text):
            seconds = self._seconds_of(engine, wall_clock(clock) or 0)
            self.prefill_tokens += (parse_number(line, "prompt throughput: ") or 0) * seconds
            self.decode_tokens += (parse_number(line, "generation throughput: ") or 0) * seconds
            self.preemptions += parse_number(line, "Preemptions: ") or 0
            self.latest[engine] = line

    def _seconds_of(self, engine: str, moment: float) -> float:
        """The time that a line's rates cover.

        An idle engine logs nothing, so the interval is measured only after a line that shows work.
        """
        if parse_number(self.latest.get(engine, ""), "generation throughput: ") and moment > self._logged_at[engine]:
            self._line_s = moment - self._logged_at[engine]
        self._logged_at[engine] = moment
        return self._line_s or USUAL_LINE_S

    def _column(self, before: str) -> list[float]:
        return [parse_number(line, before) or 0 for line in self.latest.values()]

    def counts(self) -> Counts:
        if not self.latest:
            return Counts()
        return Counts(
            prefill_tokens=round(self.prefill_tokens),
            decode_tokens=round(self.decode_tokens),
            preemptions=round(self.preemptions),
        )

    def gauges(self) -> Gauges:
        if not self.latest:
            return Gauges()
        return Gauges(
            running=round(sum(self._column("Running: "))),
            queued=round(sum(self._column("(?:Waiting|Pending): "))),
            kv_usage=max(self._column("GPU KV cache usage: ")) / 100,
        )


def _counts(page: MetricsPage, logged: Responses) -> Counts:
    cached = page.counter("vllm:prompt_tokens_cached_total")
    if cached is None:
        cached = page.counter("vllm:prefix_cache_hits_total")
    prompts = page.counter("vllm:prompt_tokens_total")
    endings = page.series("vllm:request_success_total")
    aborted = round(sum(value for labels, value in endings if labels.get("finished_reason") in ("abort", "error")))
    responses = Responses()
    for labels, value in page.series("http_requests_total"):
        responses.add(labels.get("handler", ""), labels.get("status", ""), value)
    responses = responses.with_unauthorized_from(logged)
    return Counts(
        requests=responses.answered or round(sum(value for _, value in endings)),
        errors=responses.refused + aborted,
        aborted=aborted,
        prefill_tokens=None if prompts is None else max(0, prompts - (cached or 0)),
        cached_tokens=cached,
        decode_tokens=page.counter("vllm:generation_tokens_total"),
        preemptions=page.counter("vllm:num_preemptions_total"),
        verify_passes=page.counter("vllm:spec_decode_num_drafts_total"),
        accepted_tokens=page.counter("vllm:spec_decode_num_accepted_tokens_total"),
        ttft=page.histogram("vllm:time_to_first_token_seconds"),
        itl=page.histogram("vllm:inter_token_latency_seconds") or page.histogram("vllm:time_per_output_token_seconds"),
        tpot=page.histogram("vllm:request_time_per_output_token_seconds"),
        queue=page.histogram("vllm:request_queue_time_seconds"),
        e2e=page.histogram("vllm:e2e_request_latency_seconds"),
    )


def _gauges(page: MetricsPage) -> Gauges:
    usage = page.gauges("vllm:kv_cache_usage_perc") or page.gauges("vllm:gpu_cache_usage_perc")
    return Gauges(
        running=page.gauge_total("vllm:num_requests_running"),
        queued=page.gauge_total("vllm:num_requests_waiting"),
        kv_usage=max(usage, default=None),
    )


class VllmMeter(Meter):
    """Counts vLLM's traffic from /metrics if they are on, and otherwise from its log."""

    itl_counts_steps = True

    def __init__(self, metering: Metering) -> None:
        super().__init__(metering)
        self._access = AccessLog()
        self._lines = _StatsLines()
        self._metrics: Counts | None = None
        self._polled: Gauges | None = None

    def read_log(self, text: str) -> bool:
        posts = self._access.read(text)
        has_stats = "Avg prompt throughput" in text
        if has_stats:
            self._lines.read(text)
        # Its periodic lines go on for 20 s after the last request.
        return bool(posts) or (has_stats and (self._metrics is None or self._lines.gauges().in_flight > 0))

    @property
    def logs_requests(self) -> bool:
        return self._access.is_on

    def poll(self, get: Get) -> None:
        if self.metering.may_sleep:
            self.is_asleep = bool((self.json_at(get, "/is_sleeping") or {}).get("is_sleeping"))
        page = self.metrics(get, "vllm:")
        if page is None:
            self.missing_routes.add("/metrics")  # with disable-log-stats the page holds none of the engine's series
            return
        self._metrics = _counts(page, self._access.responses)
        self._polled = _gauges(page)
        if "/is_sleeping" in self.missing_routes:
            self.is_asleep = page.counter("vllm:engine_sleep_state", sleep_state="awake") == 0

    def refresh_figures(self) -> None:
        logged = self._access.added_to(self._lines.counts())
        self.counts = self._metrics or logged
        self.has_live_tokens = self._metrics is not None and self._metrics.decode_tokens is not None
        self.gauges = self._polled or self._lines.gauges()
        self.streams_begun = self._access.accepted
        if self._metrics:
            self.source = "metrics"
        elif logged != Counts():
            self.source = "log"
        if self.counts.decode_tokens is not None:
            # A prompt is counted only with its first token. Until then, each chunk of it takes more of the cache.
            self.progress = (self.counts.prefill_tokens, self.counts.decode_tokens, self.gauges.kv_usage)
