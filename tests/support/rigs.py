"""The real programs that tests run against. `scripts/install-rigs` installs them."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
FIXTURES = REPOSITORY / "tests" / "fixtures"
RIGS = Path(os.environ.get("SERVEDECK_RIGS") or Path.home() / ".cache" / "servedeck-rigs")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# PYTHONPATH would lead to the scripted server.
SGLANG_ENV = {"HF_HOME": str(RIGS / "huggingface"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}


def require(found, what):
    """A missing component skips a user's tests, and fails them in CI."""
    if not found:
        stop = pytest.fail if os.environ.get("SERVEDECK_REQUIRE_RIGS") else pytest.skip
        stop(f"{what} is not installed; see tests/README.md")
    return str(found)


def require_linux():
    require(os.path.exists("/proc/self/stat"), "Linux")


def program(name):
    return require(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"), name)


def rig(path):
    return require((RIGS / path).exists() and RIGS / path, f"the rig {path}")


def sglang(version="1.0.1"):
    rig(f"huggingface/hub/models--{MODEL.replace('/', '--')}")
    return rig(f"sglang-{version}/bin/serve-cpu")


def vllm():
    return rig("vllm-0.16.0/bin/serve-cpu")


def llama():
    """The program and its model."""
    return rig("llama/env/bin/llama-server"), rig("llama/models/smollm2-135m-instruct-q8_0.gguf")


def torch_python():
    return rig("sglang-1.0.1/bin/python")


@functools.cache
def nvml_library():
    """The folder of the stand-in driver, built once for each version of its source."""
    source, folder = REPOSITORY / "tests" / "rigs" / "nvml.c", RIGS / "nvml"
    library = folder / "libnvidia-ml.so.1"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = folder / f"{os.getpid()}.so"
        subprocess.run([program("cc"), "-O2", "-shared", "-fPIC", "-pthread", "-o", scratch, source, "-lm"], check=True)
        scratch.replace(library)
    return str(folder)
