"""The commands and options that users' scripts rely on, and the comparisons that hold the JSON still."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import golden
from tests.support.box import SERVEDECK
from tests.support.rigs import REPOSITORY

MANUAL = (REPOSITORY / "docs" / "commands.md").read_text()
OPTION = r"--[a-z][a-z-]*"


@pytest.fixture(scope="module")
def commands():
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "tests.support.list_options", SERVEDECK], cwd=REPOSITORY)
    )


def option_names(parameters):
    return set(re.findall(OPTION, " ".join(parameters)))


def manual_rows(heading):
    """The rows of every table with this heading, each as its first two cells."""
    tables = [text.partition("\n\n")[0] for text in MANUAL.split(f"{heading}\n|---|---|\n")[1:]]
    assert tables, f"the manual has no table {heading}"
    return [re.split(r"(?<!\\)\|", row)[1:3] for table in tables for row in table.splitlines()]


def test_options_and_arguments_are_the_recorded_ones(commands):
    assert commands == golden.recorded("options", commands)


def test_each_command_in_the_manual_exists_with_the_options_shown(commands):
    for usages, description in manual_rows("| Command | Does |"):
        group = "servedeck"
        for usage in re.findall("`(.*?)`", usages.replace("servedeck [console]", "console")):
            name = group + " " + re.match("[a-z]+( [a-z]+)?", usage)[0]
            assert set(re.findall(OPTION, usage + description)) <= option_names(commands[name]), name
            group = name.rpartition(" ")[0]  # as in `profile list`, `show NAME`


def test_each_shared_option_in_the_manual_exists_where_it_is_said_to(commands):
    for options, applies_to in manual_rows("| Option | Applies to |"):
        wanted = set(re.findall(OPTION, options))
        having = {name for name, parameters in commands.items() if wanted <= option_names(parameters)}
        named = {f"servedeck {name}" for name in re.findall("`([a-z]+)`", applies_to)}
        assert having and named <= having, options


def test_all_but_the_interactive_commands_take_json(commands):
    without = [name for name, parameters in commands.items() if "--json" not in parameters]
    assert without == [
        "servedeck",
        "servedeck console",
        "servedeck demo",
        "servedeck profile",
        "servedeck profile edit",
    ]


@pytest.mark.parametrize(
    ("document", "problems"),
    [
        ({"runs": [{"run": 2.5, "note": "text", "added": 1}]}, []),
        ({"runs": None}, []),
        ({"runs": [{"run": 1}]}, [".runs[].note is gone"]),
        ({"runs": [{"run": "1", "note": None}]}, [".runs[].run was number and is string"]),
    ],
)
def test_a_key_may_be_added_or_null_but_not_gone_or_of_another_type(document, problems):
    expected = golden.key_types({"runs": [{"run": 1, "note": None}]})
    assert golden.broken_keys(expected, golden.key_types(document)) == problems


def test_a_stored_value_may_not_change_or_become_null():
    expected = {"runs": [{"run": 1, "started": 1798188861.8, "note": "first", "user": "ops"}]}
    found = {"runs": [{"run": 1, "started": 1798188862.8, "note": None, "added": 1}]}
    assert golden.changed_values(expected, found) == [
        ".runs[0].started was 1798188861.8 and is 1798188862.8",
        ".runs[0].note was 'first' and is None",
        ".runs[0].user is gone",
    ]
