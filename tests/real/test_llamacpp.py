"""Real llama-server on the CPU."""

import contextlib
import json
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from servedeck.backends.engines.llamacpp.engine import LLAMACPP
from servedeck.backends.operations.draft import draft_for
from servedeck.backends.operations.flag_table import settings_table
from tests.support import after_ready, rigs
from tests.support.box import is_alive
from tests.support.load import Client
from tests.support.waiting import wait_for


@pytest.fixture
def llama(box):
    program, model = rigs.llama()
    flags = {"m": model, "host": "127.0.0.1", "c": 4096, "t": 1, "lv": 4}
    box.profile(flags=flags, engine="llamacpp", command=[program])
    return [program, "-m", model, "--host", "127.0.0.1", "--port", box.port, "-t", 1]


def long_stream(box):
    body = {"prompt": "Once", "max_tokens": 3500, "ignore_eos": True, "stream": True}
    return httpx.stream("POST", f"http://127.0.0.1:{box.port}/v1/completions", json=body, trust_env=False, timeout=60)


def test_start_watch_edit_restart_benchmark_and_stop_with_a_stream_open(box, llama, tmux):
    first = box.up()
    assert (first["engine"], first["state"], first["kv_tokens"]) == ("llamacpp", "ready", 4096)
    assert box.json("explain", box.record(1) / "log")["decode_tok_s"] is None
    tmux.open()
    tmux.see("Decode +0 tok/s +idle")
    with long_stream(box):
        tmux.see(r"Decode +[1-9][\d.]* tok/s")
    tmux.see("Decode +0 tok/s +idle")

    tmux.type("2jjje")
    tmux.type("8192")
    tmux.see("8,192 KV tokens")
    tmux.type("\rano-warmup\rR")
    tmux.see("warmup unset → false")
    tmux.confirm("ctx-size 4096 → 8192")
    tmux.see("run 2  READY")
    tmux.press("2")
    tmux.see(" c +8192 +8192 ")
    (level,) = box.json("bench", "--concurrency=2", "--requests=2", "--max-tokens=24", "--ignore-eos")["levels"]
    assert (level["errors"], level["output_tokens"], level["tokens_estimated"]) == (0, 48, False)

    pid = box.servers()[0]["pid"]
    with long_stream(box) as stream:
        lines = stream.iter_raw()
        next(lines)
        assert "requests in flight: 1" in box.run("down", "--yes", "--drain=1").stderr
        assert not is_alive(pid)
    assert [run["state"] for run in box.json("runs")["runs"]] == ["stopped", "stopped"]


def test_its_own_flags_are_checked_and_its_failures_named(box, llama):
    assert "Did you mean ctx-size" in box.run("check", "llm", "--set=ctx-sise=1", status=1).stdout
    assert "c needs a number" in box.run("check", "llm", "--set=c=lots", "--set=ngl=auto", status=1).stdout
    assert "use spec-draft-n-max" in box.run("check", "llm", "--set=draft-max=8", status=1).stdout
    assert box.up(f"m={box.write('text.gguf', 'not a model')}", status=1)["cause"] == "model_unavailable"
    failed = box.up("ctv=q8_0", "fa=off", status=1)
    assert failed["cause"] == "bad_flag"
    assert box.up("ctv=q8_0", "fa=off", *failed["fixes"][0]["edits"])["state"] == "ready"


