"""Comparing two fingerprints, and reading an answer from each engine's response."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedeck.backends.agent.load.fingerprinting import read_answer
from servedeck.backends.measure import drift
from servedeck.backends.protocol.answers import Answer, Fingerprint, PromptAnswers

KINDS = ["short"] * 8 + ["long", "cache hit", "tool call"]


def logprobs(**shares):
    return {token: math.log(share) for token, share in shares.items()}


def answer(paris=0.7, **fields):
    last = logprobs(Paris=paris, Lyon=0.9 - paris)
    chosen = max(last, key=last.get)
    return Answer(f"It is{chosen}", ("It is", chosen), ({"It is": -0.01}, last), **{"prompt_tokens": 30, **fields})


def fingerprint(alone=None, under_load=None, only=None, **fields):
    """With `only`, the other kinds of prompt get the usual answer."""
    prompts = []
    for number, kind in enumerate(KINDS):
        own = (alone or answer(), under_load or alone or answer()) if only in (None, kind) else (answer(), answer())
        prompts.append(PromptAnswers(f"{kind} {number}", kind, *own))
    return Fingerprint("prompts", tuple(prompts), **fields)


def test_kl_is_over_the_listed_tokens_and_the_rest():
    expected = 0.7 * math.log(0.7 / 0.5) + 0.2 * math.log(0.2 / 0.3) + 0.1 * math.log(0.1 / 0.2)
    assert drift.token_kl(logprobs(a=0.7, b=0.2), logprobs(a=0.5, b=0.3)) == pytest.approx(expected)


def test_lists_with_no_token_in_common_are_far_apart_and_a_tie_at_their_end_is_not():
    assert drift.token_kl(logprobs(a=0.9, b=0.05), logprobs(c=0.9, d=0.05)) > 1
    assert drift.token_kl(logprobs(a=0.9, b=0.02), logprobs(a=0.9, c=0.02)) == pytest.approx(0, abs=1e-9)


TOP = st.dictionaries(st.sampled_from("abcdef"), st.floats(-99, 0), min_size=1)


@given(TOP, TOP)
def test_kl_is_finite_and_never_negative(a, b):
    assert -1e-12 <= drift.token_kl(a, b) < math.inf and drift.token_kl(a, a) == pytest.approx(0, abs=1e-9)


def test_a_fork_at_a_near_tie_is_no_change_even_where_the_floor_is_zero():
    compared = drift.compare(fingerprint(answer(0.46)), fingerprint(answer(0.44)))
    assert (compared.verdict, compared.floor_kl) == ("same", drift.LEAST_FLOOR_KL)
    assert (compared.examples[0].shared, compared.examples[0].a, compared.examples[0].b) == ("It is", "Paris", "Lyon")


def test_other_probabilities_are_a_change_even_with_the_same_text():
    compared = drift.compare(fingerprint(), fingerprint(answer(0.5)))
    assert (compared.verdict, compared.examples) == ("changed", ()) and "worse" not in compared.sentence


def test_a_noisy_server_has_a_higher_floor_and_only_the_baselines_counts():
    noisy = fingerprint(answer(0.7), answer(0.58))
    assert drift.compare(noisy, fingerprint(answer(0.6))).verdict == "same"
    assert "changed under load" in drift.compare(fingerprint(), noisy).sentence


def test_a_fault_of_one_kind_of_prompt_is_not_lost_in_the_mean():
    compared = drift.compare(fingerprint(), fingerprint(answer(0.5), only="cache hit"))
    assert compared.kl < drift.CHANGED_OVERALL * compared.floor_kl
    assert compared.verdict == "changed" and "cache hit 9" in compared.sentence


def test_a_tool_call_that_is_no_longer_parsed_is_a_change():
    parsed = fingerprint(answer(tool_calls=("look_up",)), only="tool call")
    assert "A calls look_up and B calls no tool" in drift.compare(parsed, fingerprint()).sentence


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (fingerprint(answer(0.2), model={"hidden_size": 960}), "another model (hidden_size is 576 and 960)"),
        (fingerprint(answer(0.2, prompt_tokens=31)), "the tokenizer or the chat template differs"),
        (fingerprint(Answer("It isLyon", prompt_tokens=30)), "B gave no log-probabilities"),
        (fingerprint(Answer(refusal="no logprobs here")), "B refused (no logprobs here)"),
        (replace(fingerprint(), prompts_id="others"), "other prompts"),
    ],
)
def test_what_cannot_be_compared_is_named(other, reason):
    compared = drift.compare(fingerprint(model={"hidden_size": 576}), other)
    assert (compared.verdict, compared.kl) == ("unknown", None) and reason in compared.sentence


def test_one_refused_prompt_is_named_and_the_rest_are_compared():
    compared = drift.compare(fingerprint(), fingerprint(Answer(refusal="too long"), only="long"))
    assert (compared.verdict, compared.not_compared) == ("same", ("the long prompt: B refused (too long)",))


def test_parts_of_characters_are_told_apart_by_their_bytes_or_else_counted_as_one():
    top = [
        {"token": "\ufffd", "bytes": [230], "logprob": math.log(0.5)},
        {"token": "", "bytes": [], "logprob": math.log(0.2)},
        {"token": "", "bytes": [], "logprob": math.log(0.1)},
        {"token": "never", "logprob": -9999.0},
    ]
    choice = {"message": {"content": "日"}, "logprobs": {"content": [{**top[0], "top_logprobs": top}]}}
    (read,) = read_answer(json.dumps({"choices": [choice]}).encode()).top_logprobs
    assert read == pytest.approx({"\\xe6": math.log(0.5), "": math.log(0.3)}, abs=1e-4)


KEYS = st.sampled_from(["choices", "message", "content", "logprobs", "top_logprobs", "token", "logprob", "usage"])
JSON = st.recursive(
    st.none() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(JSON)
def test_nothing_that_a_server_sends_raises_or_passes_for_log_probabilities(document):
    assert not any(read_answer(json.dumps(document).encode()).top_logprobs)
