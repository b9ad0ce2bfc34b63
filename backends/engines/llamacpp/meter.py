"""llama-server's traffic. It has no histogram and no error counter, so all but the present load is from its log."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.engines.reading.meter import Gauges, Get, Meter
from servedeck.backends.protocol.counts import Counts, Histogram
from servedeck.backends.protocol.engines import Metering

MOST_TASKS = 4096
_TASK = re.compile(r"(\[[ \d]{5}\] )?(?:[\d.]+ [IWE] )?slot +\S+ id +\d+ \| task (\d+) \| ?(.*)")
_TIMING = re.compile(r" *(prompt eval|eval|total) time = +([\d.]{1,20}) ms / +(\d{1,9}) ")
_DECODED = re.compile(r"n_decoded = +(\d{1,9})")
_DRAFTS = re.compile(r"draft acceptance.*\( *(\d{1,9}) accepted")
_RELEASED = re.compile(r"stop processing: n_(?:tokens|past) = (\d{1,9}), truncated = (\d)")
_FAILED = re.compile(r" send_error: task id = \d+")
_REFUSED = re.compile(r": got exception: |[Uu]nauthorized: Invalid API Key")
_STATE_CHANGES = ("sleeping state", "instance name=", "child_to_router")
_NOTHING_YET = Counts(
    requests=0,
    errors=0,
    prefill_tokens=0,
    cached_tokens=0,
    decode_tokens=0,
    ttft=Histogram(),
    itl=Histogram(),
    tpot=Histogram(),
    e2e=Histogram(),
)


@dataclass
class _Task:
    """A request that has a slot."""

    decoded: int = 0
    """Its generated tokens that have been counted so far."""
    prompt_tokens: int | None = None


class _Tasks:
    """Follows each request through the log, and counts its tokens once, whether the log or /slots shows them first."""

    def __init__(self) -> None:
        self.counts: Counts | None = None
        """None until the log has shown a line about requests."""
        self.running: dict[tuple[str, int], _Task] = {}
        """The key is the prefix of a router's child process, if any, and the task's number."""
        self.lines = 0
        self._timed = _Task()
        """The task that the timing lines belong to. Only the line before them names it."""

    def read(self, text: str) -> bool:
        if self.counts is None and ("new slot" in text or "| task " in text or "all slots are idle" in text):
            self.counts = _NOTHING_YET
        shows_requests = False
        for line in text.split("\n"):
            if self._read_line(line):
                shows_requests = True
        return shows_requests

    def _add(self, counts: Counts) -> None:
        self.counts = (self.counts or _NOTHING_YET) + counts

    def _read_line(self, line: str) -> bool:
        named = _TASK.search(line) if "| task " in line else None
        if named:
            self.lines += 1
            self._read_task_line((named[1] or "", int(named[2])), named[3])
        elif " time = " in line or "draft acceptance" in line:
            self._read_timing(line)
        elif "send_error" in line and _FAILED.search(line):
            self._add(Counts(errors=1))
        elif ("exception" in line or "API Key" in line) and _REFUSED.search(line):
            self._add(Counts(requests=1, errors=1))
        else:
            return False
        return True

    def _read_task_line(self, key: tuple[str, int], text: str) -> None:
        if len(self.running) > MOST_TASKS:
            self.running.clear()
        task = self.running.setdefault(key, _Task())
        self._timed = task
        decoded = _DECODED.match(text)
        if decoded:
            self.count_tokens(task, int(decoded[1]))
        elif text.startswith("stop processing"):
            del self.running[key]
            self._add(Counts(requests=1, cached_tokens=_cached_tokens(task, text)))
        else:
            self._read_timing(text)

    def _read_timing(self, line: str) -> None:
        task = self._timed
        drafts = _DRAFTS.search(line)
        if drafts:
            accepted = int(drafts[1])
            self._add(Counts(verify_passes=max(0, task.decoded - accepted), accepted_tokens=accepted))
        timing = _TIMING.search(line)
        if timing is None:
            return
        seconds = float(timing[2]) / 1000
        tokens = int(timing[3])
        if timing[1] == "prompt eval":
            task.prompt_tokens = tokens
            self._add(Counts(prefill_tokens=tokens, ttft=Histogram.of(seconds)))
        elif timing[1] == "total":
            self._add(Counts(e2e=Histogram.of(seconds)))
        else:
            self.count_tokens(task, tokens)
            if tokens > 1:  # its time runs from the first token
                gap_s = seconds / (tokens - 1)
                self._add(Counts(itl=Histogram.of(gap_s, tokens - 1), tpot=Histogram.of(gap_s)))

    def count_tokens(self, task: _Task, decoded: int) -> None:
        if decoded > task.decoded:
            self._add(Counts(decode_tokens=decoded - task.decoded))
            task.decoded = decoded


def _cached_tokens(task: _Task, release_line: str) -> int:
    """The tokens that came from the prefix cache: what the slot holds at the end, less what was computed.

    The last generated token never enters the slot.
    """
    released = _RELEASED.match(release_line)
    if released is None or released[2] != "0" or task.prompt_tokens is None:
        return 0
    return max(0, int(released[1]) - task.prompt_tokens - max(0, task.decoded - 1))


def _decoded_in(slot: Any) -> int:
    """The tokens that a slot has generated. While it reads a new prompt, it still shows the last request's count."""
    state = slot.get("next_token") or {}
    if isinstance(state, list):
        state = state[0]
    return int(state.get("n_decoded") or 0) if state.get("has_next_token", True) else 0


