"""What a file or its name holds reaches the terminal as text."""

import json
import subprocess
import sys

import pytest

ESCAPES = "a\x1b]0;title\x07\x1b[31m\x9bb"
AS_TEXT = r"a\x1b]0;title\x07\x1b[31m\x9bb"


def is_plain(output):
    return output.replace("\n", "").isprintable()


def test_a_command_is_shown_as_text_and_still_launches_the_same(box):
    value = f"{ESCAPES} it's 100%\r\t\\033 é\u202e7\n"
    folder = box.root / ESCAPES
    folder.mkdir()
    script = "import json, os, sys; print(json.dumps([os.getcwd(), os.environ['V'], os.environ['W'], sys.argv[1:]]))"
    env = {"V": value, "W": {"env": ESCAPES}}
    box.profile(command=[sys.executable, "-c", script], cwd=str(folder), flags={"name": value}, env=env)
    command = box.run("profile", "show", "llm", "--command").stdout
    assert is_plain(command)
    for shell in ("sh", "bash"):
        output = subprocess.check_output([shell, "-c", command], env=box.env)
        assert json.loads(output) == [str(folder), value, "", ["--port", str(box.port), "--name", value]]


def test_a_command_with_escapes_is_imported_again_unchanged(box):
    box.profile(flags={"name": ESCAPES})
    box.write("launch.sh", box.run("profile", "show", "llm", "--command").stdout)
    assert box.json("profile", "import", "again", "--file=launch.sh")["flags"]["name"] == ESCAPES


def test_a_nodes_name_stays_inside_its_comment(box):
    box.profile(nodes=["box1", f"{ESCAPES}\necho second line"])
    command = box.run("profile", "show", "llm", "--command").stdout
    assert is_plain(command)
    assert len(command.splitlines()) == 4


@pytest.mark.parametrize(
    "command",
    [
        "explain NAME",
        "explain /dev/null NAME",
        "check ./NAME",
        "bench --prompts NAME",
        "profile import new --file NAME",
    ],
)
def test_a_name_in_an_error_is_shown_as_text(box, command):
    errors = box.run(*command.replace("NAME", ESCAPES).split(), status=2).stderr
    assert is_plain(errors)
    assert AS_TEXT in errors


def test_the_path_that_was_written_is_shown_as_text(box):
    env = {"XDG_CONFIG_HOME": f"{box.root}/{ESCAPES}"}
    output = box.run("profile", "import", "new", "--example=tp8", env=env).stdout
    assert output == f"Wrote {box.root}/{AS_TEXT}/servedeck/profiles/new.toml\n"


def test_the_path_of_a_crash_report_is_shown_as_text(box):
    box.profile()
    box.write("site/tomlkit.py", "raise RuntimeError('a broken install')")
    _, errors = box.start("profile", "show", "llm", env={"XDG_STATE_HOME": f"{box.root}/{ESCAPES}"}).communicate()
    assert is_plain(errors)
    assert AS_TEXT in errors


def test_completion_offers_only_what_can_name_a_profile(box):
    box.profile()
    box.profile(f"l{ESCAPES}")
    env = {"_SERVEDECK_COMPLETE": "bash_complete", "COMP_WORDS": "servedeck up l", "COMP_CWORD": "2"}
    assert box.run(env=env).stdout == "plain,llm\n"
