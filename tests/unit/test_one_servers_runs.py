"""The runs, results, versions and flags of one server, on a node that has others."""

import json
import os
from dataclasses import replace

import pytest

from servedeck.backends.agent.store import parts, past_runs
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.store.results import Results
from servedeck.backends.engines.catalog import Catalog, Flag
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.flag_table import settings_table
from servedeck.backends.protocol.codec import decode
from servedeck.backends.protocol.engines import EffectiveSettings
from servedeck.backends.protocol.facts import CodeFacts, Facts
from servedeck.backends.protocol.operations.measuring import FindBenchmarks, FindComparisons
from servedeck.backends.protocol.operations.runs import FindRuns, RunFilter, RunsOf
from servedeck.backends.protocol.records import RunRecord
from servedeck.backends.protocol.results import AbResult, BenchResult
from servedeck.backends.runs.lookup import list_runs, open_run
from tests.support.rigs import FIXTURES

LLM = RunsOf("llm", "", 30000)
RECORDS = {
    1: RunRecord("sglang", 30000, adopted=True),
    2: RunRecord("sglang", 30000, "llm"),
    3: RunRecord("sglang", 30000, "other"),
    4: RunRecord("sglang", 30001, "llm"),
    5: RunRecord("sglang", 30002, "llm", "decode"),
    6: RunRecord("sglang", 30001, adopted=True),
}


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda handle: None)
    made = Records(str(tmp_path))
    for run, record in RECORDS.items():
        os.makedirs(made.path("runs", run))
        made.write(run, parts.RUN, replace(record, run=run))
    return made


def released(kind):
    path = min(FIXTURES.glob(f"stored-*/nodes/local/results/{kind.file_prefix}-*.json"))
    return decode(kind, json.loads(path.read_text()))


@pytest.mark.parametrize(
    ("server", "expected"),
    [(LLM, [4, 2, 1]), (RunsOf("llm", "decode", 30002), [5]), (RunsOf("", "", 30001), [6, 4])],
)
def test_the_node_lists_and_counts_one_servers_runs(records, server, expected):
    page = past_runs.find(records, FindRuns("", 2, None, RunFilter(of=server)))
    assert ([stored.run for stored in page.runs], page.total) == (expected[:2], len(expected))


def test_the_node_finds_one_servers_results(records):
    results = Results(records)
    comparison = released(AbResult)
    for run in (2, 3):
        results.save(replace(released(BenchResult), time=run, run=run))
        results.save(replace(comparison, time=run, launches=(replace(comparison.launches[0], run=run),)))
    assert [result.run for result in results.benchmarks(FindBenchmarks(limit=1, of=LLM))] == [2]
    assert [result.time for result in results.comparisons(FindComparisons(limit=1, of=LLM))] == [2]


async def test_a_servers_runs_are_found_behind_others_and_compared_only_with_each_other(cluster):
    for name in ("llm", "other", "llm", *["other"] * 45):
        cluster.local.add_past_run(name)
    node = await cluster.fleet.connect("local")
    own = await list_runs(node, 1, of=LLM)
    assert ([run.number for run in own.runs], own.total) == ([3], 2)
    assert own.to_compare_with(own.runs[0]) == 1

    every = await list_runs(node, 50)
    assert [every.to_compare_with(every.get(number)) for number in (4, 3, 2)] == [2, 1, None]
    assert replace(every, baseline=1).to_compare_with(every.get(2)) == 1


async def test_the_engines_version_comes_first_even_where_only_its_api_tells_it(cluster):
    run = cluster.local.add_past_run("llm")
    libraries = {"python": "3.12", "nvidia_nccl_cu13": "2.28", "triton": "3.6", "torch": "2.11", "sglang_kernel": "0.4"}
    run.facts = Facts(CodeFacts({**libraries, "sglang": "0.5.15"}))
    node = await cluster.fleet.connect("local")
    versions = (await open_run(node, 1)).versions
    assert list(versions) == ["sglang", "torch", "sglang_kernel", "nvidia_nccl_cu13", "triton", "python"]

    run.facts = Facts(CodeFacts(libraries))
    assert "sglang" not in (await open_run(node, 1)).versions
    run.effective = EffectiveSettings({}, version="0.5.16.dev1")
    assert next(iter((await open_run(node, 1)).versions.items())) == ("sglang", "0.5.16.dev1")


async def test_a_field_that_is_no_flag_is_not_listed_as_one(cluster):
    cluster.local.start_by_hand("--asked-for", "1")
    (server,) = (await cluster.fleet.connect("local")).state.servers
    flags = {**server.report.flags, "_resolved": True, "page_size": 16, "worked_out": 3}
    server = replace(server, report=replace(server.report, flags=flags))
    draft = Draft.of_file(cluster.fleet.profiles.load("llm"))

    def names():
        return {row.edit.name for row in settings_table(draft, server, None, everything=True)} - {"model-path", "port"}

    assert names() == {"asked-for", "page-size", "worked-out"}
    draft.catalog = Catalog([Flag("page-size", ("--page-size",), "page_size")])
    assert names() == {"asked-for", "page-size"}
