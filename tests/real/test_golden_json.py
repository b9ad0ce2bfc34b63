"""No key of a `--json` document may vanish or change its type. Launches are shared, to keep this quick."""

from tests.support import golden, releases, rigs
from tests.support.record_release import WORKLOAD
from tests.support.waiting import wait_for

LOG = rigs.FIXTURES / "cases" / "sglang_oom_graph_capture.log"
OTHER_LOG = rigs.FIXTURES / "cases" / "sglang_serving_eagle3.log"


def test_the_keys_of_commands_that_read_files(box):
    box.profile(env={"NCCL_DEBUG": "WARN"}, description="Scripted", nodes=["local"], gpus=[0])
    documents = {
        "explain": box.json("explain", LOG),
        "explain --set": box.json("explain", LOG, "--set=mem-fraction-static=0.9"),
        "diff": box.json("diff", LOG, OTHER_LOG),
        "profile list": box.json("profile", "list"),
        "profile show": box.json("profile", "show", "llm"),
        "profile show --command": box.json("profile", "show", "llm", "--command"),
        "profile import": box.json("profile", "import", "big", "--example=tp8"),
    }
    golden.assert_keys_kept("keys-of-files", documents)


def test_the_keys_of_a_servers_life(box):
    box.env |= box.gpu_env(1)
    box.profile(flags={"enable-metrics": True})
    documents = {"up, ready": box.up()}
    box.gpu_state(f"0 proc {documents['up, ready']['pid']} 100")
    wait_for((box.record(1) / "facts.json").exists)
    documents["wait"] = box.json("wait")
    documents["logs"] = box.json("logs")
    documents["status, ready"] = box.json("status")
    box.gpu_state()
    documents["check"] = box.json("check", "llm", "--set=no-such-flag=1", status=1)
    documents["up, stopped by a check"] = box.up("no-such-flag=1", status=1)
    documents["up, rolled back"] = box.up("faults=crash", status=1)
    documents["down"] = box.json("down", "--yes")
    documents["up, failed"] = box.up("faults=crash", status=1)
    documents["status, failed"] = box.json("status")
    documents["runs"] = box.json("runs", "--note", "1", "the first", "--baseline=1")
    documents["prune"] = box.json("prune", "--keep=1", "--yes")
    documents["doctor"] = box.json("doctor")
    assert documents["up, rolled back"]["rolled_back"]["state"] == "ready"
    golden.assert_keys_kept("keys-of-a-server", documents)


def test_the_keys_of_a_ready_servers_use_and_history(box):
    box.env |= box.gpu_env(1)
    box.profile(flags={"enable-metrics": True})
    box.gpu_state(f"0 proc {box.up()['pid']} 100")
    documents = {"ask": box.json("ask", "Hello"), "connect": box.json("connect"), "watch": box.json("watch")}
    documents["hold"] = box.json("hold", "an eval")
    documents["status"] = {"traffic": box.servers()[0]["traffic"]}
    history = box.json("history")
    documents["history"] = {**history, "samples": history["samples"][-1:], "gaps": []}
    golden.assert_keys_kept("keys-of-serving", documents)


def install_stored_results(box):
    """Measuring is slow, so the measurements here also show that earlier releases' results still count."""
    hardware = {releases.HARDWARE: releases.hardware_id(box)}
    for release in releases.RELEASES:
        results = rigs.FIXTURES / f"stored-{release}" / "nodes" / "local" / "results"
        releases.copy_replacing(results, releases.machine_folder(box) / "results", hardware)


def test_the_keys_of_ab_and_bench_and_the_noise_of_stored_comparisons(box):
    install_stored_results(box)
    box.profile(flags={"tok-s": 400})
    documents = {
        "ab": box.json("ab", "llm", "--b=tok-s=800", "--launches=1", *WORKLOAD, "--yes"),
        "bench": box.json("bench", *WORKLOAD),
    }
    golden.assert_keys_kept("keys-of-measurements", documents)
    golden.assert_values_kept("values-of-stored-comparisons", {"ab": {"noise_pct": documents["ab"]["noise_pct"]}})


def test_the_keys_of_a_probe_and_its_note_on_the_stored_one(box):
    releases.install(box, "stored-7f3b166", {releases.HARDWARE: releases.hardware_id(box)})
    result = box.json(
        "probe", "local", f"--python={rigs.torch_python()}", "--backend=gloo", "--ranks=2", "--sizes=14KiB"
    )
    golden.assert_keys_kept("keys-of-a-probe", {"probe": result})
    assert "against this node's last such probe" in " ".join(result["notes"])
