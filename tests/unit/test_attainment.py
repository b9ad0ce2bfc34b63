"""Limits as they are typed, and requests held to them."""

import json
import statistics
from dataclasses import replace
from itertools import pairwise

import pytest

from servedeck.backends.measure import arrivals, attainment
from servedeck.backends.measure.bench_figures import reduce_level
from servedeck.backends.measure.vllm_export import vllm_json
from servedeck.backends.measure.workload import make_workload
from servedeck.backends.protocol.operations.loading import LoadResult, TimedRequest
from servedeck.backends.protocol.results import BenchResult
from servedeck.backends.protocol.timings import LatencyLimits, distribution_of
from servedeck.profiles.errors import InputError

GOOD = TimedRequest(11, tokens=11, prompt_tokens=20, ttft_s=0.1, decode_s=0.2, e2e_s=0.3)
REQUESTS = (
    GOOD,
    replace(GOOD, chunks=1, tokens=1, decode_s=0),
    replace(GOOD, ttft_s=0.9, decode_s=1, e2e_s=1.9),
    replace(GOOD, error="HTTP 503"),
    replace(GOOD, chunks=0, ttft_s=None, decode_s=None),
)
LEVEL = reduce_level(None, LoadResult(2, 0, REQUESTS, distribution_of([10, 30]), 0, ""), rate=2.5)
RESULT = BenchResult((LEVEL,), make_workload().summary(), "vllm", (), 0, "local", 1, "", False)


@pytest.mark.parametrize(
    "text",
    [
        "ttft=500ms,tpot=40ms,e2e=10s",
        " e2e = 10 s, TTFT=0.5s; tpot=40 ms,",
        "ttft:500ms tpot:40ms e2el:10000ms",
        "ttft<500ms,tpot<=40ms,e2e<10s",
    ],
)
def test_limits_as_people_type_them(text):
    assert attainment.parse_limits(text) == LatencyLimits(500, 40, 10000)
    assert attainment.parse_limits_with_target(f"{text} target=99%") == LatencyLimits(500, 40, 10000, 99)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("ttft=500", "with its unit"),
        ("ttft=0,5s", "with its unit"),
        ("ttft=0ms", "above 0"),
        ("itl=40ms", "not a limit"),
        ("", "not a limit"),
        ("ttft=1s,ttft=2s", "twice"),
        ("ttft=1s,target=0.95", "from 50 to 99.9"),
    ],
)
def test_limits_that_cannot_be_read(text, said):
    with pytest.raises(InputError, match=said):
        attainment.parse_limits_with_target(text)


def test_failures_and_silent_answers_count_against_it_and_one_token_has_no_time_per_token():
    level = attainment.with_attainment(LatencyLimits(500, 40), LEVEL)
    assert (level.attainment_pct, level.goodput_rps) == (40, 1)
    assert level.misses == {"ttft": 2, "tpot": 1, "errors": 1}


def test_other_limits_can_be_applied_later_where_the_timings_were_kept():
    assert attainment.with_other_limits(RESULT, LatencyLimits(e2e_ms=2000)).levels[0].attainment_pct == 80
    with pytest.raises(InputError, match="no timings"):
        attainment.with_other_limits(RESULT.without_timings(), LatencyLimits(500))


def test_wilsons_interval():
    assert attainment.interval_pct(81, 263) == pytest.approx((25.53, 36.62), abs=0.01)
    assert [attainment.requests_to_show(target) for target in (95, 99)] == [73, 381]


def test_arrivals_are_seeded_have_their_rate_and_have_exponential_gaps():
    times = arrivals.poisson(50, 5000, seed=3)
    assert times == arrivals.poisson(50, 5000, seed=3) != arrivals.poisson(50, 5000, seed=4)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert (len(times), statistics.fmean(gaps)) == (5000, pytest.approx(0.02, rel=0.002))
    assert statistics.stdev(gaps) == pytest.approx(0.02, rel=0.05)


def test_the_export_has_vllms_keys_and_meanings():
    document = json.loads(vllm_json(attainment.with_other_limits(RESULT, LatencyLimits(500, 40))))
    expected = {
        "request_rate": 2.5,
        "max_concurrency": None,
        "duration": 2,
        "completed": 4,
        "failed": 1,
        "total_input_tokens": 80,
        "total_output_tokens": 34,
        "request_throughput": 2,
        "request_goodput": 1,
        "output_throughput": 17,
        "total_token_throughput": 57,
        "median_ttft_ms": 100,
        "mean_tpot_ms": 60,
        "std_tpot_ms": 40,
        "mean_itl_ms": 20,
    }
    assert {key: document[key] for key in expected} == expected
