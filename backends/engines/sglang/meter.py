"""SGLang's traffic: from its metrics, or else from its batch lines and /v1/loads."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.engines.reading.entries import wall_clock
from servedeck.backends.engines.reading.meter import Gauges, Get, Meter
from servedeck.backends.engines.reading.numbers import parse_number
from servedeck.backends.engines.reading.prometheus import MetricsPage
from servedeck.backends.engines.reading.responses import GENERATION_ROUTE, AccessLog, Responses
from servedeck.backends.protocol.counts import Counts, Histogram
from servedeck.backends.protocol.engines import Metering
from servedeck.backends.protocol.errors import AgentError

_BATCH = re.compile(r"\[([\d -]*\d\d:\d\d:\d\d)([.,]\d+)?((?: [A-Z_]+\d+)*)\] (Prefill|Decode) batch(.*)")
_RETRACTED = re.compile(r"Retract requests\. #retracted_reqs: (\d{1,9})")
_RESPONSES = "sglang:http_responses_total"
_SLEEP_ROUTES = {"/release_memory_occupation": True, "/resume_memory_occupation": False}


@dataclass
class _Replica:
    """One data-parallel rank, as its last batch line showed it."""

    reporter: str
    """The rank whose lines are counted. The replica's other ranks may log the same figures."""
    decoded_at: float | None = None
    running: float = 0
    queued: float = 0
    kv_usage: float = 0
    is_fresh: bool = False


class _BatchLines:
    """Adds up the batch lines. A decode line gives a rate and no count, so those tokens are an estimate."""

    def __init__(self, steps_per_line: int) -> None:
        self.steps_per_line = steps_per_line
        self.prefill_tokens = 0.0
        self.cached_tokens = 0.0
        self.decode_tokens = 0.0
        self.verify_passes = 0.0
        self.accepted_tokens = 0.0
        self.retracted = 0
        self._replicas: dict[str, _Replica] = {}

    def read(self, text: str) -> None:
        self.retracted += sum(map(int, _RETRACTED.findall(text)))
        for clock, fraction, rank, kind, line in _BATCH.findall(text):
            name = re.search(r"\bDP\d+", rank)
            replica = self._replicas.setdefault(name[0] if name else "", _Replica(rank))
            if rank != replica.reporter:
                continue
            replica.running = parse_number(line, "#running-req: ") or 0
            replica.queued = parse_number(line, "#queue-req: ") or 0
            replica.kv_usage = parse_number(line, "token usage: ") or 0
            replica.is_fresh = True
            if kind == "Prefill":
                self.prefill_tokens += parse_number(line, "#new-token: ") or 0
                self.cached_tokens += parse_number(line, "#cached-token: ") or 0
            else:
                moment = wall_clock(clock)
                if moment and fraction:
                    moment += float(f"0.{fraction[1:]}")
                self._read_decode(replica, line, moment)

    def _read_decode(self, replica: _Replica, line: str, moment: float | None) -> None:
        """Counts a line's rate times the time since the last one.

        The clock's rounding cancels out over several lines.
        """
        accept_length = parse_number(line, "accept len: ")
        if moment and replica.decoded_at:
            tokens = (parse_number(line, r"throughput \(token/s\): ") or 0) * max(0, moment - replica.decoded_at)
        else:
            tokens = replica.running * self.steps_per_line * (accept_length or 1)
        replica.decoded_at = moment
        self.decode_tokens += tokens
        if accept_length:
            self.verify_passes += tokens / accept_length
            self.accepted_tokens += tokens - tokens / accept_length

    def counts(self) -> Counts:
        if not self._replicas:
            return Counts()
        return Counts(
            prefill_tokens=round(self.prefill_tokens),
            cached_tokens=round(self.cached_tokens),
            decode_tokens=round(self.decode_tokens),
            preemptions=self.retracted,
            verify_passes=round(self.verify_passes) or None,
            accepted_tokens=round(self.accepted_tokens) or None,
        )

    def take_gauges(self) -> Gauges:
        """An idle server logs nothing, so only the lines since the last call count."""
        if not self._replicas:
            return Gauges()
        fresh = [replica for replica in self._replicas.values() if replica.is_fresh]
        for replica in fresh:
            replica.is_fresh = False
        return Gauges(
            running=round(sum(replica.running for replica in fresh)),
            queued=round(sum(replica.queued for replica in fresh)),
            kv_usage=max((replica.kv_usage for replica in fresh), default=0),
        )


def _responses(page: MetricsPage) -> Responses:
    responses = Responses()
    for labels, value in page.series(_RESPONSES):
        responses.add(labels.get("endpoint", ""), labels.get("status_code", ""), value)
    return responses


def _on_generation_routes(page: MetricsPage, name: str) -> int | None:
    series = page.series(name)
    values = [value for labels, value in series if GENERATION_ROUTE.search(labels.get("endpoint", ""))]
    return round(sum(values)) if series else None


def _requests(page: MetricsPage, responses: Responses) -> int:
    """The requests that have ended, from two counters that each have a flaw.

    The count of responses shows a stream 2 s late. The count of finished requests is on time, but counts each prompt of
    a batch request.
    """
    ended = (page.counter("sglang:num_requests_total") or 0) + responses.refused
    received = _on_generation_routes(page, "sglang:http_requests_total")
    return ended if received is None else max(responses.answered, min(ended, received))


