"""The scripted server as each kind of owner runs it, set up as an operator would before meeting servedeck."""

import shlex
import sys

import yaml

from servedeck.backends.agent.processes import procs
from tests.support.waiting import wait_for

KEY = "a-key-that-stays-on-the-node"
VARIABLE = "NCCL_DEBUG"


def listening(box):
    return wait_for(lambda: procs.port_holder(box.port))


def scope(box):
    return f"SERVEDECK_SCOPE={box.env['SERVEDECK_SCOPE']}"


def process(box, fixture):
    box.by_hand("--api-key", KEY, env={VARIABLE: "WARN"})


def docker(box, fixture, client="docker"):
    containers = fixture("containers")
    containers.by_hand(containers.scripted, "--api-key", KEY, client=client, options=[f"--env={VARIABLE}=WARN"])


def podman(box, fixture):
    docker(box, fixture, "podman")


def published(box, fixture):
    containers = fixture("containers").with_published_ports()
    options = [f"--env={VARIABLE}=WARN", f"--publish=127.0.0.1:{box.port}:8000"]
    containers.by_hand(containers.scripted, "--api-key", KEY, "--host", "0.0.0.0", port=8000, options=options)


def write_compose_file(box, containers, *flags, **keys):
    image = containers.scripted
    service = {
        "image": image.name,
        "network_mode": "host",
        "volumes": [option.partition("=")[2] for option in image.options if option.startswith("--volume=")],
        "environment": [scope(box), f"{VARIABLE}=WARN"],
        "command": shlex.join([*image.command, "--port", str(box.port), *flags]),
        **keys,
    }
    return box.write("stack/compose.yaml", yaml.safe_dump({"services": {"llm": service}}))


def compose(box, fixture):
    containers = fixture("containers")
    containers.docker("compose", "--file", write_compose_file(box, containers, "--api-key", KEY), "up", "--detach")
    listening(box)


def development_container(box, containers, *command):
    image = containers.scripted
    words = ["--name=dev", f"--env={scope(box)}", *image.options, image.name, *(command or ["sleep", "3600"])]
    return containers.podman("run", "--detach", *words).strip()


def guest(box, fixture):
    containers = fixture("containers")
    development_container(box, containers)
    command = shlex.join([*containers.scripted.command, "--port", str(box.port), "--api-key", KEY])
    containers.podman("exec", "--detach", "dev", "sh", "-c", f"{VARIABLE}=WARN exec {command} > /tmp/log 2>&1")
    listening(box)


def write_unit(box, systemd, *flags, settings="", scope="user"):
    command = [sys.executable, "-S", "-m", "sglang.launch_server", "--model-path", box.root / "model"]
    text = f"""[Service]
Environment=PYTHONPATH={box.root}/site
EnvironmentFile={box.write("llm.env", f"{VARIABLE}=WARN")}
ExecStart={shlex.join(map(str, [*command, "--port", box.port, *flags]))}
{settings}
"""
    return systemd.write_unit("llm.service", text, scope)


def systemd(box, fixture):
    manager = fixture("systemd")
    write_unit(box, manager, "--api-key", KEY)
    manager.systemctl("start", "llm.service")
    listening(box)
