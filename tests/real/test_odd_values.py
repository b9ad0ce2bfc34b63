"""Odd values get a clear error, or they work."""

import json
import os
import subprocess

import pytest

from tests.support.box import SCRIPTED
from tests.support.waiting import wait_for

LATIN_1 = os.fsdecode(b"caf\xe9")


def strict_json(text):
    """As a parser reads it that takes neither NaN nor half a surrogate pair."""
    document = json.loads(text, parse_constant=pytest.fail)
    json.dumps(document, ensure_ascii=False).encode()
    return document


def start_by_hand(box, *words, env=None):
    log = box.root / "server.log"
    with log.open("wb") as output:
        server = box.spawn([*SCRIPTED, "--port", box.port, *words], env, stdout=output, stderr=output)
    wait_for(lambda: "fired up" in log.read_text())
    return server


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("down --drain", "inf"),
        ("up llm --drain", "nan"),
        ("wait --timeout", "1e999"),
        ("probe --timeout", "nan"),
        ("bench --fail-below", "nan"),
    ],
)
def test_an_option_takes_only_a_finite_number(box, option, value):
    assert f"Invalid value for '{option.split()[-1]}'" in box.run(*option.split(), value, status=2).stderr


@pytest.mark.parametrize("option", ["down --drain", "probe --timeout"])
def test_a_time_that_no_clock_can_wait_is_refused(box, option):
    assert "Invalid value" in box.run(*option.split(), "1e300", status=2).stderr


@pytest.mark.parametrize("tool", [{"function": 5}, {"function": "name"}, {"function": {"name": ["a"]}}])
def test_a_malformed_tool_names_its_line(box, tool):
    box.write("p.jsonl", json.dumps({"prompt": "Hi", "tools": [tool]}))
    assert "p.jsonl:1: `tools` must be" in box.run("bench", "--prompts=p.jsonl", status=2).stderr


@pytest.mark.parametrize("depth", [300, 2000])
@pytest.mark.parametrize(
    ("name", "text", "command"),
    [
        ("p.toml", 'engine = "vllm"\n[flags]\na = LISTS', "profile show p.toml"),
        ("p.toml", 'engine = "vllm"\n[flags]\nDOTS = 1', "profile show p.toml"),
        ("config/servedeck/config.toml", "on_ready = LISTS", "status"),
        ("e.yaml", "a: LISTS", "profile import new --file e.yaml --engine vllm"),
        ("p.jsonl", '{"messages": [{"role": "user", "content": "Hi", "a": LISTS}]}', "bench --prompts p.jsonl"),
        ("p.json", "LISTS", "bench --prompts p.json"),
    ],
)
def test_deep_nesting_in_a_file_is_named(box, name, text, command, depth):
    box.write(name, text.replace("LISTS", "[" * depth + "]" * depth).replace("DOTS", ".".join("a" * depth)))
    assert "nested too deeply" in box.run(*command.split(), status=2).stderr


@pytest.mark.parametrize("depth", [300, 2000])
def test_an_edit_that_is_nested_too_deeply_for_toml_is_text(box, depth):
    box.profile(engine="vllm", command=["true"])
    box.run("check", "llm", "--set", "speculative-config=" + "[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("name", "text", "command"),
    [
        ("p.toml", "a = " + "9" * 5000, "profile show p.toml"),
        ("p.toml", 'engine = "vllm"\n[flags]\napi-key = { file = 5 }', "profile show p.toml --command"),
        ("p.jsonl", '{"prompt": ' + "9" * 5000 + "}", "bench --prompts p.jsonl"),
        ("e.yaml", "revision: 2026-13-45", "profile import new --file e.yaml --engine vllm"),
        ("e.yaml", "a: &self [*self]", "profile import new --file e.yaml --engine vllm"),
    ],
    ids=["long number", "reference", "long JSON number", "no date", "circle"],
)
def test_a_value_that_cannot_be_read_names_its_file(box, name, text, command):
    box.write(name, text)
    assert name in box.run(*command.split(), status=2).stderr


