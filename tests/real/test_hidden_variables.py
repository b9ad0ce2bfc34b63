"""A value that servedeck read from a process or a shell is shown only if it is known to be harmless."""

import json
import os
import shutil
import signal
import stat
import tempfile
from pathlib import Path

import pytest

from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import locks
from tests.support import rigs
from tests.support.box import SCRIPTED, free_port

PLANTED = "pl4nted9z"
SECRET_BY_NAME_OR_SHAPE = {
    "CACHE": f"redis://:{PLANTED}@h",
    "DATABASE": f"postgres://u:{PLANTED}/cd@h",
    "MIRROR": f"https://{PLANTED}@h/x",
    "FEED": f"https://h/x?a=1&token={PLANTED}",
    "WEIGHTS": f"https://h/w?X-Amz-Signature={PLANTED}",
    "PGPASSWORD": f"{PLANTED}-a",
    "HFTOKEN": f"{PLANTED}-b",
    "VLLM_API_KEYS": f"{PLANTED}-c",
    "OTEL_HEADERS": f"Authorization=Basic {PLANTED}",
    "SGLANG_REDIS_PW": f"{PLANTED}-f",
    "VLLM_LICENSE": f"{PLANTED}-g",
    "STORAGE": f"AccountName=a;AccountKey={PLANTED}==",
    "OTEL_EXPORTER_OTLP_HEADERS": f"x-team={PLANTED}",
    "CHAT": f"https://hooks.chat.example/services/T0/B0/{PLANTED}",
    "ALERTS": f"https://chat.example/api/webhooks/1/{PLANTED}",
}
INNOCENT = {"PLUGIN_SERIAL": f"{PLANTED}-d", "ODD": f"/{PLANTED}/e", "NCCL_ODD": f"user:{PLANTED}@h"}
HARMLESS = {"NCCL_DEBUG": "WARN", "CUDA_HOME": "/opt/cuda", "MY_SWITCH": "1", "MY_MODELS": "/usr"}
HARMLESS |= {"RUST_LOG": "debug", "MASTER_ADDR": "10.0.0.5", "TIKTOKEN_CACHE_DIR": "/tmp/tk"}


def outputs(box, *commands):
    results = [box.run(*command.split(), *form) for command in commands for form in ([], ["--json"])]
    return "".join(result.stdout + result.stderr for result in results)


def test_a_processes_variables_are_hidden_and_still_reach_the_relaunched_server(box):
    env = {**SECRET_BY_NAME_OR_SHAPE, **INNOCENT, **HARMLESS}
    box.by_hand(env=env)
    imported = box.json("profile", "import", "llm", "--from=local")
    assert HARMLESS.items() <= imported["env"].items()
    box.run("down", "--yes")
    pid = box.up(f"port={free_port()}")["pid"]
    assert env.items() <= procs.environ(pid).items()
    assert "env" in box.json("diff", "1", "2")["same"]
    seen = outputs(box, "profile show llm", "profile show llm --command", "check llm", "runs", "status", "diff 1 2")
    records = [
        (box.record(run) / name).read_text() for run, name in ((1, "run.json"), (2, "run.json"), (2, "process.json"))
    ]
    assert PLANTED not in "".join([seen, *records, Path(imported["path"]).read_text()])


@pytest.mark.outside_ci
def test_what_the_user_wrote_is_shown_unless_it_is_secret_by_name_or_shape(box):
    box.profile(env={**SECRET_BY_NAME_OR_SHAPE, "MY_MODE": "fast-path"})
    told = box.run("up", "llm", "--yes").stderr
    assert SECRET_BY_NAME_OR_SHAPE.items() <= procs.environ(box.servers()[0]["pid"]).items()
    box.up("env.MY_MODE=slow-path")
    seen = told + outputs(box, "profile show llm", "runs", "diff 1 2") + (box.record(1) / "run.json").read_text()
    assert PLANTED not in seen
    assert [(d["name"], d["a"], d["b"]) for d in box.json("diff", "1", "2")["differences"]] == [
        ("MY_MODE", "fast-path", "slow-path")
    ]


