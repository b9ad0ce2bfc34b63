"""The demo's simulated answers are the same between launches, and change with an fp8 cache or the upgrade."""

import asyncio
import json
import random
from types import SimpleNamespace

import pytest

from servedeck.backends.agent.load.fingerprinting import read_answer
from servedeck.backends.demo.past_measurements import fingerprint_of
from servedeck.backends.demo.sglang_launch import SGLangLaunch, parse_flags
from servedeck.backends.demo.simulated_answers import OTHER_REPLY, complete, reply_to
from servedeck.backends.demo.simulated_api import Api
from servedeck.backends.demo.simulated_launch import ModelCosts
from servedeck.backends.measure import drift
from servedeck.backends.measure.answer_prompts import built_in_prompts

FRANCE = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


@pytest.fixture(autouse=True)
def fixed_noise(monkeypatch):
    monkeypatch.setattr(random, "gauss", random.Random(1).gauss)


def launch_with(*flags, is_upgraded=False):
    return SGLangLaunch(vars(parse_flags(list(flags))), {}, 48, is_upgraded=is_upgraded, costs=ModelCosts(step_ms=1))


def against_the_usual(launch):
    return drift.compare(fingerprint_of(launch_with(), {}), fingerprint_of(launch, {}))


def test_two_launches_answer_the_same_but_for_noise():
    comparison = against_the_usual(launch_with("--tp-size", "2"))
    assert (comparison.verdict, comparison.examples, comparison.not_compared) == ("same", (), ())
    assert 0.5 < comparison.kl / comparison.floor_kl < 2


def test_an_fp8_cache_changes_the_answers_mildly():
    comparison = against_the_usual(launch_with("--kv-cache-dtype", "fp8_e4m3"))
    assert (comparison.verdict, comparison.examples) == ("changed", ())
    assert comparison.kl < 25 * comparison.floor_kl


def test_the_upgrade_is_faster_and_answers_otherwise():
    upgraded = launch_with(is_upgraded=True)
    comparison = against_the_usual(upgraded)
    assert comparison.verdict == "changed"
    assert (" Paris.", " Lyon.") in [(fork.a, fork.b) for fork in comparison.examples]
    assert launch_with().step_seconds(1) / upgraded.step_seconds(1) == pytest.approx(1.18)


def test_each_built_in_prompt_has_an_answer_of_its_own():
    replies = [reply_to(json.dumps(prompt.body["messages"])) for prompt in built_in_prompts().prompts]
    assert len(set(replies) - {OTHER_REPLY}) == len(replies)
    assert reply_to("Say hello") == OTHER_REPLY


def test_the_tool_that_is_called_was_offered():
    prompt = next(prompt for prompt in built_in_prompts().prompts if prompt.kind == "tool call")
    (name,) = read_answer(complete(launch_with(), prompt.body).as_json().encode()).tool_calls
    assert name in [tool["function"]["name"] for tool in prompt.body["tools"]]


def test_an_answer_ends_at_max_tokens():
    choice = complete(launch_with(), {**FRANCE, "max_tokens": 2}).choice
    assert (choice["message"]["content"], choice["finish_reason"]) == ("The capital", "length")


async def test_an_unstreamed_request_is_counted_and_keeps_the_simulated_users_away():
    api = Api(launch_with(), log=lambda text: None, users=10, pace=1)
    body = json.dumps(FRANCE)
    reader = asyncio.StreamReader()
    reader.feed_data(f"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    response = bytearray()
    assert api._simulated_requests()
    await api.serve(reader, SimpleNamespace(write=response.extend, drain=lambda: asyncio.sleep(0), close=lambda: None))
    answer = read_answer(response.partition(b"\r\n\r\n")[2])
    assert answer.text == "The capital of France is Paris."
    assert (api.counters.finished, api.counters.e2e.samples) == (1, 1)
    assert api.counters.prompt_tokens == answer.prompt_tokens
    assert not api._simulated_requests()