def _counts(page: MetricsPage, logged: Responses) -> Counts:
    """A series is missing until it is first used. Where a version is known to have it, that counts as 0."""
    decoded = page.counter("sglang:realtime_tokens_total", mode="decode")
    missing_count = None if decoded is None else 0
    aborted = page.counter("sglang:num_aborted_requests_total") or missing_count
    verified = page.counter("sglang:spec_verify_calls_total")
    counts = Counts(
        aborted=aborted,
        prefill_tokens=page.counter("sglang:realtime_tokens_total", mode="prefill_compute"),
        cached_tokens=page.counter("sglang:realtime_tokens_total", mode="prefill_cache"),
        decode_tokens=decoded,
        preemptions=page.counter("sglang:num_retracted_requests_total") or missing_count,
        ttft=page.histogram("sglang:time_to_first_token_seconds") or Histogram(),
        itl=page.histogram("sglang:inter_token_latency_seconds") or Histogram(),
        tpot=page.histogram("sglang:request_time_per_output_token_seconds"),
        queue=page.histogram("sglang:queue_time_seconds"),
        e2e=page.histogram("sglang:e2e_request_latency_seconds") or Histogram(),
    )
    if verified:
        generated = page.counter("sglang:generation_tokens_total") or 0
        counts = replace(counts, verify_passes=verified, accepted_tokens=max(0, generated - verified))
    responses = _responses(page).with_unauthorized_from(logged) if page.series(_RESPONSES) else logged
    return replace(counts, requests=_requests(page, responses), errors=responses.refused + (aborted or 0))


def _gauges(page: MetricsPage) -> Gauges:
    return Gauges(
        running=page.gauge_total("sglang:num_running_reqs"),
        queued=page.gauge_total("sglang:num_queue_reqs"),
        kv_usage=max(page.gauges("sglang:token_usage"), default=None),
        open_requests=_on_generation_routes(page, "sglang:http_requests_active"),
        accept_length=max(page.gauges("sglang:spec_accept_length"), default=0) or None,
    )


def _column(loads: Any, key: str) -> list[float]:
    return [float(replica.get(key) or 0) for replica in loads]


def _loads_gauges(loads: Any) -> Gauges:
    running = round(sum(_column(loads, "num_running_reqs")))
    queued = round(sum(_column(loads, "num_waiting_reqs")))
    # These came after the scheduler's last report. They may be running by now, in place of those that it counts.
    unreceived = round(sum(_column(loads, "num_unreceived_reqs"))) or None
    rate = sum(_column(loads, "gen_throughput")) or None  # 0.5.9 leaves it at 0 unless metrics are on
    return Gauges(running, queued, max(_column(loads, "token_usage")), unreceived, tok_s=rate if running else 0)


class SGLangMeter(Meter):
    """Counts SGLang's traffic from /metrics if they are on, and otherwise from its log."""

    def __init__(self, metering: Metering) -> None:
        super().__init__(metering)
        self._access = AccessLog()
        self._lines = _BatchLines(metering.steps_per_line)
        self._batch_lines = 0
        self._first_tokens = 0
        self._metrics: Counts | None = None
        self._polled: Gauges | None = None
        self._tokens_held: float | None = None

    def read_log(self, text: str) -> bool:
        posts = self._access.read(text)
        for route, status in posts:
            if route in _SLEEP_ROUTES and status == "200":
                self.is_asleep = _SLEEP_ROUTES[route]
        batch_lines = text.count("#queue-req")
        self._batch_lines += batch_lines
        if batch_lines and not self.has_live_tokens:
            self._lines.read(text)
        return bool(posts or batch_lines)

    @property
    def logs_requests(self) -> bool:
        return self._access.is_on

    def poll(self, get: Get) -> None:
        page = self.metrics(get, "sglang:")
        if page is None:
            self._polled = self._read_loads(get)
            return
        self._metrics = self._with_first_tokens(_counts(page, self._access.responses), page)
        gauges = _gauges(page)
        self._polled = gauges
        if gauges.in_flight and not gauges.open_requests:  # the gauges can stay for 30 s after the last request
            with contextlib.suppress(AgentError):
                present = self._read_loads(get) or gauges
                self._polled = replace(gauges, running=present.running, queued=present.queued)

    def _with_first_tokens(self, counts: Counts, page: MetricsPage) -> Counts:
        """Adds each request's first token, which the live counter leaves out unless the scheduler overlaps its steps.

        The counter of finished requests' tokens includes them, so its lead is what is missing.
        """
        if counts.decode_tokens is None:
            return counts
        finished = page.counter("sglang:generation_tokens_total") or 0
        self._first_tokens = max(self._first_tokens, finished - counts.decode_tokens)
        return replace(counts, decode_tokens=counts.decode_tokens + self._first_tokens)

    def _read_loads(self, get: Get) -> Gauges | None:
        document = self.json_at(get, "/v1/loads")
        if not (document and document["loads"]):
            return None
        self._tokens_held = sum(_column(document["loads"], "num_used_tokens"))
        return _loads_gauges(document["loads"])

    def refresh_figures(self) -> None:
        logged = self._access.added_to(self._lines.counts())
        self.counts = self._metrics.filled_from(logged) if self._metrics else logged
        self.has_live_tokens = self._metrics is not None and self._metrics.decode_tokens is not None
        self.gauges = self._polled or self._lines.take_gauges()
        self.streams_begun = self._access.accepted
        if self._metrics:
            self.source = "metrics"
        elif logged != Counts():
            self.source = "log"
        if self.has_live_tokens:
            self.progress = (self.counts.prefill_tokens, self.counts.decode_tokens, self._batch_lines)
        elif self._batch_lines or self._tokens_held is not None:
            self.progress = (self._tokens_held, self._batch_lines)
