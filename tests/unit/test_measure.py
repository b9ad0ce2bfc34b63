"""Streams, metrics, output checks and the statistics of a comparison."""

import inspect
import json
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedeck.backends.agent.load.generator import first_burst
from servedeck.backends.agent.load.output_checks import suspicion
from servedeck.backends.agent.load.streams import Stream, ToolCall
from servedeck.backends.measure import stats
from servedeck.backends.measure.prompt_files import read_prompts
from servedeck.backends.measure.workload import PROMPT_SETS, WorkloadOptions, make_workload
from servedeck.backends.protocol.operations.loading import TimedRequest
from servedeck.backends.protocol.timings import percentile
from servedeck.profiles.errors import InputError
from tests.support.rigs import FIXTURES
from tests.support.scripted import chunk

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def streamed(data, size=10**9):
    stream = Stream()
    for start in range(0, len(data), size):
        stream.feed(data[start : start + size], start)
    stream.close()
    return stream


@given(st.sampled_from(["sglang-1.0.1/chat.sse", "sglang-0.5.9/chat.sse"]), st.integers(1, 300), st.integers(1, 300))
def test_a_real_stream_reads_the_same_in_any_chunks_and_packets(name, chunk_size, packet_size):
    body = (FIXTURES / "recordings" / name).read_bytes()
    chunks = b"".join(chunk(body[start : start + chunk_size]) for start in range(0, len(body), chunk_size))
    whole, split = streamed(HEAD + chunk(body)), streamed(HEAD + chunks, packet_size)
    assert whole.error is None and whole.usage["completion_tokens"] >= len(whole.times) > 1
    assert (split.error, split.text, split.usage) == (None, whole.text, whole.usage)


KEYS = st.sampled_from(
    ["choices", "delta", "content", "usage", "error", "tool_calls", "function", "index", "finish_reason"]
)
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.binary(max_size=60), JSON)
def test_nothing_that_a_server_sends_raises_or_passes_for_an_answer(junk, event):
    assert streamed(junk).error and streamed(HEAD + junk).error
    assert streamed(HEAD + chunk(f"data: {json.dumps(event)}\n\n".encode())).ended


def test_a_continue_an_empty_data_line_and_a_count_of_zero_do_no_harm():
    event = {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}], "usage": {"completion_tokens": 0}}
    body = f"data:\n\ndata: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode()
    for size in (1, 1000):
        stream = streamed(b"HTTP/1.1 100 Continue\r\n\r\n" + HEAD + chunk(body), size)
        assert (stream.error, stream.text, stream.tokens) == (None, ["Hi"], None)


def test_chunks_that_were_held_back_together_count_as_the_first():
    assert first_burst([1, 1, 1.0001, 1.02, 1.02]) == 3
    assert TimedRequest(tokens=40, chunks=40, first_chunks=20, ttft_s=1, decode_s=1).decode_tok_s == 20
    assert TimedRequest(tokens=256, chunks=256, first_chunks=9, ttft_s=4, decode_s=0.023).decode_tok_s is None


def test_the_rate_leaves_out_the_first_chunks_tokens():
    request = TimedRequest(tokens=101, chunks=25, first_tokens=5, decode_s=2.0)
    assert request.decode_tok_s == 48
    assert replace(request, chunks=1).decode_tok_s is None


def test_a_percentile_lies_between_the_two_nearest_values():
    assert [percentile([40, 10, 20, 30], percent) for percent in (50, 99)] == pytest.approx([25, 39.7])
    assert (percentile([7], 99), percentile([], 50)) == (7, None)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Fine so far. " + "I will call the tool now. " * 12, "loop"),
        ("!" * 300, "loop"),
        ("Paris.<|im_start|>user", "template marker"),
        ("caf\ufffd au lait", "replacement character"),
        ("</arg_value></tool_call>", "malformed tool call"),
        ("Your code is KX222222.", "another request's code word"),
    ],
)
def test_degenerate_output_is_suspect(text, reason):
    assert suspicion(text, [], own_word="KX111111", words={"KX111111", "KX222222"}).reason == reason


def test_a_tool_call_must_name_a_tool_and_carry_json():
    for name, arguments, sound in (("find", '{"a": 1}', True), ("find", '{"a": ', False), ("other", "{}", False)):
        assert (suspicion("", [ToolCall(name, arguments)], tools=["find"]) is None) == sound


def test_ordinary_code_json_and_tables_are_not_suspect():
    records = json.dumps([{"id": n, "name": f"user{n}", "active": True, "tags": []} for n in range(80)], indent=2)
    table = "| a | b |\n|---|---|\n" + "".join(f"| {n} | yes |\n" for n in range(200))
    for text in (inspect.getsource(random), inspect.getsource(json.decoder), records, table, str([0] * 400), "=" * 300):
        assert [suspicion(text[:end], []) for end in range(200, len(text), 997) if suspicion(text[:end], [])] == []


def verdicts(gain, rounds):
    noise = random.Random(1)

    def launches(mean):
        return [mean * noise.gauss(1, 0.02) * noise.gauss(1, 0.005) for _ in range(4)]

    return [stats.compare(launches(100), launches(100 * gain)).verdict for _ in range(rounds)]


def test_identical_sides_rarely_differ_and_a_real_gain_is_found():
    same = verdicts(1, 2000)
    assert (same.count("faster") + same.count("slower")) / len(same) <= 0.05
    assert verdicts(1.1, 500).count("faster") / 500 >= 0.95


def test_the_interval_matches_the_t_table_and_one_launch_gives_none():
    assert [stats.t_quantile(freedom) for freedom in (1, 3, 6, 30)] == pytest.approx(
        [12.706, 3.182, 2.447, 2.042], abs=0.002
    )
    assert (stats.compare([1], [2]).verdict, stats.compare([1], [2]).interval) == ("provisional", None)
    assert stats.compare([100, 100.1, 99.9], [100, 100.2, 99.9]).verdict == "equivalent"
    assert stats.compare([10, 11, 10], [20, 21, 20], higher_is_better=False).verdict == "slower"


def test_each_prompt_set_keeps_the_id_that_stored_results_have():
    assert {name: make_workload(WorkloadOptions(prompts=name)).summary().id for name in PROMPT_SETS} == {
        "prose": "115e5690bc3b",
        "code": "ebe518487cf3",
        "repetitive": "6afaeca1bce6",
        "long": "5f6ab5c48cbe",
        "tools": "468c4d1d0703",
    }


@pytest.mark.parametrize(
    "data",
    [b"Hi\n\nBye\n", b'\xef\xbb\xbf{"prompt": "Hi"}\r\n{"text": "Bye"}', "Hi\r\nBye".encode("utf-16")],
)
def test_a_prompt_file_in_any_form(tmp_path, data):
    (tmp_path / "prompts").write_bytes(data)
    assert [prompt.messages[0]["content"] for prompt in read_prompts(tmp_path / "prompts")] == ["Hi", "Bye"]


def test_a_broken_prompt_names_its_line(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "Hi"}\n\n{"prompt": \n')
    with pytest.raises(InputError, match=r"p.jsonl:3: not JSON"):
        read_prompts(tmp_path / "p.jsonl")
