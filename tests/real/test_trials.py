"""Queues of trials through the real agent and keeper, against scripted servers of known speed and answers."""

import json
import os
import signal

import pytest

from servedeck.backends.agent.processes import procs
from tests.support.box import is_alive
from tests.support.model_files import write_safetensors
from tests.support.waiting import wait_for

# The rates that verdicts rest on are at least twice as far apart as a busy machine blurs them.
TIMED = ["--requests=1", "--max-tokens=160"]
SMALL = ["--requests=1", "--max-tokens=16"]


def ab(box, *words, status=0):
    return box.json("ab", "llm", *words, "--yes", status=status)


def run_numbers(box):
    return sorted(run["run"] for run in box.json("runs")["runs"])


def rows_by_edits(box, *words):
    return {" ".join(row["edits"]): row for row in box.json("experiments", "--profile=llm", *words)["rows"]}


def interrupt_at(box, moment, *words):
    process = box.start("ab", "llm", *words, "--yes")
    next(line for line in process.stderr if moment in line)
    process.kill()
    process.wait()


def test_each_trial_takes_one_launch_and_the_best_is_confirmed_afresh(box):
    box.profile(flags={"tok-s": 100})
    box.up()
    trials = ["--try=faults=crash", "--try=tok-s=400 faults=other-answers", "--sweep=tok-s=50,100,300"]
    result = ab(box, *trials, "--sweep=chunk-tokens=2,8", "--launches=1", *TIMED)
    tried = [(launch["side"], launch["run"]) for launch in result["sweep"]["launches"]]
    assert tried == [(side, side + 1) for side in range(7)]
    assert [(launch["side"], launch["run"]) for launch in result["launches"]] == [(0, 8), (1, 9)]
    assert (result["edits"], result["answers"]["verdict"], result["running_side"]) == (["tok-s=300"], "same", 1)
    assert run_numbers(box) == list(range(1, 10))

    rows = rows_by_edits(box)
    assert (rows[""]["runs"], rows[""]["change_pct"], rows[""]["answers"]) == ([1, 8], None, None)
    assert (rows["faults=crash"]["cause"], rows["faults=crash"]["value"]) == ("oom_weights", None)
    assert rows["tok-s=300"]["runs"] == [5, 9] and len(rows["tok-s=300"]["interval_pct"]) == 2
    assert rows["tok-s=50"]["change_pct"] < 0 and rows["tok-s=50"]["interval_pct"] is None
    assert [edits for edits, row in rows.items() if row["best"]] == ["tok-s=300"]
    assert rows["tok-s=400 faults=other-answers"]["answers"] == "changed"

    box.run("experiments", "--export=table.md")
    exported = (box.root / "table.md").read_text()
    assert "| `tok-s 300` (best" in exported and "CUDA out of memory" in exported


@pytest.mark.outside_ci
def test_changed_answers_cannot_win_unless_they_are_allowed_or_accepted(box):
    box.profile(flags={"tok-s": 100})
    box.up()
    faster_and_wrong = ["--b=tok-s=400", "--b=faults=other-answers", "--launches=1", *TIMED]
    result = ab(box, *faster_and_wrong, status=1)
    assert (result["verdict"], result["edits"], result["answers"]["verdict"]) == ("invalid", [], "changed")
    assert result["change_pct"] > 0 and result["answers"]["kl"] > 100 * result["answers"]["floor_kl"]
    assert (result["answers"]["examples"][0]["a"], result["answers"]["examples"][0]["b"]) == ("Paris", "Lyon")
    assert box.servers()[0]["flags"]["faults"] == []

    assert "nothing to accept" in box.run("experiments", "--accept=1", status=1).stderr
    assert "answers changed" in box.run("experiments", "--keep=3", status=1).stderr
    box.run("experiments", "--accept=3", "--keep=3")
    assert box.json("profile", "show", "llm")["flags"]["faults"] == "other-answers"

    box.profile(flags={"tok-s": 100})
    assert ab(box, *faster_and_wrong, "--allow-changed-answers")["verdict"] == "provisional"
    assert ab(box, *faster_and_wrong, "--no-answers")["answers"]["verdict"] == "unknown"


@pytest.mark.outside_ci
def test_a_running_server_is_checked_against_the_baseline_without_a_restart(box):
    box.profile()
    box.up()
    assert box.json("answers")["against"] is None
    box.run("runs", "--baseline=1")
    pid = box.up("faults=other-answers")["pid"]
    changed = box.json("answers", status=1)
    assert (changed["verdict"], changed["against"], box.servers()[0]["pid"]) == ("changed", 1, pid)
    box.up("faults=no-logprobs")
    assert "run 3 gave no log-probabilities" in box.json("answers")["sentence"]
    box.up()
    assert box.json("answers")["verdict"] == "same"

    box.write("mine.txt", "A private question\n")
    assert box.json("answers", "--answer-prompts=mine.txt")["against"] is None
    assert "private question" not in box.stored_text()
    assert "no recorded answers" in box.run("answers", "--answer-prompts=mine.txt", "--against=1", status=2).stderr


