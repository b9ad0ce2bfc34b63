"""The installed command, where it needs no server."""

import re
import subprocess
import sys

import click
import pytest

from servedeck.tui.cli.main import servedeck
from tests.support.rigs import FIXTURES, REPOSITORY

LOG = FIXTURES / "cases" / "sglang_oom_graph_capture.log"


def test_explain_reads_stdin_predicts_and_exits_0_whatever_it_finds(box):
    with LOG.open("rb") as log:
        report = box.json("explain", "-", "--set=mem-fraction-static=0.9", stdin=log)
    assert (report["cause"], report["decode_tok_s"], report["prediction"]["verdict"]) == (
        "oom_graph_capture",
        None,
        "fits",
    )
    assert "mem-fraction-static 0.96 → " in box.run("explain", LOG).stdout


def test_two_logs_compare_by_their_flags_and_the_rest_is_unknown(box):
    box.write("other.log", LOG.read_text().replace("mem_fraction_static=0.96", "mem_fraction_static=0.88"))
    diff = box.json("diff", LOG, "other.log")
    assert [(d["name"], d["a"], d["b"]) for d in diff["differences"]] == [("mem_fraction_static", 0.96, 0.88)]
    assert (diff["same"], diff["unknown"]) == ([], ["env", "code", "model", "hardware"])


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("explain absent.log", "absent.log"),
        ("explain 7", "is empty"),
        ("up nosuch", "No profile named nosuch"),
        ("up llm --set tp", "is not an edit"),
        ("status ssh://", "is not a node"),
        ("diff 7 8", "Write ./7 or local/7"),
        ("logs --run 99", "There is no run 99"),
        ("bench --concurrency many", "not numbers"),
        ("probe --sizes big", "is not a size"),
        ("profile import llm --example tp8", "exists already"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(box, command, words):
    box.profile()
    box.write("7", "")
    result = box.run(*command.split(), status=2)
    assert words in result.stderr and "Traceback" not in result.stderr and result.stdout == ""


def test_a_missing_interpreter_is_named(box):
    box.profile(command=["/opt/none/python", "-m", "sglang.launch_server"])
    assert "local: /opt/none/python was not found" in box.run("check", "llm", status=1).stdout


def test_profile_names_are_completed(box):
    box.profile()
    env = {"_SERVEDECK_COMPLETE": "bash_complete", "COMP_WORDS": "servedeck up l", "COMP_CWORD": "2"}
    assert box.run(env=env).stdout == "plain,llm\n"


def test_every_command_and_option_is_in_the_manual():
    manual, context = (REPOSITORY / "docs" / "commands.md").read_text(), click.Context(servedeck)
    commands = [servedeck.get_command(context, name) for name in servedeck.list_commands(context)]
    commands += [sub for command in commands for sub in getattr(command, "commands", {}).values()]
    options = [p.opts[0] for c in commands for p in c.params if isinstance(p, click.Option) and not p.hidden]
    assert [word for word in [*(c.name for c in commands), *options] if not re.search(rf"{word}\b", manual)] == []


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("backends.measure.trial_runner", {"textual", "click", "rich"}),
        ("tui.cli.status", {"textual", "pydantic", "asyncssh", "httpx", "rich"}),
        ("tui.app", {"pydantic", "asyncssh", "httpx"}),
    ],
)
def test_what_is_not_needed_is_not_imported(module, unwanted):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, servedeck.{module}; print(*sys.modules)"], text=True
    )
    assert not unwanted & set(loaded.split())


def test_explain_predicts_nothing_for_a_foreign_flag_and_refuses_an_impossible_value(box):
    whole = FIXTURES / "recordings" / "sglang-1.0.1" / "fraction-0.06.log"
    for log, edit in ((whole, "bogus=1"), (LOG, "gpu-memory-utilization=0.5")):
        prediction = box.json("explain", log, "--set", edit)["prediction"]
        assert (prediction["verdict"], prediction["kv_tokens"]) == ("unknown", None)
    for edit in ("mem-fraction-static=abc", "mem-fraction-static=88", "tp=0"):
        box.run("explain", LOG, "--set", edit, status=2)


def test_a_setting_that_a_log_never_got_to_is_unknown_and_no_difference(box):
    folder = FIXTURES / "recordings" / "llama-cpp-b9222"
    diff = box.json("diff", folder / "launch-default.log", folder / "fail-quant-v-without-fa.log")
    assert not {"port", "ctx_size"} & {difference["name"] for difference in diff["differences"]}


@pytest.mark.parametrize("command", ["logs", "history"])
def test_a_run_and_a_server_cannot_both_be_chosen(box, command):
    assert "Give --run, or else --port" in box.run(command, "--run=1", "--port=30000", status=2).stderr
