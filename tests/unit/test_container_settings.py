"""What is made of `inspect`, written here in Docker's format, and of a profile's options."""

import copy
import shlex
from datetime import UTC, datetime, timedelta

import pytest

from servedeck.backends.agent.containers import details, keeping, rebuilding
from servedeck.backends.agent.containers.details import Container, Image
from servedeck.backends.agent.containers.entry_points import split_command
from servedeck.backends.agent.containers.pulling import Layers
from servedeck.backends.agent.containers.sites import ContainerSite, mounts_in
from servedeck.backends.agent.launchers.finding import clients
from servedeck.backends.agent.logs.sources import nanoseconds
from servedeck.backends.agent.processes import procs, wrappers
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.operations import launchers
from servedeck.backends.operations.server_specs import server_specs
from servedeck.backends.protocol.launchers import PublishedPort
from servedeck.backends.protocol.masking import mask_options
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile
from servedeck.profiles.run_options import in_long_form
from servedeck.profiles.store import read_profile

ID = "3f" * 32
VLLM = ENGINES["vllm"].traits
IMAGE = Image({"Id": "sha256:" + "a" * 64, "Config": {"Labels": {"maintainer": "x"}, "Entrypoint": ["vllm", "serve"]}})
PLAIN = {
    "Id": ID,
    "Name": "/llm",
    "Image": IMAGE.id,
    "State": {"Running": True, "Pid": 0, "StartedAt": "2026-03-01T10:00:00.5Z", "FinishedAt": "0001-01-01T00:00:00Z"},
    "Config": {
        "Hostname": ID[:12],
        "Labels": {"maintainer": "x"},
        "AttachStdout": True,
        "Entrypoint": ["vllm", "serve"],
    },
    "HostConfig": {
        "NetworkMode": "bridge",
        "IpcMode": "private",
        "Runtime": "runc",
        "ShmSize": 67108864,
        "ConsoleSize": [50, 200],
        "LogConfig": {"Type": "json-file", "Config": {}},
        "RestartPolicy": {"Name": "no", "MaximumRetryCount": 0},
        "MaskedPaths": ["/proc/kcore"],
        "ReadonlyPaths": ["/proc/bus"],
        "MemorySwappiness": None,
    },
    "NetworkSettings": {"Networks": {"bridge": {"IPAddress": "172.17.0.2", "Aliases": None, "IPAMConfig": None}}},
}


def container(**sections):
    document = copy.deepcopy(PLAIN)
    for name, value in sections.items():
        document[name] = {**document[name], **value} if isinstance(value, dict) else value
    return Container("docker", document)


@pytest.mark.parametrize(
    ("policy", "restarts", "state", "age_s", "goes_on"),
    [
        ({"Name": "always"}, 10, {}, 0, True),
        ({"Name": "unless-stopped"}, 10, {"ExitCode": 0}, 0, True),
        ({"Name": "on-failure"}, 10, {}, 0, True),
        ({"Name": "on-failure", "MaximumRetryCount": 3}, 2, {}, 0, True),
        ({"Name": "on-failure", "MaximumRetryCount": 3}, 3, {}, 0, False),
        ({"Name": "on-failure"}, 2, {"ExitCode": 0}, 0, False),
        ({"Name": "always"}, 10, {"StoppedByUser": True}, 0, False),
        ({"Name": "always"}, 10, {}, 60, False),
        ({"Name": "always"}, 0, {}, 0, False),
        ({"Name": "no"}, 10, {}, 0, False),
    ],
)
def test_a_crash_loop_has_not_ended_between_two_tries(policy, restarts, state, age_s, goes_on):
    finished = datetime.now(UTC) - timedelta(seconds=age_s)
    state = {"Running": False, "ExitCode": 1, "FinishedAt": f"{finished:%Y-%m-%dT%H:%M:%S.%fZ}", **state}
    exited = container(State=state, HostConfig={"RestartPolicy": policy}, RestartCount=restarts)
    assert exited.is_between_tries == goes_on


