"""No file of the operator's is overwritten unasked."""

import csv
import json
import time

import pytest

from tests.support.waiting import wait_for

SMALL = ["--requests=1", "--max-tokens=40"]
MEASURING = {"bench": ["bench", *SMALL], "ab": ["ab", "llm", "--yes", *SMALL], "probe": ["probe", "--yes"]}
USERS_FILES = {"NOTES.md": "# My notes\n", "prompts.json": '["Hi"]\n', "costs.csv": "gpu,price\nH100,2\n"}


@pytest.mark.parametrize("command", MEASURING)
@pytest.mark.parametrize("name", USERS_FILES)
def test_an_export_onto_a_users_file_is_refused_before_anything_runs(box, command, name):
    box.profile()
    path = box.write(name, USERS_FILES[name])
    refusal = box.run(*MEASURING[command], "--export", name, status=2)
    assert f"{name} exists" in refusal.stderr
    assert path.read_text() == USERS_FILES[name]
    assert not box.record(1).exists()


@pytest.mark.outside_ci
def test_an_earlier_export_is_replaced_until_the_user_adds_to_it(box):
    box.profile()
    box.up()
    box.write("out.json", "")  # as mktemp leaves it
    for name in ("out.json", "out.csv", "out.md"):
        path = box.root / name
        box.run("bench", *SMALL, "--export", name)
        first = path.read_text()
        box.run("bench", *SMALL, "--concurrency=2", "--export", name)
        assert path.read_text() != first
        if name == "out.json":
            assert json.loads(path.read_text())["levels"][0]["concurrency"] == 2
        if name == "out.csv":
            assert [row["concurrency"] for row in csv.DictReader(path.read_text().splitlines())] == ["2"]
        annotated = path.read_text() + "The fan was loud.\n"
        path.write_text(annotated)
        box.run("bench", *SMALL, "--export", name, status=2)
        assert path.read_text() == annotated


def test_a_file_that_appears_during_the_measurement_is_kept_and_so_is_the_result(box):
    box.profile(flags={"gate": str(box.root / "gate"), "tok-s": 100})
    comparing = box.start(*MEASURING["ab"], "--launches=1", "--export=out.json")
    wait_for(box.record(1).exists)
    box.write("out.json", "mine")
    box.write("gate", "")
    _, errors = comparing.communicate()
    assert (box.root / "out.json").read_text() == "mine"
    assert json.loads((box.root / "out-2.json").read_text())["verdict"] == "provisional"
    assert comparing.returncode == 2
    assert "out-2.json" in errors


@pytest.mark.parametrize(
    ("link", "command"),
    [
        ("out.md", "bench --export out.md"),
        ("config/servedeck/profiles/new.toml", "profile import new --example tp8"),
        ("config/servedeck/profiles/new.toml", "profile import new --file launch.sh"),
    ],
)
def test_nothing_is_written_through_a_dangling_link(box, link, command):
    box.profile()
    box.write("launch.sh", "vllm serve /m\n")
    (box.root / link).symlink_to(box.root / "unmounted" / "file")
    assert "exists" in box.run(*command.split(), status=2).stderr
    assert not (box.root / "unmounted").exists()


def reports_of_the_next_minutes(box, folder, suffix):
    """Whichever second the next report is saved in, its name is taken."""
    stamps = [time.strftime("%Y%m%d-%H%M%S", time.gmtime(time.time() + ahead)) for ahead in range(300)]
    box.env["TZ"] = "UTC"
    return [box.write(f"local/state/servedeck/{folder}/{stamp}{suffix}", "earlier") for stamp in stamps]


def test_a_report_does_not_replace_one_of_the_same_second(box, request):
    earlier = reports_of_the_next_minutes(box, "reports", ".md")
    tmux = request.getfixturevalue("tmux")
    tmux.open()
    tmux.see("No server")
    tmux.press("c")
    tmux.see("Saved ")
    assert {path.read_text() for path in earlier} == {"earlier"}
    assert len(list(earlier[0].parent.iterdir())) == len(earlier) + 1


def test_a_crash_report_does_not_replace_one_of_the_same_second(box):
    earlier = reports_of_the_next_minutes(box, "crashes", ".txt")
    box.profile()
    box.write("site/tomlkit.py", "raise RuntimeError('a broken install')")
    _, errors = box.start("profile", "show", "llm").communicate()
    assert "hit a bug" in errors
    assert {path.read_text() for path in earlier} == {"earlier"}
    assert len(list(earlier[0].parent.iterdir())) == len(earlier) + 1
