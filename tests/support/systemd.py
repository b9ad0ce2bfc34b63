"""Scripted `systemctl`, `journalctl` and `systemd-run` on a box's PATH, over a manager that really runs the units."""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import rigs

PROGRAMS = Path(__file__).with_name("scripted_systemd")


def _service(name):
    return name if name.endswith(".service") else f"{name}.service"


class Systemd:
    def __init__(self, box):
        self.box, self.root = box, box.root / "systemd"
        self.folders = {"user": Path(box.env["XDG_CONFIG_HOME"], "systemd", "user"), "system": self.root / "system"}
        for name in ("systemctl", "journalctl", "systemd-run"):
            argv = [sys.executable, "-ES", str(PROGRAMS / f"{name.replace('-', '_')}.py"), str(self.root)]
            box.write(f"systemd/bin/{name}", f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n').chmod(0o755)
        (self.root / "run").mkdir(mode=0o700)
        (self.root / "run" / "systemd").mkdir()
        box.env["PATH"] = f"{self.root / 'bin'}:{box.env['PATH']}"
        box.env["XDG_RUNTIME_DIR"] = str(self.root / "run")
        settings = {
            "folders": {scope: str(folder) for scope, folder in self.folders.items()},
            "environment": {name: box.env[name] for name in ("HOME", "LANG", "SERVEDECK_SCOPE", "XDG_RUNTIME_DIR")},
        }
        # The manager is outside the box's scope, as the real one is not the operator's process.
        argv = [sys.executable, "-ES", PROGRAMS / "manager.py", json.dumps(settings)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.manager = subprocess.Popen(argv, cwd=self.root, env={}, start_new_session=True, **pipes)
        assert self.manager.stdout.readline(), "the manager did not start"

    def write_unit(self, name, text, scope="user", reload=True):
        """The name may be a drop-in's, such as llm.service.d/more.conf. Returns the file's path."""
        path = self.folders[scope] / (name if "/" in name else _service(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if reload:
            self.systemctl(f"--{scope}", "daemon-reload")
        return path

    def _run(self, program, words, status=0):
        scope = [] if {"--user", "--system"} & set(words) else ["--user"]
        argv = [self.root / "bin" / program, *scope, *map(str, words)]
        done = subprocess.run(argv, env={**self.box.env, "AS_ADMINISTRATOR": "1"}, capture_output=True, text=True)
        assert done.returncode == status, f"{words} exited with {done.returncode}\n{done.stdout}{done.stderr}"
        return done.stdout

    def systemctl(self, *words, status=0):
        """For user units. With --system it acts as the administrator, which nothing in the box can."""
        return self._run("systemctl", words, status)

    def journalctl(self, *words):
        return self._run("journalctl", words)

    def show(self, unit, scope="user"):
        return dict(line.split("=", 1) for line in self.systemctl(f"--{scope}", "show", unit).splitlines())

    def next_death_is_oom(self, unit):
        """When its main process next ends unasked, the result is oom-kill."""
        self.box.write(f"systemd/oom/{_service(unit)}", "")

    def verify(self, unit, scope="user"):
        """The real systemd reads the unit and its drop-ins, and must have nothing to say about them."""
        env = {"SYSTEMD_UNIT_PATH": f"{self.folders[scope]}:"}
        env |= {name: self.box.env[name] for name in ("HOME", "TMPDIR")}
        argv = [
            rigs.program("systemd-analyze"),
            f"--{scope}",
            "verify",
            "--man=no",
            self.folders[scope] / _service(unit),
        ]
        with tempfile.TemporaryDirectory(dir="/tmp") as short:  # the machine's own units put sockets there
            done = subprocess.run(argv, env={**env, "XDG_RUNTIME_DIR": short}, capture_output=True, text=True)
        assert (done.returncode, done.stdout + done.stderr) == (0, ""), done.stdout + done.stderr

    def close(self):
        """The manager kills its units and ends when its input does."""
        self.manager.communicate()
