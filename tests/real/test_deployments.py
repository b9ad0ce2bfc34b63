"""Several nodes as one deployment, and two operators. The servers are scripted."""

import json
import os
import re
import time
from pathlib import Path

import pytest

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import activity, locks
from servedeck.backends.nodes.unfinished import unfinished
from servedeck.backends.operations import execution
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.planning import plan_launch
from servedeck.profiles.errors import RefusedError
from tests.support.box import free_port, is_alive, kill_all
from tests.support.waiting import until, wait_for


@pytest.fixture
def pair(box):
    box.two_node_profile({"exit-gate": str(box.write("may-exit", ""))})


@pytest.mark.outside_ci
def test_ranks_are_filled_in_and_one_stop_ends_all(box, pair):
    first, second = box.up()["members"]
    assert [(m["node"], m["state"], m["flags"]["node_rank"]) for m in (first, second)] == [
        ("a", "ready", 0),
        ("b", "ready", 1),
    ]
    assert first["flags"]["nnodes"] == 2 and first["flags"]["dist_init_addr"] == second["flags"]["dist_init_addr"]
    assert box.json("bench", "b", "--requests=1")["node"] == "a"
    box.run("down", "b", "--yes")
    box.wait_until_empty()


def test_every_node_is_checked_before_any_is_stopped(box, pair):
    pids = [member["pid"] for member in box.up()["members"]]
    box.write("a/only-here/file", "")
    problems = box.up("model-path=~/only-here", options=["--drain=1"], status=1)["problems"]
    assert [p["message"][:8] for p in problems if p["severity"] == "error"] == ["b rank 1"]
    assert all(map(is_alive, pids))


async def test_a_restart_that_was_cut_short_is_named_and_can_go_on(box, pair, open_fleet):
    old = box.up()["pid"]
    (box.root / "may-exit").unlink()
    restart = box.start("up", "llm", "--yes")
    next(line for line in restart.stderr if "TERM to" in line)
    kill_all(procs.descendants([restart.pid], procs.table()))
    box.write("may-exit", "")
    wait_for(lambda: not is_alive(old))
    fleet = open_fleet()
    await fleet.connect_all(["a", "b"])
    assert "left half done: a, b not started" in (await until(lambda: unfinished(fleet)))["llm"]
    assert [member["state"] for member in box.up()["members"]] == ["ready", "ready"]
    await until(lambda: not unfinished(fleet))


async def test_a_read_only_console_sees_the_activity_and_can_change_nothing(box, open_fleet):
    box.profile()
    fleet = open_fleet(readonly=True)
    node = await fleet.connect("local")
    pid = box.json("up", "llm", "--yes", env={"SERVEDECK_USER": "colleague"})["pid"]
    await node.until(lambda state: [(e.user, e.text) for e in state.activity] == [("colleague", "started llm")])
    await node.until(lambda state: state.servers[0].state == "ready")
    plan = await plan_launch(fleet, Draft.of_file(fleet.profiles.load("llm")))
    for refuser in ("the console", "the agent"):
        with pytest.raises(RefusedError, match="read-only"):
            await execution.execute(fleet, plan, print)
        node.readonly = refuser != "the console"
    assert is_alive(pid)


async def test_another_users_activity_is_shown_and_a_damaged_entry_is_not(box, open_fleet):
    box.profile()
    box.up()
    box.up("env.PRIVATE=value")
    posted = Path(locks.prefix(box.env["SERVEDECK_SCOPE"]) + activity.POSTED)
    assert "restarted llm: env.PRIVATE" in posted.read_text() and "value" not in posted.read_text()
    entry = {"time": time.time(), "user": "other", "text": "stopped llm", "uid": os.getuid() + 1}
    with posted.open("a") as file:
        print(json.dumps(entry), "{", json.dumps({**entry, "time": "now"}), "[]", sep="\n", file=file)
    node = await open_fleet().connect("local")
    await node.until(lambda state: [entry.user for entry in state.activity] == ["ops", "ops", "other"])


def test_the_configured_commands_run_on_ready_and_on_failed(box):
    hook = ["sh", "-c", f'echo "$SERVEDECK_STATE $SERVEDECK_RUN $SERVEDECK_CAUSE" >> {box.root}/told']
    box.configure(on_ready=hook, on_failed=hook)
    box.profile()
    box.up()
    box.up("faults=crash", status=1)
    assert (box.root / "told").read_text().split("\n") == ["ready 1 ", "failed 2 oom_weights", "ready 3 ", ""]


def test_each_server_of_a_node_gets_its_own_gpus(box):
    box.env |= box.gpu_env(4)
    box.profile("one", gpus=[0, 1])
    box.profile("two", {"port": free_port()}, gpus=[3])
    one, two = box.up(name="one")["pid"], box.up(name="two")["pid"]
    box.gpu_state(f"0 proc {one} 100", f"1 proc {one} 100", f"3 proc {two} 100")
    assert {server["profile"]: server["gpus"] for server in box.servers()} == {"one": [0, 1], "two": [3]}
    assert procs.environ(two)["CUDA_VISIBLE_DEVICES"] == "3"
    assert "Choose with --port" in box.run("down", "--yes", status=2).stderr


def test_a_rollback_brings_back_every_server_that_was_replaced_under_its_own_name(box):
    other = free_port()
    box.profile("one")
    box.profile("two", {"port": other, "max-running-requests": 2})
    box.up(name="one"), box.up(name="two")
    box.up(f"port={other}", "faults=crash", name="one", options=["--replace", "--rollback"], status=1)
    assert {s["profile"]: (s["state"], s["port"], s["flags"]["max_running_requests"]) for s in box.servers()} == {
        "one": ("ready", box.port, None),
        "two": ("ready", other, 2),
    }


@pytest.mark.outside_ci
def test_a_comparison_names_both_sides_servers_and_measures_each_alone(box):
    box.profile("one")
    box.profile("two", {"port": free_port()})
    box.up(name="one"), box.up(name="two")
    told = box.run("ab", "one", "two", "--launches=1", "--requests=1", "--max-tokens=16", "--yes").stderr
    assert re.search(r"(?s)stop +one on.*stop +two on.*launch 1 of 2", told)
    ended = json.loads((box.record(2) / "stop.json").read_text())["time"]
    assert ended < json.loads((box.record(3) / "status.json").read_text())["launched"]


def test_an_engines_own_config_file_is_checked_too(box):
    config = box.root / "flags.yaml"
    box.profile(flags={"config": str(config)})
    assert "cannot be read: No such file" in box.run("check", "llm", status=1).stdout
    config.write_text("tpp-size: 2\n")
    assert "Did you mean tp-size" in box.run("check", "llm", status=1).stdout
    port = free_port()
    config.write_text(f"port: {port}\napi-key: a-long-key\n")
    assert box.json("check", "llm", "--set=port=")["starts"][0]["port"] == port


def test_following_a_log_ends_quietly_when_the_server_is_restarted(box):
    box.profile()
    box.up()
    follower = box.start("logs", "-f")
    next(line for line in follower.stdout if "fired up" in line)
    box.up()
    assert "SIGTERM received" in follower.stdout.read() and follower.wait() == 0
