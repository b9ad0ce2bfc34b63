"""Stored results keep their JSON, and their exports keep their columns."""

import json
from dataclasses import replace

import pytest

from servedeck.backends.measure.export import export
from servedeck.backends.protocol.codec import decode, encode
from servedeck.backends.protocol.probe_results import ProbeResult
from servedeck.backends.protocol.results import AbResult, BenchResult, FailedLaunch, MeasuredLaunch
from tests.support.rigs import FIXTURES

KINDS = {"bench": BenchResult, "ab": AbResult, "probe": ProbeResult}
RELEASED = sorted(FIXTURES.glob("stored-*/nodes/local/results/*.json"))
SIMULATED_NCCL_PROBE = FIXTURES / "results" / "probe-nccl.json"


def first_released(prefix):
    path = next(path for path in RELEASED if path.name.startswith(prefix) and "stored-789ebb9" in path.parts)
    return json.loads(path.read_text())


def without_added_nulls(now, before):
    """A figure that an earlier release did not take is null."""
    if isinstance(now, list):
        return [without_added_nulls(*pair) for pair in zip(now, before, strict=True)]
    if not isinstance(now, dict):
        return now
    kept = {key: value for key, value in now.items() if key in before or value is not None}
    return {key: without_added_nulls(value, before[key]) for key, value in kept.items()}


@pytest.mark.parametrize("path", [*RELEASED, SIMULATED_NCCL_PROBE], ids=lambda path: path.name)
def test_a_stored_result_is_rewritten_as_it_was(path):
    document = json.loads(path.read_text())
    result = decode(KINDS[path.name.partition("-")[0]], document)
    assert without_added_nulls(encode(result), document) == document
    assert set(result.unknown) <= {"format"}


def test_a_newer_releases_keys_survive_a_rewrite():
    document = first_released("ab")
    document["capacity"] = {"rate": 4}
    document["launches"][0]["kl"] = 0.01
    document["workload"]["seed"] = 7
    assert encode(replace(decode(AbResult, document), noise_pct=2)) == {**document, "noise_pct": 2}


def test_a_sweeps_failed_launch_keeps_its_keys():
    document = first_released("ab")
    document["launches"].append({"side": 1, "run": 9, "value": None, "errors": 0, "suspect": 0})
    result = decode(AbResult, document)
    assert isinstance(result.launches[-1], FailedLaunch)
    assert encode(result) == document


@pytest.mark.parametrize(
    ("prefix", "columns"),
    [
        (
            "bench",
            "concurrency,requests,errors,suspect,output_tokens,total_tok_s,decode_tok_s,tpot_ms,ttft_ms_p50,"
            "ttft_ms_p99,chunk_gap_ms_p50,chunk_gap_ms_p99,prompt_tokens,cached_tokens,tokens_estimated,seconds,"
            "client_cpu,accept_length,ttft_ms_mean,ttft_ms_p95,chunk_gap_ms_mean,chunk_gap_ms_p95",
        ),
        ("ab", "side,run,value,accept_length,errors,suspect"),
        ("probe", "bytes,latency_us,algbw_gb_s,busbw_gb_s,correct,graph_latency_us,label,backend"),
    ],
    ids=list(KINDS),
)
def test_an_export_keeps_its_columns(prefix, columns):
    result = decode(KINDS[prefix], first_released(prefix))
    assert export(result, ".csv").splitlines()[0] == columns


def test_an_export_holds_no_formula_and_says_what_is_simulated():
    launch = MeasuredLaunch(side=0, run=1, value=-1.5, accept_length=None, errors=0, suspect=0)
    result = replace(decode(AbResult, first_released("ab")), sides=("=cmd()",), launches=(launch,), simulated=True)
    assert export(result, ".csv").splitlines()[1:] == ["'=cmd(),1,-1.5,,0,0,SIMULATED"]
    assert "| '=cmd() | 1 | -1.5 |  | 0 | 0 | SIMULATED |" in export(result, ".md")
