"""The GPUs that a launch would take, and what each engine refuses of their free memory."""

import pytest

from servedeck.backends.engines.catalog import Catalog, Flag
from servedeck.backends.protocol.readings import GPU_LOST, UNKNOWN_ERROR
from tests.support.described_launch import GIB, RESERVED_MIB, DescribedLaunch, gpu

HALF_BUSY = (70, 70, 70, 70, 0, 0, 0, 0)
SGLANG = ["python3", "-m", "sglang.launch_server"]
REFUSED = [("error", "gpu_occupied")]
WARNED = [("warning", "gpu_occupied")]


def docker(*options):
    return {"command": ["docker", "run", *options, "image", *SGLANG]}


def visible(devices):
    return {"env": {"CUDA_VISIBLE_DEVICES": devices}}


def vllm_catalog(default_share, *switches):
    names = ("model", "tensor-parallel-size", "kv-cache-memory-bytes", "kv-transfer-config")
    flags = [Flag(name, (f"--{name}",), name) for name in names]
    flags += [Flag(name, (f"--{name}", f"--no-{name}"), name, switch=True) for name in switches]
    share = Flag("gpu-memory-utilization", ("--gpu-memory-utilization",), "share", default=default_share)
    return Catalog([*flags, share])


VLLM_0_16 = {"version": "0.16.0", "catalog": vllm_catalog(0.9)}
VLLM_0_35 = {"version": "0.35.0", "catalog": vllm_catalog(None, "enable-extensible-kv-cache")}


@pytest.mark.parametrize(
    ("engine", "flags", "profile", "taken"),
    [
        ("sglang", {"tp": 4}, {"gpus": [7, 6, 5, 4]}, [7, 6, 5, 4]),
        ("sglang", {"tp": 2}, visible("GPU-6a,GPU-4a"), [6, 4]),
        ("sglang", {"tp": 4}, docker("--gpus", '"device=4,5,6,7"'), [4, 5, 6, 7]),
        ("sglang", {"tp": 2}, docker("--gpus=device=7,5,capabilities=compute"), [5, 7]),
        ("sglang", {}, docker("--gpus", "device=4,5,6", "-e", "CUDA_VISIBLE_DEVICES=2"), [6]),
        ("sglang", {}, docker("--device", "nvidia.com/gpu=5"), [5]),
        ("sglang", {}, docker("--runtime", "nvidia", "--env=NVIDIA_VISIBLE_DEVICES=6"), [6]),
        ("sglang", {}, {**docker("--gpus", "all", "-e", "CUDA_VISIBLE_DEVICES"), "gpus": [7]}, [7]),
        ("sglang", {}, {"command": ["env", "CUDA_VISIBLE_DEVICES=5", "numactl", "-N", "1", *SGLANG]}, [5]),
        ("sglang", {"tp": 2, "base-gpu-id": 2}, visible("2,3,4,5"), [4, 5]),
        ("sglang", {"tp": 2, "base-gpu-id": 4, "gpu-id-step": 2}, {}, [4, 6]),
        ("sglang", {"dp": 2, "base-gpu-id": 5, "gpu-id-step": 2}, {}, [5, 7]),
        ("sglang", {"tp": 4, "dp": 4, "enable-dp-attention": True, "base-gpu-id": 4}, {}, [4, 5, 6, 7]),
        ("sglang", {"tp": 8, "base-gpu-id": 4}, {"nodes": ["a", "b"]}, [4, 5, 6, 7]),
        ("sglang", {"device": "cpu"}, {}, []),
        ("vllm", {"tp": 2, "device-ids": "5,7"}, {}, [5, 7]),
        ("vllm", {"device-ids": 3}, visible("1,2,3,4"), [4]),
        ("vllm", {"dp": 16, "tp": 2, "data-parallel-rank": 9}, visible("4,5"), [4, 5]),
        ("vllm", {"dp": 16, "data-parallel-size-local": 2}, visible("4,5,6"), [4, 5]),
        ("vllm", {"dp": 16, "dpl": 0}, {}, []),
        ("llamacpp", {}, visible("4,5"), [4, 5]),
        ("llamacpp", {"device": "CUDA6,CUDA4"}, {}, [6, 4]),
        ("llamacpp", {"split-mode": "none", "main-gpu": 5}, {}, [5]),
        ("llamacpp", {"tensor-split": "0,0,0,0,1,3"}, {}, [4, 5]),
        ("llamacpp", {"ngl": 0}, {}, []),
        ("llamacpp", {}, visible(""), []),
    ],
)
def test_a_launch_is_checked_on_the_gpus_that_it_takes(engine, flags, profile, taken):
    launch = DescribedLaunch(engine, flags, HALF_BUSY, profile=profile)
    assert [room.index for room in launch.launch_gpus().used] == taken
    assert not launch.launch_gpus().assumption
    assert launch.problems() == []


