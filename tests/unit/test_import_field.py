"""Launch files modelled on public ones, through the command line."""

import json
import re

import pytest

from tests.support.rigs import FIXTURES

FILES = sorted(path for path in (FIXTURES / "field").glob("import_*") if path.suffix != ".json")


@pytest.mark.parametrize("file", FILES, ids=lambda path: path.stem)
def test_a_launch_file_gives_its_engine_and_exactly_its_flags(box, file):
    expected = json.loads(file.with_suffix(".json").read_text())
    found = box.json("profile", "import", "x", "--file", file, *expected.get("args", ()))
    keys = [key for key in ("engine", "flags", "env", "cwd") if key in expected]
    assert {key: found.get(key) for key in keys} == {key: expected[key] for key in keys}
    if pattern := expected.get("must_not_match", {}).get("command_line"):
        assert not re.search(pattern, box.run("profile", "show", "x", "--command").stdout)


def test_a_null_within_a_table_reaches_the_engine(box):
    box.run("profile", "import", "x", "--file", FIXTURES / "field" / "import_vllm_config_nested_null.yaml")
    assert """--hf-overrides '{"rope_scaling":null}'""" in box.run("profile", "show", "x", "--command").stdout


def test_one_of_several_servers_is_picked_and_a_piped_file_has_no_path(box):
    service = "  {0}:\n    image: vllm/vllm-openai\n    command: --model org/{0}\n"
    file = box.write("compose.yaml", "services:\n" + service.format("chat") + service.format("embed"))
    refusal = box.run("profile", "import", "x", "--file", file, status=2).stderr
    assert all(words in refusal for words in ("2 servers", "--pick", "chat", "embed"))
    found = box.json("profile", "import", "x", "--file", file, "--pick=embed")
    assert (found["flags"], found["launcher"]["service"]) == ({"model": "org/embed"}, "embed")
    with file.open("rb") as stdin:
        piped = box.json("profile", "import", "y", "--file=-", "--pick=chat", stdin=stdin)
    assert piped["launcher"] == {"kind": "docker", "image": "vllm/vllm-openai"}
