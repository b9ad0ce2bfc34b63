"""What earlier releases stored opens whole. `tests/support/record_release.py` made the files with their real code."""

import json
from pathlib import Path

import pytest

from tests.support import golden, releases
from tests.support.box import is_alive
from tests.support.releases import portable_json, read_json, update_json

RUNNING = "stored-7f3b166-running"
UNKNOWN = {"from_a_later_release": {"kept": [1, "two", None]}}


@pytest.mark.parametrize("release", releases.RELEASES)
def test_stored_records_and_profiles_give_the_recorded_values(box, release):
    releases.install(box, f"stored-{release}")
    documents = {}
    for node in ("local", "b"):
        listing = portable_json(box, "runs", node)
        assert listing["notes"] == [], "a stored file was skipped"
        documents[f"runs {node}"] = {"total": listing["total"]} | {f"run {run['run']}": run for run in listing["runs"]}
    # An edit with a changed secret; a server started by hand; the members of a deployment.
    for first, second in (("1", "2"), ("9", "11"), ("a/1", "b/1")):
        documents[f"diff {first} {second}"] = portable_json(box, "diff", first, second)
    documents["status"] = {"servers": portable_json(box, "status", "local")["nodes"][0]["servers"]}
    documents["log of a server started by hand"] = portable_json(box, "logs", "local", "--run=10")
    documents["profiles"] = {entry["name"]: entry for entry in portable_json(box, "profile", "list")["profiles"]}
    for name in ("found", "prefill-decode"):
        documents[f"profile {name}"] = portable_json(box, "profile", "show", name)
    documents["prune"] = portable_json(box, "prune", "local", "--keep=1", "--yes")
    assert "made-up" not in json.dumps(documents), "a stored secret was shown"
    golden.assert_values_kept(f"values-of-{release}", documents)


@pytest.mark.parametrize("release", releases.RELEASES)
def test_the_console_shows_the_stored_activity(box, tmux, release):
    releases.install(box, f"stored-{release}")
    tmux.open("local")
    tmux.see("ops restarted llm: faults")


@pytest.fixture
def released_server(box):
    """The process of run 1, whose record is as 7f3b166 stored it while the server ran. Its keeper is gone."""
    return releases.revive(box, RUNNING, run=1, env={"NCCL_DEBUG": "WARN", "HF_TOKEN": "made-up-hub-token"})


def listed(box):
    return [(server["state"], server["run"], server["profile"], server["pid"]) for server in box.servers()]


def test_a_released_server_is_listed_under_its_run_and_profile_and_stops(box, released_server):
    assert listed(box) == [("ready", 1, "llm", released_server.pid)]
    stopped = box.json("down", "--profile=llm", "--yes")
    assert (stopped["state"], stopped["run"]) == ("stopped", 1)
    box.wait_until_empty()


def test_a_restart_replaces_a_released_server(box, released_server):
    new = box.up("max-running-requests=8")
    assert not is_alive(released_server.pid)
    assert listed(box) == [("ready", 2, "llm", new["pid"])]
    assert read_json(box.record(1) / "stop.json")["was"] == "ready"


def test_a_failed_restart_rolls_back_to_a_released_server(box, released_server):
    box.profile(flags={"faults": "crash"})  # so that only the record holds the way back
    failed = box.up(status=1)
    restored = failed["rolled_back"]
    assert (failed["cause"], restored["state"], restored["run"]) == ("oom_weights", "ready", 3)
    assert b"--api-key\0made-up-api-key\0" in Path(f"/proc/{restored['pid']}/cmdline").read_bytes()
    assert b"HF_TOKEN=made-up-hub-token\0" in Path(f"/proc/{restored['pid']}/environ").read_bytes()
    assert (restored["flags"]["tok_s"], restored["flags"]["faults"]) == (400, [])


def test_keys_that_this_version_does_not_know_survive_a_rewrite(box, released_server):
    status = box.record(1) / "status.json"
    notes = box.record(1) / "notes.json"
    update_json(status, UNKNOWN)
    notes.write_text(json.dumps({"note": "old", "format": 1, **UNKNOWN}))
    released_server.kill()
    released_server.wait()
    box.run("runs", "--note", "1", "new")
    assert read_json(status)["ended"] and read_json(notes)["note"] == "new"
    for path in (status, notes):
        assert UNKNOWN.items() <= read_json(path).items()
