"""Stored measurements, history, alerts, holds and launchers open whole. `tests/support/record_samples.py` made them."""

import hashlib
import json
import os
import shutil
import socket
import time
from pathlib import Path

import pytest

from servedeck.backends.agent.store import locks
from servedeck.backends.operations.last_shown import last_shown
from tests.support import golden, releases, rigs
from tests.support.releases import portable_json, read_json, update_json
from tests.support.waiting import wait_for

MEASUREMENTS = "stored-6d98078-measurements"
SERVING = "stored-6d98078-serving"
LAUNCHERS = "stored-6d98078-launchers"
ELSEWHERE = rigs.FIXTURES / SERVING / "elsewhere"
"""The samples from outside the node's state folder: the node's shared files, and the operator's own."""


def install_measurements(box, replacements=None):
    """Returns the files of the trials, the tuning, the capacity search and the open loop."""
    releases.install(box, MEASUREMENTS, replacements)
    results = releases.machine_folder(box) / "results"
    return [*sorted(results.glob("ab-*.json")), *sorted(results.glob("bench-*.json"))[-2:]]


def experiments(box, *words):
    return portable_json(box, "experiments", "--profile=llm", *words)


def best_edits(table):
    return [row["edits"] for row in table["rows"] if row["best"]]


def test_stored_measurements_give_the_recorded_values(box):
    *_, open_loop = install_measurements(box)
    assert portable_json(box, "runs")["notes"] == [], "a stored file was skipped"
    documents = {
        "trials": experiments(box, "--concurrency=4"),
        "tuning": experiments(box, "--slo=ttft=400ms"),
        "open loop": box.json("bench", "--profile=llm", "--last"),
        "open loop, other limits": box.json("bench", "--profile=llm", "--last", "--slo=ttft=1ms"),
        "profile": portable_json(box, "profile", "show", "llm"),
    }
    open_loop.unlink()
    documents["capacity"] = box.json("bench", "--profile=llm", "--last")
    golden.assert_values_kept("values-of-6d98078-measurements", documents)

    answers = {
        " ".join(row["edits"]): (row["answers"], row["answers_accepted_by"]) for row in documents["trials"]["rows"]
    }
    assert answers == {
        "": (None, None),
        "step-ms=20": ("same", None),
        "step-ms=10 faults=other-answers": ("changed", "ops"),
    }, "the trial that failed is hidden"
    assert best_edits(documents["tuning"]) == [["max-running-requests=16"]]
    (level,) = documents["open loop, other limits"]["levels"]
    assert (level["rate"], len(level["timings"]), level["attainment_pct"]) == (20, 6, 0)
    capacity = documents["capacity"]["capacity"]
    assert (capacity["concurrency"], capacity["rate"], capacity["limited_by"]) == (3, 2.55, "ttft")


def test_no_row_is_best_while_its_tuning_can_still_be_resumed(box):
    _, tuning, *_ = install_measurements(box)
    update_json(tuning, {"finished": False, "time": time.time()})
    assert best_edits(experiments(box, "--slo=ttft=400ms")) == []
    update_json(tuning, {"time": time.time() - 2 * 86400})
    assert best_edits(experiments(box, "--slo=ttft=400ms")) == [["max-running-requests=16"]]


@pytest.mark.parametrize(
    ("kept", "verdict"), [(1, r"Provisional: B shows \+98\.2%"), (2, r"B is faster: \+299\.9%")], ids=["ab", "tune"]
)
def test_the_console_shows_a_stored_comparison(box, tmux, kept, verdict):
    for newer in install_measurements(box)[kept:]:
        newer.unlink()
    if kept == 1:
        for result in (releases.machine_folder(box) / "results").glob("bench-*.json"):
            if read_json(result)["run"] > 6:  # those of the tuning
                result.unlink()
    tmux.resize(160, 47)
    tmux.open("--profile=llm")
    tmux.see("STOPPED")
    tmux.press("5")
    tmux.see(verdict)


def test_a_new_runs_answers_are_compared_with_stored_ones(box):
    install_measurements(box, releases.own_port(box, MEASUREMENTS))
    box.up()
    assert box.json("answers", "--against=1")["verdict"] == "same"
    (example, *_) = box.json("answers", "--against=3", status=1)["examples"]
    assert (example["a"], example["b"]) == ("Lyon", "Paris")


def test_stored_history_and_events_give_the_recorded_values(box):
    releases.install(box, SERVING)
    history = box.json("history", "--run=1")
    documents = {"history": history, "profile": portable_json(box, "profile", "show", "llm")}
    golden.assert_values_kept("values-of-6d98078-serving", documents)
    assert history["summary"]["requests"] == 3
    assert [event["kind"] for event in history["events"]] == ["launched", "ready", "failed"]


