"""The checks before a restart, on a node that is described and not real."""

from dataclasses import replace

import pytest

from servedeck.backends.agent.processes.supervisors import supervisor_in_cgroup
from servedeck.backends.nodes.state import Gpu, NodeState
from servedeck.backends.operations.checks import Checks
from servedeck.backends.operations.install import Install
from servedeck.backends.operations.server_specs import server_specs
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.masking import is_secret_variable, mask_text, split_argv
from servedeck.backends.protocol.operations.launching import Inspection, Space
from servedeck.backends.protocol.readings import DRIVER_MISMATCH
from servedeck.backends.protocol.xids import Xid
from servedeck.profiles.model import Profile

CONFIG = {"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 262144}
DRAFT = {"draft": ModelFacts({"max_position_embeddings": 131072}, None, "/d")}
EAGLE = {"speculative-algorithm": "EAGLE3"}
MODELS = {"model": ModelFacts(CONFIG, None, "/m")}
SPACE = Space("/s", state_writable=True, disk_free=2**40, shm_free=2**34)
INSPECTION = Inspection("/python3", "/python3", cwd_exists=True, env={}, models=MODELS, space=SPACE)


def problems(flags, inspected, gpu_note=None, **trouble):
    profile = Profile(engine="sglang", flags={"model-path": "/m", "tp-size": 2, **flags})
    (spec,) = server_specs(profile, None, {})
    gpus = (
        ()
        if gpu_note
        else tuple(Gpu(index, used_mib=0, free_mib=80000, total_mib=80000, **trouble) for index in range(8))
    )
    node = NodeState("n", "ssh", gpus=gpus, gpu_note=gpu_note)
    install = Install(replace(INSPECTION, **inspected), spec.settings, True, {}, why_no_catalog="slow")
    found = Checks(spec, profile, node, install, []).all()
    return [(problem.severity, problem.cause) for problem in found]


@pytest.mark.parametrize(
    ("flags", "inspected", "expected"),
    [
        ({}, {}, None),
        ({"tp-size": 8}, {}, ("error", "parallelism_mismatch")),
        ({"tp-size": 4, "dp-size": 4}, {}, ("error", "parallelism_mismatch")),
        ({}, {"env": {"CUDA_VISIBLE_DEVICES": "0,9"}}, ("error", "parallelism_mismatch")),
        ({"context-length": 300000}, {}, ("error", "context_exceeds_model")),
        (EAGLE, {"models": MODELS | DRAFT}, ("error", "context_exceeds_model")),
        ({**EAGLE, "context-length": 131072}, {"models": MODELS | DRAFT}, None),
        ({}, {"models": {"model": ModelFacts(None, None, "/m", "missing")}}, ("error", "model_unavailable")),
        ({"port": 99999}, {}, ("error", "bad_flag")),
        ({}, {"cwd_exists": False}, ("error", "broken_install")),
        ({}, {"env": {"http_proxy": "http://proxy"}}, ("warning", "warmup_unreachable")),
        ({}, {"env": {"http_proxy": "http://proxy", "no_proxy": "127.0.0.1"}}, None),
        ({}, {"space": replace(SPACE, shm_free=64 << 20)}, ("warning", "shm_too_small")),
        ({}, {"space": replace(SPACE, disk_free=0)}, ("error", "disk_full")),
    ],
)
def test_a_check(flags, inspected, expected):
    found = problems(flags, inspected)
    found.remove(("warning", None))  # the flags could not be checked, and it says so
    assert found == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("trouble", "expected"),
    [
        ({"problem": "needs a reset"}, ("error", "cuda_fault")),
        ({"age_s": 20}, ("warning", "cuda_fault")),
        ({"xids": (Xid(79, 1),)}, ("warning", "cuda_fault")),
        ({"ecc_errors": 2}, ("warning", "cuda_fault")),
        ({"gpu_note": DRIVER_MISMATCH}, ("error", "broken_install")),
    ],
)
def test_a_gpu_in_trouble_does_not_pass(trouble, expected):
    assert set(problems({}, {}, **trouble)) == {("warning", None), expected}


@pytest.mark.parametrize(
    ("cgroup", "owner"),
    [
        ("0::/system.slice/llm.service", "systemd (llm.service)"),
        ("0::/user.slice/user-1000.slice/user@1000.service/app.slice/llm.service", "systemd (llm.service)"),
        ("0::/system.slice/docker-3f2a.scope", "a container runtime"),
        ("0::/kubepods.slice/pod1/cri-containerd-9.scope", "a container runtime"),
        ("0::/system.slice/slurmstepd.scope/job_7/step_0", "Slurm"),
        ("0::/user.slice/user-1000.slice/session-4.scope", None),
        ("0::/system.slice/ssh.service", None),
    ],
)
def test_a_supervisor_is_told_from_a_login(cgroup, owner):
    assert supervisor_in_cgroup(cgroup) == owner


@pytest.mark.parametrize(
    "text",
    [
        "ServerArgs(api_key='s3cr3t', port=1)",
        "{'api_key': ['s3cr3t'], 'port': 1}",
        '{"admin_api_key": "s3cr3t"}',
        "serve --api-key s3cr3t --port 1",
        "serve --hf-token=s3cr3t",
        "Authorization: Bearer s3cr3t",
        "http://user:s3cr3t@proxy:3128",
    ],
)
def test_a_secret_is_masked_by_its_place_alone(text):
    assert "s3cr3t" not in mask_text(text)


def test_what_is_no_secret_is_left_alone():
    text = "api_key=None, max_total_tokens=4096, tokenizer_path='/m', the password is wrong"
    assert mask_text(text, ["4096"]) == text
    assert split_argv(["--api-key", "a", "b", "--port", "1"]) == (
        ["--api-key", "<secret>", "<secret>", "--port", "1"],
        {"api-key": "a", "api-key#2": "b"},
    )
    assert is_secret_variable("HF_TOKEN", "abcd") and not is_secret_variable("TOKENIZERS_PARALLELISM", "false")
