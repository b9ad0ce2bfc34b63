"""The search for capacity, on servers whose capacity is known."""

import statistics
from dataclasses import replace

import pytest

from servedeck.backends.measure.attainment import with_attainment
from servedeck.backends.measure.bench_figures import reduce_level, steady_level
from servedeck.backends.measure.capacity_search import MOST_LEVELS, CapacitySearch, SearchOptions
from servedeck.backends.protocol.operations.loading import LoadResult, TimedRequest
from servedeck.backends.protocol.timings import LatencyLimits, distribution_of
from tests.support.queue_model import QueueModel

LIMITS = LatencyLimits(ttft_ms=200, tpot_ms=40)
GOOD = TimedRequest(11, tokens=11, ttft_s=0.05, decode_s=0.1, e2e_s=0.15)
MISSING = {
    "ttft": replace(GOOD, ttft_s=0.3),
    "tpot": replace(GOOD, decode_s=0.5),
    "errors": replace(GOOD, error="HTTP 429: busy"),
}
RAMP_STARTS_S = (0, 1, 2, 3, 3.5, 4, 4.5, 5, 5.5, 6)
"""The second stream starts only after the first has had several requests."""


def load_of(requests, seconds=1):
    return LoadResult(seconds, 0, tuple(requests), distribution_of([]), 0, "")


def searched(requests_at, options, tok_s_at=float):
    """`requests_at` gives a level's requests, from its streams and how many are wanted."""
    search = CapacitySearch(replace(options, finds_rate=False))
    steps = []
    while step := search.next_step():
        steps.append(step)
        level = reduce_level(step.streams, load_of(requests_at(step.streams, min(step.requests, 220))))
        search.record(step, with_attainment(options.limits, replace(level, total_tok_s=tok_s_at(step.streams))))
    return search, steps


def cliff_at(capacity, limit="ttft"):
    return lambda streams, count: [GOOD if streams <= capacity else MISSING[limit]] * count


@pytest.mark.parametrize("capacity", [0, 1, 2, 3, 5, 13, 24, 31, 33, 48, 71, 100, 143, 255, 500, 1023, 3000])
def test_it_finds_a_cliff_within_a_tenth_wherever_it_begins(capacity):
    answers = set()
    for expected in (None, max(1, capacity), max(1, capacity // 2), capacity + 9):
        search, _ = searched(cliff_at(capacity), SearchOptions(LIMITS, expected_streams=expected))
        assert len(search.levels) <= MOST_LEVELS
        answers.add(search.answer().concurrency)
    (answer,) = answers
    assert 0.9 * capacity <= answer <= capacity
    assert answer == capacity or capacity > 32


@pytest.mark.parametrize("limit", list(MISSING))
def test_it_names_the_limit_that_binds(limit):
    answer = searched(cliff_at(6, limit), SearchOptions(LIMITS))[0].answer()
    assert (answer.concurrency, answer.fails_at, answer.limited_by, answer.total_tok_s) == (6, 7, limit, 6)


def test_the_answer_has_enough_requests_and_one_miss_in_a_short_level_fails_nothing():
    def one_slow_request(streams, count):
        return [MISSING["ttft"], *cliff_at(6)(streams, count - 1)]

    search, steps = searched(one_slow_request, SearchOptions(LIMITS))
    assert search.answer().concurrency == 6
    assert [step.requests for step in steps if step.streams == 6] == [12, 73, 219]


def test_a_level_that_fails_its_longer_look_is_not_the_answer():
    def lucky_at_first(streams, count):
        misses = count // 10 if streams == 6 and count > 12 else 0
        return [MISSING["tpot"]] * misses + cliff_at(6)(streams, count - misses)

    answer = searched(lucky_at_first, SearchOptions(LIMITS))[0].answer()
    assert (answer.concurrency, answer.limited_by) == (5, "tpot")


def test_it_ends_at_the_most_streams_or_where_further_ones_only_wait():
    capped = searched(cliff_at(999), SearchOptions(LIMITS, most_streams=50))[0].answer()
    assert (capped.concurrency, capped.limited_by) == (50, None)
    only_tpot = SearchOptions(LatencyLimits(tpot_ms=40))
    queueing = searched(cliff_at(9999), only_tpot, tok_s_at=lambda streams: min(streams, 10))[0].answer()
    assert (queueing.concurrency, queueing.limited_by) == (64, None)


def test_a_clearly_slower_launch_is_given_up_and_a_faster_one_is_not():
    options = SearchOptions(LIMITS, expected_streams=100, give_up_below_tok_s=90)
    slow, steps = searched(cliff_at(30), options, tok_s_at=lambda streams: min(streams, 40))
    assert (slow.answer().concurrency, slow.answer().total_tok_s) == (None, None)
    assert len(steps) < len(searched(cliff_at(30), replace(options, give_up_below_tok_s=None))[1])
    assert searched(cliff_at(30), options, tok_s_at=lambda streams: 4 * streams)[0].answer().concurrency == 30


@pytest.mark.parametrize(("slots", "ttft_ms"), [(32, 200), (48, 800)])
def test_streams_and_rate_are_those_of_a_long_run_of_a_queue(slots, ttft_ms):
    limits = LatencyLimits(ttft_ms=ttft_ms)
    searches = [QueueModel(slots, seed).search(SearchOptions(limits)) for seed in range(5)]
    assert max(len(search.levels) for search in searches) <= MOST_LEVELS
    streams = [search.answer().concurrency for search in searches]
    assert streams == pytest.approx([QueueModel(slots).true_streams(limits)] * 5, rel=0.1)
    rate = statistics.median(search.answer().rate for search in searches)
    assert rate == pytest.approx(QueueModel(slots).true_rate(limits), rel=0.1)


def test_a_calm_draw_of_arrivals_does_not_overstate_the_rate_of_a_server_with_few_slots():
    limits = LatencyLimits(ttft_ms=3000)
    rates = [QueueModel(4, seed).search(SearchOptions(limits)).answer().rate for seed in range(6)]
    true_rate = QueueModel(4).true_rate(limits)
    assert max(rates) < 1.05 * true_rate and statistics.median(rates) > 0.9 * true_rate


def test_a_steady_level_leaves_out_the_ramp_and_the_tail_but_none_of_their_failures():
    """Two streams, half a second apart, each with 10 tokens a second."""
    one = TimedRequest(10, tokens=10, ttft_s=0, decode_s=1, e2e_s=1)
    requests = [replace(one, conversation=number, start_s=number / 2) for number in range(10)]
    level = steady_level(2, load_of(requests, 5.5), None, range(2, 8))
    assert (level.requests, level.seconds, level.total_tok_s) == (6, 3, pytest.approx(20))
    short = with_attainment(LatencyLimits(200), steady_level(2, load_of(requests[:6], 3.5), None, range(2, 8)))
    assert short.goodput_rps == pytest.approx(short.total_tok_s / 10) == pytest.approx(2)
    slow_ramp = [replace(request, start_s=start_s) for request, start_s in zip(requests, RAMP_STARTS_S, strict=True)]
    assert steady_level(2, load_of(slow_ramp, 7), None, range(2, 8), ramp_s=3.5).total_tok_s == pytest.approx(20)
    requests[0] = replace(requests[0], error="HTTP 500")
    assert with_attainment(LIMITS, steady_level(2, load_of(requests, 5.5), None, range(2, 8))).misses["errors"] == 1