def test_a_server_is_watched_with_the_limits_and_the_alert_command_of_its_record(box):
    releases.revive(box, SERVING, run=2)
    (box.root / "config" / "servedeck" / "profiles" / "llm.toml").unlink()
    box.run("watch")
    box.run("watch", "--test-alert")
    pages = box.root / "pages"
    assert json.loads(wait_for(lambda: pages.exists() and pages.read_text()))["run"] == 2
    limits = box.json("bench", "--requests=1", "--max-tokens=4")["slo"]
    assert (limits["ttft_ms"], limits["tpot_ms"], limits["e2e_ms"]) == (2000, 50, None)


def install_shared(box, name, entry):
    Path(locks.prefix(box.env["SERVEDECK_SCOPE"]) + name).write_text(json.dumps(entry) + "\n")


def test_a_stored_hold_refuses_another_operator(box):
    box.profile()
    box.up()
    hold = read_json(ELSEWHERE / "holds")
    moved = {"port": box.port, "since": time.time(), "until": time.time() + hold["until"] - hold["since"]}
    install_shared(box, "holds", hold | moved)
    refusal = box.run("down", "--yes", env={"SERVEDECK_USER": "sam"}, status=4).stderr
    assert "held by ops" in refusal and "an eval" in refusal


def test_a_stored_presence_is_named_in_another_operators_plan(box):
    box.profile()
    box.up()
    posted = read_json(ELSEWHERE / "presences")
    posted["presence"]["port"] = box.port
    install_shared(box, "presences", posted | {"agent": os.getpid(), "renewed": time.time() + 10})
    plan = box.run("check", "llm", env={"SERVEDECK_USER": "sam"}).stdout
    assert "ops has edits staged for llm" in plan and "tok-s" in plan


def only_file_in(folder):
    (path,) = folder.iterdir()
    return path


def operator_file(box, folder, key, digits=None):
    """Each of these files is named by a digest of what it is about."""
    path = releases.operator_folder(box) / folder / hashlib.sha256(key.encode()).hexdigest()[:digits]
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def test_an_earlier_export_is_known_by_its_checksum(box):
    releases.install(box, SERVING)
    export = box.root / "night.csv"
    export.write_text((ELSEWHERE / "night.csv").read_text(), newline="\r\n")
    assert "is not an export" in box.run("history", "--run=1", "--export=night.csv", status=2).stderr
    shutil.copy(only_file_in(ELSEWHERE / "exports"), operator_file(box, "exports", str(export.resolve())))
    box.run("history", "--run=1", "--export=night.csv")


def test_an_alert_that_an_earlier_console_showed_is_not_missed(box, tmux):
    releases.install(box, SERVING)
    events = only_file_in(releases.machine_folder(box) / "events")
    failed, recovered = map(json.loads, events.read_text().splitlines())
    later_s = round(time.time() - recovered["time"] - 60)  # only the last week's alerts are shown
    events.write_text("".join(json.dumps(one | {"time": one["time"] + later_s}) + "\n" for one in (failed, recovered)))
    seen = float(only_file_in(ELSEWHERE / "seen").read_text()) + later_s
    operator_file(box, "seen", f"{socket.gethostname()}\n{releases.machine_folder(box)}", 16).write_text(repr(seen))
    tmux.open()
    tmux.see("Missed 1 alert")


def test_the_server_that_was_last_in_view_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr("servedeck.profiles.locations.state_dir", lambda: tmp_path)
    shutil.copytree(ELSEWHERE / "shown", tmp_path / "shown")
    assert last_shown(["local"]) == ("local", releases.stored_port(SERVING))


def test_stored_runs_of_containers_and_units_give_the_recorded_values(box):
    releases.install(box, LAUNCHERS)
    listing = portable_json(box, "runs")
    assert listing["notes"] == [], "a stored file was skipped"
    documents = {"runs": {f"run {run['run']}": run for run in listing["runs"]}}
    commands = {f"run {run}": box.run("runs", f"--command={run}").stdout for run in (1, 3, 5)}
    documents["commands"] = {run: releases.replaced(text, releases.stand_ins(box)) for run, text in commands.items()}
    documents["log of a container"] = portable_json(box, "logs", "--run=1")
    documents["diff of a Compose service"] = portable_json(box, "diff", "2", "3")
    for name in ("boxed", "stack", "unit"):
        documents[f"profile {name}"] = portable_json(box, "profile", "show", name)
    documents["import of a found unit"] = portable_json(box, "profile", "import", "again", "--run=4")
    golden.assert_values_kept("values-of-6d98078-launchers", documents)

    assert commands["run 1"].startswith("podman run --name=llm") and commands["run 3"].startswith("docker compose")
    assert documents["import of a found unit"]["launcher"]["unit"] == "llm.service"
