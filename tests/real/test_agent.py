"""The agent, on the oldest and the newest Python as well as this one, with real pynvml on the stand-in driver."""

import functools
import json
import subprocess
import sys
import time

import pytest

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.operations.completion import complete_path
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.report import Report
from tests.support import rigs
from tests.support.cases import CASES
from tests.support.waiting import until


@pytest.fixture(params=["oldest", "newest"])
def python(box, request):
    path = rigs.rig(f"python-{request.param}/bin/python")
    box.configure(nodes={"local": {"python": path}})
    return path


def test_every_kind_of_request(box, python):
    box.env |= box.gpu_env()
    box.profile(flags={"enable-metrics": True, "faults": "fork", "api-key": "a-long-enough-key"})
    pid = box.up()["pid"]
    box.gpu_state(f"1 proc {pid} 2048", "1 used 3072", "1 temp 71")
    gpu = box.json("status")["nodes"][0]["gpus"][1]
    assert (gpu["memory_used_mib"], gpu["memory_total_mib"], gpu["temperature_c"]) == (3072, 97887, 71)
    assert [(holder["pid"], holder["memory_mib"]) for holder in gpu["processes"]] == [(pid, 2048)]
    box.gpu_state()

    (level,) = box.json("bench", "--concurrency=4", "--requests=8", "--max-tokens=32")["levels"]
    assert (level["requests"], level["errors"], level["output_tokens"]) == (8, 0, 256)
    assert box.up("max-running-requests=2")["run"] == 2
    assert [d["name"] for d in box.json("diff", "1", "2")["differences"]] == ["max_running_requests"]
    assert "fired up" in box.run("logs", "--run=1").stdout
    assert box.json("runs", "--cap-log", "2", "1", "--baseline=2")["total"] == 2
    assert box.json("prune", "--keep=1", "--yes")["removed"] == [1]
    assert all(f["ok"] for f in box.json("doctor")["findings"] if f["name"] in ("connection", "GPUs", "run records"))
    probed = box.json("probe", "--backend=gloo", "--sizes=1KiB", f"--python={rigs.torch_python()}")
    assert probed["sizes"][0]["correct"]
    box.run("down", "--yes")
    box.wait_until_empty()


def read_from_log(report):
    """All that the judge leaves as the reader found it."""
    kept = ("version", "flags", "derived", "kv_tokens", "shards", "captures", "memory", "notes", "phases", "ranks")
    return {name: json.dumps(encode(getattr(report, name))) for name in kept}


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
async def test_every_case_reads_the_same_in_pieces_on_a_node_with_the_oldest_python(box, open_fleet, engine):
    box.configure(nodes={"local": {"python": rigs.rig("python-oldest/bin/python")}})
    entry = {"sglang": ["sglang.launch_server"], "vllm": ["vllm.entrypoints.cli.main", "serve"]}[engine]
    node = await open_fleet().connect("local")
    cases = dict(enumerate([case for case in CASES if case.name.startswith(engine)], 1))
    for port, case in cases.items():
        with (box.root / case.name).open("wb") as log:
            box.spawn([sys.executable, "-S", "-m", *entry, "--port", port, "--replay", case], stdout=log, stderr=log)

    def differences(port, expected):
        report = next((server.reading.report for server in node.state.servers if server.port == port), Report(engine))
        found = read_from_log(report)
        different = [name for name, value in read_from_log(expected).items() if found[name] != value]
        if expected.state == "failed" and expected.failure.certain and report.failure != expected.failure:
            different.append("failure")
        return different

    for port, case in cases.items():
        reader = ENGINES[engine].reader()
        reader.feed(case.read_bytes().decode(errors="replace"))
        differ = functools.partial(differences, port, reader.report())
        await until(lambda differ=differ: not differ(), explain=lambda case=case, differ=differ: (case.name, differ()))


FAULTS = {
    "1 error 15": "lost: fallen off the bus",
    "1 delay 60000": "no answer for",
    "1 xid 79": "Xid 79",
    "1 throttle 64": "throttled: thermal",
}


@pytest.mark.parametrize("rule", FAULTS)
async def test_a_gpu_fault_is_named_while_the_other_gpus_go_on(box, open_fleet, rule):
    box.env |= box.gpu_env()
    node = await open_fleet().connect("local")
    box.gpu_state(rule)
    await until(lambda: FAULTS[rule] in node.state.gpus[1].trouble)
    box.gpu_state(rule, "0 used 1234")
    await until(lambda: node.state.gpus[0].used_mib == 1234)
    assert not node.state.stale and not node.state.gpus[0].trouble


async def test_a_lost_gpu_has_no_figures_and_recovers(box, open_fleet):
    box.env |= box.gpu_env()
    box.gpu_state("1 error 15")
    node = await open_fleet().connect("local")
    assert (node.state.gpus[1].used_mib, node.state.gpus[1].util) == (None, None)
    box.gpu_state("1 used 77")
    await until(lambda: node.state.gpus[1].used_mib == 77 and not node.state.gpus[1].trouble)


def test_no_driver_and_a_driver_mismatch_are_explained_in_one_line(box):
    box.env |= box.gpu_env()
    for code, words in ((9, "not loaded"), (18, "upgraded without a reboot")):
        box.gpu_state(f"init {code}")
        node = box.json("status")["nodes"][0]
        assert node["gpus"] == [] and words in node["gpu_note"] and node["error"] is None


def test_unified_memory_and_processes_of_another_namespace(box):
    box.env |= box.gpu_env()
    box.gpu_state("0 error 3 MemoryInfo", "1 proc 4000000 8192", "1 used 8192")
    rows = box.run("status").stdout.splitlines()
    assert "unified" in rows[3] and "unattributed 8.0" in rows[4]


def test_a_mig_gpu_gets_no_invented_figures(box):
    box.env |= box.gpu_env(1)
    box.gpu_state("0 mig 1", "0 error 4 MemoryInfo", "0 error 3 Utilization")
    gpu = box.json("status")["nodes"][0]["gpus"][0]
    assert (gpu["memory_used_mib"], gpu["utilization_pct"], gpu["trouble"]) == (None, None, None)
    assert "MIG: no memory figures" in box.run("status").stdout
    box.profile(flags={"device": "cuda"})
    assert "split by MIG" in json.dumps(box.json("check", "llm"))


async def test_a_stranger_the_host_and_paths_on_a_node_with_the_oldest_python(box, open_fleet):
    box.configure(nodes={"local": {"python": rigs.rig("python-oldest/bin/python")}})
    box.env |= box.gpu_env()
    words = ["--db-pass", "first-secret", "--lr", "0.1", "second-secret", "x" * 400]
    stranger = box.spawn(["sh", "-c", "read line", *words], {"MY_TOKEN": "second-secret"}, stdin=subprocess.PIPE)
    box.gpu_state(f"1 proc {stranger.pid} 2048")
    box.write("local/models/small/config.json", "{}")
    node = await open_fleet().connect("local")

    (holder,) = node.state.gpus[1].document()["processes"]
    assert holder["command"].startswith("sh -c read line --db-pass <secret> --lr 0.1 <secret> xxx")
    assert len(holder["command"]) == 300 and abs(holder["started"] - time.time()) < 120
    assert "--db-pass <secret> --lr 0.1" in box.run("status").stdout
    assert await complete_path(node, "~/mod") == ["~/models/"]
    await node.until(lambda state: state.host.cpu_pct is not None)
    host = node.state.host
    assert host.cpu_count >= 1 and 0 < host.ram_used_mib < host.ram_total_mib
