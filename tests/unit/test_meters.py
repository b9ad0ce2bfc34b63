"""Each engine's meter, on recorded answers and on lines in its log's format; and the figures made of their counts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedeck.backends.engines.reading.prometheus import MetricsPage
from servedeck.backends.engines.reading.registry import meter_for, reader_for
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.live_rate import LiveRate
from servedeck.backends.nodes.log_rows import Rows
from servedeck.backends.nodes.logbook import Logbook
from servedeck.backends.protocol.counts import Counts, Histogram
from servedeck.backends.protocol.engines import Metering
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.messages import LogPiece
from servedeck.backends.protocol.report import Throughput
from servedeck.backends.protocol.traffic import latencies
from servedeck.tui.render.traffic import percentile
from tests.support.rigs import FIXTURES


def recorded(name):
    return (FIXTURES / "recordings" / name).read_bytes().decode()


def metered(engine, log="", pages=None, meter=None, **metering):
    """With no `pages`, it may not be asked."""
    meter = meter or meter_for(Metering(engine, **metering))
    meter.read_log(log)
    meter.update(None if pages is None else lambda path: (200, pages[path]) if path in pages else (404, ""))
    return meter


def access(route, status, method="POST"):
    return f'[2026-01-01 00:00:00] INFO:     127.0.0.1:5 - "{method} {route} HTTP/1.1" {status} Some Words\n'


@pytest.mark.parametrize(("version", "errors", "decoded"), [("1.0.1", 3, 269), ("0.5.9", 2, 293)])
def test_sglangs_metrics_count_generation_routes_alone(version, errors, decoded):
    """Both pages also hold over a dozen health checks that were answered 503."""
    meter = metered("sglang", pages={"/metrics": recorded(f"sglang-{version}/metrics-2-during.txt")})
    counts = meter.counts
    assert (counts.errors, counts.decode_tokens, counts.prefill_tokens, counts.cached_tokens) == (
        errors,
        decoded,
        83,
        51,
    )
    assert (counts.ttft.samples, counts.e2e.samples, counts.queue.samples, counts.preemptions) == (11, 7, 14, 0)
    assert (meter.gauges.running, meter.gauges.queued, meter.source) == (4, 2, "metrics")


def test_sglangs_streams_are_counted_before_their_responses_are():
    counts = metered("sglang", pages={"/metrics": recorded("sglang-0.5.15-h200/metrics.txt")}).counts
    assert (counts.requests, counts.errors) == (432, 0)
    assert counts.ttft.mean_s == pytest.approx(30.88697 / 432)


def test_first_tokens_that_sglangs_live_counter_leaves_out_are_added_once_they_show():
    def decoded(live, finished, meter):
        page = f'sglang:realtime_tokens_total{{mode="decode"}} {live}\nsglang:generation_tokens_total {finished}\n'
        return metered("sglang", pages={"/metrics": page}, meter=meter).counts.decode_tokens

    meter = metered("sglang")
    assert [decoded(*counters, meter) for counters in ((5, 0), (33, 36), (40, 36), (44, 48))] == [5, 36, 43, 48]


def test_sglangs_lingering_gauges_are_set_right_by_its_loads():
    loads = json.dumps({"loads": [{"num_running_reqs": 0, "num_waiting_reqs": 0, "token_usage": 0}]})
    meter = metered("sglang", pages={"/metrics": recorded("sglang-0.5.9/metrics-2-during.txt"), "/v1/loads": loads})
    assert meter.gauges.in_flight == 0


def test_ranks_that_repeat_a_figure_count_once_and_replicas_add_up():
    text = "".join(f'n{{dp_rank="{dp}",tp_rank="{2 * dp + tp}"}} {5 + dp}\n' for dp in (0, 1) for tp in (0, 1))
    assert (MetricsPage(text).counter("n"), MetricsPage(text).gauge_total("n")) == (11, 11)


@given(st.text(), st.integers(0, 10**12))
def test_a_series_is_found_among_any_text(junk, value):
    text = f'{junk}\nwanted_too 1\nwanted{{rank="0"}} NaN\nwanted{{model="a}} b",rank="3"}} {value}\n{junk}'
    assert MetricsPage(text).counter("wanted", rank="3") == value


def decode_line(second, rate, running, rank="TP0"):
    return (
        f"[2026-01-01 00:00:{second:02d} {rank}] Decode batch, #running-req: {running}, #token: 9, token usage: 0.25, "
        f"accept len: 2.00, cuda graph: True, gen throughput (token/s): {rate:.2f}, #queue-req: 1\n"
    )


def test_without_metrics_sglangs_log_gives_rates_and_errors_and_no_latency():
    log = "[2026-01-01 00:00:00 TP0] Prefill batch, #new-seq: 1, #new-token: 30, #cached-token: 90, #queue-req: 0\n"
    log += "".join(decode_line(second, 400, 5, rank) for second in range(1, 11) for rank in ("TP0", "TP1"))
    log += "[2026-01-01 00:00:11 TP0] KV cache pool is full. Retract requests. #retracted_reqs: 3, #new_tokens: 9\n"
    log += decode_line(11, 400, 5) + access("/generate", 200) + access("/v1/completions?x=1", 400) * 29
    log += access("/v1/chat/completions", 503) + access("/health", 503, "GET") + access("/flush_cache", 400)
    meter = metered("sglang", log, pages={}, steps_per_line=40)
    counts = meter.counts
    assert (counts.requests, counts.errors, counts.preemptions, counts.ttft) == (31, 30, 3, None)
    assert (counts.decode_tokens, counts.prefill_tokens, counts.cached_tokens, counts.accept_length) == (
        4400,
        30,
        90,
        2,
    )
    assert (meter.source, meter.lacks_metrics, meter.gauges.running) == ("log", True, 5)


def test_a_logged_prompt_cannot_pass_for_an_access_line():
    quoted = f"[2026-01-01 00:00:00] Receive: obj=Req(text={access('/generate', 500)!r}, stream=False)\n"
    assert metered("sglang", access("/generate", 200) + quoted).counts.errors == 0


def test_sglang_is_asleep_between_releasing_its_memory_and_resuming():
    meter = metered("sglang", access("/release_memory_occupation", 200))
    assert meter.is_asleep and not metered("sglang", access("/resume_memory_occupation", 200), meter=meter).is_asleep


def test_a_logged_rate_is_shared_among_the_requests_that_made_it():
    reader = reader_for("sglang")()
    reader.feed(decode_line(1, 840, 4) + decode_line(2, 822, 1))
    assert reader.report().throughput.per_request_tok_s == pytest.approx(205.5)


def test_failed_requests_are_shown_in_the_log_and_polls_are_not():
    book = Logbook(ENGINES["sglang"])
    text = (
        access("/generate", 400) + access("/generate", 503) + access("/generate", 200) + access("/health", 503, "GET")
    )
    book.add(LogPiece("text", 0, len(text), text))
    assert [(row.kind, row.text[-14:-11]) for row in Rows(book).current()] == [("error", "400"), ("error", "503")]


def test_vllms_errors_are_its_refusals_its_aborts_and_the_keys_that_only_its_log_shows():
    page = recorded("vllm-0.35.0/metrics-registered-no-engine.txt")
    page += 'http_requests_total{handler="/v1/completions",method="POST",status="2xx"} 10.0\n'
    page += 'http_requests_total{handler="/v1/completions",method="POST",status="4xx"} 3.0\n'
    page += 'http_requests_total{handler="none",method="GET",status="4xx"} 50.0\n'
    page += 'vllm:request_success_total{engine="1",finished_reason="error"} 2.0\n'
    counts = metered("vllm", access("/v1/completions", 401), {"/metrics": page}).counts
    assert (counts.requests, counts.errors, counts.aborted) == (14, 6, 2)


def test_vllm_that_cannot_be_asked_is_metered_by_its_log():
    log = "".join(
        f"(APIServer pid=1) INFO 01-01 00:00:{second:02d} [loggers.py:9] Engine 000: "
        "Avg prompt throughput: 7.0 tokens/s, Avg generation throughput: 20.0 tokens/s, "
        "Running: 2 reqs, Waiting: 1 reqs, GPU KV cache usage: 12.5%\n"
        for second in (10, 20, 30)
    )
    meter = metered("vllm", log)
    assert (meter.counts.decode_tokens, meter.counts.prefill_tokens, meter.counts.requests) == (600, 210, None)
    assert (meter.gauges.running, meter.gauges.queued, meter.gauges.kv_usage) == (2, 1, 0.125)


def llama_begins(task):
    return f"0.04.209.477 I slot launch_slot_: id  0 | task {task} | processing task, is_child = 0\n"


def llama_ends(task, tokens=21, computed=4, cached=30):
    return (
        f"0.04.754.135 I slot print_timing: id  0 | task {task} | \n"
        f"prompt eval time =     300.00 ms /    {computed} tokens (   75.00 ms per token,    13.33 tokens per second)\n"
        f"       eval time =    1000.00 ms /    {tokens} tokens (   47.62 ms per token,    21.00 tokens per second)\n"
        f"      total time =    1300.00 ms /    {computed + tokens} tokens\n"
        f"0.04.755.397 I slot      release: id  0 | task {task} | stop processing: "
        f"n_tokens = {cached + computed + tokens - 1}, truncated = 0\n"
    )


def slot(task, decoded, has_next=True):
    state = {"has_next_token": has_next, "n_decoded": decoded}
    return {"/slots": json.dumps([{"is_processing": True, "id_task": task, "next_token": [state]}])}


def test_llama_counts_each_token_once_whether_its_slots_or_its_log_shows_it_first():
    meter = metered("llamacpp", llama_begins(1), slot(1, 8))
    assert meter.counts.decode_tokens == 8
    between_polls = llama_ends(1) + llama_begins(2) + llama_ends(2) + llama_begins(3)
    metered("llamacpp", between_polls, slot(3, 21, has_next=False), meter)  # still the count of the request before
    counts = meter.counts
    assert (counts.requests, counts.decode_tokens, counts.prefill_tokens, counts.cached_tokens) == (2, 42, 8, 60)
    assert (counts.ttft.mean_s, counts.itl.mean_s, counts.e2e.mean_s, counts.queue) == (0.3, 0.05, 1.3, None)


def test_llamas_errors_come_from_its_log():
    counts = metered("llamacpp", recorded("llama-cpp-b9222/kv-full.log")).counts
    assert (counts.requests, counts.errors) == (4, 4)


def test_llama_is_not_asked_for_its_slots_while_its_log_shows_it_idle_or_it_may_sleep():
    asked = []

    def get(path):
        asked.append(path)
        return 200, "{}"

    for log, may_sleep in ((llama_begins(1) + llama_ends(1), False), ("", True)):
        meter = meter_for(Metering("llamacpp", may_sleep))
        meter.read_log(log)
        meter.update(get)
    assert set(asked) == {"/v1/models", "/props"}


def test_llamas_slots_alone_give_no_rate():
    meter = metered("llamacpp", pages=slot(1, 8))
    assert (meter.gauges.running, meter.counts, meter.has_live_tokens, meter.lacks_metrics) == (
        1,
        Counts(),
        False,
        True,
    )


@pytest.mark.parametrize("engine", ENGINES)
@given(text=st.text(), document=st.recursive(st.none() | st.integers() | st.text(max_size=3), st.lists, max_leaves=4))
def test_no_log_and_no_answer_makes_a_meter_fail_unexpectedly(engine, text, document):
    for answer in (text, json.dumps(document)):
        try:
            metered(engine, text, dict.fromkeys(["/metrics", "/slots", "/v1/loads", "/v1/models"], answer))
        except AgentError as error:
            assert "answered with" in str(error)


def test_a_percentile_is_no_finer_than_its_bucket():
    """66 requests that queued for 0.03 ms would get a p95 of 285 ms by interpolation."""
    page = MetricsPage('q_bucket{le="0.3"} 66\nq_bucket{le="0.5"} 68\nq_bucket{le="+Inf"} 69\nq_sum 6.9\n')
    queue = latencies(page.histogram("q"))
    assert (queue.samples, queue.mean, queue.p95, queue.buckets["p99"]) == (69, 100, 300, (500, None))
    assert [percentile(queue, name) for name in ("p95", "p99")] == ["under 300 ms", "over 500 ms"]
    assert percentile(latencies(Histogram(1, {"0.8:1": 1})), "p50") == "0.8-1 s"
    assert (latencies(Histogram()).mean, latencies(None)) == (None, None)


@given(st.lists(st.floats(0, 1e5), min_size=1), st.lists(st.floats(0, 1e5)))
def test_histograms_add_and_subtract_and_keep_each_percentile_inside_its_bucket(later, earlier):
    before = sum(map(Histogram.of, earlier), Histogram())
    window = latencies(sum(map(Histogram.of, later), before) - before)
    low, high = window.buckets["p50"]
    median_ms = sorted(later)[(len(later) - 1) // 2] * 1000
    assert window.samples == len(later) and low - 1e-6 <= median_ms <= (high or median_ms) + 1e-6
    assert window.mean == pytest.approx(sum(later) / len(later) * 1000, abs=0.01)


def test_a_logged_rate_expires_into_idle_and_counters_come_before_it():
    rate = LiveRate(lifetime_s=6)
    rate.logged(Throughput(90.0, 2, at=100), now=0)
    assert (rate.current(None, 5, True).total_tok_s, rate.current(None, 7, True).total_tok_s) == (90, 0)
    assert rate.current(Throughput(None, 3, source="API"), 5, True).total_tok_s == 90
    assert rate.current(Throughput(150.0, 3, source="counters"), 5, True).total_tok_s == 150


def test_a_first_line_that_averages_over_minutes_gives_no_rate():
    rate = LiveRate(lifetime_s=6)
    rate.steps_per_line = 40
    rate.logged(Throughput(0.4, 4, at=400, per_request_tok_s=0.1), now=0)
    assert rate.current(Throughput(None, 4, source="API"), 1, True).total_tok_s is None
    rate.logged(Throughput(48.0, 4, at=403, per_request_tok_s=12), now=3)
    assert rate.current(Throughput(None, 4, source="API"), 4, True).total_tok_s == 48


def test_requests_that_sglangs_scheduler_has_not_yet_reported_are_not_added_to_its_queue():
    loads = {"loads": [{"num_running_reqs": 4, "num_waiting_reqs": 3, "num_unreceived_reqs": 4}]}
    meter = meter_for(Metering("sglang"))
    meter.update(lambda path: (200, json.dumps(loads)) if path == "/v1/loads" else (404, ""))
    assert (meter.gauges.running, meter.gauges.queued, meter.gauges.in_flight) == (4, 3, 7)
