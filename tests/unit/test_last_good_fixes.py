"""A fix that draws on the last good run."""

from dataclasses import replace

import pytest

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.engines.sglang.memory import MemoryModel
from servedeck.backends.operations.outcomes import wait_for_outcome
from servedeck.backends.runs.failures import compare_with_last_good
from tests.support.loglines import crash, read
from tests.support.memory.runs import Fails
from tests.support.rigs import FIXTURES
from tests.support.waiting import until


@pytest.mark.parametrize(("earlier_profile", "wanted"), [("llm", [("model-path=/earlier",)]), ("other", [])])
async def test_it_comes_only_from_the_same_profile(cluster, earlier_profile, wanted):
    cluster.local.add_past_run(earlier_profile, "--model-path", "/earlier")
    cluster.local.add_past_run("llm", launch=Fails(crash("OSError: Incorrect path_or_model_id: '/m'.")))
    node = await cluster.fleet.connect("local")
    await until(lambda: [server.state for server in node.state.servers] == ["failed"])
    good = await compare_with_last_good(node, node.state.servers[0])
    assert good.number == 1
    assert [fix.edits for fix in node.state.servers[0].report.fixes if fix.edits] == wanted


async def test_whoever_waits_for_the_launch_gets_it(cluster):
    cluster.local.add_past_run("llm", "--model-path", "/earlier")
    cluster.local.add_past_run("llm", launch=Fails(crash("OSError: Incorrect path_or_model_id: '/m'.")))
    node = await cluster.fleet.connect("local")
    await until(lambda: node.state.servers)
    outcome = await wait_for_outcome(cluster.fleet, [node.state.servers[0].full_id])
    assert outcome.lead.report.fixes[0].edits == ("model-path=/earlier",)


def test_a_new_fraction_leaves_what_the_graphs_took_in_the_last_good_run():
    failed = read((FIXTURES / "cases" / "sglang_oom_graph_capture.log").read_text())
    memory = replace(failed.memory, free_at_capture=30.0, free_at_ready=10.0)
    good = replace(failed, state="ready", failure=None, memory=memory)

    def free_at_capture(last_good):
        fixes = ENGINES["sglang"].advisor.advise(failed, last_good, {}).fixes
        (edit,) = fixes[0].edits
        return MemoryModel.of(failed).free_at_capture(float(edit.removeprefix("mem-fraction-static=")))

    assert free_at_capture(None) < 20 < free_at_capture(good)
