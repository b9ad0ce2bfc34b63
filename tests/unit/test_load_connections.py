"""A request of a load says why it got no connection."""

import socket

from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.load import generator
from servedeck.backends.agent.server_api import client
from servedeck.backends.protocol.operations.base import Target
from servedeck.backends.protocol.operations.loading import Prompt, RunLoad


def test_a_connection_that_runs_out_of_time_says_so(monkeypatch):
    monkeypatch.setattr(client, "CONNECT_S", 0)
    monkeypatch.setattr(client, "served_model", lambda endpoint: "model")
    prompt = Prompt(({"role": "user", "content": "Hello"},))
    load = RunLoad(Target(), (prompt,), body={}, conversations=1, starts_s=(0,), stall_s=5, harmful_sleep=())
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = generator.run(Call(lambda progress: None), client.Endpoint(*server.getsockname()), load)
    assert [request.error for request in result.requests] == ["cannot connect: timed out"]