@pytest.mark.outside_ci
def test_a_server_started_by_hand_is_imported_and_compared_with_another_engine(box, llama):
    box.spawn(
        [*llama, "-np", 2, "--no-warmup", "--api-key", "a-long-key"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    wait_for(lambda: [server["state"] for server in box.servers()] == ["ready"])
    local, url = box.json("status", "local", f"http://127.0.0.1:{box.port}", status=3)["nodes"]
    assert local["servers"] and "SERVEDECK_API_KEY" in url["error"]
    flags = box.json("profile", "import", "found", "--from=local")["flags"]
    assert (flags["parallel"], flags["threads"], flags["warmup"]) == (2, 1, False)
    box.profile("scripted", {"tok-s": 20})
    box.write("questions.txt", "What is the capital of France?\n")
    workload = ["--launches=1", "--requests=1", "--max-tokens=16", "--ignore-eos", "--answer-prompts=questions.txt"]
    result = box.json("ab", "found", "scripted", *workload, "--replace", "--yes")
    assert result["verdict"] == "provisional" and result["sides"] == ["found", "scripted"]
    assert result["answers"]["verdict"] == "unknown" and "tokenizer" in result["answers"]["sentence"]


@pytest.mark.outside_ci
def test_several_keys_a_key_file_a_prefix_and_a_worded_switch(box, llama):
    def accepted():
        keys = ("first-long-key", "second-long-key")
        url = f"http://127.0.0.1:{box.port}/props"
        return [httpx.get(url, headers={"Authorization": f"Bearer {key}"}, trust_env=False).is_success for key in keys]

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    box.spawn([*llama, "--api-key", "first-long-key", "--api-key", "second-long-key"], **quiet)
    wait_for(lambda: [server["state"] for server in box.servers()] == ["ready"])
    box.run("profile", "import", "found", "--from=local")
    flags = box.up("flash-attn=false", name="found", options=["--replace"])["flags"]
    assert accepted() == [True, True] and (flags["flash_attn"], flags["threads"]) == ("off", 1)
    keys = box.write("keys", "# ours\nfirst-long-key\n")
    assert box.up("api-key=", f"api-key-file={keys}", "api-prefix=/llm", name="found")["state"] == "ready"


@pytest.mark.parametrize(
    ("edit", "cause", "fix"),
    [("spec-type=draft-mtp", "bad_flag", "spec-type="), ("mmproj={model}", "model_unsupported", "mmproj=")],
)
@pytest.mark.outside_ci
def test_a_failed_load_that_cleans_up_has_failed_and_is_rolled_back(box, llama, edit, cause, fix):
    box.up()
    failed = box.up(edit.format(model=rigs.llama()[1]), options=["--rollback"], status=1)
    assert (failed["state"], failed["cause"], failed["fixes"][0]["edits"]) == ("failed", cause, [fix])
    assert failed["rolled_back"]["state"] == "ready"


def test_a_key_from_a_file_protects_the_server_and_is_not_on_its_command_line(box, llama):
    pid = box.up(f'api-key={{ file = "{box.write("key", "a-key-from-a-file")}" }}')["pid"]
    assert "a-key-from-a-file" not in Path(f"/proc/{pid}/cmdline").read_text()
    url = f"http://127.0.0.1:{box.port}/props"
    assert httpx.get(url, trust_env=False).status_code == 401
    assert httpx.get(url, headers={"Authorization": "Bearer a-key-from-a-file"}, trust_env=False).is_success


@contextlib.contextmanager
def six_long_requests(box, client):
    body = json.dumps(client.body(tokens=900))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nAuthorization: Bearer {after_ready.KEY}\r\nHost: x\r\n"
    with contextlib.ExitStack() as clients:
        for _ in range(6):
            link = clients.enter_context(socket.create_connection(("127.0.0.1", box.port)))
            link.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        yield


def test_one_key_stages_the_edit_that_lifts_its_limit(box, llama, tmux):
    box.up("parallel=2", "c=2048")
    tmux.open()
    tmux.see("READY")
    with six_long_requests(box, Client(box.port)):
        tmux.see(r"parallel=6")
        tmux.press("Enter")
        tmux.see("R restarts with parallel=6, ctx-size=6144")
    tmux.press("R")
    tmux.see(r"(?s)Restart llm.*parallel 2 → 6")


def test_its_traffic_is_recorded_from_its_log_and_its_queue_is_seen_without_metrics(box, llama):
    pager = after_ready.Pager(box)
    program, model = rigs.llama()
    flags = {"m": model, "c": 2048, "t": 1, "parallel": 2, "api-key": after_ready.KEY}
    box.profile(flags=flags, engine="llamacpp", command=[program], on_alert=pager.command)
    assert box.up()["request_context"] == 1024
    client = Client(box.port, after_ready.KEY)
    with client.load(streams=1, tokens=6) as measured:  # several requests come and go between two polls
        wait_for(lambda: len(measured.ttfts_ms) >= 10, 120)
    summary = after_ready.history_since(box, measured.began, len(measured.ttfts_ms))["summary"]
    assert summary["decode_tok_s"] * summary["window_s"] == pytest.approx(measured.tokens, rel=0.03)
    assert (summary["requests"], summary["ttft_ms"]["samples"]) == (len(measured.ttfts_ms),) * 2

    with six_long_requests(box, client):
        server = wait_for(lambda: [one for one in box.servers() if one["traffic"]["queued"] == 4], explain=box.servers)[
            0
        ]
    assert server["limited_by"]["edits"] == ["parallel=6", "ctx-size=6144"]
    after_ready.refusals_are_counted_exactly(box, too_long_words=3000)
    after_ready.a_crash_runs_the_hook_once(box, pager)


LATE_LOG = """exec "$@" > >(while IFS= read -r line; do
    [[ $line == *"stop processing"* ]] && sleep 0.8
    printf '%s\\n' "$line"
done) 2>&1"""
"""Holds back the line that ends each request, as a busy machine or a pipe can."""


def test_the_test_of_its_readiness_is_no_traffic_although_it_is_logged_late(box, llama):
    program, model = rigs.llama()
    wrapper = box.write("late-log", LATE_LOG)
    box.profile(flags={"m": model, "c": 512, "t": 1}, engine="llamacpp", command=["bash", str(wrapper), program])
    began = time.time()
    box.up()
    client = Client(box.port)
    assert client.status_of(client.body(tokens=4)) == 200
    wait_for(lambda: (box.record(1) / "log").read_text().count("stop processing") == 2)
    summary = after_ready.history_since(box, began, requests=1)["summary"]
    assert (summary["requests"], summary["ttft_ms"]["samples"]) == (1, 1)


def test_an_unsaved_value_that_the_engine_rounds_is_shown_as_overridden(box, llama, tmux):
    assert box.up("c=640", "parallel=1")["kv_tokens"] == 768
    tmux.open()
    tmux.see("READY")
    tmux.press("2")
    tmux.see("640 +768 +OVERRIDDEN")
    tmux.see("flash-attn .* on ")


async def test_settings_that_no_flag_gives_are_shown_from_its_log_and_its_props(box, llama, open_fleet):
    box.up("c=512", "threads-batch=-1", "top-p=0.9", "rope-freq-scale=0.3333333333")
    fleet = open_fleet()
    node = await fleet.connect("local")
    await node.until(lambda state: state.servers and "temp" in state.servers[0].report.effective, 60)
    draft = draft_for(fleet, node.state.servers[0])
    draft.catalog = LLAMACPP.catalog.read(subprocess.check_output([llama[0], "--help"], text=True))
    rows = {row.edit.name: row for row in settings_table(draft, node.state.servers[0], None, everything=True)}
    expected = {
        "flash-attn": ("on", "derived"),
        "kv-unified": (True, "derived"),
        "cache-type-k": ("f16", "default"),
        "rope-freq-base": (100000, "derived"),
        "temp": (0.8, "default"),
        "metrics": (False, "default"),
        "top-p": (0.9, "staged"),
    }
    assert {name: (rows[name].running, rows[name].origin) for name in expected} == expected
    assert "was auto, set to enabled" in rows["flash-attn"].reason.text
    assert [name for name, row in rows.items() if row.origin == "overridden"] == []


@pytest.mark.outside_ci
def test_going_back_from_a_failed_switch_starts_the_server_that_it_stopped(box, llama, tmux):
    program, model = rigs.llama()
    box.profile("other", flags={"m": model, "c": 512, "t": 1}, engine="llamacpp", command=[program])
    box.up(name="other")
    box.up(options=["--replace"])
    junk = box.write("junk.gguf", "junk")
    box.up(f"m={junk}", name="other", options=["--replace", "--no-rollback", "--force"], status=1)
    tmux.open("--profile", "other")
    tmux.see("other run 3 +FAILED")
    tmux.press("G")
    tmux.confirm("Start llm on local as it was in run 2")
    tmux.see("llm run 4 +READY")
