"""Finds a command's program and its interpreter, and says why one cannot run."""

from __future__ import annotations

import contextlib
import os
import re
import shutil

SHELLS = ("sh", "bash", "dash", "zsh")
WINDOWS_LINES = "has Windows line endings (CRLF), so it cannot run. Convert it with dos2unix."
PYTHON_PATH = re.compile(r"(?:\S*/)?python[\d.]*t?")
"""The name of a Python interpreter, with or without its folder."""


def find_program(name: str, env: dict[str, str], cwd: str) -> str | None:
    name = os.path.expanduser(name)
    found = shutil.which(os.path.join(cwd, name) if "/" in name else name, path=env.get("PATH", os.defpath))
    return os.path.abspath(found) if found else None


def _start_of(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read(4096)
    except OSError:
        return None


def why_not_runnable(argv: list[str], env: dict[str, str], cwd: str) -> str | None:
    """Why the kernel or a shell would refuse a command whose program exists, or None."""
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
    if PYTHON_PATH.fullmatch(os.path.basename(program)):
        return program
    with contextlib.suppress(OSError), open(program, "rb") as file:
        first = file.readline(512).decode(errors="replace")
        interpreter_words = first[2:].split() if first.startswith("#!") else []
        for word in interpreter_words:
            if PYTHON_PATH.fullmatch(os.path.basename(word)):
                return find_program(word, env, cwd)
    folder = os.path.dirname(program)
    return os.path.join(folder, "python") if os.path.exists(os.path.join(folder, "..", "pyvenv.cfg")) else None


def find_py_spy(pythons: list[str]) -> str | None:
    return shutil.which("py-spy", path=os.pathsep.join([*map(os.path.dirname, pythons), os.environ.get("PATH", "")]))
