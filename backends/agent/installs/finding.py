"""Finds the engines that are installed on the node. An SSH login's PATH rarely has them."""

from __future__ import annotations

import glob
import os
import shutil

from servedeck.backends.agent.installs.paths import usual_places
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.operations.models import FindEngines, InstalledEngine

USUAL_FOLDERS = (
    "~/*/bin",
    "~/.*/bin",
    "~/*/*venv*/bin",
    "~/*/.venv/bin",
    "~/*/build/bin",
    "~/*envs/*/bin",
    "~/.*envs/*/bin",
    "~/*/envs/*/bin",
    "~/.*/envs/*/bin",
    "/opt/*/bin",
    "/opt/*/build/bin",
    "/opt/*/envs/*/bin",
)


def _folders(known: list[str]) -> list[str]:
    """The folders to search for programs. Those that engines have run from come first."""
    folders = [os.path.dirname(program) for program in known]
    folders += os.environ.get("PATH", "").split(os.pathsep)
    for pattern in usual_places(USUAL_FOLDERS):
        folders += sorted(glob.glob(pattern))
    distinct: dict[str, str] = {}
    for folder in filter(os.path.isabs, folders):
        distinct.setdefault(os.path.realpath(folder), folder)
    return list(distinct.values())


def _package_in(folder: str, engine: str, package: str, python_path: list[str]) -> InstalledEngine | None:
    python = shutil.which("python", path=folder) or shutil.which("python3", path=folder)
    sites = [*map(glob.escape, python_path), os.path.join(glob.escape(folder), "..", "lib", "python*", "*-packages")]
    found = [path for site in sites for path in glob.glob(os.path.join(site, f"{package}-*.dist-info"))]
    if not (python and found):
        return None
    return InstalledEngine(engine, python, os.path.basename(found[0])[len(package) + 1 : -len(".dist-info")])


def _program_in(folder: str, engine: str, name: str) -> InstalledEngine | None:
    program = shutil.which(name, path=folder)
    return InstalledEngine(engine, program) if program else None


def find_engines(engines: dict[str, EngineTraits], request: FindEngines) -> list[InstalledEngine]:
    first_on_path = os.path.dirname(shutil.which("python3") or "")
    python_path = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    found = []
    for folder in _folders(request.known):
        for engine, name in request.programs.items():
            package = engines[engine].package
            if package:
                found.append(_package_in(folder, engine, package, python_path if folder == first_on_path else []))
            else:
                found.append(_program_in(folder, engine, name))
    return [installed for installed in found if installed]