@pytest.mark.outside_ci
def test_hidden_variables_compare_as_same_or_different(box):
    box.profile()
    for licence in ("one-licence", "one-licence", "another-licence"):
        box.json("up", "llm", "--yes", env={"PLUGIN_SERIAL": licence})
    box.up("env.PLUGIN_SERIAL=another-licence")
    assert "env" in box.json("diff", "1", "2")["same"] and "env" in box.json("diff", "3", "4")["same"]
    (difference,) = box.json("diff", "2", "3")["differences"]
    assert (difference["name"], difference["a"], difference["b"]) == ("PLUGIN_SERIAL", "<secret>", "<secret>")


@pytest.mark.outside_ci
def test_a_key_behind_an_abbreviated_flag_is_masked_and_used(box):
    box.profile(flags={"api": PLANTED})
    box.up(options=["--detach"])
    assert box.json("wait", "--timeout=30")["state"] == "ready"
    seen = outputs(box, "profile show llm", "check llm", "status", "logs") + (box.record(1) / "run.json").read_text()
    assert PLANTED not in seen


@pytest.mark.parametrize("words", [["-H", f"Authorization: Bearer {PLANTED}"], ["-u", f"ops:{PLANTED}"]])
@pytest.mark.outside_ci
def test_a_secret_in_stop_command_is_masked_and_still_used(box, words):
    stop = box.write("stop", f'#!/bin/sh\necho "$@" > {box.root}/stopped-with\nkill $(cat {box.root}/pid)\n')
    stop.chmod(0o755)
    box.profile(stop_command=[str(stop), *words])
    box.write("pid", str(box.up()["pid"]))
    seen = outputs(box, "profile show llm", "check llm", "runs") + (box.record(1) / "run.json").read_text()
    assert PLANTED not in seen
    box.run("down", "--yes")
    assert PLANTED in (box.root / "stopped-with").read_text()


def test_a_secret_that_no_relaunch_needs_is_not_stored_and_is_still_masked_in_the_log(box):
    shell = {"AWS_SECRET_ACCESS_KEY": f"{PLANTED}-aws", "PLUGIN_SERIAL": f"{PLANTED}-licence"}
    box.write("serve", f'#!/bin/sh\necho using $AWS_SECRET_ACCESS_KEY $PLUGIN_SERIAL\nexec {" ".join(SCRIPTED)} "$@"\n')
    box.profile(command=["sh", str(box.root / "serve")])
    box.json("up", "llm", "--yes", env=shell)
    box.by_hand(env=shell, port=free_port())
    assert len(box.servers()) == 2 and PLANTED not in box.stored_text()
    box.up()
    assert PLANTED not in box.stored_text()
    assert "using <secret> <secret>" in box.run("logs", "--run=1").stdout


def test_an_import_after_a_crash_names_the_variables_that_are_gone(box):
    server = box.by_hand(env={"PLUGIN_SERIAL": PLANTED, "HF_TOKEN": "a-hub-token"})
    box.run("wait")
    server.send_signal(signal.SIGKILL)
    server.wait()
    imported = box.json("profile", "import", "llm", "--from=local")
    assert "ended with the server: PLUGIN_SERIAL" in " ".join(imported["notes"])
    assert procs.environ(box.up()["pid"])["HF_TOKEN"] == "a-hub-token"


@pytest.mark.outside_ci
def test_a_comparison_posts_a_variables_name_only(box):
    box.profile(flags={"tok-s": 20})
    box.run("ab", "llm", "--b=env.MY_MODE=private-value", "--launches=1", "--requests=1", "--max-tokens=16", "--yes")
    posted = Path(locks.prefix(box.env["SERVEDECK_SCOPE"]) + "activity").read_text()
    assert "compared env.MY_MODE" in posted and "private-value" not in posted


