"""Real SGLang on the CPU. The tests share one server, which was started by hand, and run in order."""

import contextlib
import json
import re

import httpx
import pytest

from tests.support import rigs
from tests.support.box import Box, is_alive

pytestmark = [pytest.mark.xdist_group("sglang"), pytest.mark.timeout(600)]
KEY = "a-key-for-every-request"


def start_by_hand(box):
    flags = f"--port {box.port} --sleep-on-idle --enable-metrics --api-key {KEY} --max-running-requests 2"
    box.spawn(["sh", "-c", f"{rigs.sglang()} {flags} 2>&1 | tee hand.log > /dev/null"], rigs.SGLANG_ENV)
    box.run("wait", "--timeout=400")


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with contextlib.closing(Box(tmp_path_factory.mktemp("sglang"))) as made:
        start_by_hand(made)
        yield made


def generated_tokens(box):
    text = httpx.get(f"http://127.0.0.1:{box.port}/metrics", trust_env=False).text
    return sum(map(float, re.findall(r"^sglang:generation_tokens_total\S* (\S+)", text, re.MULTILINE)))


def test_it_is_found_with_its_flags_and_its_log(box):
    (server,) = box.servers()
    assert (server["state"], server["kv_tokens"], server["flags"]["max_running_requests"]) == ("ready", 4096, 2)
    assert KEY not in json.dumps(server) + box.run("logs").stdout


async def test_watching_an_idle_server_generates_no_token_and_few_lines(box, open_fleet):
    tokens, lines = generated_tokens(box), (box.root / "hand.log").read_text().count("\n")
    fleet = open_fleet()
    node = await fleet.connect("local")
    await node.until(lambda state: state.servers[0].state == "ready")
    watched_from = node.state.now
    await node.until(lambda state: state.now >= watched_from + 8)
    assert node.state.servers[0].report.throughput.total_tok_s == 0
    assert (box.root / "hand.log").read_text().count("\n") - lines <= 4
    assert generated_tokens(box) == tokens


def test_the_benchmark_counts_the_tokens_that_the_server_counts(box):
    before = generated_tokens(box)
    (level,) = box.json("bench", "--concurrency=2", "--requests=2", "--max-tokens=20", "--ignore-eos")["levels"]
    assert (level["errors"], level["suspect"], level["output_tokens"]) == (0, 0, 40)
    assert generated_tokens(box) - before == 40 + 2 * 16  # the warm-up's two


def test_a_prompt_that_is_too_long_is_an_error_and_not_a_result(box):
    (level,) = box.json("bench", "--preset=long", "--requests=1", status=1)["levels"]
    assert (level["errors"], level["total_tok_s"]) == (1, None)


def test_a_typo_leaves_it_untouched_and_a_renamed_flag_gets_its_successor(box):
    pid = box.servers()[0]["pid"]
    assert KEY not in box.run("profile", "import", "llm", "--from=local", "--json").stdout
    edits = ["max-runing-requests=2", "cuda-graph-max-bs=8", "dtype=fp17", "context-length=100000", "tp=1"]
    messages = [problem["message"] for problem in box.up(*edits, options=["--replace"], status=1)["problems"]]
    for words in ("Did you mean max-running-requests", "use cuda-graph-max-bs-decode", "dtype must be one of", "8,192"):
        assert any(words in message for message in messages), messages
    assert is_alive(pid)


def test_a_stop_leaves_no_process(box):
    assert box.json("down", "--yes")["state"] == "stopped"
    box.wait_until_empty()