def test_a_container_without_options_gets_none():
    assert rebuilding.rebuild(container(), IMAGE) == rebuilding.RunOptions([], [])


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"DeviceRequests": [{"Driver": "", "Count": -1, "Capabilities": [["gpu"]], "Options": {}}]}, "--gpus=all"),
        ({"DeviceRequests": [{"Count": 2, "Capabilities": [["gpu"]]}]}, "--gpus=2"),
        ({"DeviceRequests": [{"Count": 0, "DeviceIDs": ["2", "3"]}]}, "'--gpus=\"device=2,3\"'"),
        ({"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=0"]}]}, "--device=nvidia.com/gpu=0"),
        ({"IpcMode": "host", "Runtime": "nvidia"}, "--ipc=host --runtime=nvidia"),
        ({"ShmSize": 32 << 30}, "--shm-size=32768m"),
        ({"Ulimits": [{"Name": "memlock", "Soft": -1, "Hard": -1}]}, "--ulimit=memlock=-1:-1"),
        ({"RestartPolicy": {"Name": "on-failure", "MaximumRetryCount": 3}}, "--restart=on-failure:3"),
        ({"PortBindings": {"8000/tcp": [{"HostIp": "", "HostPort": "8001"}]}}, "--publish=8001:8000"),
        ({"PortBindings": {"8000/tcp": [{"HostIp": "::1", "HostPort": "81"}]}}, "--publish=[::1]:81:8000"),
        ({"PortBindings": {"8000/tcp": [{"HostIp": "127.0.0.1", "HostPort": ""}]}}, "--publish=127.0.0.1::8000"),
        ({"Privileged": True, "CapAdd": ["IPC_LOCK"], "NanoCpus": 15e8}, "--privileged --cap-add=IPC_LOCK --cpus=1.5"),
        (
            {"Devices": [{"PathOnHost": "/dev/kfd", "PathInContainer": "/dev/kfd", "CgroupPermissions": "rwm"}]},
            "--device=/dev/kfd:/dev/kfd:rwm",
        ),
    ],
)
def test_each_setting_becomes_its_option(settings, options):
    assert rebuilding.rebuild(container(HostConfig=settings), IMAGE) == rebuilding.RunOptions(shlex.split(options), [])


def test_a_volume_without_a_name_carries_over():
    mounts = [
        {"Type": "volume", "Name": "9" * 64, "Source": "/var/lib/docker/x", "Destination": "/cache", "Mode": "z"},
        {"Type": "bind", "Source": "/srv/m", "Destination": "/models", "RW": False, "Propagation": "rprivate"},
    ]
    options = rebuilding.rebuild(container(Mounts=mounts), IMAGE).options
    assert options == ["--volume=/srv/m:/models:ro", f"--volume={'9' * 64}:/cache"]


@pytest.mark.parametrize(
    ("sections", "named"),
    [
        ({"HostConfig": {"BlkioDeviceReadBps": [{"Path": "/dev/sda", "Rate": 1}]}}, "HostConfig.BlkioDeviceReadBps"),
        ({"HostConfig": {"OfALaterRelease": "on"}}, "HostConfig.OfALaterRelease"),
        ({"Config": {"NetworkDisabled": True}}, "Config.NetworkDisabled"),
        ({"NetworkSettings": {"Networks": {"a": {}, "b": {}}}}, "NetworkSettings.Networks (a, b)"),
        ({"HostConfig": {"Mounts": [{"Type": "tmpfs", "Target": "/t"}]}}, "HostConfig.Mounts (/t)"),
    ],
)
def test_a_setting_that_is_not_understood_is_named(sections, named):
    assert rebuilding.rebuild(container(**sections), IMAGE).not_understood == [named]


@pytest.mark.parametrize(
    "cgroup",
    [
        f"0::/system.slice/docker-{ID}.scope",
        f"4:memory:/docker/{ID}\n0::/",
        f"0::/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-{ID}.scope/container",
    ],
)
def test_a_control_group_names_its_container_unless_we_are_in_it_too(monkeypatch, cgroup):
    monkeypatch.setattr(details.procs, "read", lambda path: "0::/" if "self" in path else cgroup)
    assert details.container_id_of(1234) == ID
    monkeypatch.setattr(details.procs, "read", lambda path: cgroup)
    assert details.container_id_of(1234) is None


@pytest.mark.parametrize(
    ("entry_point", "command", "entry_words", "expected"),
    [
        ("vllm serve", "vllm serve /m", 2, "vllm serve /m"),
        ("python3 -m vllm.entrypoints.openai.api_server", "vllm serve /m", 2, "ENTRY --model /m"),
        ("/opt/nvidia/nvidia_entrypoint.sh", "vllm serve /m", 2, "ENTRY vllm serve /m"),
        ("/opt/nvidia/nvidia_entrypoint.sh", "vllm serve /m", 0, "ENTRY vllm serve /m"),
        ("/start.sh", "vllm serve --model /m", 2, "ENTRY --model /m"),
        ("vllm serve", "/env/bin/vllm serve /m", 0, "/env/bin/vllm serve /m"),
        ("bash -c", "vllm serve /m", 0, "vllm serve /m"),
        ("bash -c", "'exec vllm serve \"$@\"' bash /m", 0, "ENTRY 'exec vllm serve \"$@\"' bash /m"),
        ("", "vllm serve /m", 2, "vllm serve /m"),
    ],
)
def test_the_engine_is_started_once_whatever_the_entry_point(entry_point, command, entry_words, expected):
    division = split_command(shlex.split(command), shlex.split(entry_point), entry_words, VLLM)
    assert division.argv == shlex.split(expected.replace("ENTRY", entry_point))


