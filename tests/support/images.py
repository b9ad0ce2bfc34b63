"""Tiny container images, made in memory."""

import functools
import gzip
import hashlib
import io
import json
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tests.support import rigs


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def tar(files=None, links=None, folders=()):
    files, links = files or {}, links or {}
    parents = {str(parent) for name in [*files, *links] for parent in PurePosixPath(name).parents[:-1]}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:

        def add(name, kind, data=b"", target=""):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.size, entry.linkname = kind, 0o755, len(data), target
            archive.addfile(entry, io.BytesIO(data))

        for name in sorted({*folders, *parents}):
            add(name, tarfile.DIRTYPE)
        for name, data in files.items():
            add(name, tarfile.REGTYPE, data)
        for name, target in links.items():
            add(name, tarfile.SYMTYPE, target=target)
    return packed.getvalue()


@functools.cache
def base_layer():
    """BusyBox, and the links by which a program finds the host's libraries once /usr/lib is mounted."""
    busybox = rigs.program("busybox")
    commands = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
    links = {f"bin/{name}": "busybox" for name in sorted(commands)}
    links |= {"lib": "usr/lib", "lib64": "usr/lib/x86_64-linux-gnu"}
    return tar({"bin/busybox": Path(busybox).read_bytes()}, links, ["etc", "root", "tmp", "usr"])


@dataclass(frozen=True)
class Image:
    name: str
    options: list[str]  # what `run` needs
    command: list[str]  # what follows the image's name to start its server, less the port
    settings: dict  # the image's own: Env, Entrypoint
    layers: list[bytes]

    def config(self):
        document = {
            "architecture": "amd64",
            "os": "linux",
            "created": "2026-01-01T00:00:00Z",
            "config": self.settings,
            "rootfs": {"type": "layers", "diff_ids": [digest(layer) for layer in self.layers]},
            "history": [{"created": "2026-01-01T00:00:00Z"} for _ in self.layers],
        }
        return json.dumps(document).encode()

    def archive(self):
        """As `docker save` writes it."""
        layers = {f"{number}.tar": layer for number, layer in enumerate(self.layers)}
        manifest = [{"Config": "config.json", "RepoTags": [self.name], "Layers": list(layers)}]
        return tar({"manifest.json": json.dumps(manifest).encode(), "config.json": self.config(), **layers})

    def blobs(self):
        """The layers as a registry holds them."""
        return [gzip.compress(layer, compresslevel=1, mtime=0) for layer in self.layers]
