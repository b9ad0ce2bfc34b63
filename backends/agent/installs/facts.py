"""Facts about what a server runs: its interpreter, code and model. What cannot be read is None."""

from __future__ import annotations

import base64
import contextlib
import csv
import glob
import hashlib
import json
import os
import re
import shutil

from servedeck.backends.agent.background import run_command
from servedeck.backends.agent.common import Json
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.discovery import option
from servedeck.backends.agent.store.records import read_json

LARGEST_HASHED_BYTES = 4 << 20
LIBRARIES = ("torch", "transformers", "triton", "flashinfer_python", "sgl_kernel", "sglang_kernel", "nvidia_nccl")
SHELLS = ("sh", "bash", "dash", "zsh")
WINDOWS_LINES = "has Windows line endings (CRLF), so it cannot run. Convert it with dos2unix."
_IS_PYTHON = re.compile(r"python[\d.]*t?")
# Finds a package without importing it, which would import torch.
_LOCATE = """import importlib.util as u, json, platform, sys
s = u.find_spec(sys.argv[1])
print("\\n" + json.dumps([platform.python_version(), sys.path, s and list(s.submodule_search_locations or [])]))"""


def find_program(name: str, env: dict[str, str], cwd: str) -> str | None:
    name = os.path.expanduser(name)
    found = shutil.which(os.path.join(cwd, name) if "/" in name else name, path=env.get("PATH", os.defpath))
    return found and os.path.abspath(found)


