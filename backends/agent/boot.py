"""Carries the agent's modules over stdin and imports them from memory, so that nothing is installed."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import json
import sys
import zlib
from importlib.machinery import SourceFileLoader
from typing import Any

# This exact shape passes through bash, zsh, fish and tcsh: no newline, `!`, backslash or single quote.
BOOT = "import sys,zlib;b=sys.stdin.buffer;exec(zlib.decompress(b.read(int(b.readline()))))"
PYTHON_ARGUMENTS = ["-I", "-S", "-u", "-c", BOOT]
M_ARENA_MAX = -8
GREETING = b"servedeck-agent-1"
BOOT_MODULE = "servedeck.backends.agent.boot"
AGENT_MODULE = "servedeck.backends.agent.main"
KEEPER_MODULE = "servedeck.backends.agent.launchers.keeper"
WATCH_KEEPER_MODULE = "servedeck.backends.agent.monitoring.watch_keeper"


def _packed(text: str) -> bytes:
    body = zlib.compress(text.encode(), 3)
    return b"%d\n" % len(body) + body


class Bundle:
    """The modules that run on a node, and the importer that finds them there.

    A module comes as its text, or as its path where the node is the operator's own machine. Python's cached bytecode
    then spares compiling it.
    """

    def __init__(self, sources: dict[str, str], files: dict[str, str]) -> None:
        self.sources = sources
        self.files = files
        self._packages = {name.rpartition(".")[0] for name in [*sources, *files]}

    def source_of(self, name: str) -> str:
        if name in self.sources:
            return self.sources[name]
        with open(self.files[name], encoding="utf-8") as file:
            return file.read()

    def pack(self, entry: str) -> bytes:
        """What `BOOT` reads from stdin. The entry module's `main` gets this bundle and the next line."""
        program = f"{self.source_of(BOOT_MODULE)}\nstart({entry!r})\n"
        return _packed(program) + _packed(json.dumps([self.sources, self.files]))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.sources and name not in self.files:
            return None
        loader: Any = self
        return importlib.util.spec_from_loader(name, loader, is_package=name in self._packages)

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        cached = SourceFileLoader(name, self.files[name]).get_code(name) if name in self.files else None
        exec(cached or compile(self.sources[name], name, "exec", dont_inherit=True), module.__dict__)
        if not cached:
            return_memory()


def _call_libc(name: str, *arguments: int) -> None:
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import ctypes

        getattr(ctypes.CDLL(None), name)(*arguments)


def return_memory() -> None:
    """Gives freed memory back to the system.

    Compiling pynvml takes some 20 MB and reading a launch's log several, which the C library would otherwise keep.
    """
    _call_libc("malloc_trim", 0)


def start(entry: str) -> None:
    """The entry point on the node.

    It reads the modules from stdin separately, since this program's own text stays in memory for good.
    """
    stdin = sys.stdin.buffer
    bundle = Bundle(*json.loads(zlib.decompress(stdin.read(int(stdin.readline())))))
    sys.meta_path.insert(0, bundle)
    gc.disable()  # imports make many objects and no garbage
    if "pynvml" in bundle.sources:
        _call_libc("mallopt", M_ARENA_MAX, 1)  # or each thread keeps a heap of its own
        with contextlib.suppress(Exception):  # reading the GPUs reports that
            importlib.import_module("pynvml")  # first, so that the rest fills the gaps that its compiling leaves
    program = importlib.import_module(entry)
    gc.freeze()
    gc.enable()
    program.main(bundle, stdin.readline())
