"""Servers in real containers, under rootless Podman and Docker's own client."""

import json
import os
import re
import shlex
import signal

import pytest

from servedeck.backends.agent.processes import discovery, procs
from tests.support import owners
from tests.support.box import free_port, is_alive
from tests.support.containers import SCRIPTED_MODEL, TORCH_PYTHON
from tests.support.rigs import FIXTURES
from tests.support.waiting import wait_for


def container_profile(box, image, flags=None, options=(), kind="podman", **keys):
    launcher = {"kind": kind, "image": image.name, "name": "llm", "options": [*image.options, *options]}
    command = ["python3", "-m", "sglang.launch_server"]
    return box.profile(
        flags={"model-path": SCRIPTED_MODEL, **(flags or {})}, command=command, launcher=launcher, **keys
    )


def names(containers):
    return sorted(containers.podman("ps", "--all", "--format={{.Names}}").split())


def imported(box, *options):
    return box.json("profile", "import", "llm", "--from=local", *options)


@pytest.mark.outside_ci
def test_a_real_llama_server_is_found_changed_failed_rolled_back_and_compared_from_the_keys(box, containers, tmux):
    first = containers.by_hand(containers.llama, "--ctx-size", 1024, "--threads", 1, options=["--env=NOTE=1"])
    tmux.open()
    tmux.see(r"(?s)READY.*Docker container llm")
    tmux.press("3")
    tmux.see("model loaded")

    tmux.press("2")
    tmux.see("ctx-size +1024")
    tmux.press("w")
    tmux.see("enter accept")
    tmux.press("C-u")
    tmux.type("llm\r")
    tmux.see("Wrote ")
    tmux.type("actx-size=512\r")
    tmux.see(r"ctx-size +512 .*STAGED")
    tmux.type("aenv.OMP_NUM_THREADS=3\r")
    tmux.see(r"OMP_NUM_THREADS +3 .*STAGED")
    tmux.press("R")
    tmux.confirm(r"(?s)docker stop llm.*ctx-size 1024 → 512.*OMP_NUM_THREADS unset → 3")
    second = wait_for(lambda: [one for one in box.servers() if (one["run"], one["state"]) == (2, "ready")])[0]
    assert procs.environ(second["pid"])["OMP_NUM_THREADS"] == "3" and second["kv_tokens"] == 512
    wait_for(lambda: names(containers) == ["llm"])
    assert second["launcher"]["id"] != first

    tmux.press("2")
    tmux.type("aspec-type=draft-mtp\r")
    tmux.see(r"spec-type +draft-mtp .*STAGED")
    tmux.press("R")
    tmux.confirm(r"(?s)spec-type unset → draft-mtp.*rolls back to llm")
    back = wait_for(lambda: [one for one in box.servers() if (one["run"], one["state"]) == (4, "ready")])[0]
    assert back["launcher"]["id"] == second["launcher"]["id"]
    wait_for(lambda: names(containers) == ["llm"])

    first_words = [line.split()[:2] for line in box.run("logs", "--run=1").stdout.splitlines() if "srv" in line]
    assert {level for _, level in first_words} <= {"I", "W"}  # and no stamp of the container engine's between them

    tmux.press("4")
    tmux.see(r"(?s)3 +bad flag.*2 +stopped .*ctx-size 1024 → 512, env.OMP")
    tmux.press("Home", "Down", "Down", "d")
    tmux.see(r"(?s)(?=.*ctx.size +1024 +512)(?=.*OMP_NUM_THREADS)")


def test_two_containers_are_told_apart_by_their_published_ports(box, containers):
    containers.with_published_ports()
    other_port = free_port()
    gpus = ['--gpus="device=0,1"', "--ipc=host"]
    containers.by_hand(containers.scripted, port=8000, name="a", options=[f"--publish={box.port}:8000", *gpus])
    other = containers.by_hand(containers.scripted, port=8000, name="b", options=[f"--publish={other_port}:8000"])
    servers = {server["launcher"]["name"]: server for server in box.servers()}
    assert {name: server["port"] for name, server in servers.items()} == {"a": box.port, "b": other_port}
    assert box.json("connect", f"--port={other_port}")["base_url"].endswith(f":{other_port}/v1")

    profile = imported(box, f"--port={box.port}")
    assert {f"--publish={box.port}:8000", *gpus} <= set(profile["launcher"]["options"])
    assert "does not publish port 9000, only 8000" in box.run("check", "llm", "--set=port=9000", status=1).stdout
    path = box.root / "config/servedeck/profiles/llm.toml"
    path.write_text("gpus = [3, 2]\n" + path.read_text().replace("[flags]\n", '[flags]\nhost = "0.0.0.0"\n'))
    restarted = box.up()
    (request,) = containers.inspect("a")["HostConfig"]["DeviceRequests"]
    assert request["DeviceIDs"] == ["2", "3"]
    assert procs.environ(restarted["pid"])["CUDA_VISIBLE_DEVICES"] == "1,0"
    assert restarted["port"] == box.port and is_alive(servers["b"]["pid"]) and containers.inspect("b")["Id"] == other


