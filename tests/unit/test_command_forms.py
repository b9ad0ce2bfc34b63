"""Each command that starts an engine is found, split and written again, and nothing else is."""

import re

import pytest

from servedeck.backends.engines.registry import ENGINES, engine_of
from servedeck.backends.operations.import_files import from_text
from servedeck.backends.operations.server_specs import server_specs
from servedeck.backends.protocol.engines import is_title
from servedeck.profiles.model import Profile
from tests.support.described_launch import DescribedLaunch

ROUTERS = [
    "python3 -m sglang_router.launch_router",
    "python3 -m sglang_router launch",
    "python3 -m sglang_router.cli launch",
    "/env/bin/python3.11 /env/bin/smg launch",
    "sglang-router launch",
]


def found_as(line):
    """As the agent sees it in /proc."""
    words = "\0".join([*line.split(), ""])
    return [engine.name for engine in ENGINES.values() if re.match(engine.traits.process, words)]


def spec_of(engine, command, **keys):
    (spec,) = server_specs(Profile(engine=engine, command=command.split(), **keys), None, {})
    return spec


@pytest.mark.parametrize(
    ("engine", "command", "flags"),
    [
        ("llamacpp", "llama serve", "--model /m --ctx-size 512"),
        ("llamacpp", "/opt/llama/llama server", "--hf-repo org/model"),
        ("sglang", "/env/bin/python -m sglang.cli.main serve", "--model-path /m --tp-size 2"),
        ("sglang", "python -m sglang_router.launch_server", "--model-path /m --dp-size 2 --router-policy random"),
        ("sglang", "smg server", "--model-path /m"),
        *(("sglang", router, "--worker-urls http://a:1 http://b:1") for router in ROUTERS),
        ("vllm", "/env/lib/vllm/vllm-rs serve", "/m --python /env/bin/python"),
        ("vllm", "python -m vllm.entrypoints.launchers.api_server.entry", "--model /m"),
        ("vllm", "python -m vllm.entrypoints.openai.api_server", "--model /m"),
    ],
)
def test_a_command_is_found_imported_and_written_as_it_was(engine, command, flags):
    line = f"{command} {flags}"
    assert found_as(line) == [engine]
    profile = from_text(line).profile
    assert (profile.engine, profile.command) == (engine, command.split())
    (spec,) = server_specs(profile, None, {})
    assert spec.is_direct and spec.argv() == line.split()
    assert spec.is_router == (command in ROUTERS)


@pytest.mark.parametrize(
    "line",
    [
        "llama serve --help",
        "llama serve -m /m -h",
        "llama serve --list-devices",
        "llama-server -lv 4 --version",
        "llama cli -m /m",
        "llama",
        "/env/bin/python /env/bin/llama stack run serve",
        "ollama serve",
        "/usr/local/bin/ollama serve",
        "/env/bin/python /env/bin/vllm bench serve --model /m",
        "/env/bin/python /env/bin/vllm preload --model /m",
        "/env/bin/python /env/bin/vllm serve --help=all",
        "vllm-rs bench serve",
        "vllm-rs frontend",
        "python -m sglang.cli.main generate",
        "python /env/bin/sglang serve /m --dry-run",
        "python -m sglang.srt.weight_cache.daemon --model-path /m",
        "python /env/bin/smg launch --help",
        "sglang::scheduler",
        "sglang::detokenizer_router",
        "pgrep sglang::router",
    ],
)
def test_what_serves_nothing_is_not_found(line):
    assert found_as(line) == []


@pytest.mark.parametrize("cmdline", ["sglang::router", "sglang::router\0\0\0", "sglang::router     "])
def test_a_renamed_router_is_found_but_its_title_is_no_command(cmdline):
    sglang = ENGINES["sglang"]
    argv = [cmdline.rstrip("\0")]
    assert re.match(sglang.traits.process, cmdline) and is_title(argv)
    assert sglang.topology.role_of(sglang.settings_of(argv)) == "router"
    assert not sglang.program.entry.match(cmdline)
    assert not is_title(["/opt/a::b/llama-server"])


def test_the_separator_of_vllm_rs_is_no_flags_value():
    imported = from_text("vllm-rs serve /m --port 8001 -- --max-num-seqs 4")
    assert imported.profile.flags == {"model": "/m", "port": 8001, "max-num-seqs": 4}
    assert imported.notes == ("Line 1: The words -- belong to no flag.",)


@pytest.mark.parametrize(
    ("command", "keys", "port"),
    [
        ("llama serve", {}, 9931),
        ("numactl -N 0 /opt/llama server", {}, 9931),
        ("llama serve", {"flags": {"port": 8080}}, 8080),
        ("llama serve", {"env": {"LLAMA_ARG_PORT": "8081"}}, 8081),
        ("llama-server", {}, 8080),
    ],
)
def test_the_port_that_llama_cpp_is_expected_on(command, keys, port):
    assert spec_of("llamacpp", command, **keys).port == port


@pytest.mark.parametrize(
    ("engine", "command", "host"),
    [
        ("vllm", "vllm serve", "0.0.0.0"),
        ("vllm", "vllm-rs serve", "127.0.0.1"),
        ("sglang", "sglang serve", "127.0.0.1"),
        ("sglang", "smg launch", "0.0.0.0"),
    ],
)
def test_the_address_that_a_command_listens_on_by_itself(engine, command, host):
    assert ENGINES[engine].program.host_of(command.split()) == host


@pytest.mark.parametrize(
    ("engine", "command"),
    [("llamacpp", "/b/llama serve"), ("llamacpp", "/b/llama-server"), ("vllm", "vllm-rs serve"), ("vllm", "./start")],
)
def test_a_bare_program_gets_its_subcommand(engine, command):
    assert ENGINES[engine].program.completed(command.split()[0]) == command.split()


def test_a_launch_of_llama_cpp_1_0_is_marked_in_its_log():
    first_line = "0.00.004.116 I cmn  common_param: common_params_print_info: verbosity = 3 (adjust with the\n"
    assert engine_of(f"server_args={{}}\n{first_line}") is ENGINES["llamacpp"]


@pytest.mark.parametrize(
    ("engine", "flags"),
    [("sglang", {"weight-cache-mode": "client"}), ("vllm", {"load-format": "ipc_cache"})],
)
def test_memory_that_may_hold_its_own_weights_refuses_nothing(engine, flags):
    launch = DescribedLaunch(engine, {"tp": 2, **flags}, held_gib=(70, 50))
    assert {severity for severity, _ in launch.verdicts()} == {"warning"}
    assert "its own weights" in launch.launch_gpus().assumption
    assert not DescribedLaunch(engine, flags).launch_gpus().assumption
