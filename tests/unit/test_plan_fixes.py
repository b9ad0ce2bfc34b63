"""The edits that a plan's failed checks offer. The nodes are in memory."""

import pytest

from servedeck.tui.cli.launch_output import fix_lines
from servedeck.tui.render.text import as_text
from tests.support.restarting import plan, up


def edits_of(planned):
    return [fix.edits for fix in planned.fixes]


async def test_fixes_come_errors_first_and_make_their_checks_pass(cluster):
    cluster.profile(flags={"max-runing-requests": 9, "zzz": 1}, env={"http_proxy": "http://proxy.invalid"})
    planned = await plan(cluster.fleet)
    assert edits_of(planned) == [
        ("max-runing-requests=", "max-running-requests=9"),
        ("zzz=",),
        ("env.no_proxy=127.0.0.1",),
    ]
    assert "--set max-runing-requests= --set max-running-requests=9" in as_text(fix_lines(planned))
    fixed = await plan(cluster.fleet, *(edit for edits in edits_of(planned) for edit in edits))
    assert (fixed.errors, fixed.fixes) == ([], [])


async def test_a_mistyped_flags_value_goes_to_the_flag_that_was_meant_even_if_that_is_set(cluster):
    cluster.profile(flags={"max-running-requests": 4})
    planned = await plan(cluster.fleet, "max-runing-requests=9")
    assert edits_of(planned) == [("max-runing-requests=", "max-running-requests=9")]


@pytest.mark.parametrize("edit", ["tp-size=many", "tp-sise=many"])
async def test_no_fix_is_offered_that_would_be_refused_too(cluster, edit):
    planned = await plan(cluster.fleet, edit)
    assert planned.errors
    assert planned.fixes == []


async def test_a_fix_is_made_where_the_flag_stands(cluster):
    roles = {"prefill": {"flags": {"port": 30001, "tp-sise": 1}}, "decode": {"flags": {"port": 30002}}, "router": {}}
    cluster.profile(flags={"zzz": 1}, roles=roles)
    edits = edits_of(await plan(cluster.fleet))
    assert sorted(edits) == [("roles.prefill.tp-sise=", "roles.prefill.tp-size=1"), ("zzz=",)]


async def test_a_server_that_would_be_opened_is_offered_loopback(cluster):
    await up(cluster.fleet)
    assert edits_of(await plan(cluster.fleet, "host=0.0.0.0")) == [("host=127.0.0.1",)]
