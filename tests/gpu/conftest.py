"""One engine, one console and one report for all the checks in a module."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.gpu.capture import CaptureWatcher
from tests.gpu.commands import Commands
from tests.gpu.engine_benchmark import engine_version
from tests.gpu.launches import PROFILE, Launcher
from tests.gpu.nvidia_smi import read_gpus
from tests.gpu.report import Report
from tests.gpu.settings import read_settings
from tests.support.box import Box
from tests.support.rigs import REPOSITORY
from tests.support.tmux import Tmux

REPORT = pytest.StashKey[Report]()
# The rest of the environment stays the user's: the engine needs their libraries, models and kernel caches.
PRIVATE_VARIABLES = ("SERVEDECK_SCOPE", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "LANG")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    result = yield
    report = item.config.stash.get(REPORT, None)
    if report and item.name in report.checks:
        check = report.checks[item.name]
        check.seconds += result.duration
        if call.excinfo:
            check.outcome = "skipped" if result.skipped else "FAILED"
            check.message = str(call.excinfo.value) or call.excinfo.typename
        elif result.when == "call":
            check.outcome = "passed"
        report.write()
    return result


def checkout_commit():
    if shutil.which("git"):
        described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=REPOSITORY, capture_output=True)
        if described.returncode == 0:
            return described.stdout.decode().strip()
    return "unknown"


@pytest.fixture(scope="module")
def settings():
    return read_settings()


@pytest.fixture(scope="module")
def idle_gpu(settings):
    """The chosen GPU before anything was launched."""
    return read_gpus()[settings.gpu_index]


@pytest.fixture(scope="module")
def report(request, settings, idle_gpu):
    folder = settings.report_folder / request.path.stem.removeprefix("test_")
    if folder.exists() and any(folder.iterdir()):
        pytest.fail(f"{folder} is not empty. Name a new folder in SERVEDECK_GPU_REPORT.", pytrace=False)
    report = Report(folder, [item.name for item in request.session.items if item.path == request.path])
    report.facts["GPU"] = f"{idle_gpu.name}, {idle_gpu.total_mib:,} MiB, driver {idle_gpu.driver}"
    report.facts["Model"] = settings.model
    report.facts["Commit of the checkout"] = checkout_commit()
    request.config.stash[REPORT] = report
    return report


@pytest.fixture
def note(request, report):
    """Adds a sentence to this check's row in the report."""
    return report.checks[request.node.name].notes.append


@pytest.fixture(scope="module")
def commands(tmp_path_factory, settings, report):
    with contextlib.closing(Box(tmp_path_factory.mktemp("engine"))) as box:
        box.env = {**os.environ, **{name: box.env[name] for name in PRIVATE_VARIABLES}}
        # pytest's process can have these, and programs would believe them over the size of their pane.
        box.env.pop("COLUMNS", None)
        box.env.pop("LINES", None)
        flags = {"model-path": settings.model, "host": "127.0.0.1", "enable-metrics": True}
        box.profile(PROFILE, flags, command=settings.command, gpus=[settings.gpu_index])
        commands = Commands(box, report)
        report.facts["Engine"] = f"SGLang {engine_version(commands, settings.python)}"
        yield commands


@pytest.fixture(scope="module")
def console(commands):
    """The console in tmux, open through every launch. None without tmux, where the other checks still run."""
    if not shutil.which("tmux"):
        yield None
        return
    with contextlib.closing(Tmux(commands.box, (160, 47))) as tmux:
        tmux.open()
        tmux.see("Live")
        yield tmux


@pytest.fixture(scope="module")
def launcher(commands, report):
    with contextlib.closing(Launcher(commands, report)) as made:
        yield made


@pytest.fixture(scope="module")
def watcher(commands, console, report):
    return CaptureWatcher(commands, console, report)


@pytest.fixture(scope="module")
def first_launch(settings, launcher, watcher):
    launch = launcher.up("first", [f"mem-fraction-static={settings.fraction}"], meanwhile=watcher.look)
    launch.require_ready()
    return launch
