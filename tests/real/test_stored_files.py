"""What earlier releases stored opens whole. `tests/support/record_release.py` made the files with their real code."""

import json
import secrets
from pathlib import Path

import pytest

from tests.support import golden, releases, rigs
from tests.support.box import is_alive
from tests.support.waiting import wait_for

RUNNING = "stored-7f3b166-running"
UNKNOWN = {"from_a_later_release": {"kept": [1, "two", None]}}


def read_json(path):
    return json.loads(path.read_text())


def update_json(path, fields):
    path.write_text(json.dumps({**read_json(path), **fields}))


def portable_json(box, *words):
    """A command's document, with the fixtures' paths in place of the box's."""
    return json.loads(releases.replaced(box.run(*words, "--json").stdout, releases.stand_ins(box)))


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


def start_ticks(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])


@pytest.fixture
def released_server(box):
    """The process of run 1, whose record is as 7f3b166 stored it while the server ran. Its keeper is gone."""
    stored_port = read_json(rigs.FIXTURES / RUNNING / "nodes" / "local" / "runs" / "1" / "run.json")["port"]
    ports = {form.format(stored_port): form.format(box.port) for form in ('": {}', '"{}"', "port = {}", "port={}")}
    releases.install(box, RUNNING, ports)
    record = box.record(1)
    (record / "log").write_text("")
    token = secrets.token_hex(8)  # with the stored one, a test beside this would take the server for its own
    env = {
        "SERVEDECK_RUN": token,
        "NCCL_DEBUG": "WARN",
        "HF_TOKEN": "made-up-hub-token",
    }
    argv = read_json(record / "run.json")["argv"]
    argv[argv.index("--api-key") + 1] = "made-up-api-key"
    with (record / "log").open("a") as log:
        server = box.spawn(argv, env, cwd=box.env["HOME"], stdout=log, stderr=log)
    wait_for(lambda: "fired up" in (record / "log").read_text())
    start = start_ticks(server.pid)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    identity = {"boot": boot, "pid": server.pid, "start": start, "session": server.pid, "token": token}
    update_json(record / "status.json", {**identity, "members": [[server.pid, start]]})
    return server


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