def test_free_memory_leaves_out_the_drivers_reserve():
    (room,) = DescribedLaunch("sglang", held_gib=(12,)).launch_gpus().used
    assert (room.total_mib, room.free_mib) == (80 * GIB + RESERVED_MIB, 68 * GIB)


@pytest.mark.parametrize("flags", [{"dp": 16, "dpb": "ray"}, {"tp": 16, "distributed-executor-backend": "ray"}])
def test_the_gpus_that_ray_chooses_are_unknown(flags):
    (problem,) = DescribedLaunch("vllm", flags, HALF_BUSY).problems()
    assert (problem.severity, problem.message) == ("warning", "The GPUs could not be checked. Ray chooses them.")


@pytest.mark.parametrize(
    ("install", "severity", "assumed"),
    [
        ({}, "warning", "serve.sh sets no GPUs"),
        ({"knows_all_flags": True}, "warning", "serve.sh sets the same flags and variables as in its last run"),
        ({"wrapper_env": {"CUDA_VISIBLE_DEVICES": "3,4"}, "wrapper_is_proven": True}, "warning", "the same GPUs"),
        ({"knows_all_flags": True, "wrapper_is_proven": True}, "error", ""),
    ],
)
def test_behind_a_wrapper_the_gpus_are_a_guess_until_it_has_been_seen(install, severity, assumed):
    wrapper = {"command": ["bash", "/opt/serve.sh"]}
    (problem,) = DescribedLaunch("sglang", {"tp": 2}, (70, 0, 0, 70, 0), profile=wrapper, install=install).problems()
    assert problem.severity == severity
    assert assumed in problem.message.partition("This assumes that")[2]


@pytest.mark.parametrize("start", ["CUDA_VISIBLE_DEVICES=4,5 exec", "export CUDA_VISIBLE_DEVICES='4,5';"])
def test_the_script_of_a_shell_is_read_word_by_word(start):
    command = ["bash", "-lc", f'{start} python3 -m sglang.launch_server "$@"', "sglang"]
    launch = DescribedLaunch("sglang", {"tp": 2}, HALF_BUSY, profile={"command": command})
    assert [room.index for room in launch.launch_gpus().used] == [4, 5]
    assert launch.problems() == []


def test_unlike_gpus_are_a_guess_unless_the_profile_fixes_their_order():
    gpus = (gpu(0, name="T1000"), gpu(1))
    assert "CUDA numbers" in DescribedLaunch("sglang", gpus=gpus).launch_gpus().assumption
    assert not DescribedLaunch("sglang", gpus=gpus, profile={"gpus": [1]}).launch_gpus().assumption


@pytest.mark.parametrize(
    ("engine", "flags", "keys", "severity"),
    [
        ("sglang", {"tp": 2}, {"profile": visible("0,9,1")}, "error"),
        ("sglang", {}, {"profile": visible("0,9")}, "warning"),
        ("sglang", {}, {"profile": docker("--gpus", "device=0,9")}, "error"),
        ("sglang", {"tp": 4, "gpu-id-step": 3}, {}, "error"),
        ("vllm", {"tp": 2, "device-ids": "1"}, {}, "error"),
        ("vllm", {"tp": 16}, {"version": "0.16.0"}, "error"),
        ("vllm", {"tp": 16}, {"version": "0.11.0"}, "warning"),
        ("llamacpp", {}, {"profile": {"gpus": [9]}}, "warning"),
        ("llamacpp", {"device": "CUDA9"}, {}, "error"),
    ],
)
def test_a_gpu_that_is_not_there(engine, flags, keys, severity):
    assert DescribedLaunch(engine, flags, **keys).verdicts() == [(severity, "parallelism_mismatch")]


