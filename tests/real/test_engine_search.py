"""A launch's process is given up on only after a search that began once the server was ready."""

from types import SimpleNamespace

import pytest

from servedeck.backends.agent.launchers import engine_search
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.protocol.launchers import Network


@pytest.fixture
def search(box, monkeypatch):
    monkeypatch.setenv(procs.SCOPE_VARIABLE, box.env[procs.SCOPE_VARIABLE])
    order = SimpleNamespace(record=SimpleNamespace(engine="sglang"), unnamed_port=None)
    started = SimpleNamespace(is_supervised=True, container="")
    return engine_search.EngineSearch(order, ENGINES["sglang"].traits, started, procs.now_ticks())


def test_a_server_that_appears_between_two_searches_is_never_out_of_sight(box, search):
    assert search.find({}, box.port, is_logged_ready=False) is None
    assert not search.is_out_of_sight
    server = box.by_hand()
    assert search.find({}, box.port, is_logged_ready=True).process.pid == server.pid
    assert not search.is_out_of_sight


def test_a_ready_server_with_no_process_is_out_of_sight(box, search):
    assert search.find({}, box.port, is_logged_ready=True) is None
    assert search.is_out_of_sight


def test_a_container_engine_that_did_not_answer_is_asked_again_once_the_server_is_ready(box, search, monkeypatch):
    search.started.container = "dev"
    server = box.by_hand()
    assert search.find({}, box.port, is_logged_ready=False) is None

    def in_its_container(pid):
        return Found(procs.argv(pid), network=Network(runtime="podman", container="dev"))

    monkeypatch.setattr(engine_search, "seen_from_inside", in_its_container)
    assert search.find({}, box.port, is_logged_ready=True).process.pid == server.pid