@pytest.mark.outside_ci
def test_containers_that_publish_nothing_do_not_take_each_others_place(box, containers):
    for name in ("a", "b"):
        containers.by_hand(containers.scripted, name=name, client="podman", options=["--network=none"])
    before = {server["launcher"]["name"]: server["pid"] for server in box.servers()}
    assert "Several servers are there" in box.run("down", f"--port={box.port}", "--yes", status=2).stderr
    container_profile(box, containers.scripted)
    assert box.up()["state"] == "ready"
    assert all(map(is_alive, before.values())) and before.keys() == {"a", "b"}


@pytest.mark.outside_ci
def test_a_container_that_somebody_filled_is_kept_and_a_strangers_name_is_refused(box, containers):
    image = containers.scripted
    containers.podman("create", "--name=llm", *image.options, image.name, "sleep", "9")
    container_profile(box, image)
    assert "is no server that servedeck knows" in box.run("up", "llm", "--yes", "--force", status=4).stderr
    containers.podman("rm", "llm")

    first = containers.by_hand(image, client="podman")
    containers.podman("exec", "llm", "sh", "-c", "echo patched > /opt/site/fix.py")
    assert "/opt/site/fix.py" in box.run("check", "llm").stdout
    failed = box.up("faults=crash", status=1)
    assert failed["rolled_back"]["launcher"]["id"] == first
    assert box.up()["launcher"]["id"] != first
    box.up("max-running-requests=2")
    wait_for(lambda: names(containers) == ["llm", "llm-servedeck-run3"], explain=lambda: names(containers))


@pytest.mark.outside_ci
def test_a_pull_is_a_phase_and_the_old_server_serves_until_it_is_done(box, containers):
    old = containers.inspect(containers.by_hand(containers.scripted))["State"]["Pid"]
    registry = containers.registry()
    image = registry.publish(containers.scripted)
    path = container_profile(box, image, kind="docker")
    good = path.read_text()
    path.write_text(good.replace(image.name, image.name + "-absent"))
    assert "could not be pulled" in box.up(status=1)["error"]["summary"]
    assert is_alive(old)

    path.write_text(good)
    registry.hold(image)
    up = box.start("up", "llm", "--yes")
    assert registry.is_holding.wait(60)
    wait_for(lambda: "image layers" in box.run("status").stdout)
    assert {(server["state"], server["phase"]) for server in box.servers()} == {
        ("ready", "serving"),
        ("starting", "pull"),
    }
    registry.release()
    output = "".join(up.communicate())
    assert up.returncode == 0 and "pulling the image: " in output and not is_alive(old), output
    (server,) = box.servers()
    changed = {one["name"]: one["b"] for one in box.json("diff", "local/1", "local/3")["differences"]}
    assert changed["image"] == server["launcher"]["image"] and changed["image"].startswith("sha256:")


def test_a_crash_loop_is_one_failed_run_with_its_first_failure(box, containers):
    container_profile(box, containers.scripted, options=["--restart=always"])
    box.up("faults=crash", options=["--no-rollback"], status=1)
    wait_for(lambda: box.servers()[0]["launcher"]["restarts"] >= 3)
    (server,) = box.servers()
    assert (server["run"], server["state"], server["cause"]) == (1, "failed", "oom_weights")
    assert server["note"].startswith("crash loop: Podman has started it again")
    assert box.run("logs").stdout.count("server_args=") == 1

    ready = box.up()
    assert ready["run"] == 2
    os.kill(ready["pid"], signal.SIGKILL)
    again = wait_for(lambda: [one for one in box.servers() if one["state"] == "ready" and one["run"] != 2])[0]
    assert (again["run"], again["profile"], again["launcher"]["restarts"]) == (3, "llm", 1)
    wait_for((box.record(3) / "recording.json").exists)
    box.run("down", "--yes")
    assert not containers.inspect("llm")["State"]["Running"]


