"""The console on a deployment of prefill, decode and router."""

import os
import re
import signal

from tests.support.waiting import until


async def serving(operator):
    session = operator.app.session
    await until(
        lambda: (
            [server.state for server in session.deployment_servers] == ["ready"] * 3 and not operator.app.jobs.current
        )
    )
    return {server.record.role: server for server in session.deployment_servers}


async def test_staged_edits_belong_to_all_servers_and_quitting_half_way_asks_again(console):
    async with console("pair", (160, 47)) as operator:
        await serving(operator)
        await operator.press("2", "a", *"env.KEEP=1", "enter", "]")
        await operator.see("pair decode", "1 staged edit")
        left = []
        operator.app.exit = lambda **options: left.append(True)
        await operator.press("R")
        await operator.see("Restart pair", "as long as servedeck stays open", absent="would lack")
        await operator.confirm("env.KEEP unset → 1")
        await operator.see("▸ restarting")
        await operator.press("q")
        await operator.see("leaves that half done")
        await operator.press("escape")
        assert not left
        assert {server.env["KEEP"] for server in (await serving(operator)).values()} == {"1"}


async def test_the_log_pane_merges_and_searches_all_servers(console):
    async with console("pair", (160, 47)) as operator:
        await serving(operator)
        await operator.press("3", "/", *"Load weight begin", "enter")
        await operator.see("/Load weight begin")
        pane = operator.app.main.pane
        owners = set()
        for _ in range(2):
            owners.add(pane.source_name_at(pane.keyboard_target.cursor))
            await operator.press("n")
        assert owners == {"prefill", "decode"}


async def test_a_dead_router_shows_on_its_node_and_its_peers_can_go_back(console):
    async with console("pair") as operator:
        os.kill((await serving(operator))["router"].pid, signal.SIGKILL)
        await operator.see("The router on prefill:", "Press s to open it", "G go back", "router FAILED")
        await operator.press("0")
        await operator.see("trouble first")
        assert re.search(r"pair rout.* FAILED", operator.screen().splitlines()[4])
