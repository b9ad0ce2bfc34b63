"""How a server's GPUs, variables and port get into its container or its unit."""

import posixpath
import re
from typing import Any

from servedeck.backends.protocol.launchers import LauncherSettings, Network, PublishedPort, with_gpus
from servedeck.backends.protocol.words import Variable
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile
from servedeck.profiles.run_options import container_command, in_long_form, values_of

_CLIENTS_OWN = re.compile(r"PATH|HOME|XDG_\w+|DBUS_\w+|DOCKER_\w+|CONTAINERS?_\w+")
"""Variables that are meant for the `docker run` or `systemd-run` in a profile's `command`, and not for the server."""
_PUBLISHED = re.compile(
    r"(?:(?:\[?(?P<host>.*?)\]?:)?(?P<port>\d*)(?:-\d+)?:)?(?P<inner>\d+)(?:-(?P<last>\d+))?(/tcp)?"
)


def settings_of(profile: Profile, name: str, role: str, gpus: list[int], entry_words: int) -> LauncherSettings | None:
    launcher = profile.launcher
    if launcher is None:
        return None
    if profile.stop_command or profile.log_command:
        raise InputError("A profile has either [launcher], or stop_command and log_command.", "Remove one of them.")
    if role and launcher.kind in ("compose", "systemd"):
        raise InputError(f"One {'service' if launcher.service else 'unit'} cannot run the several roles of a profile.")
    keys: dict[str, Any] = launcher.model_dump()
    if launcher.kind in ("docker", "podman"):
        keys["options"] = in_long_form(launcher.options)
    if launcher.image:
        own_name = launcher.name or re.sub(r"[^\w.-]", "-", f"servedeck-{name or profile.engine}", flags=re.ASCII)
        keys["name"] = f"{own_name}-{role}" if role else own_name
    if launcher.unit and not launcher.unit.endswith(".service"):
        keys["unit"] = f"{launcher.unit}.service"
    if launcher.image or launcher.service:
        keys |= {"gpus": gpus, "entry_words": entry_words}
    return LauncherSettings(**keys)


def network_of(options: list[str]) -> Network:
    published = []
    for found in filter(None, map(_PUBLISHED.fullmatch, values_of(options, "publish"))):
        first = int(found["inner"])
        for inner in range(first, min(int(found["last"] or first), 65535) + 1):
            node_port = int(found["port"]) + inner - first if found["port"] else 0
            published.append(PublishedPort.on(found["host"], inner, node_port))
    return Network(is_own=values_of(options, "network")[-1:] != ["host"], published=published)


def listed_gpus(options: list[str], variables: dict[str, str]) -> list[str]:
    """The numbers or UUIDs that a container is given, or `all`."""
    requests = [value.partition("=")[2] for value in values_of(options, "device") if value.startswith("nvidia.com/")]
    for value in values_of(options, "gpus"):
        fields = value.replace('"', "").replace("'", "")
        devices = re.search(r"device=((?:[^,=]+(?:,|$))+)", fields)
        count = re.search(r"(?:^|count=)(\d{1,3})(?:,|$)", fields)
        if devices:
            requests += devices[1].rstrip(",").split(",")
        elif count:
            requests += map(str, range(int(count[1])))
        else:
            requests.append("all")
    return requests or [name for name in variables.get("NVIDIA_VISIBLE_DEVICES", "").split(",") if name]


def gpu_numbers_in_container(gpus: list[int], options: list[str]) -> list[int]:
    """Renumbers the node's GPUs as a container does: from 0, in the node's order. A privileged one has them all."""
    listed = listed_gpus(options, {})
    if "--privileged" in options or not (listed and all(map(str.isdecimal, listed))):
        return gpus
    own = sorted(map(int, listed))
    if absent := [str(gpu) for gpu in gpus if gpu not in own]:
        raise InputError(f"The container does not have GPU {', '.join(absent)}, which `gpus` names.")
    return [own.index(gpu) for gpu in gpus]


def with_gpu_options(command: list[str], gpus: list[int]) -> list[str]:
    """Adds the options that select `gpus`, if the profile's `command` is itself a `docker run`."""
    run = container_command(command)
    if not (run and gpus and run.verb == "run"):
        return command
    return [*run.lead, *with_gpus(run.options, run.runtime, gpus), run.target, *run.command]


def with_variables_passed(command: list[str], variables: dict[str, Variable]) -> list[str]:
    """Adds --env or --setenv options, since `docker run` and `systemd-run` do not pass their own variables on.

    A secret, or a value that the node works out, is passed by name only. The client has it in its environment.
    """
    passed = {name: value for name, value in variables.items() if not _CLIENTS_OWN.fullmatch(name)}
    settings = [f"{name}={value}" if isinstance(value, str) else name for name, value in passed.items()]
    programs = list(map(posixpath.basename, command))
    if run := container_command(command):
        end = len(command) - len(run.command) - 1
        if command[end - 1] == "--":
            end -= 1
        words = [*command[:end], *(f"--env={setting}" for setting in settings), *command[end:]]
    elif "systemd-run" in programs and "--scope" not in command:
        start = programs.index("systemd-run") + 1
        words = [*command[:start], *(f"--setenv={setting}" for setting in settings), *command[start:]]
    else:
        return command
    named = [setting for setting in settings if "=" not in setting]
    if named and programs[0] == "sudo":
        words.insert(1, f"--preserve-env={','.join(named)}")
    return words
