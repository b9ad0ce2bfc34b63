"""Every shipped example, and every edit that a fix offers, passes the catalog of the real engine."""

import functools
import itertools
import os
import subprocess

import pytest

from servedeck.backends.engines.registry import ENGINES, read_log
from servedeck.backends.operations.checks import flag_objection
from servedeck.backends.operations.flag_fixes import flag_fix
from servedeck.backends.operations.server_specs import server_specs
from servedeck.profiles.edits import parse_edit
from servedeck.profiles.model import Profile
from servedeck.profiles.store import examples
from tests.support import rigs
from tests.unit import test_candidates
from tests.unit.test_patterns import FAILURES, report_of

pytestmark = pytest.mark.timeout(300)
PYTHONS = {"sglang": "sglang-1.0.1/bin/python", "vllm": "vllm-0.16.0/bin/python"}


@functools.cache
def catalog_of(engine):
    source = engine.catalog
    argv = [rigs.rig(PYTHONS[engine.name]), "-c", source.script] if source.script else [rigs.llama()[0], "--help"]
    env = {**os.environ, **rigs.SGLANG_ENV, **source.env}
    return source.read(subprocess.run(argv, env=env, capture_output=True, text=True, check=True).stdout)


def objections(engine, flags):
    found = [flag_objection(engine, catalog_of(engine), name, value) for name, value in flags.items()]
    return [objection for objection in found if objection]


def flags_set_in(edits):
    return {
        edit.name: edit.value for edit in map(parse_edit, edits) if edit.table == "flags" and edit.value is not None
    }


def flags_set_by(fix):
    return flags_set_in(fix.edits)


def failed_launches(engine):
    """The reports of all logs among the fixtures, and of the example for each pattern of a cause."""
    for path in sorted(rigs.FIXTURES.rglob("*.log")):
        with path.open("rb") as log:
            report = read_log(log, path.name)
        if report.engine == engine.name and report.failure:
            yield path.name, report
    for example in FAILURES:
        if example.engine == engine.name:
            yield example.log[-200:], engine.advisor.advise(report_of(engine.name, example.log))


def comes_from_the_log(engine, report, name, value):
    """Another release than the rig wrote it. It shows that it has this flag, or the value is the launch's own."""
    if catalog_of(engine).spelled(name):
        return f"--{engine.flags.field(name)} {value}" in report.failure.text
    return engine.flags.field(name) in report.flags or f"--{name}" in report.failure.text


@pytest.mark.parametrize("name", ["sglang", "vllm", "llamacpp"])
def test_examples_and_fixes_pass_the_real_catalog(name):
    engine = ENGINES[name]
    refused = []

    specs = [spec for file in examples() for spec in server_specs(file.profile, None, {})]
    workers = [spec for spec in specs if spec.engine is engine and not spec.is_router]
    assert workers
    for spec in workers:
        refused += [("an example", objection) for objection in objections(engine, spec.flags)]

    offered = [(log, report, fix) for log, report in failed_launches(engine) for fix in report.fixes]
    assert any(flags_set_by(fix) for _, _, fix in offered)
    for log, report, fix in offered:
        edits = flags_set_by(fix).items()
        flags = {flag: value for flag, value in edits if not comes_from_the_log(engine, report, flag, value)}
        refused += [(log, objection) for objection in objections(engine, flags)]

    for workaround in engine.advisor.workarounds:
        refused += [("a workaround", objection) for objection in objections(engine, flags_set_by(workaround.fix))]

    for old in engine.flags.renames:
        for value in (True, 8):
            (spec,) = server_specs(Profile(engine=name, flags={old: value}), None, {})
            if fix := flag_fix(spec, catalog_of(engine), old):
                refused += [(old, objection) for objection in objections(engine, flags_set_by(fix))]
        if not catalog_of(engine).spelled(old):  # as `explain` offers it, with no catalog to ask
            edits = [parse_edit(word) for word in engine.flags.successor(old, None).split() if "=" in word]
            refused += [(old, objection) for objection in objections(engine, {edit.name: edit.value for edit in edits})]

    assert not refused, "\n".join(map(repr, refused))


POORLY_SET = {
    "sglang": [
        {"tp_size": 2, "disable_cuda_graph": True, "disable_overlap_schedule": True, "disable_radix_cache": True},
        {"max_running_requests": 8, "cuda_graph_max_bs_decode": 8, "chunked_prefill_size": 2048},
        {"speculative_algorithm": "EAGLE", "speculative_num_steps": 3, "mem_fraction_static": 0.7},
        *({"attention_backend": backend} for backend in ("fa3", "flashinfer", "torch_native")),
    ],
    "vllm": [
        {"enforce_eager": True, "async_scheduling": False, "enable_prefix_caching": False},
        {"tensor_parallel_size": 2, "max_num_seqs": 8, "gpu_memory_utilization": 0.7},
    ],
    "llamacpp": [{"gpu_layers": 10, "cont_batching": False, "flash_attn": "off", "parallel": 1, "threads": 8}],
}


@pytest.mark.parametrize("name", POORLY_SET)
def test_the_trials_of_a_tuning_pass_the_real_catalog(name):
    flags = []
    for settings, has_gpus in itertools.product(POORLY_SET[name], (True, False)):
        for trial in test_candidates.offered(name, settings, shares_prefix=True, has_gpus=has_gpus):
            flags.append(flags_set_in(trial.split()))
    assert len(flags) > 5
    assert [objection for edits in flags for objection in objections(ENGINES[name], edits)] == []
