"""The options of `docker run` that make a container like a given one. Docker does not keep the line itself."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass, field
from typing import Any

from servedeck.backends.agent.containers.details import Container, Image
from servedeck.backends.protocol.launchers import RUN_LABEL, gpu_devices

DEFAULT_SHM_BYTES = (64 << 20, 65_536_000)
_SWITCHES = {
    "Privileged": "privileged",
    "PublishAllPorts": "publish-all",
    "ReadonlyRootfs": "read-only",
    "OomKillDisable": "oom-kill-disable",
    "Init": "init",
}
_VALUES = {
    "VolumeDriver": "volume-driver",
    "CgroupParent": "cgroup-parent",
    "OomScoreAdj": "oom-score-adj",
    "CpuShares": "cpu-shares",
    "CpuPeriod": "cpu-period",
    "CpuQuota": "cpu-quota",
    "CpusetCpus": "cpuset-cpus",
    "CpusetMems": "cpuset-mems",
    "Memory": "memory",
    "MemoryReservation": "memory-reservation",
    "MemorySwap": "memory-swap",
    "MemorySwappiness": "memory-swappiness",
    "PidsLimit": "pids-limit",
    "BlkioWeight": "blkio-weight",
}
_LISTS = {
    "CapAdd": "cap-add",
    "CapDrop": "cap-drop",
    "Dns": "dns",
    "DnsOptions": "dns-option",
    "DnsSearch": "dns-search",
    "ExtraHosts": "add-host",
    "GroupAdd": "group-add",
    "DeviceCgroupRules": "device-cgroup-rule",
}
_TABLES = {"Sysctls": "sysctl", "StorageOpt": "storage-opt"}
_MODES = {
    "IpcMode": ("ipc", ("private",)),
    "PidMode": ("pid", ("private",)),
    "UTSMode": ("uts", ("private",)),
    "UsernsMode": ("userns", ("private",)),
    "CgroupnsMode": ("cgroupns", ("private",) if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else ("host",)),
    "Runtime": ("runtime", ("runc", "oci")),
    "NetworkMode": ("network", ("default", "bridge")),
}
"""Maps each key to its option, and to the values that a container gets without that option."""
_HOST_KEYS_READ_ELSEWHERE = (
    *("Binds", "Mounts", "VolumesFrom", "Tmpfs", "PortBindings", "RestartPolicy", "LogConfig", "ShmSize"),
    *("SecurityOpt", "NanoCpus", "Devices", "DeviceRequests", "Ulimits"),
)
_HOST_KEYS_WITHOUT_EFFECT = ("AutoRemove", "ConsoleSize", "ContainerIDFile", "MaskedPaths", "ReadonlyPaths")
_CONFIG_KEYS = (
    *("Hostname", "Domainname", "User", "ExposedPorts", "Labels", "Healthcheck", "StopSignal", "StopTimeout"),
    *("Env", "Cmd", "Entrypoint", "Image", "Volumes", "WorkingDir", "ArgsEscaped"),
    *("AttachStdin", "AttachStdout", "AttachStderr", "Tty", "OpenStdin", "StdinOnce"),
)
_HEALTH_TIMES = {
    "Interval": "interval",
    "Timeout": "timeout",
    "StartPeriod": "start-period",
    "StartInterval": "start-interval",
}


@dataclass
class RunOptions:
    """The options that were rebuilt, and the settings that could not be."""

    options: list[str] = field(default_factory=list)
    not_understood: list[str] = field(default_factory=list)
    """The names in `inspect` of the settings that no option here stands for."""

    def add(self, name: str, value: object) -> None:
        self.options.append(f"--{name}={value}")


def rebuild(container: Container, image: Image) -> RunOptions:
    """Covers every setting but the container's name, variables, working folder and command."""
    rebuilt = RunOptions()
    _add_gpus(container, rebuilt)
    _add_plain_settings(container.host_config, rebuilt)
    if container.env.get("container") == "podman":  # whose usual setting that is
        rebuilt.options = [option for option in rebuilt.options if option != "--ipc=shareable"]
    _add_security(container.host_config, rebuilt)
    _add_network(container, rebuilt)
    rebuilt.options += mount_options(container)
    _add_limits(container.host_config, rebuilt)
    _add_behaviour(container, image, rebuilt)
    _add_health_check(container, image, rebuilt)
    known = {*_SWITCHES, *_VALUES, *_LISTS, *_TABLES, *_MODES, *_HOST_KEYS_READ_ELSEWHERE, *_HOST_KEYS_WITHOUT_EFFECT}
    for key, value in container.host_config.items():
        if value and key not in known:
            rebuilt.not_understood.append(f"HostConfig.{key}")
    for key, value in container.config.items():
        if value and key not in _CONFIG_KEYS and value != image.config.get(key):
            rebuilt.not_understood.append(f"Config.{key}")
    for mount in container.host_config.get("Mounts") or []:
        has_own_options = any(value for key, value in mount.items() if key.endswith("Options"))
        if mount.get("Type") not in ("bind", "volume") or has_own_options:
            rebuilt.not_understood.append(f"HostConfig.Mounts ({mount.get('Target')})")
    return rebuilt


