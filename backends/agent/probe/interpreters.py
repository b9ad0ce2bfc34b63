"""Finds a Python that the probe's ranks can run under."""

from __future__ import annotations

import os
import sys

from servedeck.backends.agent.installs.site import Site
from servedeck.backends.agent.launchers.resolving import Resolver
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.launchers import LauncherSettings
from servedeck.backends.protocol.operations.launching import Command
from servedeck.backends.protocol.operations.measuring import FindTorch, HasNccl, TorchSearch
from servedeck.backends.protocol.words import Variable

_HAS_TORCH = "import importlib.util as u, sys; sys.exit(u.find_spec('torch') is None)"
_HAS_NCCL = "import sys, torch.distributed as d; sys.exit(not d.is_nccl_available())"


def environment(
    records: Records, variables: dict[str, str], launcher: LauncherSettings | None
) -> tuple[Site, dict[str, str]]:
    """The site's environment with a server's variables, less its secrets. NCCL has only the variables given."""
    inherited: dict[str, Variable] = {name: value for name, value in variables.items() if value != masking.MASK}
    resolved = Resolver(records, Command([], inherited, launcher=launcher))
    env = {name: value for name, value in resolved.env.items() if name in variables or not name.startswith("NCCL_")}
    return resolved.site, env


def find_torch(records: Records, request: FindTorch) -> TorchSearch:
    site, env = environment(records, request.env, request.launcher)
    names = list(request.candidates)
    if request.also_defaults:
        names += ["python3"] if site.is_container else [sys.executable, "python3"]
    cwd = site.cwd if site.is_container else os.getcwd()
    rejected: list[str] = []
    for name in names:
        lookup = site.look_up(name, "", env, cwd, [])
        python = lookup.program if lookup else None
        if python and site.run([python, "-c", _HAS_TORCH], 30, env, cwd)[0] == 0:
            return TorchSearch(python, tuple(rejected))
        rejected.append(f"{python} has no torch" if python else f"{name} does not exist")
    return TorchSearch(None, tuple(dict.fromkeys(rejected)))


def has_nccl(records: Records, request: HasNccl) -> bool:
    site, env = environment(records, request.env, request.launcher)
    return site.run([request.python, "-c", _HAS_NCCL], 120, env, "/")[0] == 0