def _start_of(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read(4096)
    except OSError:
        return None


def why_not_runnable(argv: list[str], env: dict[str, str], cwd: str) -> str | None:
    """What the kernel or a shell would say of a command whose program exists."""
    program = find_program(argv[0], env, cwd)
    if program and os.path.basename(program) in SHELLS and argv[1:] and not argv[1].startswith("-"):
        script = os.path.join(cwd, argv[1])
        if not os.path.exists(script) and not find_program(argv[1], env, cwd):
            return f"The script {argv[1]} does not exist."
        return f"{argv[1]} {WINDOWS_LINES}" if b"\r\n" in (_start_of(script) or b"") else None
    start = _start_of(program) if program else None
    if start is None or start.startswith(b"\x7fELF"):
        return None
    if start.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        return f"{argv[0]} begins with a byte order mark, which hides its #! line. Save it as plain UTF-8."
    if not start.startswith(b"#!"):
        return None if b"\0" in start else f"{argv[0]} has no #! line. Begin it with one, such as #!/bin/bash."
    first = start.partition(b"\n")[0]
    if first.endswith(b"\r"):
        return f"{argv[0]} {WINDOWS_LINES}"
    words = os.fsdecode(first[2:]).split() or [""]
    through_env = os.path.basename(words[0]) == "env" and words[1:] and not words[1].startswith("-")
    for name in words[:2] if through_env else words[:1]:
        if not find_program(name, env, cwd):
            return f"The #! line of {argv[0]} names {name or 'no interpreter'}, which does not exist on the node."
    return None


def find_python(program: str, env: dict[str, str], cwd: str) -> str | None:
    """The interpreter behind a program: itself, its first line, or that of the virtual environment it lies in."""
    if _IS_PYTHON.fullmatch(os.path.basename(program)):
        return program
    with contextlib.suppress(OSError), open(program, "rb") as file:
        first = file.readline(512).decode(errors="replace")
        for word in first[2:].split() if first.startswith("#!") else []:
            if _IS_PYTHON.fullmatch(os.path.basename(word)):
                return find_program(word, env, cwd)
    folder = os.path.dirname(program)
    return os.path.join(folder, "python") if os.path.exists(os.path.join(folder, "..", "pyvenv.cfg")) else None


def find_py_spy(pythons: list[str]) -> str | None:
    return shutil.which("py-spy", path=os.pathsep.join([*map(os.path.dirname, pythons), os.environ.get("PATH", "")]))


def _digest(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read(LARGEST_HASHED_BYTES)).digest()
    except OSError:
        return b""


def _edits_against_wheel(metadata: str) -> dict[str, str] | None:
    rows = list(csv.reader(procs.read(os.path.join(metadata, "RECORD")).splitlines()))
    edited = {}
    for name, recorded, size in (row for row in rows if len(row) == 3):
        if recorded.startswith("sha256=") and not name.startswith("..") and int(size or 0) <= LARGEST_HASHED_BYTES:
            digest = _digest(os.path.join(os.path.dirname(metadata), name))
            if base64.urlsafe_b64encode(digest).rstrip(b"=").decode() != recorded[7:]:
                edited[name] = digest.hex()[:8] or "deleted"
    return edited if rows else None


def _git_state(folder: str) -> Json | None:
    def git(*arguments: str) -> str | None:
        status, output = run_command(["git", "--no-optional-locks", "-C", folder, *arguments], 20)
        return output if status == 0 else None

    # A virtual environment inside some other repository is not the engine's checkout.
    top = git("ls-files", "--error-unmatch", "__init__.py") and git("rev-parse", "--show-toplevel")
    changed = top and git("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", ".")
    if not top or changed is None:
        return None
    names = [entry[3:] for entry in changed.split("\0") if entry and not entry.endswith(".pyc")][:500]
    edited = {name: _digest(os.path.join(top.strip(), name)).hex()[:8] or "deleted" for name in names}
    return {"revision": (git("rev-parse", "HEAD") or "").strip()[:12] or None, "edited": edited}


def code(program: str | None, python: str | None, package: str, env: dict[str, str], cwd: str) -> Json | None:
    if not package:
        if not program:
            return None
        output = run_command([program, "--version"], 20, env, cwd)[1]
        version = re.search(r"^version: (.+)", output, re.MULTILINE)
        edited = {os.path.basename(program): _digest(program).hex()[:8]}
        return {"program": program, "versions": {"engine": version and version[1]}, "edited": edited}
    status, output = run_command([python, "-c", _LOCATE, package], 30, env, cwd) if python else (None, "")
    if status != 0:
        return None
    python_version, search_path, folders = json.loads(output.splitlines()[-1])
    installed = {
        os.path.basename(path).lower().split("-")[0]: path
        for folder in reversed(search_path)
        for path in glob.glob(os.path.join(glob.escape(folder), "*.dist-info"))
    }
    versions = {
        name: os.path.basename(path)[len(name) + 1 : -len(".dist-info")]
        for name, path in installed.items()
        if name == package or re.sub(r"_cu\d+$", "", name) in LIBRARIES
    }
    facts: Json = {"python": python, "installed": bool(folders), "versions": {"python": python_version, **versions}}
    wheel = _edits_against_wheel(installed[package]) if package in installed else None
    return {**facts, "edited": wheel, **((_git_state(folders[0]) if folders else None) or {})}


def _hub_snapshot(name: str, env: dict[str, str]) -> str | None:
    cache = env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = env.get("HF_HUB_CACHE") or os.path.join(env.get("HF_HOME") or os.path.join(cache, "huggingface"), "hub")
    folder = os.path.join(hub, "models--" + name.replace("/", "--"))
    revision = procs.read(os.path.join(folder, "refs", "main")).strip()
    return os.path.join(folder, "snapshots", revision) if revision else None


def model(name: str, env: dict[str, str], cwd: str) -> Json:
    """`where` is `local`, `cache`, `hub` (a hub name that is not downloaded yet) or `missing`."""
    path: str | None = os.path.join(cwd, os.path.expanduser(name))
    where = "local"
    if not os.path.exists(path or ""):
        is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?|\w+://.*", name) and not name.endswith(".gguf")
        path = _hub_snapshot(name, env) if is_hub_name else None
        where = "cache" if path else "hub" if is_hub_name else "missing"
    files = [path, *glob.glob(os.path.join(glob.escape(path), "*.safetensors"))] if path else []
    size = sum(os.path.getsize(file) for file in files if os.path.isfile(file))
    config = read_json(os.path.join(path, "config.json")) if path else None
    return {"name": name, "where": where, "config": config, "weight_bytes": size or None}


def of_process(pid: int, engine: Json, gpus: list[Json], driver: str | None) -> Json:
    """The part of a run record that says what ran, on what."""
    argv, cwd = procs.argv(pid), procs.link(f"/proc/{pid}/cwd")
    env = procs.environ(pid) or {}
    # Another user's program is never run to ask for its version.
    ours = argv and procs.owner(pid) == procs.owner(os.getpid())
    program = find_program(argv[0], env, cwd) if ours else None
    python = find_python(program, env, cwd) if program else None
    positional = [after for word, after in zip(argv, argv[1:]) if word in ("serve", "-m") and not after.startswith("-")]
    names = {
        role: next(filter(None, (option(argv, flag) for flag in flags)), None)
        for role, flags in engine["model_flags"].items()
    }
    if not names["model"] and positional and (not python or "serve" in argv):
        names["model"] = positional[-1]
    return {
        "code": code(program, python, engine["package"], env, cwd),
        "models": {role: model(name, env, cwd) for role, name in names.items() if name} or None,
        "hardware": {
            "driver": driver,
            "kernel": os.uname().release,
            "cpus": os.cpu_count(),
            "gpus": [{key: gpu.get(key) for key in ("index", "uuid", "name", "total_mib")} for gpu in gpus],
        },
    }
