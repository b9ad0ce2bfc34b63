"""Golden files: what users' scripts rely on. `SERVEDECK_UPDATE_GOLDEN=1` rewrites them."""

import json
import os

import pytest

from tests.support.rigs import FIXTURES

JSON_TYPES = {dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean"}
# The keys of these objects depend on the engine, the user or the launch.
OPEN_OBJECTS = ("flags", "env", "error_messages", "phase_s")


def recorded(name, found):
    """The content of a golden file, which an update first replaces with what was found."""
    path = FIXTURES / "golden" / f"{name}.json"
    if os.environ.get("SERVEDECK_UPDATE_GOLDEN"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(one_entry_a_line(found))
    return json.loads(path.read_text())


def one_entry_a_line(sections):
    blocks = []
    for title, entries in sections.items():
        lines = [f"  {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in entries.items()]
        blocks.append(f" {json.dumps(title)}: {{\n" + ",\n".join(lines) + "\n }")
    return "{\n" + ",\n".join(blocks) + "\n}\n"


def key_types(document):
    """The JSON type at each path, such as `.nodes[].name`. The items of a list share one path."""
    types = {}

    def visit(value, path):
        if types.get(path, "null") == "null":
            types[path] = JSON_TYPES.get(type(value), "null")
        if isinstance(value, list):
            for item in value:
                visit(item, f"{path}[]")
        elif isinstance(value, dict) and path.rpartition(".")[2] not in OPEN_OBJECTS:
            for key, item in value.items():
                visit(item, f"{path}.{key}")

    visit(document, "")
    del types[""]
    return dict(sorted(types.items()))


def broken_keys(expected, found):
    """Keys that are gone or have another type. A null matches any type, with all that lies below it."""
    below_nulls = tuple(f"{path}{mark}" for path, kind in found.items() if kind == "null" for mark in ".[")
    problems = []
    for path, kind in expected.items():
        if path not in found:
            if not path.startswith(below_nulls):
                problems.append(f"{path} is gone")
        elif found[path] != kind and "null" not in (kind, found[path]):
            problems.append(f"{path} was {kind} and is {found[path]}")
    return problems


def changed_values(expected, found, path=""):
    """Values that are gone or differ. Added keys are allowed."""
    problems = []
    if isinstance(expected, dict) and isinstance(found, dict):
        for key, value in expected.items():
            if key in found:
                problems += changed_values(value, found[key], f"{path}.{key}")
            else:
                problems.append(f"{path}.{key} is gone")
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for index, value in enumerate(expected):
            problems += changed_values(value, found[index], f"{path}[{index}]")
    elif not is_same_value(expected, found):
        problems.append(f"{path} was {expected!r} and is {found!r}")
    return problems


def is_same_value(expected, found):
    if JSON_TYPES.get(type(expected)) != JSON_TYPES.get(type(found)):
        return False
    if isinstance(expected, float):
        return found == pytest.approx(expected, rel=0, abs=1e-6)
    return found == expected


def assert_keys_kept(name, documents):
    found = {title: key_types(document) for title, document in documents.items()}
    expected = recorded(name, found)
    assert list(found) == list(expected)
    problems = [f"{title}: {problem}" for title in expected for problem in broken_keys(expected[title], found[title])]
    assert not problems, "\n".join(problems)


def assert_values_kept(name, documents):
    expected = recorded(name, documents)
    assert list(documents) == list(expected)
    problems = changed_values(expected, documents)
    assert not problems, "\n".join(problems)
