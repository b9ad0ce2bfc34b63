"""Health, traffic and alerts of a server on paper, whose clock the tests move."""

import functools
import operator

import pytest

from servedeck.backends.agent.monitoring.alarms import Alarms
from servedeck.backends.agent.monitoring.health import broken_by_queue
from servedeck.backends.agent.monitoring.instruments import Effort, GpuNews
from servedeck.backends.agent.monitoring.serving import LaunchTotals
from servedeck.backends.protocol.alerts import Limits
from servedeck.backends.protocol.counts import Counts, Histogram
from servedeck.backends.protocol.readings import GpuReading
from servedeck.backends.protocol.traffic import traffic_of
from servedeck.backends.protocol.xids import Xid, worst_first
from tests.support.paper_server import PaperServer

COMPUTING = (100, 620)
SPINNING = (100, 130)


def kinds(server):
    return [event.kind for event in server.events]


def whole(periods):
    return traffic_of(functools.reduce(operator.add, periods))


def test_an_idle_server_is_never_polled_again_and_is_recorded_without_a_gap():
    server = PaperServer()
    server.idle_connections = 3
    server.run(3600)
    serving = server.look()
    assert (server.polls, serving.health, serving.reason, server.events) == (1, "ok", "It is idle.", [])
    assert (serving.traffic.window_s, serving.traffic.requests, serving.throughput.total_tok_s) == (60, 0, 0)
    assert [period.start for period in server.periods[1:]] == [period.end for period in server.periods[:-1]]
    assert whole(server.periods).window_s == 3600


def test_under_load_it_is_polled_every_ten_seconds_and_then_left_alone():
    server = PaperServer()
    server.begin_streams(4)
    server.run(100)
    assert server.polls in (11, 12)
    server.streams = 0
    server.run(30)
    polls = server.polls
    server.run(600)
    assert server.polls == polls


@pytest.mark.parametrize("idle_s", [31, 47.5, 118.25])
@pytest.mark.parametrize("load_s", [41, 46.5])
def test_idle_time_around_a_load_does_not_thin_its_rate(idle_s, load_s):
    server = PaperServer()
    server.run(idle_s)
    server.begin_streams(2)
    server.run(load_s)
    server.streams = 0
    server.run(90)
    busy = whole([period for period in server.periods if period.counts.decode_tokens])
    assert busy.decode_tok_s * busy.window_s == pytest.approx(100 * load_s, rel=0.001)
    assert abs(busy.window_s - load_s) <= 2.5


def test_requests_that_leave_no_trace_are_still_counted():
    server = PaperServer(has_log=False)
    server.run(5)
    server.answer(7)
    server.run(120)
    assert whole(server.periods).requests == 7


def test_the_rate_of_one_request_holds_as_others_end():
    server = PaperServer()
    server.tok_s = 208
    server.begin_streams(4)
    server.run(10)
    server.look()
    server.run(1.75)
    server.streams = 1
    server.run(0.25)
    now = server.look().throughput
    assert (now.running, now.per_request_tok_s) == (1, 208) and now.total_tok_s > 700


@pytest.mark.parametrize("served_s", [20, 22.25, 24.5, 27.75, 29.75])
def test_a_freeze_under_load_is_a_stall_within_35_seconds_and_ends_with_the_next_token(served_s):
    server = PaperServer()
    server.begin_streams(3)
    server.run(served_s)
    server.is_frozen = True
    assert 20 <= server.seconds_until("stalled") < 35
    assert server.serving.reason.startswith("3 requests have waited with no token for")
    server.run(100)
    server.is_frozen = False
    assert server.seconds_until("ok") <= 2.5
    server.run(15)
    assert kinds(server) == ["stalled", "recovered"]
    assert "stalled" in {period.health for period in server.periods}


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_request_to_an_engine_that_froze_while_idle_is_a_stall(is_streamed):
    server = PaperServer()
    server.run(100)
    server.is_frozen = True
    server.run(100)
    assert server.serving.health == "ok"
    server.begin_streams(1)
    if not is_streamed:
        server.read_log()
        server.streams, server.unanswered = 0, 1
    assert 17 <= server.seconds_until("stalled") < 30


