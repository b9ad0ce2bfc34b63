"""Which server an operator means. The node is in memory."""

import pytest

from servedeck.backends.operations.choosing import (
    Selection,
    choose_server,
    selected_server,
    selected_servers,
    server_to_wait_for,
    servers_to_stop,
)
from servedeck.profiles.errors import InputError, RefusedError, ServedeckError
from tests.support.memory.node import PORT
from tests.support.memory.runs import Fails
from tests.support.restarting import down, up


async def test_a_running_server_comes_before_a_failed_one_and_that_before_a_stopped_one(cluster):
    cluster.local.start_by_hand(port=PORT + 2)
    cluster.local.add_past_run("failed", port=PORT + 1, launch=Fails())
    cluster.local.add_past_run("stopped", port=PORT)
    servers = list((await cluster.fleet.connect("local")).state.servers)
    chosen = []
    while server := choose_server(servers):
        chosen.append(server.state)
        servers.remove(server)
    assert chosen == ["ready", "failed", "stopped"]


async def test_of_two_running_servers_the_operator_must_name_one(cluster):
    await up(cluster.fleet)
    cluster.local.start_by_hand(port=PORT + 1)
    await cluster.fleet.node("local").until(lambda state: len(state.servers) == 2)
    with pytest.raises(InputError, match="Several servers are there"):
        await selected_server(cluster.fleet, Selection())
    assert (await selected_server(cluster.fleet, Selection(profile="llm"))).run == 1
    assert (await selected_server(cluster.fleet, Selection(port=PORT + 1))).run == 2


async def test_a_found_server_stands_in_for_the_profile_of_its_model_and_port_until_it_is_to_be_stopped(cluster):
    cluster.local.add_past_run("llm")
    cluster.local.start_by_hand()
    assert (await selected_server(cluster.fleet, Selection(profile="llm"))).run == 2
    with pytest.raises(RefusedError, match="was not launched from it"):
        await servers_to_stop(cluster.fleet, Selection(profile="llm"))


@pytest.mark.parametrize("flags", [{"model-path": "/another"}, {"port": PORT + 1}])
async def test_it_stands_in_for_no_other_profile(cluster, flags):
    cluster.nodes["a"].start_by_hand()
    cluster.profile(flags=flags, nodes=["a"])
    with pytest.raises(ServedeckError, match=r"^a has no server of profile llm.\n`servedeck status a"):
        await selected_server(cluster.fleet, Selection(profile="llm"))


async def test_a_server_that_is_not_there_is_an_error_that_repeats_the_choice(cluster):
    cluster.local.start_by_hand(port=PORT + 1)
    with pytest.raises(ServedeckError, match="local has no server on port 1234"):
        await selected_server(cluster.fleet, Selection(port=1234))
    with pytest.raises(ServedeckError, match="local has no server of profile llm"):
        await selected_server(cluster.fleet, Selection(profile="llm"))
    with pytest.raises(InputError, match="not both"):
        await selected_server(cluster.fleet, Selection(port=PORT, profile="llm"))


async def test_a_profile_leads_to_its_own_nodes(cluster):
    cluster.profile(flags={"tp-size": 2}, nodes=["a", "b"])
    await up(cluster.fleet)
    servers = await selected_servers(cluster.open_fleet(), Selection(profile="llm"))
    assert [server.node for server in servers] == ["a", "b"]


async def test_a_supervised_server_that_was_found_is_known_by_its_profiles_port(cluster):
    cluster.local.start_by_hand(supervisor="systemd unit llm.service")
    cluster.profile(stop_command=["systemctl", "stop", "llm"])
    assert (await selected_server(cluster.fleet, Selection(profile="llm"))).run == 1


async def test_beside_a_later_failure_a_bare_stop_or_wait_asks_until_that_is_dismissed(cluster):
    await up(cluster.fleet)
    cluster.profile("bad", {"port": PORT + 1})
    cluster.local.next_launches(Fails())
    await up(cluster.fleet, name="bad")
    for choose in (servers_to_stop, server_to_wait_for):
        with pytest.raises(InputError, match="Several servers are there"):
            await choose(cluster.fleet, Selection())
    await down(cluster.fleet, profile="bad")
    assert [server.run for server in await servers_to_stop(cluster.fleet, Selection())] == [1]


async def test_an_earlier_failure_does_not_stand_in_the_way_of_a_wait(cluster):
    cluster.local.add_past_run("bad", port=PORT + 1, launch=Fails())
    await up(cluster.fleet)
    assert (await server_to_wait_for(cluster.fleet, Selection())).run == 2
