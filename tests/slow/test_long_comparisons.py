"""Comparisons of many launches, and further cases of those in `tests/real/test_trials.py`."""

import json

import pytest

from servedeck.backends.agent.processes import procs
from tests.real.test_trials import TIMED, ab, compare_three_times_and_keep, interrupt_at, starts_afresh_after
from tests.support.box import free_port, is_alive
from tests.support.waiting import wait_for


def queue(tmux, edit, count):
    tmux.type(f"2a{edit}\rQ")
    tmux.see(f"{count} trials? queued")


def test_five_toggles_beside_a_second_server_end_in_one_table_and_a_command(box, tmux):
    box.profile(flags={"tok-s": 100})
    box.profile("other", {"port": free_port()})
    box.up()
    other = box.up(name="other")["pid"]
    box.run("bench", "--profile=llm", "--max-tokens=80")
    tmux.resize(160, 47)
    tmux.open("--profile=llm")
    tmux.see("READY")
    edits = ["tok-s=50", "faults=crash", "tok-s=300", "chunk-tokens=2", "max-running-requests=9"]
    for count, edit in enumerate(edits, 1):
        queue(tmux, edit, count)
    tmux.press("B")
    tmux.confirm(r"(?s)Compare on.*13 launches.*5 trials, then the best as B against A: ABBAABBA")
    tmux.see("B is faster", 240)
    tmux.see(r"★ +tok-s 300 +5 +[\d.]+ +\+[\d.]+% \(\+")
    tmux.see(r"tok-s 50 +1 +[\d.]+ +-[\d.]+% provisional")
    tmux.see(r"▸ \(the profile\) +5 ")
    tmux.see(r"faults crash +weights do not fit")
    assert is_alive(other)

    tmux.press("c")
    tmux.see("The command of tok-s 300")
    box.run("down", "--profile=llm", "--yes")
    box.spawn(["env", "-i", f"SERVEDECK_SCOPE={box.env['SERVEDECK_SCOPE']}", "/bin/sh", "-c", tmux("show-buffer")])
    assert procs.argv(wait_for(lambda: procs.port_holder(box.port)))[-2:] == ["--tok-s", "300"]


def test_a_sweep_runs_its_winner_against_the_baseline(box):
    box.profile(flags={"tok-s": 100})
    result = box.json(
        "ab", "llm", "--sweep=tok-s=80,400,120", "--launches=1", "--requests=1", "--max-tokens=120", "--yes"
    )
    assert len(result["sweep"]["launches"]) == 4 and result["sides"][1] == "tok-s 100 → 400"
    assert result["verdict"] == "provisional"


def test_a_queue_that_is_interrupted_in_its_confirmation_repeats_no_trial(box):
    box.profile(flags={"tok-s": 100})
    words = ["--sweep=tok-s=50,300", "--launches=2", *TIMED]
    interrupt_at(box, "launch 2 of 4 (B): local: started", *words)
    result = ab(box, *words)
    assert [launch["run"] for launch in result["sweep"]["launches"]] == [1, 2, 3]
    assert [launch["run"] for launch in result["launches"]] == [4, 6, 7, 8]


def test_an_a_a_run_measures_the_noise_that_a_later_result_is_set_against(box):
    box.profile(flags={"tok-s": 200})
    workload = ["--requests=2", "--max-tokens=120"]
    box.json("ab", "llm", "--launches=2", *workload, "--yes")
    result = box.json("ab", "llm", "--b=tok-s=300", "--launches=1", *workload, "--yes")
    assert result["noise_pct"] > 0 and "launches here differ by about" in result["sentence"]


def change_the_engine(box):
    box.write("site/sglang-2.0.dist-info/RECORD", "")
    (box.root / "site/sglang-1.0.dist-info/RECORD").unlink()
    (box.root / "site/sglang-1.0.dist-info").rmdir()


def let_months_pass(box):
    (stored,) = box.record(1).parents[1].glob("results/ab-*.json")
    document = json.loads(stored.read_text())
    stored.write_text(json.dumps({**document, "time": document["time"] - 90 * 86400}))


@pytest.mark.parametrize("change", [change_the_engine, let_months_pass])
def test_an_interrupted_comparison_starts_afresh_once_things_have_changed(box, change):
    starts_afresh_after(box, change)


def test_quick_comparisons_of_a_server_that_has_a_profile(box, tmux):
    compare_three_times_and_keep(box, tmux, has_profile=True)
