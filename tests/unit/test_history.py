"""Recorded periods on disk and back, the times that select them, and what is made of them."""

import csv
import io
import os
import random
import shutil
from dataclasses import replace
from datetime import datetime

import pytest

from servedeck.backends.agent.logs import times
from servedeck.backends.agent.store.events import EventLog
from servedeck.backends.agent.store.period_files import DAY, HOUR, RESOLUTIONS, PeriodWriter, period_files
from servedeck.backends.agent.store.period_reading import read_periods
from servedeck.backends.agent.store.records import Records
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.counts import Counts, Histogram
from servedeck.backends.protocol.traffic import Period
from servedeck.backends.serving.history import Gap, History
from servedeck.backends.serving.history_export import history_text
from servedeck.backends.serving.spans import TypedSpan
from servedeck.profiles.errors import InputError
from servedeck.tui.render.history import history_lines
from servedeck.tui.render.text import as_text
from tests.support.rigs import FIXTURES

START = 1_800_000_000
FINE, MEDIUM, COARSE = RESOLUTIONS


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda handle: None)
    return Records(str(tmp_path))


def period(start, seconds=10, requests=1):
    counts = Counts(
        requests=requests, decode_tokens=100 * requests, ttft=Histogram.of(0.25, requests) if requests else None
    )
    return Period(start, round(start + seconds, 2), seconds, counts)


def write(records, periods, closes=True):
    writer = PeriodWriter(records, 1)
    for one in periods:
        writer.add(one)
    if closes:
        writer.close()


def read(records, resolution, span=(0, 2 * START)):
    return read_periods(period_files(records), span, resolution)


def requests_in(periods):
    return sum(one.counts.requests for one in periods)


def random_periods(chance, seconds):
    periods = []
    now = START + chance.randrange(DAY)
    end = now + seconds
    while now < end:
        if chance.random() < 0.003:
            now += chance.choice([30, 2000])
        periods.append(period(now, chance.choice([2, 10.03, 60]), chance.choice([0, 0, 1, 7])))
        now = periods[-1].end
    return periods


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_killed", [False, True])
def test_every_resolution_gives_each_request_once_and_keeps_the_gaps(records, seed, is_killed):
    periods = random_periods(random.Random(seed), 4 * HOUR)
    periods.append(period(periods[-1].end, 10))  # long enough to be written at once
    write(records, periods, closes=not is_killed)
    written = History("", periods[0].start, periods[-1].end, 0, periods, [])
    lengths = []
    for resolution in RESOLUTIONS:
        found = read(records, resolution)
        assert requests_in(found) == requests_in(periods)
        assert replace(written, periods=found).gaps == written.gaps
        lengths.append(len(found))
    assert lengths[0] > 2 * lengths[1] > 4 * lengths[2]


def test_a_span_is_cut_at_its_finest_periods_whatever_the_resolution(records):
    write(records, [period(START + 10 * step) for step in range(1000)])
    for resolution in RESOLUTIONS:
        assert requests_in(read(records, resolution, (START + 1230, START + 8770))) == 754


def test_an_idle_period_is_cut_to_the_span(records):
    write(records, [period(START, 60, requests=0), period(START + 60), period(START + 70, 60, requests=0)])
    assert [one.seconds for one in read(records, FINE, (START + 58, START + 71))] == [2, 10, 1]


def test_old_history_is_thinned_and_at_last_dropped(records):
    days = 100
    write(records, [period(START + 2 * HOUR * step, 2 * HOUR) for step in range(12 * days)])
    end = START + days * DAY
    for resolution in RESOLUTIONS:
        oldest = min(file.start for file in period_files(records) if file.resolution == resolution)
        assert resolution.kept_s <= end - oldest <= resolution.kept_s + 2 * resolution.file_s + 2 * HOUR
    assert requests_in(read(records, FINE, (end - 30 * DAY, end))) == 12 * 30
    assert requests_in(read(records, FINE, (end - 20 * DAY + 5, end - 20 * DAY + 65))) == 1


@pytest.mark.parametrize(
    "damage", [b'{"start":18000', b"\0" * 300, b'{"start":1800000011,"end":1800000012,"seconds":"x"}\n']
)
def test_a_spoilt_line_costs_no_other(records, damage):
    write(records, [period(START)], closes=False)
    (file,) = period_files(records)
    with open(file.path, "ab") as spoilt:
        spoilt.write(damage)
    write(records, [period(START + 20)], closes=False)
    assert [one.start for one in read(records, FINE)] == [START, START + 20]


def test_what_a_full_disk_refuses_is_written_later(records, monkeypatch):
    writer = PeriodWriter(records, 1)
    writer.add(period(START))
    whole_write = os.write
    with monkeypatch.context() as full:
        full.setattr(os, "write", lambda handle, data: whole_write(handle, data[:25]))
        writer.add(period(START + 10))
        writer.add(period(START + 20))
        assert requests_in(read(records, FINE)) == 1
    writer.add(period(START + 30))
    assert requests_in(read(records, FINE)) == 4


def test_events_are_found_across_months_and_damage(records):
    log = EventLog(records)
    events = [ServerEvent(START + 20 * DAY * number, "stalled", str(number), run=1) for number in range(4)]
    for event in events:
        log.add(event)
        with open(records.path("events", max(os.listdir(records.path("events")))), "ab") as file:
            file.write(b'{"time": 1e999, "kind": "failed", "message": ""}\n{"time":')
    assert log.between(START + 1, START + 41 * DAY) == events[1:3]
    assert log.latest()[-1] == events[-1]