@pytest.mark.parametrize(
    ("first", "command", "words", "skipped"),
    [
        ("vllm serve /m --port 1", "vllm serve", "/m --port 1", ""),
        ("tini -- uv run vllm serve /m --port 1", "tini -- uv run vllm serve", "/m --port 1", ""),
        ("/start.sh --port 1", "/start.sh", "--port 1", ""),
        ("/start.sh", "/usr/bin/python3 /bin/vllm serve", "/m --port 1", "start.sh"),
        (
            "bash -c 'pip install vllm-x; vllm serve \"$M\" --port $P 2>&1 | tee /log'",
            "bash -c 'pip install vllm-x; vllm serve \"$@\" 2>&1 | tee /log' sh",
            "/m --port 1",
            "",
        ),
    ],
)
def test_a_containers_command_is_made_to_take_other_flags(first, command, words, skipped):
    running = ["/usr/bin/python3", "/bin/vllm", "serve", "/m", "--port", "1"]
    expected = wrappers.SplitCommand(shlex.split(command), shlex.split(words), skipped)
    assert wrappers.command_for(shlex.split(first), running, VLLM) == expected


def test_a_path_leads_through_the_innermost_mount(tmp_path):
    (tmp_path / "inner").mkdir()
    options = [f"--volume={tmp_path}:/data:ro", f"--mount=type=bind,src={tmp_path}/inner,dst=/data/m", "--volume=v:/v"]
    site = ContainerSite(None, {}, "/", mounts_in(options))
    assert site.node_path("/data/m/x") == f"{tmp_path}/inner/x"
    assert site.node_path("/data/mm") == f"{tmp_path}/mm"
    assert site.node_path("/database") is site.node_path("/v/x") is None


def test_layers_are_counted_as_docker_names_them():
    layers = Layers()
    lines = ["v1: Pulling from x/y", "0123456789ab: Already exists", "123456789abc: Pulling fs layer"]
    for line in [*lines, "23456789abcd: Waiting", "123456789abc: Download complete", "123456789abc: Pull complete"]:
        layers.read(line)
    assert (layers.progress.done, layers.progress.total) == (2, 3)


@pytest.mark.parametrize(
    ("typed", "published"),
    [
        ("-p8001:8000", [PublishedPort(8000, 8001)]),
        ("-p 127.0.0.1:8001:8000/tcp", [PublishedPort(8000, 8001, "127.0.0.1")]),
        ("--publish [::1]:8001:8000", [PublishedPort(8000, 8001, "::1")]),
        ("-itp 81-82:8000-8001", [PublishedPort(8000, 81), PublishedPort(8001, 82)]),
        ("-p 8000 -p 53:53/udp", [PublishedPort(8000, 0)]),
    ],
)
def test_a_published_port_is_read_in_each_of_its_forms(typed, published):
    assert launchers.network_of(in_long_form(shlex.split(typed))).published == published


def spec_of(**keys):
    return server_specs(Profile.model_validate({"engine": "vllm", **keys}), None, {})[0]


def test_gpus_replace_those_of_a_profiles_own_docker_run_and_its_variables_get_in():
    command = shlex.split("sudo docker run --gpus all -p 8001:8000 image")
    spec = spec_of(command=command, gpus=[5, 4], env={"A": "1", "HF_TOKEN": {"env": "T"}, "DOCKER_HOST": "x"})
    assert spec.command == shlex.split(
        "sudo --preserve-env=HF_TOKEN docker run --publish=8001:8000 '--gpus=\"device=4,5\"' --env=A=1 --env=HF_TOKEN "
        "--env=CUDA_DEVICE_ORDER=PCI_BUS_ID --env=CUDA_VISIBLE_DEVICES=1,0 image"
    )
    assert (spec.port, spec.inner_port) == (8001, 8000)


