"""A plan says so when the engine is started by another command, as in an upgrade."""

import pytest

from tests.support.restarting import plan, up


@pytest.mark.parametrize("name", ["llm", "upgraded"])
async def test_a_plan_names_the_old_and_the_new_command(cluster, name):
    cluster.profile(command=["/old/bin/python", "-m", "sglang.launch_server"])
    await up(cluster.fleet)
    assert (await plan(cluster.fleet)).launches[0].changes == []

    cluster.profile(name, command=["/new/bin/python", "-m", "sglang.launch_server"])
    (change,) = (await plan(cluster.fleet, name=name)).launches[0].changes
    assert str(change) == "command /old/bin/python -m sglang.launch_server → /new/bin/python -m sglang.launch_server"
