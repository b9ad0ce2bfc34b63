"""The installed console in real tmux, through a real sshd, against real SGLang on the CPU."""

import pytest

from tests.support.box import is_alive
from tests.support.sshd import Sshd


@pytest.mark.timeout(1200)
def test_watch_edit_restart_benchmark_probe_and_stop(box, tmux):
    sshd = Sshd(box, "box1", box.gpu_env())
    box.sglang_profile(flags={"max-running-requests": 4, "enable-metrics": True}, nodes=["box1"])

    tmux.open("box1", sshd.option)
    tmux.see(r"(?s)ssh ok.*No server here.*/95\.6")
    tmux.press("o")
    tmux.see("saved +llm")
    tmux.press("Enter", "R")
    tmux.confirm("Start llm on box1")
    tmux.see("STARTING")
    tmux.see("✓ init .*(WEIGHTS|✓ weights)", 480)
    tmux.see("run 1  READY", 480)
    tmux.see("Decode +0 tok/s +idle")

    first = box.json("status", "box1", sshd.option)["nodes"][0]["servers"][0]
    scheduler = next(pid for pid, title in box.processes().items() if title.startswith("sglang::scheduler"))
    box.gpu_state(f"0 proc {scheduler} 4096", "0 used 4096")
    tmux.see(r"│ +0 .* 4\.0/95\.6 .* server")
    load = box.start("bench", "box1", sshd.option, "--concurrency=2", "--requests=2", "--max-tokens=200")
    tmux.see(r"Decode +[1-9][\d.]* tok/s")
    assert load.wait() == 0
    tmux.see("Decode +0 tok/s +idle")
    box.gpu_state()

    tmux.press("2", "j", "j", "j")
    tmux.see("─ max-running-requests ─")
    tmux.press("e")
    tmux.see("enter accept")
    tmux.press("2", "Enter")
    tmux.see("max-running-requests +2 +4 +STAGED")
    tmux.press("R")
    tmux.see("max-running-requests 4 → 2", 120)
    tmux.confirm("Restart llm on box1")
    tmux.see("run 2  READY", 480)
    assert not is_alive(first["pid"]) and not is_alive(scheduler)
    tmux.press("2")
    tmux.see("max-running-requests +2 +2 ")

    tmux.press("b")  # repeats the last workload, so that the two runs can be compared
    tmux.see(r"(?s)Benchmark run 2 .* 200 tokens.*\n│ +2 +[\d.]+ +[\d.]+ .* 0/8 ", 480)

    box.gpu_state(f"* proc {box.json('status', 'box1', sshd.option)['nodes'][0]['servers'][0]['pid']} 4096")
    tmux.press("1")
    tmux.see(r"95\.6 .* server")
    tmux.press("p")
    tmux.confirm("The GPUs are busy", "g")
    tmux.see(r"(?s)gloo on CPUs, not a GPU result · 2 ranks.*14 KiB .* ok", 480)
    box.gpu_state()

    tmux.press("q")
    tmux.see("exited 0")
    tmux.open("box1", sshd.option)
    tmux.see("llm run 2  READY")
    tmux.press("X")
    tmux.confirm("Stop llm on box1")
    tmux.see("processes gone, port free")
    tmux.press("q")
    tmux.see("exited 0")
    box.wait_until_empty(but=[sshd.process.pid, *tmux.pids()])