def _add_plain_settings(host: dict[str, Any], rebuilt: RunOptions) -> None:
    rebuilt.options += [f"--{option}" for key, option in _SWITCHES.items() if host.get(key)]
    for key, (option, usual) in _MODES.items():
        if host.get(key) and host[key] not in usual:
            rebuilt.add(option, host[key])
    for key, option in _VALUES.items():
        if host.get(key):
            rebuilt.add(option, host[key])
    for key, option in _LISTS.items():
        for value in host.get(key) or []:
            rebuilt.add(option, value)
    for key, option in _TABLES.items():
        for name, value in (host.get(key) or {}).items():
            rebuilt.add(option, f"{name}={value}")


def _add_security(host: dict[str, Any], rebuilt: RunOptions) -> None:
    for setting in host.get("SecurityOpt") or []:
        if setting.startswith("seccomp={"):  # the file's text, where the option takes its name
            rebuilt.not_understood.append("HostConfig.SecurityOpt (seccomp)")
        else:
            rebuilt.add("security-opt", setting)
    if host.get("MaskedPaths") == [] and not host.get("Privileged"):
        rebuilt.add("security-opt", "systempaths=unconfined")


def gpu_options(container: Container) -> list[str]:
    rebuilt = RunOptions()
    _add_gpus(container, rebuilt)
    return rebuilt.options


def _add_gpus(container: Container, rebuilt: RunOptions) -> None:
    for request in container.host_config.get("DeviceRequests") or []:
        ids = request.get("DeviceIDs") or []
        if request.get("Driver") == "cdi":
            rebuilt.options += [f"--device={name}" for name in ids]
            continue
        capabilities = [name for group in request.get("Capabilities") or [] for name in group if name != "gpu"]
        count = "all" if request.get("Count") == -1 else request.get("Count")
        fields = [gpu_devices(ids) if ids else str(count)]
        if request.get("Driver"):
            fields.append(f"driver={request['Driver']}")
        if capabilities:
            fields.append('"capabilities={}"'.format(",".join(capabilities)))
        if request.get("Options"):
            rebuilt.not_understood.append("HostConfig.DeviceRequests.Options")
        rebuilt.add("gpus", ",".join(fields))
    for device in container.host_config.get("Devices") or []:
        parts = [device["PathOnHost"], device["PathInContainer"], device.get("CgroupPermissions")]
        rebuilt.add("device", ":".join(filter(None, parts)))


def _add_network(container: Container, rebuilt: RunOptions) -> None:
    for inner, bindings in (container.host_config.get("PortBindings") or {}).items():
        for binding in bindings or []:
            host = binding.get("HostIp") or ""
            parts = [f"[{host}]" if ":" in host else host, binding.get("HostPort") or "", inner.replace("/tcp", "")]
            rebuilt.add("publish", ":".join(parts).lstrip(":"))
    if len(container.networks) > 1:
        rebuilt.not_understood.append(f"NetworkSettings.Networks ({', '.join(container.networks)})")
    for network in container.networks.values():
        for alias in network.get("Aliases") or []:
            if alias != container.name and not container.id.startswith(alias):
                rebuilt.add("network-alias", alias)
        for key, option in (("IPv4Address", "ip"), ("IPv6Address", "ip6")):
            if (network.get("IPAMConfig") or {}).get(key):
                rebuilt.add(option, network["IPAMConfig"][key])
    hostname = container.config.get("Hostname") or ""
    is_node_hostname = hostname == socket.gethostname()
    shares_a_network = str(container.host_config.get("NetworkMode")).startswith("container:")
    if not (container.id.startswith(hostname) or is_node_hostname or shares_a_network):
        rebuilt.add("hostname", hostname)
    if container.config.get("Domainname"):
        rebuilt.add("domainname", container.config["Domainname"])


