"""Runs tests/gpu/test_engine.py as a user would, on a machine that only seems to have a GPU."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass

from tests.support import rigs
from tests.support.box import is_alive
from tests.support.waiting import wait_for

HELD_MIB = 40_000
ROW = re.compile(r"^\| (.+?) \| (passed|FAILED|skipped|not reached) \| \d+ \| (.*) \|$", re.MULTILINE)
NVIDIA_SMI = """\
import os, pynvml
pynvml.nvmlInit()
gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
memory = pynvml.nvmlDeviceGetMemoryInfo(gpu, version=pynvml.nvmlMemory_v2)
used_mib = memory.used >> 20
if os.path.exists({launched!r}):
    used_mib += {error_mib}
names = [pynvml.nvmlDeviceGetUUID(gpu), pynvml.nvmlDeviceGetName(gpu), "stand-in"]
print(*names, used_mib, memory.total >> 20, sep=", ")
"""


@dataclass(frozen=True)
class Row:
    """One check in the report."""

    check: str
    outcome: str
    seen: str


class Rehearsal:
    """The stand-in driver with an nvidia-smi over it. GPU 0 holds memory while the engine's process lives."""

    def __init__(self, box):
        self.box = box
        self.folder = box.root / "report" / "engine"
        self.pid_file = box.root / "engine.pid"
        self.holder = None
        self.env = {
            # The CPU budget is set on 8 stand-in GPUs. On one, whose driver costs nothing, nvitop and the console tie.
            **box.gpu_env(8),
            **rigs.SGLANG_ENV,
            "SGLANG_USE_CPU_ENGINE": "1",
            "PATH": f"{box.root / 'bin'}:{os.environ['PATH']}",
            "SERVEDECK_GPU_MODEL": rigs.MODEL,
            "SERVEDECK_GPU_PYTHON": rigs.torch_python(),
            "SERVEDECK_GPU_REPORT": str(self.folder.parent),
            "SERVEDECK_GPU_STREAMS": "4",
        }
        self.install_nvidia_smi(error_mib=0)

    def install(self, name, text):
        path = self.box.write(f"bin/{name}", text)
        path.chmod(0o755)
        return path

    def install_nvidia_smi(self, error_mib):
        """It is wrong by `error_mib` from the first launch on."""
        script = NVIDIA_SMI.format(launched=str(self.pid_file), error_mib=error_mib)
        self.install("nvidia-smi", f"#!{sys.executable}\n{script}")

    def use_engine(self, *argv):
        script = f'#!/bin/sh\necho $$ >{self.pid_file}\nexec {shlex.join(argv)} "$@"\n'
        self.env["SERVEDECK_GPU_COMMAND"] = str(self.install("serve", script))

    def use_h200_replay(self):
        self.box.write("replay/sglang/launch_server.py", "from tests.support.h200_replay import main\nmain()\n")
        python_path = f"PYTHONPATH={self.box.root / 'replay'}:{rigs.REPOSITORY}"
        self.use_engine("env", python_path, sys.executable, "-m", "sglang.launch_server")

    def update_gpu(self):
        pid = self.pid_file.read_text().strip() if self.pid_file.exists() else ""
        holder = pid if pid and is_alive(int(pid)) else None
        if holder == self.holder:
            return
        self.holder = holder
        if holder:
            self.box.gpu_state(f"0 used {HELD_MIB}", f"0 proc {holder} {HELD_MIB}")
        else:
            self.box.gpu_state()

    def run(self, *options):
        """The rows of the report that it wrote."""
        # The options of scripts/run_tests.py.
        argv = [sys.executable, "-m", "pytest", "--numprocesses=3", "--dist=loadgroup", "-p", "no:cacheprovider"]
        argv += [f"--basetemp={self.box.root / 'tmp'}", "tests/gpu/test_engine.py", *options]
        # A short TMPDIR, since SGLang puts Unix sockets there.
        env = {**self.env, "TMPDIR": "/tmp"}
        process = self.box.spawn(argv, env, cwd=rigs.REPOSITORY, stderr=subprocess.STDOUT)

        def has_ended():
            self.update_gpu()
            return process.poll() is not None

        wait_for(has_ended, 1500)
        report = (self.folder / "report.md").read_text()
        print(report)
        rows = [Row(*cells) for cells in ROW.findall(report)]
        assert (process.returncode != 0) == any(row.outcome == "FAILED" for row in rows)
        return rows
