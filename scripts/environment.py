"""Keeps the checkout installed in .venv, so that the system's own packages are never touched."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"


def prepare(extra: str = "") -> Path:
    """The folder of the environment's programs. It installs again only when pyproject.toml or the pins change."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"servedeck needs Python 3.11 or newer; this is {sys.version.split()[0]}.")
    python, stamp = VENV / "bin" / "python", VENV / f".installed-{extra}"
    pins = (ROOT / ".ci" / "constraints.txt").read_bytes() if os.environ.get("PIP_CONSTRAINT") else b""
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT) + pins).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return python.parent
    print(f"Installing into {VENV} ...", file=sys.stderr)
    pip = [str(python), "-m", "pip"]
    if subprocess.run([sys.executable, "-m", "venv", VENV], capture_output=True).returncode:
        # Debian and Ubuntu ship venv without its pip; the system's pip can still install into it.
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", VENV], check=True)
        pip = [sys.executable, "-m", "pip", "--python", str(python)]
    if subprocess.run([*pip, "install", "--quiet", "--editable", f"{ROOT}[{extra}]" if extra else ROOT]).returncode:
        sys.exit("The install failed. On Debian and Ubuntu, it needs the python3-venv package.")
    stamp.write_text(wanted)
    return python.parent


if __name__ == "__main__":
    prepare(*sys.argv[1:])
