"""The whole loop over real SSH, on a real engine."""

import json

from tests.support import rigs
from tests.support.box import is_alive
from tests.support.sshd import Sshd

KEY = "a-key-for-every-request"


def sglang():
    command = [rigs.sglang(), "--sleep-on-idle", "--enable-metrics", "--max-running-requests", 2]
    return command, rigs.SGLANG_ENV, "max-running-requests=3", "model-path={empty}"


def vllm():
    env = {"PYTHONPATH": "", "VLLM_RPC_BASE_PATH": "/tmp"}  # the test's own folder is too long for a socket's name
    return [rigs.vllm()], env, "max-num-seqs=4", "model={empty}"


def llamacpp():
    program, model = rigs.llama()
    return [program, "-m", model, "-c", 2048, "-t", 1], {}, "ctx-size=1024", "spec-type=draft-mtp"


def import_restart_bench_roll_back_and_stop(box, engine):
    command, env, good_edit, bad_edit = engine()
    sshd = Sshd(box, "box1")
    seen = []

    def run(*words, status=0):
        result = box.run(*words, sshd.option, "--json", status=status)
        seen.extend([result.stdout, result.stderr])
        return json.loads(result.stdout)

    with (box.root / "hand.log").open("w") as log:
        words = [*command, "--port", box.port, "--api-key", KEY]
        by_hand = box.spawn(words, {**box.node_env("box1"), **env}, stdout=log, stderr=log)
    assert run("wait", "box1", "--timeout=400")["engine"] == engine.__name__
    run("profile", "import", "llm", "--from=box1")

    restarted = run("up", "llm", f"--set={good_edit}", "--replace", "--yes")
    name, _, value = good_edit.replace("-", "_").partition("=")
    assert restarted["state"] == "ready" and by_hand.poll() is not None
    (server,) = run("status", "box1")["nodes"][0]["servers"]
    assert (server["state"], server["run"], server["flags"][name]) == ("ready", 2, int(value))

    (level,) = run("bench", "box1", "--concurrency=2", "--requests=2", "--max-tokens=12", "--ignore-eos")["levels"]
    assert (level["errors"], level["output_tokens"]) == (0, 24)

    empty = box.write("not-a-model/README", "").parent
    failed = run("up", "llm", f"--set={bad_edit.format(empty=empty)}", "--yes", status=1)
    assert failed["state"] == "failed" and failed["cause"] != "unknown" and not is_alive(restarted["pid"])
    assert (failed["rolled_back"]["state"], failed["rolled_back"]["flags"][name]) == ("ready", int(value))
    assert run("diff", "box1/2", "box1/4")["differences"] == []
    assert run("bench", "box1", "--requests=1", "--max-tokens=4")["levels"][0]["errors"] == 0

    assert run("down", "box1", "--yes")["state"] == "stopped"
    box.wait_until_empty(but=[sshd.process.pid])
    assert KEY not in "".join(seen)
