"""Kubernetes manifests. A container gets a docker launcher only if it needs nothing from a cluster."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Launch, Source
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.scripts import resolve
from servedeck.profiles.importing.words import LONGEST_COMMAND
from servedeck.profiles.importing.yaml_nodes import Item

_REFERENCE = re.compile(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)")
_CLUSTER_KEYS_OF_POD = ("initContainers", "securityContext", "resourceClaims")
_CLUSTER_KEYS_OF_CONTAINER = ("securityContext", "envFrom")
_LEFT_OUT = "Left out of the manifest"


@dataclass(frozen=True)
class _Pod:
    owner: str
    spec: Item
    containers: list[Item]


def pods_in(documents: list[Item]) -> list[_Pod]:
    """Finds pod specs at any depth, since each Kubernetes operator nests them in its own way."""
    seen: set[int] = set()

    def search(item: Item, owner: str) -> Iterator[_Pod]:
        if item.is_text or id(item.node) in seen:
            return
        seen.add(id(item.node))
        table = item.table
        owner = item.get("metadata", "name").text if "kind" in table and "metadata" in table else owner
        listed = [*item.get("containers").items, item.get("container")]
        if containers := [container for container in listed if container.get("image") or container.get("args")]:
            yield _Pod(owner, item, containers)
        else:
            for child in [*table.values(), *item.items]:
                yield from search(child, owner)

    return [pod for document in documents for pod in search(document, "")]


def read_manifests(documents: list[Item], source: Source) -> list[Launch]:
    config_maps = {
        document.get("metadata", "name").text: document.get("data").table
        for document in documents
        if document.get("kind").text == "ConfigMap"
    }
    launches = []
    pods = pods_in(documents)
    counts = Counter(pod.owner for pod in pods for _ in pod.containers)
    for pod in pods:
        for container in pod.containers:
            notes: list[Note] = []
            env = _environment(container, config_maps, notes)
            source.settings.update(env.items())
            words = [*container.get("command").items, *container.get("args").items]
            name = pod.owner or container.get("name").text
            if pod.owner and counts[pod.owner] > 1:
                name = f"{pod.owner}/{container.get('name').text}"
            longest_word = max(words, key=lambda word: len(word.text), default=container)
            start = Launch(
                line=longest_word.text_line,
                words=[_filled(word, env) for word in words],
                env=env,
                cwd=container.get("workingDir").text,
                image=container.get("image").text,
                in_container=True,
                follows_entry_point=not container.get("command"),
                name=name,
                notes=tuple(notes),
            )
            launches += [_with_launcher(launch, pod.spec, container) for launch in resolve(start, source)]
    return launches


def _filled(item: Item, env: dict[str, str]) -> str:
    """`$(NAME)` stays as it is unless the container has that variable."""
    added = sum(len(env.get(name, "")) for name in _REFERENCE.findall(item.text))
    if added > LONGEST_COMMAND:
        return unknowns.other("$(...)", item.line)

    def value(found: re.Match[str]) -> str:
        if not found[1]:
            return "$"
        return env.get(found[1], unknowns.variable(found[1], item.line) if found[1].isupper() else found[0])

    return _REFERENCE.sub(value, item.text)


def _environment(container: Item, config_maps: dict[str, dict[str, Item]], notes: list[Note]) -> dict[str, str]:
    env: dict[str, str] = {}
    for entry in container.get("envFrom").items:
        values = config_maps.get(entry.get("configMapRef", "name").text)
        if values is None:
            text = "The variables of envFrom are not in the file, and are missing."
            notes.append(Note(Severity.GUESSED, entry.line, text))
        env |= {entry.get("prefix").text + name: value.text for name, value in (values or {}).items()}
    for entry in container.get("env").items:
        name = entry.get("name").text
        reference = entry.get("valueFrom", "configMapKeyRef")
        mapped = config_maps.get(reference.get("name").text, {}).get(reference.get("key").text)
        if mapped is not None:
            env[name] = mapped.text
        elif entry.get("valueFrom"):
            env[name] = unknowns.variable(name, entry.line)
        else:
            env[name] = _filled(entry.get("value"), env)
    return env


def _with_launcher(launch: Launch, pod: Item, container: Item) -> Launch:
    """Gives a launch a docker launcher, unless it needs something that only a cluster has."""
    volumes = {volume.get("name").text: volume for volume in pod.get("volumes").items}
    mounts = container.get("volumeMounts").items
    mounted = [_mount_option(mount, volumes.get(mount.get("name").text, Item())) for mount in mounts]
    ports = [port.get("containerPort").text for port in container.get("ports").items]
    limits = container.get("resources", "requests").table | container.get("resources", "limits").table
    devices = {name: limit for name, limit in limits.items() if "/" in name and name != "nvidia.com/gpu"}
    cluster_only = {key: item for key in _CLUSTER_KEYS_OF_POD if (item := pod.get(key))}
    cluster_only |= {key: item for key in _CLUSTER_KEYS_OF_CONTAINER if (item := container.get(key))}
    cluster_only |= devices
    is_on_host_network = pod.get("hostNetwork").is_true
    if cluster_only or not all(mounted) or not (ports or is_on_host_network) or not launch.image:
        cluster_only |= {f"the volume at {mount.get('mountPath').text}": mount for mount in mounts}
        return _without_container(launch, container, cluster_only)
    options = ["--network=host"] if is_on_host_network else [f"--publish=127.0.0.1:{port}:{port}" for port in ports]
    if pod.get("hostIPC").is_true:
        options.append("--ipc=host")
    if "nvidia.com/gpu" in limits:
        options.append(f"--gpus={limits['nvidia.com/gpu'].text}")
    options += mounted
    if container.get("command") and not launch.follows_entry_point:
        options.append("--entrypoint=")
    text = "It runs under docker, without the pod's probes, replicas, and limits of CPU and memory."
    where = "" if is_on_host_network else " Its ports are published on loopback only."
    launcher = {"kind": "docker", "image": launch.image, "options": options}
    return replace(launch, launcher=launcher).noting(Note(Severity.LEFT_OUT, container.line, text + where))


def _mount_option(mount: Item, volume: Item) -> str:
    """The `docker run` option for a mount. Empty for a volume that only a cluster has."""
    target = mount.get("mountPath").text
    if mount.get("subPath"):
        return ""
    if host_path := volume.get("hostPath", "path").text:
        return f"--volume={host_path}:{target}" + (":ro" if mount.get("readOnly").is_true else "")
    if "emptyDir" not in volume.table:
        return ""
    if target != "/dev/shm":
        return f"--volume={target}"
    size = re.fullmatch(r"(\d+)([MG])i?", volume.get("emptyDir", "sizeLimit").text)
    return f"--shm-size={size[1]}{size[2].lower()}" if size else "--ipc=host"


def _without_container(launch: Launch, container: Item, cluster_only: dict[str, Item]) -> Launch:
    text = f"Only the command was taken. It runs directly on the node, not in the image {launch.image or 'of the pod'}."
    notes = [Note(Severity.GUESSED, (container.get("image") or container).line, text)]
    notes += [Note(Severity.LEFT_OUT, item.line, _LEFT_OUT, name) for name, item in cluster_only.items()]
    return replace(launch, in_container=False).noting(*notes)
