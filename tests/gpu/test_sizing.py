"""Memory estimates beside real launches, with and without a draft. `fit` comes first, with no run to learn from."""

import shlex

import pytest

from tests.gpu.launches import PROFILE
from tests.gpu.steps import ON_ONE_GPU, bench_level, require_close
from tests.support import after_ready

pytestmark = ON_ONE_GPU
WEIGHTS_TOLERANCE = 0.03
TOKEN_SIZE_TOLERANCE = 0.01


def require_within_range(estimate, launch, note):
    assert estimate["verdict"] == "fits", estimate["why"]
    low, high = estimate["kv_tokens"]
    note(f"{launch.logged_kv_tokens:,} KV tokens; the estimate was {low:,} to {high:,}.")
    assert low <= launch.logged_kv_tokens <= high


def require_same_sizes(estimate, launch, note):
    note("GiB of weights:")
    require_close(estimate["memory_gib"]["weights"], launch.logged_weights_gib, WEIGHTS_TOLERANCE, note)
    note("Bytes a token:")
    require_close(estimate["kv_bytes_per_token"], launch.logged_bytes_per_token, TOKEN_SIZE_TOLERANCE, note)


def test_fit_agrees_with_the_first_launch(commands, launcher, settings, note):
    options = [f"--command={shlex.join(settings.command)}", f"--set=env.CUDA_VISIBLE_DEVICES={settings.gpu_index}"]
    estimate = commands.json("fit", settings.model, "--engine=sglang", *options)
    assert estimate["corrected_from_run"] is None
    launch = launcher.up("default-fraction", [])
    launch.require_ready()
    require_within_range(estimate, launch, note)
    require_same_sizes(estimate, launch, note)


@pytest.fixture(scope="module")
def draft_estimate(commands, settings):
    if not settings.draft_edits:
        pytest.skip("no draft model was named in SERVEDECK_GPU_DRAFT")
    (estimate,) = commands.json("check", PROFILE, *(f"--set={edit}" for edit in settings.draft_edits))["memory"]
    return estimate


@pytest.fixture(scope="module")
def draft_launch(draft_estimate, launcher, settings):
    launch = launcher.up("draft", settings.draft_edits)
    launch.require_ready()
    return launch


def test_the_plan_agrees_with_the_launch_of_a_draft_model(draft_estimate, draft_launch, note):
    require_within_range(draft_estimate, draft_launch, note)
    require_same_sizes(draft_estimate, draft_launch, note)
    assert draft_launch.document["kv_tokens"] == draft_launch.logged_kv_tokens


def test_the_accept_length_agrees_with_the_engines_log(draft_launch, launcher, commands, note):
    level = bench_level(commands, "--concurrency=4", "--requests=16", "--max-tokens=256", "--ignore-eos")
    logged = launcher.read_again(draft_launch).logged_accept_lengths
    note(f"{level['accept_length']} tokens a step; the log has {min(logged)} to {max(logged)}.")
    assert min(logged) - 0.01 <= level["accept_length"] <= max(logged) + 0.01


def test_recorded_figures_agree_with_a_client_beside_a_draft_model(draft_launch, commands, note):
    note(after_ready.recorded_figures_agree_with_a_client(commands.box, streams=16, tokens=256))
