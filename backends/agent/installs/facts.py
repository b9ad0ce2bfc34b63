"""Facts about what a server runs: its interpreter, code and model. What cannot be read is None."""

from __future__ import annotations

import base64
import csv
import glob
import hashlib
import json
import os
import re
from dataclasses import replace

from servedeck.backends.agent.background import run_command
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.installs.site import NODE, Lookup, Site
from servedeck.backends.agent.models import locating
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.processes.command_lines import flag_value
from servedeck.backends.agent.store.folder import read_json
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.facts import CodeFacts, Facts, GpuFacts, HardwareFacts, ModelFacts
from servedeck.backends.protocol.records import RunStatus

VERSION_S = 30
LARGEST_HASHED_BYTES = 4 << 20
LIBRARIES = ("torch", "transformers", "triton", "flashinfer_python", "sgl_kernel", "sglang_kernel", "nvidia_nccl")
# Finds a package without importing it, which would import torch.
_LOCATE = """import glob, importlib.util as u, json, os, platform, sys
s = u.find_spec(sys.argv[1])
found = [path for folder in sys.path[::-1] for path in glob.glob(os.path.join(glob.escape(folder), "*.dist-info"))]
print("\\n" + json.dumps([platform.python_version(), found, s and list(s.submodule_search_locations or [])]))"""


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


def _with_git_state(facts: CodeFacts, folder: str) -> CodeFacts:
    def git(*arguments: str) -> str | None:
        status, output = run_command(["git", "--no-optional-locks", "-C", folder, *arguments], 20)
        return output if status == 0 else None

    # A virtual environment inside some other repository is not the engine's checkout.
    if not git("ls-files", "--error-unmatch", "__init__.py"):
        return facts
    top = git("rev-parse", "--show-toplevel")
    changed = git("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", ".")
    if not top or changed is None:
        return facts
    names = [entry[3:] for entry in changed.split("\0") if entry and not entry.endswith(".pyc")][:500]
    edited = {name: _digest(os.path.join(top.strip(), name)).hex()[:8] or "deleted" for name in names}
    revision = (git("rev-parse", "HEAD") or "").strip()[:12]
    return replace(facts, revision=revision or None, edited=edited)


def _binary_code(site: Site, program: str, env: dict[str, str], cwd: str) -> CodeFacts:
    output = site.run([program, "--version"], VERSION_S, env, cwd)[1]
    version = re.search(r"^version: (.+)", output, re.MULTILINE)
    path = site.node_path(program)
    edited = {os.path.basename(program): _digest(path).hex()[:8]} if path else None
    return CodeFacts({"engine": version[1] if version else None}, program=program, edited=edited)


def _package_code(site: Site, python: str, package: str, env: dict[str, str], cwd: str) -> CodeFacts | None:
    status, output = site.run([python, "-c", _LOCATE, package], VERSION_S, env, cwd)
    answers = [line for line in output.splitlines() if line.startswith('["')]
    if status != 0 or not answers:
        return None
    python_version, metadata_folders, folders = json.loads(answers[-1])
    installed = {os.path.basename(path).lower().split("-")[0]: path for path in metadata_folders}
    versions: dict[str, str | None] = {"python": python_version}
    for name, path in installed.items():
        if name == package or re.sub(r"_cu\d+$", "", name) in LIBRARIES:
            versions[name] = os.path.basename(path)[len(name) + 1 : -len(".dist-info")]
    metadata = site.node_path(installed[package]) if package in installed else None
    edited = _edits_against_wheel(metadata) if metadata else None
    facts = CodeFacts(versions, python=python, installed=bool(folders), edited=edited)
    checkout = site.node_path(folders[0]) if folders else None
    return _with_git_state(facts, checkout) if checkout and not checkout.startswith("/proc/") else facts


def code(
    program: str | None, python: str | None, package: str, env: dict[str, str], cwd: str, site: Site = NODE
) -> CodeFacts | None:
    """The versions and local edits of an engine. With no `package`, the engine is a binary."""
    if package:
        found = _package_code(site, python, package, env, cwd) if python else None
    else:
        found = _binary_code(site, program, env, cwd) if program else None
    if not site.image:
        return found
    found = found or CodeFacts({})
    return replace(found, versions={**found.versions, "image": site.image})


def model(name: str, env: dict[str, str], cwd: str, site: Site = NODE) -> ModelFacts:
    where, path = locating.locate(name, cwd, locating.hub_cache(env, site.home), site=site)
    if path is None:
        return ModelFacts(None, None, name, where)
    files = [path, *glob.glob(os.path.join(glob.escape(path), "*.safetensors"))]
    weights = [os.stat(file) for file in files if os.path.isfile(file)]
    size = sum(status.st_size for status in weights)
    changed_at = max((int(status.st_mtime) for status in weights), default=None)
    return ModelFacts(read_json(os.path.join(path, "config.json")), size or None, name, where, changed_at)


def _model_names(argv: list[str], engine: EngineTraits, is_python: bool) -> dict[str, str]:
    names = {}
    for role, flags in engine.model_flags.items():
        values = [value for value in (flag_value(argv, flag) for flag in flags) if value]
        if values:
            names[role] = values[0]
    positional = [after for word, after in zip(argv, argv[1:]) if word in ("serve", "-m") and not after.startswith("-")]
    if "model" not in names and positional and (not is_python or "serve" in argv):
        return {"model": positional[-1], **names}
    return names


def _site_of(status: RunStatus) -> Site:
    if status.network is None:
        return NODE
    from servedeck.backends.agent.containers import sites

    return sites.of_running(status.network)


def of_server(status: RunStatus, engine: EngineTraits, gpus: Gpus) -> Facts:
    pid = status.pid or 0
    site = _site_of(status)
    argv = procs.argv(pid)
    cwd = procs.link(f"/proc/{pid}/cwd") or (site.cwd if site.is_container else "")
    env = procs.environ(pid) or site.env
    # Another user's program is never run to ask for its version, unless that happens inside its container.
    may_run = argv and (site.is_container or (procs.owner(pid) == procs.owner(os.getpid()) and not status.network))
    lookup = Lookup(None, None)
    if may_run:
        lookup = site.look_up(argv[0], "", env, cwd, []) or lookup
    cards = [GpuFacts(gpu.total_mib, gpu.index, gpu.uuid, gpu.name) for gpu in gpus.readings()]
    return Facts(
        code(lookup.program, lookup.python, engine.package, env, cwd, site),
        {role: model(name, env, cwd, site) for role, name in _model_names(argv, engine, bool(lookup.python)).items()},
        HardwareFacts(cards, gpus.driver, os.uname().release, os.cpu_count()),
    )
