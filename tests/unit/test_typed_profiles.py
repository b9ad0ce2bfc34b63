"""Keys that were typed below a table's header, and numbers that TOML would spell differently."""

import shlex

import pytest

TOP_LEVEL = {
    "nodes": '"box1"',
    "gpus": "[0, 1]",
    "cwd": '"/srv"',
    "python": '"/opt/env/bin/python"',
    "command": '"vllm serve"',
    "stop_command": '"docker stop llm"',
    "log_command": '["docker", "logs", "llm"]',
    "extends": '"base"',
    "unset": '["tp"]',
}
ROLE_KEYS = ("nodes", "gpus", "command")


def launch_words(box, name):
    return shlex.split(box.run("profile", "show", name, "--command").stdout)


@pytest.mark.parametrize("table", ["env", "flags", "addresses", "roles", "roles.decode", "roles.decode.env"])
def test_a_top_level_key_below_a_table_is_named_with_its_line(box, table):
    keys = [key for key in TOP_LEVEL if table != "roles.decode" or key not in ROLE_KEYS]
    box.write("p.toml", f'engine = "vllm"\n[{table}]\n' + "".join(f"{key} = {TOP_LEVEL[key]}\n" for key in keys))
    refusal = box.run("check", "p.toml", status=2).stderr
    for number, key in enumerate(keys, 3):
        assert f"p.toml:{number}: {key} is below [{table}]" in refusal


def test_an_engine_below_a_table_is_named(box):
    box.write("p.toml", '[flags]\nengine = "vllm"\n')
    assert "p.toml:2: engine is below [flags]" in box.run("check", "p.toml", status=2).stderr


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ('[env]\n"nodes" = "box1"', "nodes=box1"),
        ('env = { nodes = "box1" }', "nodes=box1"),
        ('[env]\nNODES = "box1"', "NODES=box1"),
        ('nodes = "local"\n[env]\nnodes = "a,b"', "nodes=a,b"),
        ('[env]\ngpus = "all"', "gpus=all"),
        ('[env]\ndescription = "mine"\nversion = 1', "description=mine"),
        ('[flags]\nengine = "v1"', "--engine"),
        ("[flags]\n--gpus = 2", "--gpus"),
        ('command = "./serve.sh"\n[flags]\ngpus = 2', "--gpus"),
        ('nodes = "python"\n[addresses]\npython = "192.0.2.1"', "serve"),
    ],
)
def test_a_real_flag_or_variable_of_the_same_name_is_kept(box, text, word):
    box.write("p.toml", f'engine = "vllm"\n{text}\n')
    assert word in launch_words(box, "p.toml")


def test_an_imported_variable_with_the_name_of_a_key_opens_again(box):
    box.write("launch.sh", "export nodes=a,b\nvllm serve /m\n")
    box.run("profile", "import", "new", "--file=launch.sh")
    assert "nodes=a,b" in launch_words(box, "new")
    box.write("copy.toml", box.run("profile", "show", "new").stdout)
    assert "nodes=a,b" in launch_words(box, "copy.toml")


@pytest.mark.parametrize("table", ["groups", "nodes", "nodes.box1"])
def test_a_setting_below_a_table_of_the_config_is_named(box, table):
    box.write("config/servedeck/config.toml", f'[{table}]\non_failed = ["page-me"]\nignore_env = "SLURM_*"\n')
    refusal = box.run("status", "local", status=2).stderr
    assert f"config.toml:2: on_failed is below [{table}]" in refusal
    assert f"config.toml:3: ignore_env is below [{table}]" in refusal


NUMBERS = """engine = "vllm"
[flags]
version = 3.10
revision = 1234e56
served-model-name = [1.10, 2.5]
max-model-len = 32_768
hf-overrides = { factor = 4.50 }
[env]
A = 1.10
B = 0x10
C = 1_000  # a comment
D = 1e3
E = +5
"""
AS_TYPED = """A=1.10 B=0x10 C=1_000 D=1e3 E=+5 vllm serve --version 3.10 --revision 1234e56
--served-model-name 1.10 2.5 --max-model-len 32768 --hf-overrides {"factor":4.5}"""


def test_numbers_are_launched_as_they_were_typed(box):
    box.write("base.toml", NUMBERS)
    box.write("child.toml", 'extends = "base"\n')
    assert launch_words(box, "base.toml") == AS_TYPED.split()
    assert launch_words(box, "child.toml") == AS_TYPED.split()


def test_a_roles_numbers_are_launched_as_they_were_typed(box):
    roles = "[roles.prefill]\nenv.V = 0x10\n[roles.decode.flags]\nport = 1\nv = 3.10\n[roles.router.flags]\nport = 2\n"
    box.write("p.toml", f'engine = "sglang"\n{roles}')
    assert {"V=0x10", "3.10"} <= set(launch_words(box, "p.toml"))


def test_a_decimal_with_a_trailing_zero_is_still_a_number_in_json(box):
    box.write("p.toml", 'engine = "sglang"\n[flags]\nmem-fraction-static = 0.90\n')
    assert box.json("profile", "show", "p.toml")["flags"] == {"mem-fraction-static": 0.9}
