"""A real llama-server, tuned from a poor profile."""

import pytest

from tests.support import rigs


@pytest.mark.timeout(1800)
def test_tuning_finds_and_confirms_a_better_llama_server(box):
    program, model = rigs.llama()
    flags = {"m": model, "c": 1024, "parallel": 1, "threads": 1, "ubatch-size": 1}
    file = box.profile(flags=flags, engine="llamacpp", command=[program])
    saved = file.read_text()
    box.up()
    workload = ["--input-tokens=128", "--output-tokens=8", "--spread=30", "--requests=12"]
    done = box.run("tune", "llm", "--slo=ttft=4s", *workload, "--budget=25m", "--yes")
    print(done.stderr.partition("the baseline:")[0], done.stdout)
    assert "B is faster" in done.stdout and "ubatch-size 1 → 512" in done.stdout.partition("The answers")[0]
    (server,) = box.servers()
    assert (server["state"], box.json("runs")["runs"][0]["profile"], file.read_text()) == ("ready", "llm", saved)
    assert box.json("experiments")["rows"][0]["best"]