def at(text):
    return datetime.fromisoformat(f"{text}+02:00").timestamp()


@pytest.mark.parametrize(
    ("since", "until", "expected"),
    [
        ("90s", None, ("2027-01-01T03:28:30", None)),
        ("1h30m ago", "10m", ("2027-01-01T02:00", "2027-01-01T03:20")),
        ("3:00", None, ("2027-01-01T03:00", None)),
        ("04:00", None, ("2026-12-31T04:00", None)),
        ("23:00", "02:00", ("2026-12-31T23:00", "2027-01-01T02:00")),
        ("03:00", "04:00", ("2027-01-01T03:00", "2027-01-01T04:00")),
        ("2026-12-24 02:00", "05:00", ("2026-12-24T02:00", "2026-12-24T05:00")),
        ("2026-12-24", "2026-12-24T12:00Z", ("2026-12-24T00:00", "2026-12-24T14:00")),
    ],
)
def test_times_are_read_on_the_nodes_clock(since, until, expected):
    found = TypedSpan(since, until).on_clock(at("2027-01-01T03:30"), 7200)
    assert found == tuple(text and at(text) for text in expected)


@pytest.mark.parametrize("span", [("10", None), ("25:00", None), ("yesterday", None), ("", None), ("1h", "2h")])
def test_what_is_no_time_or_no_span_is_refused(span):
    with pytest.raises(InputError):
        TypedSpan(*span).on_clock(START, 0)


LOG_LINES = {
    "sglang": lambda clock, second: f"[{clock:%Y-%m-%d %H:%M:%S} TP0] ",
    "vllm": lambda clock, second: f"(APIServer pid=1) INFO {clock:%m-%d %H:%M:%S} [loggers.py:9] ",
    "llamacpp": lambda clock, second: f"{second // 60}.{second % 60:02d}.000.000 I ",
}


@pytest.mark.parametrize("name", LOG_LINES)
def test_a_moment_is_found_in_a_log_of_another_zone_across_new_year(tmp_path, name):
    engine = ENGINES[name]
    launched = at("2026-12-31T23:00")
    text = f"{LOG_LINES[name](datetime(2026, 6, 1), 0)}{engine.log.launch_markers[0]} of an earlier launch\n"
    for second in range(20, 12000):
        clock = datetime.fromtimestamp(launched + second, datetime.fromisoformat("2000-01-01T00:00+02:00").tzinfo)
        words = engine.log.launch_markers[0] if second == 20 else f"second {second}"
        text += f"{LOG_LINES[name](clock, second)}{words}\n  a line without a time\n"
    (tmp_path / "log").write_text(text)

    def line_at(second):
        offset = times.find(str(tmp_path / "log"), launched + second, launched, engine.traits, engine.reader())
        return text[offset:].partition("\n")[0]

    for second in (21, 3599, 3600, 9000, 11999):
        assert line_at(second).endswith(f"second {second}")
    assert line_at(12000) == "" and line_at(-5000).endswith(engine.log.launch_markers[0])


@pytest.fixture
def history():
    periods = [period(START + 10), period(START + 20, requests=3), period(START + 300)]
    events = [
        ServerEvent(START, "launched", "ops launched run 1.", 1),
        ServerEvent(START + 31, "failed", "=1+1\x1b[2J", 1),
    ]
    return History("llm", START - DAY, START + 310, 0, periods, events)


def test_a_gap_is_a_gap_in_every_form_and_thins_no_rate(history):
    assert history.gaps == [Gap(START, START + 10), Gap(START + 30, START + 300)]
    assert (history.summary.window_s, history.summary.requests, history.summary.decode_tok_s) == (30, 5, 16.67)
    assert [one.seconds for one in history.in_steps(3600)] == [20, 10]
    assert "nothing recorded for 4m30s" in as_text(history_lines(history, 80))
    rows = list(csv.DictReader(io.StringIO(history_text(history, ".csv"))))
    assert [row["kind"] for row in rows] == ["gap", "launched", "sample", "sample", "gap", "failed", "sample"]
    assert (rows[3]["requests"], rows[3]["ttft_ms_mean"], rows[4]["requests"]) == ("3", "250", "")
    assert rows[5]["message"] == "'=1+1\\x1b[2J"


@pytest.mark.parametrize("resolution", RESOLUTIONS)
def test_what_a_keeper_stored_of_a_real_llama_server_opens_whole(records, resolution):
    shutil.copytree(FIXTURES / "stored-history", records.path(), dirs_exist_ok=True)
    periods = read(records, resolution)
    counts = sum((one.counts for one in periods), Counts())
    assert (counts.requests, counts.errors, counts.decode_tokens, counts.cached_tokens) == (29, 13, 63, 217)
    assert counts.ttft.total_s == pytest.approx(7.97578)
    assert counts.ttft.buckets == {"0.5:0.6": 2, "0.6:0.8": 3, "0.8:1": 3, "1:1.25": 2}
    assert (periods[0].start, periods[-1].end, periods[-1].health) == (1798739814.49, 1798739835.12, "degraded")
    (event,) = EventLog(records).between(0, 2 * START)
    assert (event.kind, event.run, event.port, event.profile, event.cause) == ("failed", 1, 10056, "llm", "unknown")
