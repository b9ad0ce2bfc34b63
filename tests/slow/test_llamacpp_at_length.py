"""What keeps real llama-server computing for long."""

import concurrent.futures

import httpx
import pytest

from tests.support import rigs
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def profile(box):
    program, model = rigs.llama()
    box.profile(flags={"m": model, "c": 4096, "t": 1, "lv": 4}, engine="llamacpp", command=[program])


def test_a_wrong_rope_base_changes_the_answers_and_cannot_win(box):
    box.write("questions.txt", "What is the capital of France?\nExplain why the sea is salty.\nName three rivers.\n")
    workload = ["--requests=1", "--max-tokens=16", "--answer-prompts=questions.txt", "--launches=0", "--yes"]
    result = box.json("ab", "llm", "--try=rope-freq-base=10000", *workload, status=1)
    assert (result["verdict"], result["answers"]["verdict"]) == ("invalid", "changed") and result["change_pct"]
    assert box.json("ab", "llm", "--try=parallel=1", *workload)["answers"]["verdict"] == "same"


def test_a_long_prefill_is_drained_although_no_poll_is_answered(box):
    box.up()
    body = {"prompt": "one two three four five " * 600, "max_tokens": 2}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        url = f"http://127.0.0.1:{box.port}/v1/completions"
        answer = pool.submit(httpx.post, url, json=body, trust_env=False, timeout=240)
        wait_for(lambda: (box.record(1) / "log").read_text().count("processing task") == 2)
        box.run("down", "--drain=240", "--yes")
        assert answer.result().json()["usage"]["completion_tokens"] == 2
