"""Finds a Python that the probe's ranks can run under."""

from __future__ import annotations

import os
import sys

from servedeck.backends.agent.background import run_command
from servedeck.backends.agent.installs.programs import find_program
from servedeck.backends.agent.launchers.resolving import Resolver
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.operations.launching import Command
from servedeck.backends.protocol.operations.measuring import FindTorch, HasNccl, TorchSearch
from servedeck.backends.protocol.words import Variable

_HAS_TORCH = "import importlib.util as u, sys; sys.exit(u.find_spec('torch') is None)"
_HAS_NCCL = "import sys, torch.distributed as d; sys.exit(not d.is_nccl_available())"


def environment(records: Records, variables: dict[str, str]) -> dict[str, str]:
    """The login's environment with a server's variables, less its secrets. NCCL has only the variables given."""
    inherited: dict[str, Variable] = {name: value for name, value in variables.items() if value != masking.MASK}
    env = Resolver(records, Command([], inherited)).env
    return {name: value for name, value in env.items() if name in variables or not name.startswith("NCCL_")}


def find_torch(records: Records, request: FindTorch) -> TorchSearch:
    env = environment(records, request.env)
    names = list(request.candidates)
    if request.also_defaults:
        names += [sys.executable, "python3"]
    rejected: list[str] = []
    for name in names:
        python = find_program(name, env, os.getcwd())
        if python and run_command([python, "-c", _HAS_TORCH], 30, env)[0] == 0:
            return TorchSearch(python, tuple(rejected))
        rejected.append(f"{python} has no torch" if python else f"{name} does not exist")
    return TorchSearch(None, tuple(dict.fromkeys(rejected)))


def has_nccl(records: Records, request: HasNccl) -> bool:
    return run_command([request.python, "-c", _HAS_NCCL], 120, environment(records, request.env))[0] == 0
