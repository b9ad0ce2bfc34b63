"""The product's claims, checked on one GPU with the user's own SGLang. docs/gpu-check.md says how to run it.

Five launches serve all the checks: the first, one too low, its cure, one too high, and its cure. So the order matters:
the checks that measure the first server come before those that replace it.
"""

import contextlib
import re
import shlex
import shutil
import sysconfig

import pytest

from tests.gpu.cpu_time import percent_of_a_core
from tests.gpu.engine_benchmark import Rates, run_engine_benchmark
from tests.gpu.launches import EXPECTED_TO_FAIL
from tests.gpu.nvidia_smi import read_gpus
from tests.gpu.steps import ON_ONE_GPU, bench_level, require_close
from tests.support.tmux import Tmux
from tests.support.waiting import wait_for

pytestmark = [*ON_ONE_GPU, pytest.mark.usefixtures("first_launch")]

MEMORY_TOLERANCE_MIB = 64
SCREEN_TOLERANCE_GIB = 0.12  # those 64 MiB, and rounding to one decimal
RATE_TOLERANCE = 0.05
KV_TOLERANCE = 0.03
CPU_AGAINST_NVITOP = 1.0
COST_SECONDS = 20
SERVER_AT_LEAST_MIB = 1024
TOO_LOW = "mem-fraction-static=0.001"
TOO_HIGH = "mem-fraction-static=0.995"


@pytest.fixture
def screen(console):
    if console is None:
        pytest.skip("tmux is not on PATH")
    return console


def require_progress(readings, log, note):
    note(f"Shown during the launch: {', '.join(f'{done}/{total}' for done, total in readings) or 'nothing'}.")
    assert len(readings) >= 2, "A capture was not seen to advance."
    for done, total in readings:
        assert 0 < done < total
        assert f"/{total} [" in log, f"The engine's log has no bar of {total} graphs."


def test_status_shows_graph_capture_while_it_runs(watcher, first_launch, note):
    require_progress(watcher.in_status, first_launch.log, note)


def test_the_console_shows_graph_capture_while_it_runs(screen, watcher, first_launch, note):
    require_progress(watcher.on_screen, first_launch.log, note)


def test_memory_in_status_agrees_with_nvidia_smi(commands, settings, idle_gpu, note):
    ours = commands.json("status")["nodes"][0]["gpus"][settings.gpu_index]
    theirs = read_gpus()[settings.gpu_index]
    note(f"{ours['memory_used_mib']:,} MiB against {theirs.used_mib:,}; {MEMORY_TOLERANCE_MIB} MiB allowed.")
    assert ours["uuid"] == theirs.uuid
    assert theirs.used_mib > idle_gpu.used_mib + SERVER_AT_LEAST_MIB, "The server holds nothing on this GPU."
    assert ours["memory_used_mib"] == pytest.approx(theirs.used_mib, abs=MEMORY_TOLERANCE_MIB)
    assert ours["memory_total_mib"] == pytest.approx(theirs.total_mib, abs=MEMORY_TOLERANCE_MIB)


def test_memory_on_the_console_agrees_with_nvidia_smi(screen, settings, report, note):
    gpu = read_gpus()[settings.gpu_index]
    used_gib = gpu.used_mib / 1024
    note(f"nvidia-smi: {used_gib:.2f} GiB; {SCREEN_TOLERANCE_GIB} allowed.")

    def agreeing_figure():
        text = screen.screen()
        report.save("screens/ready.txt", text)
        for used, total in re.findall(r"(\d+\.\d)/(\d+\.\d)", text):
            if [float(used), float(total)] == pytest.approx([used_gib, gpu.total_mib / 1024], abs=SCREEN_TOLERANCE_GIB):
                return used
        return None

    shown = wait_for(agreeing_figure, 10, lambda: "No such figure is in screens/ready.txt.")
    note(f"On screen: {shown}.")


def bench(commands, *options):
    level = bench_level(commands, *options)
    return Rates(level["decode_tok_s"], level["total_tok_s"], level["output_tokens"])


def run_both_benchmarks(commands, settings, streams):
    requests = 4 * streams
    workload = [f"--concurrency={streams}", f"--max-tokens={settings.tokens}", "--ignore-eos"]
    # Kernels are compiled when a shape is first met, which would slow whichever tool goes first.
    bench(commands, *workload, f"--requests={streams}")
    ours = bench(commands, *workload, f"--requests={requests}")
    theirs = run_engine_benchmark(commands, settings, streams, requests)
    assert ours.output_tokens == theirs.output_tokens == requests * settings.tokens
    return ours, theirs


def test_decode_rate_of_one_stream_agrees_with_the_engines_benchmark(commands, settings, note):
    ours, theirs = run_both_benchmarks(commands, settings, streams=1)
    note("Decode tok/s:")
    require_close(ours.decode_tok_s, theirs.decode_tok_s, RATE_TOLERANCE, note)


