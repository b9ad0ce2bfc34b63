"""A fix that draws on the last good run."""

import pytest

from servedeck.backends.operations.outcomes import wait_for_outcome
from servedeck.backends.runs.failures import compare_with_last_good
from tests.support.loglines import crash
from tests.support.memory.runs import Fails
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