def test_a_privileged_container_keeps_the_nodes_numbers():
    spec = spec_of(gpus=[5], launcher={"kind": "podman", "image": "i", "options": "--privileged"})
    assert spec.variables()["CUDA_VISIBLE_DEVICES"] == "5"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('kind = "docker"', "needs either image"),
        ('kind = "docker"\nimage = "i"\nunit = "u"', "unit is not a key of the kind docker"),
        ('kind = "docker"\nimage = "i"\noptions = "-e A=1"', "--env does not belong in options; write it as [env]"),
        ('kind = "docker"\nimage = "i"\noptions = ["--rm", "other"]', "other belongs to no option"),
        ('kind = "docker"\nimge = "i"', "did you mean image?"),
        ('kind = "compose"\nservice = "s"', "needs files and service"),
        ('kind = "systemd"\nunit = "../x"', "is not a name"),
        ('kind = "systemd"\nunit = "u"\ngpus = [0]', "move it above the first table"),
        ('kind = "slurm"', "must be 'docker', 'podman', 'compose' or 'systemd'"),
    ],
)
def test_a_mistake_in_the_launcher_is_named_with_its_file(tmp_path, table, message):
    path = tmp_path / "llm.toml"
    path.write_text(f'engine = "vllm"\n[launcher]\n{table}\n')
    with pytest.raises(InputError) as raised:
        read_profile(path)
    assert message in raised.value.problem and str(path) in raised.value.problem


@pytest.mark.parametrize(
    ("path", "is_somebodys"),
    [
        ("/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.580.1", False),
        ("/usr/bin/nvidia-smi", False),
        ("/root/.cache/vllm/torch_compile_cache/a", False),
        ("/opt/x/__pycache__/a.pyc", False),
        ("/data/nvidia-finetune/adapter.safetensors", True),
        ("/root/.cache/huggingface/hub/models--nvidia--x/w.safetensors", True),
        ("/root/.cache/llama.cpp/m.gguf", True),
        ("/usr/lib/python3/dist-packages/nvidia_x/patch.py", True),
    ],
)
def test_only_what_every_start_writes_again_may_go_with_a_container(monkeypatch, path, is_somebodys):
    monkeypatch.setattr(keeping.Runtime, "run", lambda *words: f"C {path.rpartition('/')[0]}\nA {path}\n")
    assert keeping.is_worth_keeping(container()) == is_somebodys


def client(line, age_s=0.0):
    started = nanoseconds("2026-03-01T10:00:00Z") / 1e9 - age_s
    ticks = (started - procs.started_at(0)) * procs.TICKS
    return clients.UnitClient(None, procs.Process(1, ticks, "docker", "S", 0, 0, 0, 0), shlex.split(line))


@pytest.mark.parametrize(
    ("line", "age_s", "has_made"),
    [
        ("docker run --name llm image other", 0, True),
        ("docker start -a llm", 0, True),
        ("docker run -p 8001:8000 -e A=1 image --tp 1", 0, True),
        ("docker run -p 8001:8000 -e A=1 image --tp 1", 600, None),
        ("docker run -p 8002:8000 -e A=1 image --tp 1", 0, False),
        ("docker run -p 8001:8000 -e A=2 image --tp 1", 0, False),
        ("docker run -p 8001:8000 -e A=1 image --tp 1", -60, False),
        ("docker run --name webui --network llm image", 0, False),
        ("docker logs -f llm", 0, False),
    ],
)
def test_a_units_client_owns_only_the_container_that_it_made(line, age_s, has_made):
    made = container(
        Created="2026-03-01T10:00:00Z",
        Config={"Cmd": ["--tp", "1"], "Env": ["A=1"]},
        HostConfig={"PortBindings": {"8000/tcp": [{"HostPort": "8001"}]}},
    )
    assert clients.has_made(client(line, age_s), made) is has_made


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("--creds bob:hunter2", "--creds <secret>"),
        ("--creds=bob:hunter2", "--creds=<secret>"),
        ("image --api-key team:abcdefgh", "image --api-key <secret>"),
        ("--user llm:llm -u llm:llm -ullm:llm -p 80:80", "--user llm:llm -u llm:llm -ullm:llm -p 80:80"),
    ],
)
def test_a_pair_with_a_colon_is_shown_only_where_it_is_no_login(written, shown):
    assert mask_options(written.split()) == shown.split()


def test_a_secret_in_the_value_of_an_option_is_masked():
    options = ["--log-opt=splunk-token=abcdef", "--log-opt", "db.pw=abcdef", "--user=llm:llm"]
    assert mask_options(options) == ["--log-opt=splunk-token=<secret>", "--log-opt", "db.pw=<secret>", options[3]]
