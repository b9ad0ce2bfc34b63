"""Installs into a clean environment outside the checkout. It needs the package index."""

import subprocess
import sys

import pytest

from tests.support.rigs import REPOSITORY


def run(*words):
    return subprocess.check_output(list(map(str, words)), text=True)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_status_and_the_demo_work_and_torch_is_not_pulled_in(box, tmux, source):
    programs = box.root / "env" / "bin"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", box.root / "dist", REPOSITORY)
    packages = list(box.root.glob("dist/*.whl")) or [f"git+{REPOSITORY.as_uri()}"]
    run(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--quiet", "--no-compile", *packages)
    installed = {path.name for path in programs.parent.glob("lib/*/site-packages/*")}
    assert "servedeck" in installed and not {"torch", "tui", "backends", "profiles", "tests"} & installed

    if source == "git":  # the same files as the wheel's
        box.program = programs / "servedeck"
        assert "No server is running" in box.run("status").stdout
        return
    tmux.shell(f"{programs}/servedeck status && {programs}/servedeck demo; echo exited $?")
    tmux.see("giant run 3  READY", 180)
    tmux.see(r"[1-9]\d* running")
    tmux.press("b")
    tmux.confirm("in use")
    tmux.see("sample:", 120)
    tmux.press("o")
    tmux.see("example +docker")
    tmux.press("Escape", "q")
    tmux.see(r"(?s)No server is running.*exited 0")
    assert list((box.root / "local").glob("servedeck-demo-*")) == []