def test_what_an_earlier_release_recorded_in_clear_is_hidden_and_can_be_launched(box):
    shutil.copytree(rigs.FIXTURES / "stored-1" / "machine", box.record(1).parents[1])
    env = {"PGPASSWORD": PLANTED}
    for name in ("run.json", "process.json"):
        record = json.loads((box.record(2) / name).read_text())
        record["env"] |= {**env, **INNOCENT}
        if "profile" in record:
            record["profile"]["env"] |= env
        (box.record(2) / name).write_text(json.dumps(record))
    seen = outputs(box, "diff 1 2", "runs") + box.run("profile", "import", "old", "--from=local", "--json").stdout
    assert "PLUGIN_SERIAL" in seen and PLANTED not in seen
    box.profile("old", env={"PGPASSWORD": {"keep": True}})
    assert procs.environ(box.up(name="old")["pid"])["PGPASSWORD"] == PLANTED


def test_a_second_unix_user_of_a_shared_folder_gets_no_log_that_holds_a_secret(box, shared_folder):
    rigs.require(os.geteuid() == 0, "root, to act as a second user,")
    nobody = [rigs.program("setpriv"), "--reuid=65534", f"--regid={os.getgid()}", "--clear-groups"]
    other = {
        "command": nobody,
        "python": rigs.require(shutil.which("python3", path=os.defpath), "the system's python3"),
        "state_dir": str(shared_folder),
    }
    box.configure(nodes={"local": {"state_dir": str(shared_folder)}, "other": other})
    box.profile()
    box.up()
    box.up(f'api-key={{ file = "{box.write("key", PLANTED)}" }}', f'env.HF_TOKEN={{ file = "{box.root}/key" }}')
    assert "fired up" in box.run("logs", "other", "--run=1").stdout
    assert "withheld" in box.run("logs", "other", "--run=2", status=4).stderr
    assert PLANTED not in outputs(box, "status other", "runs other", "diff other/1 other/2")
    (log,) = shared_folder.glob("machines/*/runs/2/log")
    assert PLANTED in log.read_text() and stat.S_IMODE(log.stat().st_mode) == 0o600


@pytest.fixture
def shared_folder():
    """Outside pytest's own folder, which only its owner may enter."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o2770)
        yield Path(name)


def test_a_kept_secret_is_the_one_that_worked_and_a_plan_says_when_it_changes(box):
    box.by_hand("--api-key", "the-key-that-works")
    box.run("profile", "import", "llm", "--from=local")
    edits = ["--set=api-key=a-mistyped-key", "--set=faults=crash"]
    told = box.run("up", "llm", *edits, "--replace", "--no-rollback", "--yes", status=1).stderr
    assert "api-key <secret> → <another secret>" in told
    assert "the-key-that-works" in procs.argv(box.up()["pid"])
    assert "another secret" not in box.run("check", "llm").stdout
    box.up("api-key=a-rotated-key")
    assert "api-key <secret> → <another secret>" in box.run("runs", env={"COLUMNS": "140"}).stdout.splitlines()[1]


def test_an_inherited_secret_is_forgotten_once_the_rollback_is_ready(box):
    box.profile()
    box.run("up", "llm", "--yes", env={"AWS_SECRET_ACCESS_KEY": PLANTED})
    back = box.up("faults=crash", status=1)["rolled_back"]
    assert procs.environ(back["pid"])["AWS_SECRET_ACCESS_KEY"] == PLANTED
    assert PLANTED not in box.stored_text()


def test_showing_a_profile_says_which_secrets_its_file_holds(box):
    box.profile(env={"PGPASSWORD": PLANTED, "HF_TOKEN": {"env": "HF_TOKEN"}})
    assert "do not share it as it is: env.PGPASSWORD." in box.run("profile", "show", "llm").stderr