@pytest.mark.parametrize("patience_s", [3, 4, 7])
def test_a_client_that_gives_up_early_and_tries_again_does_not_hide_a_stall(patience_s):
    server = PaperServer()
    server.is_frozen = True
    for _ in range(35 // patience_s):
        server.streams = 0
        server.begin_streams(1)
        server.run(patience_s)
    assert server.serving.health == "stalled"


def test_totals_that_first_answer_late_are_no_burst_of_traffic():
    server = PaperServer()
    server.answer(500)
    server.read_log()
    server.answer()
    server.is_deaf = True
    server.watch()
    server.is_deaf = False
    server.run(100)
    assert whole(server.periods).requests == 0


def test_a_stall_outlasts_the_clients_that_give_up():
    server = PaperServer()
    server.is_frozen = True
    server.begin_streams(1)
    server.seconds_until("stalled")
    server.streams = 0
    server.run(600)
    assert (server.serving.health, kinds(server)) == ("stalled", ["stalled"])
    server.answer()
    assert server.seconds_until("ok") <= 2.5


@pytest.mark.parametrize(
    ("gpu", "work", "stalls_after_s"),
    [
        (None, Effort(is_cpu_busy=True), 320),
        (COMPUTING, Effort(), 320),
        ((0, 90), Effort(is_compiling=True), 320),
        (SPINNING, Effort(is_cpu_busy=True), 20),
        (COMPUTING, Effort("rank 1 (pid 7)", is_cpu_busy=True), 20),
    ],
    ids=["prefill-on-cpu", "prefill-on-gpu", "compiling", "hung-collective", "one-rank-suspended"],
)
def test_a_long_step_is_no_stall_while_it_computes(gpu, work, stalls_after_s):
    server = PaperServer()
    server.gpu, server.work, server.is_frozen = gpu, work, True
    server.begin_streams(1)
    assert server.seconds_until("stalled") == pytest.approx(stalls_after_s, abs=5)


def test_a_suspended_worker_is_a_stall_with_no_request_and_is_named():
    server = PaperServer()
    server.work = Effort(suspended="sglang::scheduler (pid 7)")
    server.seconds_until("stalled", most=25)
    assert "sglang::scheduler (pid 7) is suspended" in server.serving.reason
    server.work = Effort()
    server.seconds_until("ok", most=5)


def test_a_late_comer_learns_from_the_connections_how_long_it_has_been_quiet():
    server = PaperServer()
    server.begin_streams(2)
    server.run(5)
    server.is_frozen = True
    server.run(60)
    server.watch(launch=LaunchTotals(65, Counts()))
    assert (server.serving.health, server.serving.is_in_doubt) == ("ok", True)
    server.now += 2
    assert server.look().health == "stalled"


def test_a_server_that_answers_no_poll_is_degraded_and_its_counts_are_unknown():
    server = PaperServer()
    server.answer()
    server.is_deaf = True
    assert 20 <= server.seconds_until("degraded") <= 35
    server.run(120)
    assert server.periods[-1].counts == Counts() and server.periods[-1].uncounted_s
    server.is_deaf = False
    server.seconds_until("ok", most=15)


def test_a_missed_poll_loses_no_count():
    server = PaperServer()
    server.run(30, server.answer)
    server.is_deaf = True
    server.run(15, server.answer)
    server.is_deaf = False
    server.run(30)
    assert whole(server.periods).requests == 45


def test_a_counter_that_falls_begins_anew():
    server = PaperServer()
    server.run(30, server.answer)
    server.run(15)
    server.tokens = server.answered = 0
    server.answer()
    server.run(5)
    server.answer(2)
    assert server.look().traffic.requests == 2


def test_one_burst_of_errors_degrades_it_for_a_minute_and_pages_nobody():
    server = PaperServer()
    server.run(100)
    server.answer(5)
    server.refuse(29)
    serving = server.look()
    assert (serving.health, serving.reason) == ("degraded", "29 of 34 requests failed.")
    assert (serving.traffic.requests, serving.traffic.errors) == (34, 29)
    server.run(200)
    assert (server.serving.health, server.events) == ("ok", [])


def test_a_few_errors_among_many_requests_are_no_trouble():
    server = PaperServer()
    server.run(200, lambda: (server.answer(30), server.refuse(1)))
    assert (server.serving.health, server.events) == ("ok", [])


def test_rare_requests_that_all_fail_are_trouble():
    server = PaperServer()
    for _ in range(6):
        server.refuse()
        server.run(50)
    assert kinds(server) == ["limit_broken"]


def test_a_broken_limit_alerts_once_and_clears_only_well_below_it():
    server = PaperServer(Limits(ttft_s=1))

    def with_slow_share(percent):
        return lambda: (server.answer(100 - percent), server.answer(percent, ttft_s=3))

    server.run(120, with_slow_share(4))
    assert server.serving.health == "ok"
    server.run(180, with_slow_share(10))
    assert "at least 10% are over the limit of 1 s" in server.serving.reason
    server.run(300, with_slow_share(4))
    assert (server.serving.health, kinds(server)) == ("degraded", ["limit_broken"])
    server.run(120, with_slow_share(1))
    assert (server.serving.health, kinds(server)) == ("ok", ["limit_broken", "recovered"])


@pytest.mark.parametrize(("ttft_s", "health"), [(0.7, "ok"), (0.9, "degraded")])
def test_a_limit_inside_a_bucket_goes_by_the_exact_mean(ttft_s, health):
    server = PaperServer(Limits(ttft_s=0.8))
    server.answer(20, ttft_s)
    server.run(5)
    assert server.serving.health == health


def test_a_benchmark_is_marked_and_pages_nobody():
    server = PaperServer(Limits(ttft_s=1))
    server.monitor.is_benchmarked = True
    server.run(300, lambda: server.answer(5, ttft_s=3))
    assert server.serving.reason.endswith("These figures include a benchmark.")
    assert all(period.benchmark for period in server.periods)
    server.look()
    server.monitor.is_benchmarked = False
    server.run(200)
    assert server.events == [] and not server.periods[-1].benchmark


def test_without_a_keeper_it_gives_the_totals_until_it_has_a_window():
    server = PaperServer()
    server.answer(11)
    server.watch(launch=LaunchTotals(1000, own_traffic=Counts(requests=1)))
    traffic = server.serving.traffic
    assert (traffic.basis, traffic.window_s, traffic.requests) == ("since_launch", 1000, 10)
    server.run(70)
    assert (server.look().traffic.basis, server.serving.traffic.requests) == ("watched", 0)


def test_counters_that_begin_again_do_not_give_a_server_a_keeper():
    server = PaperServer()
    server.answer(11)
    server.watch(launch=LaunchTotals(1000, Counts()))
    server.tokens = 0
    server.answer()
    server.now += 2
    serving = server.look()
    assert (serving.has_keeper, serving.traffic.basis) == (False, "watched")


def test_joules_are_those_of_its_own_gpus_over_its_tokens():
    server = PaperServer()
    server.gpu = (90, 500)
    server.begin_streams(20)
    server.run(120)
    assert server.look().traffic.joules_per_token == pytest.approx(500 / 1000)


def test_gpu_trouble_must_last_and_an_xid_is_told_once_and_only_pages_for_its_own_gpu():
    alarms = Alarms()

    def gpus(**first):
        return GpuNews((GpuReading(0, **first), GpuReading(1, xids=(Xid(31, 5),))), frozenset([0]))

    def told(now, **first):
        return [event.kind for event in alarms.on_gpus(now, gpus(**first))]

    assert told(0, throttle=0x40) == told(10) == told(20, throttle=0x40) == told(40, throttle=0x4) == []
    assert [told(now, throttle=0x40) for now in (50, 80, 90)] == [[], ["gpu_trouble"], []]
    assert [told(now) for now in (100, 130, 160)] == [[], [], ["recovered"]]
    assert [told(170, ecc_errors=count) for count in (2, 2, 3)] == [[], [], ["gpu_trouble"]]
    events = list(alarms.on_xids(gpus(xids=(Xid(79, 6),))))
    assert [(event.kind, event.gpu, event.xid) for event in events] == [("gpu_trouble", 0, 79), ("xid", 1, 31)]
    assert list(alarms.on_xids(gpus(xids=(Xid(79, 9),)))) == []


def test_xids_are_listed_worst_first_each_with_its_latest_time():
    xids = worst_first([Xid(45, 9), Xid(48, 8), Xid(45, 3), Xid(999, 4), Xid(79, 1)])
    assert xids == (Xid(79, 1), Xid(48, 8), Xid(999, 4), Xid(45, 9))


@pytest.mark.parametrize(("wait_s", "broken"), [(None, 0), (0, 0), (1, 1), (5, 2)])
def test_the_wait_for_a_slot_counts_against_limits_where_the_engine_leaves_it_out(wait_s, broken):
    counts = Counts(ttft=Histogram.of(0.3, 9), e2e=Histogram.of(2.5, 9))
    assert len(broken_by_queue(counts, Limits(ttft_s=1, e2e_s=5), wait_s)) == broken
