"""Earlier releases: their code from git history, and the files that they stored."""

import hashlib
import socket
import subprocess
import sys
from pathlib import Path

from tests.support import rigs

RELEASES = ("7f3b166", "789ebb9")
# What the fixtures hold in place of the recording machine's own values.
ROOT = "/srv/llm"
PROGRAMS = "/opt/env/bin"
HARDWARE = "0123456789ab"

LAUNCHER = """#!{python}
import sys
sys.path.insert(0, {imports!r})
from servedeck.tui.cli.main import main
main()
"""


def is_in_history(commit):
    words = ["git", "-C", rigs.REPOSITORY, "cat-file", "-e", f"{commit}^{{commit}}"]
    try:
        return subprocess.run(words, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def unpack(commit, folder):
    """That commit's `servedeck` command, which uses this environment's libraries."""
    package = folder / "imports" / "servedeck"
    package.mkdir(parents=True)
    archive = subprocess.check_output(["git", "-C", rigs.REPOSITORY, "archive", commit, "backends", "profiles", "tui"])
    subprocess.run(["tar", "-x", "-C", package], input=archive, check=True)
    program = folder / "servedeck"
    program.write_text(LAUNCHER.format(python=sys.executable, imports=str(package.parent)))
    program.chmod(0o755)
    return str(program)


def machine_folder(box, node="local"):
    return box.record(1, node).parents[1]


def hardware_id(box):
    """How a stored result names its machine. Were this to change, old results would no longer compare with new ones."""
    gpus = box.json("status", "local")["nodes"][0]["gpus"]
    machine = [socket.gethostname(), *(gpu["uuid"] for gpu in gpus)]
    return hashlib.sha256(repr(machine).encode()).hexdigest()[:12]


def stand_ins(box):
    """Each of the box's paths, and what the fixtures hold in its place."""
    return {str(box.root): ROOT, str(Path(sys.executable).parent): PROGRAMS}


def replaced(text, replacements):
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def copy_replacing(source, target, replacements):
    """The copies are private, as servedeck makes them."""
    target.mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in source.iterdir():
        copy = target / path.name
        if path.is_dir():
            copy_replacing(path, copy, replacements)
        else:
            copy.write_text(replaced(path.read_text(), replacements))
            copy.chmod(0o600)


def install(box, name, replacements=None):
    """Puts a fixture's files where the box keeps its own."""
    stored = rigs.FIXTURES / name
    own_paths = {stand_in: path for path, stand_in in stand_ins(box).items()}
    replacements = {**(replacements or {}), **own_paths}
    copy_replacing(stored / "config", box.root / "config" / "servedeck", replacements)
    for node in (stored / "nodes").iterdir():
        box.node_env(node.name)
        copy_replacing(node, machine_folder(box, node.name), replacements)
