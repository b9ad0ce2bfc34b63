"""Every declared operation has a handler, and is refused on both ends exactly where its declaration says."""

import pytest

from servedeck.backends.agent.handlers import table
from servedeck.backends.agent.main import Agent
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.spec import NodeSpec
from servedeck.backends.protocol.codec import DecodeError
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.messages import AgentSettings
from servedeck.backends.protocol.wire import Request
from servedeck.profiles.errors import RefusedError, UnreachableError
from tests.support.operations import OPERATIONS

# Written out, so that a change to a declaration has to be made twice.
CHANGING = {
    "AcceptAnswers",
    "Announce",
    "AskModel",
    "CapLog",
    "ChangeServers",
    "CloseTunnel",
    "ForgetInherited",
    "HideRuns",
    "HoldServers",
    "MarkBenchmark",
    "MarkImported",
    "OpenTunnel",
    "Prune",
    "ReadTunnel",
    "ReleaseHold",
    "RunLoad",
    "RunRanks",
    "SaveResult",
    "SendTestAlert",
    "SetBaseline",
    "SetNote",
    "StartWatch",
    "StopWatch",
    "StoreEffective",
    "StoreSummary",
    "TakeFingerprint",
    "WriteTunnel",
}
FOR_A_URL = {
    "AskModel",
    "FindApi",
    "FindBenchmarks",
    "HttpGet",
    "LookAtServing",
    "MarkBenchmark",
    "ReadCounts",
    "RunLoad",
    "SaveResult",
    "Verify",
    "WatchServer",
}
NEEDING_A_SHELL = set(OPERATIONS) - FOR_A_URL
MODES = pytest.mark.parametrize(
    ("readonly", "is_url", "expected"),
    [
        (False, False, set()),
        (True, False, CHANGING),
        (False, True, NEEDING_A_SHELL),
        (True, True, CHANGING | NEEDING_A_SHELL),
    ],
    ids=["all-allowed", "read-only", "url", "read-only-url"],
)


def test_the_real_agent_has_a_handler_for_every_operation():
    assert {name: table.find(name).operation for name in OPERATIONS} == OPERATIONS


def test_an_unknown_operation_is_an_error():
    with pytest.raises(AgentError, match="no operation Reboot"):
        table.find("Reboot")


@MODES
async def test_the_console_refuses(readonly, is_url, expected):
    """The node is never connected, so what it lets through is unreachable."""
    node = Node(NodeSpec("box", url="http://127.0.0.1" if is_url else ""), None, readonly)
    refused = set()
    for name, kind in OPERATIONS.items():
        with pytest.raises((RefusedError, UnreachableError)) as raised:
            await node.ask(object.__new__(kind))
        if raised.type is RefusedError:
            refused.add(name)
    assert refused == expected


@MODES
def test_the_real_agent_refuses(tmp_path, readonly, is_url, expected):
    """The arguments fit no operation, so what it lets through is not performed either."""
    agent = Agent(None, AgentSettings({}, "ops", str(tmp_path), readonly, url_only=is_url))
    refused = set()
    for name in OPERATIONS:
        with pytest.raises((AgentError, DecodeError)) as raised:
            agent._perform(Request(1, name, args="nonsense"), None)
        if raised.type is AgentError and raised.value.kind == "refused":
            refused.add(name)
    assert refused == expected