@pytest.mark.parametrize(
    ("flags", "held_gib", "env", "expected"),
    [
        ({"mem-fraction-static": 0.88}, (12,), {}, WARNED),
        ({"tp": 2}, (29, 29), {}, WARNED),
        ({"tp": 2}, (7.9, 0), {}, WARNED),
        ({"tp": 2}, (8.1, 0), {}, REFUSED),
        ({"tp": 2}, (1, 0), {}, []),
        ({"tp": 2}, (30, 0), {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}, WARNED),
        ({"pp-size": 2}, (30, 0), {}, WARNED),
        ({"tp": 2, "dp": 2}, (30, 30, 0, 0), {}, WARNED),
        ({"tp": 2, "dp": 2}, (0, 0, 30, 0), {}, REFUSED),
    ],
)
def test_sglang_refuses_only_ranks_whose_free_memory_differs(flags, held_gib, env, expected):
    assert DescribedLaunch("sglang", flags, held_gib, profile={"env": env}).verdicts() == expected


@pytest.mark.parametrize(
    ("flags", "held_gib", "installed", "expected"),
    [
        ({}, (12,), VLLM_0_35, WARNED),
        ({"gpu-memory-utilization": 0.95}, (12,), VLLM_0_35, WARNED),
        ({"enable-extensible-kv-cache": False}, (12,), VLLM_0_35, REFUSED),
        ({"kv-cache-memory-bytes": "4G"}, (12,), VLLM_0_35, REFUSED),
        ({"kv-transfer-config": {"kv_connector": "NixlConnector"}}, (12,), VLLM_0_35, WARNED),
        ({}, (12,), VLLM_0_16, REFUSED),
        ({}, (7.5,), VLLM_0_16, WARNED),
        ({}, (12,), {}, WARNED),
        ({"tp": 2, "gpu-memory-utilization": 0.45}, (29, 0), VLLM_0_16, WARNED),
        ({"gpu-memory-utilization": 1}, (0,), VLLM_0_16, REFUSED),
        ({"gpu-memory-utilization": 1}, (0,), VLLM_0_35, []),
    ],
)
def test_vllm_needs_its_share_free_unless_it_caps_itself(flags, held_gib, installed, expected):
    flags = {"tensor-parallel-size" if name == "tp" else name: value for name, value in flags.items()}
    assert DescribedLaunch("vllm", flags, held_gib, **installed).verdicts() == expected


def test_the_share_that_is_offered_passes_and_the_refusal_names_the_holder():
    (problem,) = DescribedLaunch("vllm", {}, (12,), **VLLM_0_16).problems()
    assert "train.py (pid 900, bob)" in problem.message
    assert problem.fix.edits == ("gpu-memory-utilization=0.83",)
    assert DescribedLaunch("vllm", {"gpu-memory-utilization": 0.83}, (12,), **VLLM_0_16).verdicts() == WARNED


@pytest.mark.parametrize(
    ("engine", "readings", "severity"),
    [
        ("sglang", {"problem": UNKNOWN_ERROR}, "warning"),
        ("sglang", {"problem": UNKNOWN_ERROR, "total_mib": None}, "error"),
        ("sglang", {"problem": GPU_LOST}, "error"),
        ("llamacpp", {"problem": GPU_LOST}, "warning"),
    ],
)
def test_only_a_gpu_that_cannot_work_and_is_needed_refuses(engine, readings, severity):
    assert DescribedLaunch(engine, gpus=(gpu(0, **readings),)).verdicts() == [(severity, "cuda_fault")]
