"""The program that is sent to a node."""

import functools
import importlib.util
from pathlib import Path

from servedeck.backends.agent import boot

BACKENDS = Path(__file__).parent.parent
SHIPPED = (
    "__init__.py",
    "protocol/**/*.py",
    "agent/**/*.py",
    "engines/**/__init__.py",
    "engines/reading/**/*.py",
    "engines/*/reader.py",
    "engines/*/meter.py",
    "engines/*/log_patterns.py",
    "engines/sglang/graphs.py",
)
"""The files of `backends` that travel. They use the standard library of Python 3.8 alone."""


def shipped_modules() -> dict[str, Path]:
    modules = {}
    for pattern in SHIPPED:
        for path in BACKENDS.glob(pattern):
            parts = path.relative_to(BACKENDS).with_suffix("").parts
            name = ".".join(("servedeck", "backends", *parts))
            modules[name.removesuffix(".__init__")] = path
    return modules


@functools.cache
def payload(replaced: tuple[tuple[str, Path], ...] = (), on_this_machine: bool = False) -> bytes:
    """The agent and pynvml, whose licence notice travels with it. The demo replaces some modules."""
    pynvml = importlib.util.find_spec("pynvml")
    assert pynvml and pynvml.origin
    modules = {**shipped_modules(), "pynvml": Path(pynvml.origin), **dict(replaced)}
    sources = {"servedeck": ""}
    files = {}
    for name, path in modules.items():
        if on_this_machine:
            files[name] = str(path)
        else:
            sources[name] = path.read_text(encoding="utf-8")
    return boot.Bundle(sources, files).pack(boot.AGENT_MODULE)
