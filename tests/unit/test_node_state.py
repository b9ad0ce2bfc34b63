"""A node's state is a pure read, and its series grow when a sample arrives. The node is in memory."""

from servedeck.backends.protocol.operations.watching import Refresh


def rates_of(node):
    return [rate.total_tok_s for rate in node.state.servers[0].rates]


async def advance(cluster, seconds):
    cluster.local.advance(seconds)
    await cluster.fleet.node("local").ask(Refresh())


async def test_rates_grow_once_a_second_of_samples_however_often_the_state_is_read(cluster):
    cluster.local.start_by_hand().serve(requests=2, tok_s=80)
    node = await cluster.fleet.connect("local")
    await advance(cluster, 2)
    before = rates_of(node)
    for _ in range(50):
        node.touch()  # so that it is put together again
        assert rates_of(node) == before
    await advance(cluster, 0)
    assert rates_of(node) == before
    await advance(cluster, 3)
    assert rates_of(node) == [*before, 80, 80, 80]


async def test_a_state_that_was_read_earlier_stays_as_it_was(cluster):
    run = cluster.local.start_by_hand()
    node = await cluster.fleet.connect("local")
    (earlier,) = node.state.servers
    await advance(cluster, 2)
    run.fail()
    await node.until(lambda state: state.servers[0].state == "failed")
    assert (earlier.state, len(earlier.rates)) == ("ready", 1)


async def test_a_lost_link_leaves_the_last_state_marked_stale_until_the_node_is_back(cluster):
    run = cluster.local.start_by_hand()
    node = await cluster.fleet.connect("local")
    await cluster.drop_link()
    run.fail()
    assert (node.state.stale, node.state.servers[0].state) == (True, "ready")
    cluster.restore_link()
    await node.until(lambda state: state.error is None)
    assert node.state.servers[0].state == "failed"