class LlamaCppMeter(Meter):
    """Counts llama-server's requests from its log, and polls /slots while any are running."""

    queues_silently = True
    computes_on_cpu = True
    logs_request_at_its_end = True

    def __init__(self, metering: Metering) -> None:
        super().__init__(metering)
        self._tasks = _Tasks()
        self._is_router: bool | None = None
        self._decoding: dict[int, int] | None = None
        """The tokens so far of each task in /slots."""
        self._queued: int | None = None
        self._finished = Counts()
        """The counters of /metrics, which change only when a request ends."""

    def read_log(self, text: str) -> bool:
        slots = re.search(r"initializing slots, n_slots = (\d{1,6})", text)
        if slots:
            self.slots = int(slots[1])
        return self._tasks.read(text) or any(mark in text for mark in _STATE_CHANGES)

    def skip_log(self) -> None:
        self._tasks.running.clear()

    @property
    def logs_requests(self) -> bool:
        return self._tasks.counts is not None

    def poll(self, get: Get) -> None:
        if self._is_router is not False:
            self._read_models(get)
        if self._is_router:
            return
        if self.metering.may_sleep or self._tasks.counts is None:  # with no log, its flags may not be known either
            self.is_asleep = bool((self.json_at(get, "/props") or {}).get("is_sleeping"))
        self._decoding = None
        self._queued = None
        is_known_idle = self._tasks.counts is not None and not self._tasks.running
        # A poll of its slots or metrics would start its idle time again.
        if self.is_asleep or is_known_idle or (self.metering.may_sleep and not self._tasks.running):
            return
        self._read_slots(get)
        page = self.metrics(get, "llamacpp:")
        if page:
            self._queued = page.gauge_total("llamacpp:requests_deferred")
            self._finished = Counts(
                prefill_tokens=page.counter("llamacpp:prompt_tokens_total"),
                decode_tokens=page.counter("llamacpp:tokens_predicted_total"),
            )

    def _read_models(self, get: Get) -> None:
        models = (self.json_at(get, "/v1/models") or {}).get("data", [])
        statuses = [(model["id"], model.get("status")) for model in models]
        self.models = tuple((str(name), str(status["value"])) for name, status in statuses if isinstance(status, dict))
        self._is_router = bool(self.models)

    def _read_slots(self, get: Get) -> None:
        slots = self.json_at(get, "/slots")
        if slots is None:
            return
        self.slots = len(slots)
        self._decoding = {int(slot["id_task"]): _decoded_in(slot) for slot in slots if slot.get("is_processing")}
        if self._tasks.counts is not None:
            for number, decoded in self._decoding.items():
                self._tasks.count_tokens(self._tasks.running.setdefault(("", number), _Task()), decoded)

    def refresh_figures(self) -> None:
        if self._tasks.counts is None:
            self._refresh_without_log()
            return
        running = len(self._tasks.running if self._decoding is None else self._decoding)
        self.counts = self._tasks.counts
        self.gauges = Gauges(running, self._queued if running else 0)
        self.source = "log"
        self.has_live_tokens = not self._is_router and "/slots" not in self.missing_routes
        self.progress = (self._tasks.lines, self.counts.decode_tokens)

    def _refresh_without_log(self) -> None:
        """/slots alone misses every request that comes and goes between two polls, so it gives no rate."""
        if self._decoding is None:
            self.gauges = Gauges()
            return
        self.gauges = Gauges(len(self._decoding), self._queued)
        self.progress = (self._decoding, self._finished)
        if self._finished.decode_tokens is not None:
            decoded = self._finished.decode_tokens + sum(self._decoding.values())
            self.counts = replace(self._finished, decode_tokens=max(decoded, self.counts.decode_tokens or 0))
            self.source = "metrics"
            self.has_live_tokens = True

    @property
    def lacks_metrics(self) -> bool:
        """Missing metrics matter only without a log, since they add little to it."""
        return super().lacks_metrics and self._tasks.counts is None
