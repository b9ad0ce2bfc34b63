"""Servers that were started with an engine's less usual commands, and one that has lost its command line."""

import subprocess
import sys

import pytest

from servedeck.backends.agent.processes import procs
from tests.support import rigs
from tests.support.box import is_alive
from tests.support.waiting import wait_for

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
LLAMA = """#!/bin/bash
case $1 in
  serve) LD_PRELOAD={shim} exec -a "$0" {server} "$@" ;;
  --version) exec {server} --version ;;
  *) echo "Usage: llama <command> [options]" ;;
esac
"""
"""The commands of llama.cpp 1.0, in front of the real llama-server."""


def test_llama_serve_is_imported_checked_by_its_own_help_and_restarted(box):
    server, model = rigs.llama()
    shim = box.root / "subcommand.so"
    source = rigs.REPOSITORY / "tests" / "rigs" / "subcommand.c"
    subprocess.run([rigs.program("cc"), "-shared", "-fPIC", "-o", shim, source, "-ldl"], check=True)
    llama = box.write("bin/llama", LLAMA.format(shim=shim, server=server))
    llama.chmod(0o755)
    box.spawn([llama, "serve", "-m", model, "--port", box.port, "-c", 256, "-t", 1], **QUIET)
    assert box.json("wait", "--timeout=60")["engine"] == "llamacpp"
    assert box.json("profile", "import", "llm", "--from=local")["command"] == [str(llama), "serve"]
    assert "Did you mean ctx-size" in box.run("check", "llm", "--set=ctx-sise=1", status=1).stdout
    restarted = box.up("ctx-size=512", options=["--replace"])
    assert (restarted["kv_tokens"], procs.argv(restarted["pid"])[:2]) == (512, [str(llama), "serve"])


@pytest.mark.parametrize(
    ("module", "subcommand", "model_flag"),
    [("sglang.cli.main", ["serve"], "--model-path"), ("vllm.entrypoints.launchers.api_server.entry", [], "--model")],
)
def test_a_module_is_imported_and_restarted_with_the_same_words(box, module, subcommand, model_flag):
    script = f"import sys, scripted; scripted.main(sys.argv[{len(subcommand) + 1}:])"
    box.write(f"site/{module.replace('.', '/')}.py", script)
    flags = [model_flag, str(box.root / "model"), "--port", str(box.port)]
    argv = [sys.executable, "-S", "-m", module, *subcommand, *flags]
    box.spawn(argv, **QUIET)
    box.run("wait", "--timeout=60")
    box.run("profile", "import", "llm", "--from=local")
    assert procs.argv(box.up(options=["--replace"])["pid"]) == argv


def test_a_renamed_router_is_listed_and_is_never_stopped_for_a_launch_that_needs_its_command(box):
    """Python reads the script from its input, so that the title is all of its command line."""
    script = box.write("router.py", f"import scripted; scripted.main(['--port', '{box.port}'])")
    with script.open() as source:
        router = box.spawn(["sglang::router"], executable=sys.executable, stdin=source, **QUIET)
    wait_for(lambda: procs.port_holder(box.port))
    assert [(server["engine"], server["pid"]) for server in box.servers()] == [("sglang", router.pid)]
    for source in ("--from=local", "--run=1"):
        assert "renamed its process to sglang::router" in box.run("profile", "import", "r", source, status=2).stderr
    box.profile("title", command=["sglang::router"])
    assert "cannot be read" in box.run("up", "title", "--replace", "--force", "--yes", status=2).stderr
    assert is_alive(router.pid)
    box.run("down", "--yes")
    assert router.wait() is not None
