"""A Compose service's keys as the options of `docker run`, for when Compose itself cannot launch it."""

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.compose_variables import Interpolation
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.yaml_nodes import Item

_SAME_NAME = (
    *("ipc", "shm_size", "runtime", "user", "hostname", "pid", "platform", "restart", "cap_add", "cap_drop", "cpus"),
    *("security_opt", "group_add", "tmpfs", "dns", "stop_signal"),
)
_OPTIONS = {key: key.replace("_", "-") for key in _SAME_NAME} | {
    "network_mode": "network",
    "devices": "device",
    "extra_hosts": "add-host",
    "mem_limit": "memory",
    "cpuset": "cpuset-cpus",
    "userns_mode": "userns",
}
_SWITCHES = ("privileged", "init", "read_only")
_READ_ELSEWHERE = ("image", "command", "entrypoint", "environment", "working_dir", "container_name", "extends")
_IGNORED = ("tty", "stdin_open", "expose", "profiles")
_LEFT_OUT = "Keys of the service that were left out"


def run_options(service: dict[str, Item], variables: Interpolation, notes: list[Note]) -> list[str]:
    options = []
    for key, item in service.items():
        if key in _SWITCHES:
            if item.is_true:
                options.append(f"--{key.replace('_', '-')}")
        elif key in _OPTIONS and all(one.is_text for one in item.items) and not item.is_table:
            options += [f"--{_OPTIONS[key]}={variables.text(one)}" for one in item.items]
        elif key == "env_file":
            options += [f"--env-file={variables.text(one.get('path') or one)}" for one in item.items]
        elif key == "ports":
            options += [f"--publish={_port(one, variables)}" for one in item.items]
        elif key == "volumes":
            options += [_volume(one, variables, notes) for one in item.items]
        elif key == "ulimits":
            options += [f"--ulimit={name}={_limit(one, variables)}" for name, one in item.table.items()]
        elif key == "gpus":
            options += [_gpus(one, variables) for one in item.items]
        elif key == "deploy":
            options += _deploy_options(item, variables, notes)
        elif item and key not in (*_READ_ELSEWHERE, *_IGNORED) and not key.startswith("x-"):
            notes.append(Note(Severity.LEFT_OUT, item.line, _LEFT_OUT, key))
    return options


def _port(port: Item, variables: Interpolation) -> str:
    if port.is_text:
        return variables.text(port)
    return ":".join(filter(None, (variables.text(port.get(key)) for key in ("host_ip", "published", "target"))))


def _volume(volume: Item, variables: Interpolation, notes: list[Note]) -> str:
    if volume.get("type").text == "tmpfs":
        size = variables.text(volume.get("tmpfs", "size"))
        return f"--tmpfs={variables.text(volume.get('target'))}" + (f":size={size}" if size else "")
    parts = [variables.text(part) for part in (volume, volume.get("source"), volume.get("target")) if part.is_text]
    text = ":".join([*parts, "ro"] if volume.get("read_only").is_true else parts)
    if ":" in text and not (unknowns.is_absolute(text) or text.startswith(".")):
        advice = "Compose puts its project's name in front of these volumes; do the same to keep their content"
        notes.append(Note(Severity.GUESSED, volume.line, advice, unknowns.shown(text.partition(":")[0])))
    return f"--volume={text}"


def _limit(limit: Item, variables: Interpolation) -> str:
    if limit.is_text:
        return variables.text(limit)
    return f"{variables.text(limit.get('soft'))}:{variables.text(limit.get('hard'))}"


def _gpus(request: Item, variables: Interpolation) -> str:
    ids = ",".join(variables.text(one) for one in request.get("device_ids").items)
    if ids and request.get("driver").text == "cdi":
        return f"--device={ids}"
    if ids:
        return f'--gpus="device={ids}"' if "," in ids else f"--gpus=device={ids}"
    return f"--gpus={variables.text(request.get('count')) or 'all'}"


def _deploy_options(deploy: Item, variables: Interpolation, notes: list[Note]) -> list[str]:
    resources = deploy.get("resources")
    options = [_gpus(one, variables) for one in resources.get("reservations", "devices").items]
    options += [f"--{key}={variables.text(one)}" for key in ("memory", "cpus") if (one := resources.get("limits", key))]
    others = {key: item for key, item in deploy.table.items() if key != "resources"}
    notes += [Note(Severity.LEFT_OUT, item.line, _LEFT_OUT, f"deploy.{key}") for key, item in others.items()]
    return options