def mount_options(container: Container) -> list[str]:
    """An anonymous volume is mounted by its id, so that its contents carry over."""
    options = []
    for mount in container.mounts:
        if mount.get("Type") not in ("bind", "volume"):
            continue
        source = mount.get("Name") if mount["Type"] == "volume" else mount["Source"]
        modes = [] if mount.get("RW", True) else ["ro"]
        if mount["Type"] == "bind":  # its SELinux label
            modes += [mode for mode in (mount.get("Mode") or "").split(",") if mode in ("z", "Z")]
        if mount.get("Propagation") not in (None, "", "rprivate"):
            modes.append(mount["Propagation"])
        options.append(f"--volume={source}:{mount['Destination']}:{','.join(modes)}".rstrip(":"))
    for path, settings in (container.host_config.get("Tmpfs") or {}).items():
        options.append(f"--tmpfs={path}:{settings}".rstrip(":"))
    return sorted(options)


def _add_limits(host: dict[str, Any], rebuilt: RunOptions) -> None:
    if host.get("ShmSize") and host["ShmSize"] not in DEFAULT_SHM_BYTES and host.get("IpcMode") != "host":
        size = host["ShmSize"]
        rebuilt.add("shm-size", f"{size >> 20}m" if size % (1 << 20) == 0 else size)
    if host.get("NanoCpus"):
        rebuilt.add("cpus", f"{host['NanoCpus'] / 1e9:g}")
    for limit in host.get("Ulimits") or []:
        name = limit["Name"].lower().replace("rlimit_", "")
        rebuilt.add("ulimit", f"{name}={limit['Soft']}:{limit['Hard']}")


def _add_behaviour(container: Container, image: Image, rebuilt: RunOptions) -> None:
    config = container.config
    if container.restart_policy != "no":
        rebuilt.add("restart", container.restart_policy)
    log = container.host_config.get("LogConfig") or {}
    if log.get("Type") not in (None, "", "json-file") or log.get("Config"):
        rebuilt.add("log-driver", log["Type"])
        rebuilt.options += [f"--log-opt={name}={value}" for name, value in (log.get("Config") or {}).items()]
    if container.user != image.user:
        rebuilt.add("user", container.user)
    for name, value in container.labels.items():
        if image.labels.get(name) != value and name != RUN_LABEL:
            rebuilt.add("label", f"{name}={value}")
    published = container.host_config.get("PortBindings") or {}
    for port in config.get("ExposedPorts") or {}:
        if port not in published and port not in (image.config.get("ExposedPorts") or {}):
            rebuilt.add("expose", port)
    if str(config.get("StopSignal") or "15") not in ("15", "SIGTERM", image.config.get("StopSignal")):
        rebuilt.add("stop-signal", config["StopSignal"])
    if config.get("StopTimeout") not in (None, 0, 10):
        rebuilt.add("stop-timeout", config["StopTimeout"])


def _add_health_check(container: Container, image: Image, rebuilt: RunOptions) -> None:
    check = container.config.get("Healthcheck") or {}
    inherited = image.config.get("Healthcheck") or {}
    kind, *words = check.get("Test") or [""]
    if check.get("Test") != inherited.get("Test"):
        if kind == "NONE":
            rebuilt.options.append("--no-healthcheck")
        elif kind == "CMD-SHELL":
            rebuilt.add("health-cmd", " ".join(words))
        elif kind:
            rebuilt.not_understood.append("Config.Healthcheck.Test")
    for key, option in _HEALTH_TIMES.items():
        if check.get(key) and check[key] != inherited.get(key):
            rebuilt.add(f"health-{option}", f"{check[key] // 1_000_000}ms")
    if check.get("Retries") and check["Retries"] != inherited.get("Retries"):
        rebuilt.add("health-retries", check["Retries"])
