"""A node's state is a pure read. The node is in memory."""

from servedeck.backends.protocol.operations.watching import Refresh


async def advance(cluster, seconds):
    cluster.local.advance(seconds)
    await cluster.fleet.node("local").ask(Refresh())


async def test_a_state_that_was_read_earlier_stays_as_it_was(cluster):
    run = cluster.local.start_by_hand()
    node = await cluster.fleet.connect("local")
    (earlier,) = node.state.servers
    await advance(cluster, 25)
    assert node.state.servers[0].recent
    run.fail()
    await node.until(lambda state: state.servers[0].state == "failed")
    assert (earlier.state, earlier.recent) == ("ready", ())


async def test_a_lost_link_leaves_the_last_state_marked_stale_until_the_node_is_back(cluster):
    run = cluster.local.start_by_hand()
    node = await cluster.fleet.connect("local")
    await cluster.drop_link()
    run.fail()
    assert (node.state.stale, node.state.servers[0].state) == (True, "ready")
    cluster.restore_link()
    await node.until(lambda state: state.error is None)
    assert node.state.servers[0].state == "failed"
