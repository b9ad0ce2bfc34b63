"""Workloads of given lengths, with a shared prefix, or like a run's traffic."""

import os
import statistics
from dataclasses import replace

import pytest

from servedeck.backends.agent.load.conversations import Openings
from servedeck.backends.measure.typed_workload import parse_lengths, parse_rates, parse_spread
from servedeck.backends.measure.usual_traffic import usual_traffic
from servedeck.backends.measure.workload import WorkloadOptions, built_in_like, make_workload
from servedeck.backends.protocol.counts import Counts
from servedeck.backends.protocol.operations.loading import Filler, Prompt, RunLoad
from servedeck.backends.protocol.traffic import Period
from servedeck.profiles.errors import InputError

LENGTHS = WorkloadOptions(input_tokens=1000, output_tokens=200, spread_pct=50, shared_prefix=600)
LOAD = RunLoad(None, (), {}, 0, (), 0, ())


def test_lengths_keep_their_means_and_only_the_unshared_part_varies():
    workload = make_workload(LENGTHS)
    for count in (4, 256):
        prompts = workload.prompts_for(count)
        assert statistics.fmean(prompt.input_tokens for prompt in prompts) == 1000
        assert statistics.fmean(prompt.fields["max_tokens"] for prompt in prompts) == 200
    inputs = [prompt.input_tokens for prompt in prompts]
    assert 800 <= min(inputs) < 820 and 1180 < max(inputs) <= 1200
    assert workload.ignore_eos


def test_each_setting_makes_another_workload_which_can_be_made_again_from_its_result():
    changes = [{}, {"input_tokens": 900}, {"output_tokens": 9}, {"spread_pct": 0}, {"shared_prefix": 0}]
    workloads = [make_workload(replace(LENGTHS, **change)) for change in changes]
    workloads += [make_workload(), make_workload(WorkloadOptions(shared_prefix=600))]
    assert len({workload.summary().id for workload in workloads}) == len(workloads)
    assert [built_in_like(workload.summary(), 1).summary() for workload in workloads] == [
        workload.summary() for workload in workloads
    ]


def test_prompts_share_exactly_their_prefix_by_the_servers_count():
    openings = Openings(replace(LOAD, shared_tokens=600, filler=Filler(tokens_per_word=2, overhead_tokens=40)))
    prompt = Prompt(({"role": "user", "content": ""},), input_tokens=1000)
    texts = [openings.messages(prompt, word)[0]["content"] for word in ("KX100000", "KX200000")]
    assert len(os.path.commonprefix(texts).removesuffix("KX").split()) == 300  # noqa: RUF071
    assert len(texts[0].partition("code. ")[2].split()) == 180


@pytest.mark.parametrize(
    ("shares", "system"), [(True, "Be brief."), (False, "KX1 is this conversation's code. Be brief.")]
)
def test_a_system_prompt_is_shared_only_where_that_is_asked_for(shares, system):
    prompt = Prompt(({"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}))
    first, second = Openings(replace(LOAD, shares_system_prompt=shares)).messages(prompt, "KX1")
    assert (first["content"], "KX1" in second["content"]) == (system, shares)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (WorkloadOptions(input_tokens=9, prompts="code"), "its own prompts"),
        (WorkloadOptions(max_tokens=9, output_tokens=9), "both give"),
        (WorkloadOptions(spread_pct=9), "Give --input-tokens"),
        (WorkloadOptions(input_tokens=9, spread_pct=100), "between 0 and 95"),
        (WorkloadOptions(input_tokens=9, shared_prefix=10), "is longer"),
        (WorkloadOptions(shared_prefix="system"), "None of these prompts"),
    ],
)
def test_options_that_contradict_each_other(options, said):
    with pytest.raises(InputError, match=said):
        make_workload(options)


def test_typed_lengths_and_rates():
    assert parse_lengths("IN = 1000, out=200 spread=±50% shared=600") == LENGTHS
    assert parse_rates("0.5, 2 8") == (0.5, 2, 8)
    for parse, text in [(parse_lengths, "in=1,000 out=2"), (parse_spread, "0.3"), (parse_rates, "0,5/s")]:
        with pytest.raises(InputError):
            parse(text)
    with pytest.raises(InputError, match="above 0"):
        make_workload().at_rates(parse_rates("0,5"), 30)


def test_a_runs_traffic_leaves_out_benchmarks_and_idle_time():
    counts = Counts(requests=110, errors=10, prefill_tokens=30_300, cached_tokens=90_900, decode_tokens=25_400)
    periods = [
        Period(0, 50, 50, counts, running=5, queued=1),
        Period(50, 5000, 4950),
        Period(5000, 5010, 10, Counts(requests=900, prefill_tokens=9, decode_tokens=9), benchmark=True),
    ]
    traffic = usual_traffic("Run 1", periods)
    assert (traffic.rate, traffic.streams) == (2, 6)
    assert traffic.fill_in(WorkloadOptions()) == WorkloadOptions(
        input_tokens=1200, output_tokens=250, spread_pct=30, shared_prefix=900
    )
    assert traffic.fill_in(WorkloadOptions(input_tokens=400, spread_pct=0)).shared_prefix == 300
    with pytest.raises(InputError, match="0 requests on record apart from benchmarks"):
        usual_traffic("Run 1", periods[1:])


def test_lengths_that_a_server_did_not_count_can_be_given():
    traffic = usual_traffic("Run 1", [Period(0, 50, 50, Counts(requests=100, decode_tokens=2000), running=2)])
    with pytest.raises(InputError, match="did not count the tokens of its prompts"):
        traffic.fill_in(WorkloadOptions())
    options = traffic.fill_in(WorkloadOptions(input_tokens=400))
    assert (options.input_tokens, options.output_tokens, traffic.rate) == (400, 20, 2)


def test_a_file_is_named_by_the_longest_answer_that_it_asks_for(tmp_path):
    file = tmp_path / "p.jsonl"
    file.write_text('{"prompt": "a", "max_tokens": 20}\n{"prompt": "b", "max_tokens": 30}')
    assert make_workload(WorkloadOptions(prompts=str(file))).summary().max_tokens == 30
    assert make_workload(WorkloadOptions(prompts=str(file), max_tokens=7)).summary().max_tokens == 7
