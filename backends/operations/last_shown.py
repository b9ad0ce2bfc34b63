"""The server that a console last showed, kept for each set of nodes that it is opened on."""

import contextlib
import hashlib
import json
from pathlib import Path

from servedeck.backends.nodes.server import Address
from servedeck.profiles import locations


def _path(nodes: list[str]) -> Path:
    key = "\n".join(sorted(nodes)).encode(errors="replace")
    return locations.state_dir() / "shown" / hashlib.sha256(key).hexdigest()[:16]


def last_shown(nodes: list[str]) -> Address | None:
    try:
        node, port = json.loads(_path(nodes).read_text())
    except (OSError, ValueError, TypeError):
        return None
    return Address(node, port) if node in nodes and isinstance(port, int) else None


def remember_shown(nodes: list[str], address: Address) -> None:
    with contextlib.suppress(OSError):  # the next console then chooses for itself
        _path(nodes).parent.mkdir(parents=True, exist_ok=True)
        _path(nodes).write_text(json.dumps(address))