@pytest.mark.outside_ci
def test_a_latin_1_byte_in_a_running_server_is_shown_and_never_imported_as_something_else(box):
    start_by_hand(box, "--owned-by", LATIN_1, env={"NCCL_TOPO_FILE": LATIN_1})
    (server,) = strict_json(box.run("status", "--json").stdout)["nodes"][0]["servers"]
    assert server["flags"]["owned_by"] == r"caf\xe9"
    refusal = box.run("profile", "import", "found", "--from=local", status=2).stderr
    assert "flags.owned-by" in refusal
    assert "not UTF-8" in refusal
    assert box.json("profile", "list")["profiles"] == []

    box.profile()
    for command in ("status", "runs", "diff local server.log", "bench --requests=1 --max-tokens=8"):
        box.run(*command.split())
        strict_json(box.run(*command.split(), "--json").stdout)
    assert r"caf\xe9" in box.run("check", "llm").stdout
    box.up(options=["--replace"])
    assert r"caf\xe9" in box.run("diff", "1", "2").stdout


@pytest.mark.outside_ci
def test_a_latin_1_byte_in_an_edit_reaches_the_server_and_the_exports(box):
    box.profile(flags={"tok-s": 100})
    pid = box.up(f"owned-by={LATIN_1}")["pid"]
    with open(f"/proc/{pid}/cmdline", "rb") as words:
        assert b"caf\xe9" in words.read().split(b"\0")
    small = ["--launches=1", "--requests=1", "--max-tokens=40"]
    box.run("ab", "llm", f"--b=owned-by={LATIN_1}", *small, "--yes", "--export=ab.csv")
    assert r"caf\xe9" in (box.root / "ab.csv").read_text()


def test_the_console_shows_a_server_with_a_latin_1_byte_and_restarts_it_unchanged(box, tmux):
    start_by_hand(box, "--model-path", box.root / "model", "--owned-by", LATIN_1)
    tmux.open()
    tmux.see("READY")
    tmux.press("2")
    tmux.see(r"caf\\xe9")
    tmux.press("c")
    tmux.see("Saved ")
    tmux.press("R")
    tmux.confirm("Restart")
    tmux.see("run 2 +READY")
    assert box.json("wait")["flags"]["owned_by"] == r"caf\xe9"


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_servers_number_that_is_not_finite_is_null_in_json(box, value):
    box.spawn([*SCRIPTED, "--port", box.port, "--mem-fraction-static", value], stdout=subprocess.DEVNULL)
    wait_for(box.servers)
    box.run("wait")
    for node in ("local", f"http://127.0.0.1:{box.port}"):
        (server,) = strict_json(box.run("status", node, "--json").stdout)["nodes"][0]["servers"]
        assert server["flags"]["mem_fraction_static"] is None
        box.run("status", node)
    strict_json(box.run("runs", "--json").stdout)


def test_numbers_stay_as_typed_in_an_edit_and_a_save_from_the_console(box, tmux):
    path = box.profile()
    path.write_text(path.read_text() + "owned-by = 3.10\n[env]\nV = 1.10\n")
    assert box.up("device=1.20")["flags"]["device"] == "1.20"
    tmux.open()
    tmux.see("READY")
    tmux.press("2")
    tmux.see("owned-by")
    tmux.press("w")
    wait_for(lambda: "device" in path.read_text(), explain=tmux.screen)
    assert {"V=1.10", "3.10", "1.20"} <= set(box.run("profile", "show", "llm", "--command").stdout.split())


def test_cyrillic_prompts_in_utf_16_with_no_mark_are_the_same_workload(box):
    box.profile()
    box.up()
    workloads = []
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        (box.root / "p.txt").write_bytes(
            "Почему небо голубое?\r\nРасскажи про достопримечательности\r\n".encode(encoding)
        )
        workloads.append(box.json("bench", "--prompts=p.txt", "--requests=1", "--max-tokens=8")["workload"]["id"])
    assert len(set(workloads)) == 1