@pytest.mark.outside_ci
def test_the_profiles_measurement_is_reused_until_its_model_changes(box):
    box.profile()
    weights = box.root / "model" / "model.safetensors"
    write_safetensors(weights, {"old": ("BF16", [8])})
    one_trial = ["--launches=0", *SMALL]
    ab(box, "--try=chunk-tokens=2", *one_trial)
    again = ab(box, "--try=chunk-tokens=1", *one_trial)
    assert [launch["run"] for launch in again["launches"]] == [1, 3]
    write_safetensors(weights, {"new": ("BF16", [8])})
    os.utime(weights, (1e9, 1e9))
    told = box.run("ab", "llm", "--try=chunk-tokens=1", *one_trial, "--yes").stderr
    assert "measured again: there is now other model files" in told
    labels = [(row["edits"], row["other_differences"]) for row in box.json("experiments")["rows"]]
    assert ([], ["other model files"]) in labels and ([], []) in labels


@pytest.mark.outside_ci
def test_a_queue_that_is_changed_after_an_interruption_keeps_its_finished_trials(box):
    box.profile()
    words = ["--launches=0", "--no-rollback", *SMALL]
    interrupt_at(box, "trial 2 of 2: local: started", "--sweep=chunk-tokens=1,2", *words)
    result = ab(box, "--sweep=chunk-tokens=1,8,2", *words)
    assert [launch["run"] for launch in result["launches"]] == [1, 2, 4, 5]


def change_the_model(box):
    box.write("model/config.json", '{"hidden_size": 640}')


def starts_afresh_after(box, change):
    box.profile()
    box.write("site/sglang-1.0.dist-info/RECORD", "")
    words = ["--b=chunk-tokens=2", "--launches=1", *SMALL]
    interrupt_at(box, "launch 2 of 2 (B): local: started", *words)
    change(box)
    assert [launch["run"] for launch in ab(box, *words)["launches"]] == [3, 4]


@pytest.mark.outside_ci
def test_an_interrupted_comparison_starts_afresh_once_its_model_has_changed(box):
    starts_afresh_after(box, change_the_model)


@pytest.mark.outside_ci
def test_a_launch_that_another_operator_spoils_is_measured_again(box):
    box.profile()
    words = ["--b=tok-s=4", "--launches=1", "--requests=1", "--max-tokens=24", "--no-answers"]
    comparison = box.start("ab", "llm", *words, "--yes")
    next(line for line in comparison.stderr if "(B): warming up" in line)
    comparison.send_signal(signal.SIGSTOP)  # so that it cannot finish first
    told = box.run("up", "llm", "--yes", "--drain=0", env={"SERVEDECK_USER": "sam"}).stderr
    comparison.send_signal(signal.SIGCONT)
    assert "ops is running a comparison" in told
    assert "sam stopped or restarted the server" in comparison.stderr.read() and comparison.wait() == 1
    result = ab(box, *words)
    assert [(launch["run"], launch["errors"]) for launch in result["launches"]] == [(1, 0), (4, 0)]


@pytest.mark.parametrize("was_running", [True, False])
@pytest.mark.outside_ci
def test_a_queue_whose_trials_all_fail_ends_with_a_server(box, was_running):
    box.profile()
    if was_running:
        box.up("max-running-requests=7")
    result = ab(box, "--sweep=faults=crash-under-load,die-silently,crash", *SMALL, status=1)
    assert (result["verdict"], result["edits"]) == ("invalid", [])
    (server,) = box.servers()
    assert (server["state"], server["flags"]["max_running_requests"]) == ("ready", 7 if was_running else None)


def test_an_interrupted_queue_launches_the_profile_where_nothing_ran_before(box):
    box.profile()
    queue = box.start("ab", "llm", f"--try=gate={box.root / 'never'}", *SMALL, "--yes")
    next(line for line in queue.stderr if "trial 1 of 1: local: started" in line)
    queue.send_signal(signal.SIGINT)
    assert "Rolled back to A" in queue.stderr.read() and queue.wait() == 130
    assert [(server["state"], server["flags"]["gate"]) for server in box.servers()] == [("ready", None)]


def test_the_node_rolls_a_failed_trial_back_if_its_operator_is_gone(box):
    gate = box.root / "gate"
    box.profile()
    box.up()
    interrupt_at(box, "trial 2 of 2: local: started", "--try=chunk-tokens=2", f"--try=faults=crash gate={gate}", *SMALL)
    gate.touch()
    wait_for(lambda: [(one["run"], one["state"]) for one in box.servers()] == [(4, "ready")], 120, box.servers)
    assert box.servers()[0]["flags"]["chunk_tokens"] == 4