def test_total_rate_of_many_streams_agrees_with_the_engines_benchmark(commands, settings, note):
    ours, theirs = run_both_benchmarks(commands, settings, settings.streams)
    note(f"Total tok/s of {settings.streams} streams:")
    require_close(ours.total_tok_s, theirs.total_tok_s, RATE_TOLERANCE, note)


@contextlib.contextmanager
def steady_load(commands):
    load = commands.servedeck("bench", "--concurrency=4", "--requests=10000", "--max-tokens=512", "--ignore-eos")
    try:
        wait_for(lambda: "measuring" in load.last_words(), 120, load.last_words)
        yield
        assert load.is_running(), f"The load ended before the measurement did.\n{load.last_words()}"
    finally:
        load.stop()


def test_the_console_takes_no_more_cpu_than_nvitop(screen, commands, report, note):
    program = shutil.which("nvitop") or shutil.which("nvitop", path=sysconfig.get_path("scripts"))
    if program is None:
        pytest.skip("nvitop is not on PATH")
    with contextlib.closing(Tmux(commands.box, (160, 47))) as nvitop:
        nvitop.shell(f"{shlex.quote(program)} -m full --interval 1; echo exited $?")
        nvitop.see("Processes")
        with steady_load(commands):
            # Below each pane's shell is the whole program: for the console, its agent too.
            ours, theirs = percent_of_a_core([screen.pids()[1], nvitop.pids()[1]], COST_SECONDS)
            our_screen = screen.screen()
        report.save("screens/under-load.txt", our_screen)
        report.save("screens/nvitop.txt", nvitop.screen())
    note(f"Console and agent {ours:.2f}% of a core, nvitop {theirs:.2f}%, over {COST_SECONDS} s under load.")
    assert "tok/s" in our_screen, "The console was not showing the load."
    assert 0 < ours <= CPU_AGAINST_NVITOP * theirs


def fail_and_cure(launcher, name, edit, causes, note):
    failed = launcher.up(name, [edit], EXPECTED_TO_FAIL).document
    note(f"`{edit}`: {failed.get('state')}, {failed.get('cause')}.")
    assert failed.get("state") == "failed"
    assert failed["cause"] in causes
    offered = failed["fixes"][0]["edits"]
    assert offered, "The first fix has no edit."
    note(f"Offered `{' '.join(offered)}`.")
    # Not forced: an offered edit must also pass servedeck's own checks.
    launcher.up(f"{name}-cured", [edit, *offered]).require_ready()


def test_too_low_a_fraction_is_diagnosed_and_cured(launcher, commands, note):
    fail_and_cure(launcher, "too-low", TOO_LOW, ["kv_budget_too_small"], note)
    assert bench(commands, "--requests=2", "--max-tokens=16", "--ignore-eos").output_tokens == 32
    note("It then served.")


def test_too_high_a_fraction_is_diagnosed_and_cured(launcher, commands, note):
    # The card's size decides whether the memory runs out just before capture or in it.
    fail_and_cure(launcher, "too-high", TOO_HIGH, ["oom_runtime", "oom_graph_capture"], note)
    # A fraction that is still too high can start, and then die in its first long prefill.
    assert bench(commands, "--preset=long", "--concurrency=16", "--requests=16").output_tokens > 0
    note("It then served 16 long prompts at once.")


def launch_with_another_fraction(launcher, fraction):
    """One of the cures will do. Only without them does this cost a launch."""
    for launch in launcher.launches:
        if launch.is_ready and abs(launch.fraction - fraction) >= fraction / 4:
            return launch
    launch = launcher.up("second-fraction", [f"mem-fraction-static={min(1.5 * fraction, 0.9):.3f}"])
    launch.require_ready()
    return launch


def test_the_first_launch_predicts_the_kv_tokens_of_another(first_launch, launcher, commands, report, note):
    second = launch_with_another_fraction(launcher, first_launch.fraction)
    edit = f"--set=mem-fraction-static={second.fraction}"
    prediction = commands.json("explain", report.path("logs/first.log"), edit)["prediction"]
    note(f"KV tokens at {second.fraction}, from {first_launch.logged_kv_tokens:,} at {first_launch.fraction}:")
    assert prediction["verdict"] == "fits" and prediction["kv_tokens"], prediction["why"]
    require_close(prediction["kv_tokens"], second.logged_kv_tokens, KV_TOLERANCE, note)
    assert second.document["kv_tokens"] == second.logged_kv_tokens
    assert second.logged_kv_tokens != pytest.approx(first_launch.logged_kv_tokens, rel=0.1), "The pools are too alike."


def test_the_memory_is_back_when_down_returns(commands, settings, idle_gpu, note):
    if read_gpus()[settings.gpu_index].used_mib <= idle_gpu.used_mib + SERVER_AT_LEAST_MIB:
        pytest.skip("the checks before this one left no server to stop")
    commands.json("down", "--yes")
    used_mib = read_gpus()[settings.gpu_index].used_mib
    note(f"{used_mib:,} MiB in use, and {idle_gpu.used_mib:,} before the first launch.")
    assert used_mib <= idle_gpu.used_mib + MEMORY_TOLERANCE_MIB