def test_a_progress_bar_shows_while_its_line_is_unfinished(box, containers):
    recording = (FIXTURES / "recordings/sglang-0.5.15-h200/launch-and-traffic.log").read_bytes()
    frames = [found.end() for found in re.finditer(rb"Capturing batches[^\r\n]*it/s\]", recording)]
    (containers.folder / "log").write_bytes(recording[: frames[len(frames) // 2]])
    options = [f"--volume={containers.folder}:/data"]
    container_profile(box, containers.scripted, {"replay": "/data/log"}, options, kind="docker")
    box.run("up", "llm", "--yes", "--detach")
    capture = wait_for(lambda: (shown := box.servers()[0]["graph_capture"]) and shown["total"] == 36 and shown)
    assert 0 <= capture["done"] < 36 and box.servers()[0]["phase"] == "graph_capture"


def test_without_access_to_its_engine_a_container_is_left_alone_until_there_is(box, containers):
    containers.by_hand(containers.scripted)
    path = box.env["PATH"]
    for name in ("docker", "podman"):
        box.write(f"denying/{name}", "#!/bin/sh\necho permission denied >&2; exit 1").chmod(0o755)
    box.env["PATH"] = f"{box.root}/denying:{path}"
    assert "permission denied" in box.run("down", "--yes", status=4).stderr
    box.env["PATH"] = path
    (server,) = box.servers()
    assert (server["run"], server["state"], server["launcher"]["name"]) == (1, "ready", "llm")


@pytest.mark.outside_ci
def test_the_log_outlasts_a_container_that_was_started_with_rm(box, containers):
    first = containers.by_hand(containers.scripted, client="podman", options=["--rm"])
    box.run("wait")
    imported(box)
    assert "with --rm, so that removes it" in box.run("check", "llm").stdout
    back = box.up("faults=crash", status=1)["rolled_back"]
    assert back["state"] == "ready" and back["launcher"]["id"] != first
    assert box.run("logs", "--run=1").stdout.count("fired up") == 1


@pytest.mark.outside_ci
def test_the_set_up_of_a_shell_command_is_kept(box, containers):
    image = containers.scripted
    server = shlex.join([*image.command, "--port", str(box.port)])
    script = f"echo prepared > /tmp/mark && {server} --max-running-requests $SLOTS 2>&1"
    words = ["--name=llm", "--env=SLOTS=7", f"--env={owners.scope(box)}", *image.options, image.name]
    containers.docker("run", "--detach", *words, "sh", "-c", script)
    owners.listening(box)
    profile = imported(box)
    assert profile["command"][2] == 'echo prepared > /tmp/mark && python3 -m sglang.launch_server "$@" 2>&1'
    assert profile["flags"]["max-running-requests"] == 7
    assert box.up("max-running-requests=8")["flags"]["max_running_requests"] == 8
    assert containers.podman("exec", "llm", "cat", "/tmp/mark") == "prepared\n"


def test_a_development_container_is_never_stopped(box, containers):
    owners.development_container(box, containers, "sh", "-c", "while sleep 1 & wait $!; do :; done")
    started = containers.inspect("dev")["State"]["StartedAt"]
    # Once its shell has gone, the server hangs below the container's own first process.
    command = shlex.join([*containers.scripted.command, "--port", str(box.port), "--tp-size", "1"])
    containers.podman("exec", "dev", "sh", "-c", f"cd /opt; setsid nohup {command} > /tmp/log 2>&1 &")
    pid = owners.listening(box)
    profile = imported(box)
    assert (profile["launcher"], profile["cwd"]) == ({"kind": "podman", "container": "dev"}, "/opt")
    assert box.up(options=["--replace"])["state"] == "ready" and not is_alive(pid)
    box.run("down", "--yes")
    state = containers.inspect("dev")["State"]
    assert (state["Running"], state["StartedAt"]) == (True, started)


def test_a_wrapper_that_becomes_the_engine_late_is_found_before_the_server_is_ready(box, containers):
    slow_set_up = ["sh", "-c", f'[ -z "$SERVEDECK_RUN" ] || sleep {discovery.YOUNG_S + 2}; exec "$@"', "sh"]
    owners.development_container(box, containers)
    command = [*slow_set_up, "python3", "-m", "sglang.launch_server"]
    box.profile(flags={"model-path": SCRIPTED_MODEL}, command=command, launcher={"kind": "podman", "container": "dev"})
    server = box.up()
    assert (server["state"], server["note"], server["pid"]) == ("ready", None, owners.listening(box))


def test_variables_reach_a_container_that_the_profiles_own_command_runs(box, containers):
    image = containers.scripted
    command = ["podman", "run", "--rm", "--name", "llm", "-e", "SERVEDECK_SCOPE", *image.options, image.name]
    env = {"NCCL_DEBUG": "INFO", "HF_TOKEN": {"file": str(box.write("token", "a-hidden-token"))}}
    box.profile(command=[*command, *image.command], stop_command=["podman", "stop", "llm"], env=env)
    pid = box.up()["pid"]
    assert (procs.environ(pid)["NCCL_DEBUG"], procs.environ(pid)["HF_TOKEN"]) == ("INFO", "a-hidden-token")
    assert not any("a-hidden-token" in " ".join(procs.argv(other)) for other in box.processes())
    assert box.up("env.NCCL_DEBUG=WARN")["state"] == "ready" and not is_alive(pid)


@pytest.mark.outside_ci
def test_a_comparison_reaches_the_server_and_keeps_the_way_back(box, containers):
    containers.by_hand(containers.scripted, "--tok-s", 200, client="podman")
    box.run("wait")
    imported(box)
    words = ["--try=env.NOTE=1", "--requests=2", "--max-tokens=16", "--no-answers", "--launches=0", "--yes"]
    box.run("ab", "llm", *words)
    assert [row["edits"] for row in box.json("experiments")["rows"]].count(["env.NOTE=1"]) == 1
    assert json.loads((box.record(2) / "process.json").read_text())["env"]["NOTE"] == "1"
    assert names(containers) == ["llm", "llm-servedeck-run1"]


@pytest.mark.outside_ci
def test_the_probe_runs_with_the_torch_of_the_servers_image(box, containers):
    image = containers.scripted
    launcher = {"kind": "podman", "image": image.name, "options": [*image.options, *containers.torch_options]}
    command = [TORCH_PYTHON, "-m", "sglang.launch_server"]
    box.profile(flags={"model-path": SCRIPTED_MODEL}, command=command, launcher=launcher)
    assert not os.path.exists(TORCH_PYTHON) and box.up()["state"] == "ready"
    result = box.json("probe", "--backend=gloo", "--sizes=1MiB", "--yes")
    assert (result["error"], result["python"], len(result["sizes"])) == (None, TORCH_PYTHON, 1)
    wait_for(lambda: names(containers) == ["servedeck-llm"], explain=lambda: names(containers))


class TestCompose:
    @pytest.fixture
    def file(self, box, containers):
        path = owners.write_compose_file(box, containers)
        containers.docker("compose", "--file", path, "up", "--detach")
        owners.listening(box)
        return path

    def test_changes_go_into_an_override_that_the_plan_shows_and_compose_accepts(self, box, containers, file):
        text = file.read_text()
        profile = imported(box)
        assert profile["launcher"] == {"kind": "compose", "files": [str(file)], "service": "llm", "project": "stack"}
        assert not profile.get("env")
        path = box.root / "config/servedeck/profiles/llm.toml"
        path.write_text("gpus = [1]\n" + path.read_text())
        (written,) = box.json("check", "llm", "--set=env.PRICE=$5")["writes"]
        override = box.write("shown.yaml", written["text"])
        merged = json.loads(containers.docker("compose", "-f", file, "-f", override, "config", "--format=json"))
        service = merged["services"]["llm"]
        assert service["environment"]["PRICE"] == "$$5" and service["environment"][owners.VARIABLE] == "WARN"
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["1"]
        assert file.read_text() == text and not os.path.exists(written["path"])

    @pytest.mark.outside_ci
    def test_a_file_that_has_changed_or_is_broken_is_named_before_anything_stops(self, box, containers, file):
        imported(box)
        assert "differ from when" not in box.run("check", "llm").stdout
        owners.write_compose_file(box, containers, shm_size="1g")
        assert "differ from when" in box.run("check", "llm").stdout
        file.write_text("services: [")
        assert "Compose cannot read the service llm" in box.run("up", "llm", "--yes", "--force", status=4).stderr
        assert box.servers()[0]["state"] == "ready"
        assert box.json("down", "--yes")["state"] == "stopped"
