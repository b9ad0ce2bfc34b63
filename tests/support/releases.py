"""Earlier releases: their code from git history, and the files that they stored."""

import hashlib
import json
import secrets
import socket
import subprocess
import sys
from pathlib import Path

from tests.support import rigs
from tests.support.waiting import wait_for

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


def operator_folder(box):
    return machine_folder(box).parents[1]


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


def read_json(path):
    return json.loads(path.read_text())


def update_json(path, fields):
    path.write_text(json.dumps({**read_json(path), **fields}))


def portable_json(box, *words):
    """A command's document, with the fixtures' paths in place of the box's."""
    return json.loads(replaced(box.run(*words, "--json").stdout, stand_ins(box)))


def start_ticks(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])


def stored_port(name):
    return read_json(rigs.FIXTURES / name / "nodes" / "local" / "runs" / "1" / "run.json")["port"]


def own_port(box, name):
    """The replacements that move a fixture's server to the box's port."""
    forms = ('": {}', '"{}"', "port = {}", "port={}")
    return {form.format(stored_port(name)): form.format(box.port) for form in forms}


def revive(box, name, run, env=None):
    """Installs a fixture whose run was still serving, and starts a process for that record. It has no keeper."""
    install(box, name, own_port(box, name))
    record = box.record(run)
    (record / "log").write_text("")
    token = secrets.token_hex(8)  # with the stored one, a test beside this would take the server for its own
    argv = read_json(record / "run.json")["argv"]
    argv[argv.index("--api-key") + 1] = "made-up-api-key"
    with (record / "log").open("a") as log:
        server = box.spawn(argv, {"SERVEDECK_RUN": token, **(env or {})}, cwd=box.env["HOME"], stdout=log, stderr=log)
    wait_for(lambda: "fired up" in (record / "log").read_text())
    start = start_ticks(server.pid)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    identity = {"boot": boot, "pid": server.pid, "start": start, "session": server.pid, "token": token}
    update_json(record / "status.json", {**identity, "members": [[server.pid, start]]})
    return server