@pytest.mark.outside_ci
def test_trials_beside_the_live_server_take_spare_gpus_and_leave_it_alone(box):
    box.env |= box.gpu_env(2)
    box.profile(flags={"tok-s": 100, "device": "cuda", "api-key": "a-long-enough-key"})
    pid = box.up()["pid"]
    box.gpu_state(f"0 proc {pid} 9000")
    done = box.run("ab", "llm", "--try=tok-s=300", "--beside", "--launches=1", *TIMED, "--yes")
    assert "GPU 1" in done.stderr and "share this host" in done.stderr and "live one was not touched" in done.stdout
    assert json.loads((box.record(3) / "run.json").read_text())["env"]["CUDA_VISIBLE_DEVICES"] == "1"
    assert [server["pid"] for server in box.servers() if server["state"] == "ready"] == [pid]
    assert {edits: row["runs"] for edits, row in rows_by_edits(box).items()} == {"tok-s=300": [3, 5], "": [1, 2, 4]}
    command = rows_by_edits(box)["tok-s=300"]["command"]
    assert f"--port {box.port} " in command and "CUDA_VISIBLE_DEVICES" not in command
    change_pct = rows_by_edits(box)["tok-s=300"]["change_pct"]
    box.run("bench", "--profile=llm", *TIMED)
    rows = rows_by_edits(box)
    assert (rows["tok-s=300"]["change_pct"], rows[""]["launches"], rows[""]["beside"]) == (change_pct, 1, False)

    box.gpu_state(f"0 proc {pid} 9000", f"1 proc {os.getpid()} 9000")
    refused = box.run("ab", "llm", "--try=tok-s=300", "--beside", "--yes", status=4)
    assert "need 1 spare GPU, and local has 0" in refused.stderr and is_alive(pid)


def test_a_runs_command_launches_the_same_in_a_shell_without_its_variables(box):
    box.profile(flags={"api-key": "a-long-enough-key", "owned-by": "it's a $test"}, env={"MY_MODE": "two words"})
    pid = box.up("tok-s=77")["pid"]
    argv = procs.argv(pid)
    box.run("down", "--yes")
    command = box.run("runs", "--command=1").stdout
    assert "a-long-enough-key" not in command
    clean_shell = ["env", "-i", f"SERVEDECK_SCOPE={box.env['SERVEDECK_SCOPE']}"]
    assert box.spawn([*clean_shell, "/bin/sh", "-c", command]).wait() != 0
    box.spawn([*clean_shell, "API_KEY=a-long-enough-key", "/bin/sh", "-c", command])
    again = wait_for(lambda: procs.port_holder(box.port))
    assert (procs.argv(again), procs.environ(again)["MY_MODE"]) == (argv, "two words")
    assert box.json("profile", "import", "past", "--run=1")["flags"]["tok-s"] == 77


@pytest.mark.outside_ci
def test_speeds_stand_in_one_column_only_for_one_workload(box):
    box.profile()
    for streams in (1, 8):
        box.up()
        box.run("bench", f"--concurrency={streams}", "--max-tokens=40")
    listed = box.run("runs").stdout
    assert "tok/s: prose v1, 8 streams, 40 tokens" in listed
    heading, newest, older = listed.splitlines()[:3]
    last_digit = heading.index("tok/s") + 4
    assert newest[last_digit].isdigit() and older[last_digit] == "-"
    speeds = box.json("diff", "1", "2")["speeds"]
    assert [(one["a"] is None, one["b"] is None) for one in speeds] == [(True, False), (False, True)]
    assert box.json("experiments")["rows"][0]["launches"] == 1
    assert box.json("experiments", "--concurrency=1")["metric"] == "decode_tok_s"
    assert "It has: prose v1, 8 streams" in box.run("experiments", "--concurrency=3", status=2).stderr


@pytest.mark.outside_ci
def test_the_second_quick_comparison_is_against_the_kept_setup_and_k_writes_only_that(box, tmux):
    compare_three_times_and_keep(box, tmux, has_profile=False)


def compare_three_times_and_keep(box, tmux, has_profile):
    if has_profile:
        box.profile(flags={"tok-s": 100})
        box.up()
    else:
        box.by_hand("--tok-s", 100)
    box.run("bench", "--max-tokens=80", "--answers")
    tmux.resize(160, 47)
    tmux.open()
    tmux.see("READY")
    tmux.type("2atok-s=50\rB")
    tmux.confirm("(?s)Compare on.*1 launch")
    tmux.see(r"B shows -")
    tmux.type("2achunk-tokens=8\rB")
    tmux.confirm(r"(?s)Compare on.*from 1 earlier launch.*B +chunk-tokens unset → 8 .*undoes .*tok-s 50 → 100")
    tmux.see("B is chunk-tokens unset → 8")
    tmux.type("2atok-s=300\rB")
    tmux.confirm("(?s)Compare on.*1 launch")
    tmux.see(r"(?s)set-up +tok-s 300.*B is tok-s 100 → 300")
    tmux.type("2amax-running-requests=3\r5K")
    if not has_profile:
        tmux.see("Name the profile")
        tmux.type("llm\r")
    tmux.see("Wrote")
    flags = box.json("profile", "show", "llm")["flags"]
    assert (flags["tok-s"], "max-running-requests" in flags, "chunk-tokens" in flags) == (300, False, False)
