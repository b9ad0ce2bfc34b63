"""Launches of the user's engine through `servedeck up`. They take most of the time, so the checks share them."""

import re
import time
from dataclasses import dataclass, replace

from tests.gpu.commands import DEADLINE_S
from tests.support.waiting import wait_for

PROFILE = "llm"
# What `up` needs to carry out a launch that its own checks advise against, and to leave it failed.
EXPECTED_TO_FAIL = ["--force", "--no-rollback"]
GRAPHS_OFF = "disable-cuda-graph=true"


@dataclass(frozen=True)
class Launch:
    """One `up` that has ended, in ready or failed."""

    name: str
    edits: list[str]
    document: dict
    log: str
    seconds: float

    @property
    def is_ready(self):
        return self.document.get("state") == "ready"

    @property
    def fraction(self):
        return self.document["flags"]["mem_fraction_static"]

    @property
    def logged_kv_tokens(self):
        """From the engine's own line, so that servedeck is not compared with itself."""
        return int(re.findall(r"max_total_num_tokens=(\d+)", self.log)[-1])

    @property
    def logged_weights_gib(self):
        """Of the model and its draft together."""
        return sum(map(float, re.findall(r"Load weight end.*mem usage=([\d.]+) GB", self.log)))

    @property
    def logged_bytes_per_token(self):
        pools = re.findall(r"K size: ([\d.]+) GB, V size: ([\d.]+) GB", self.log)
        gib = sum(float(keys) + float(values) for keys, values in pools)
        return gib * 2**30 / self.logged_kv_tokens

    @property
    def logged_accept_lengths(self):
        return [float(length) for length in re.findall(r"accept len: ([\d.]+)", self.log)]

    def require_ready(self):
        reason = self.document.get("error") or self.document.get("problems")
        if not self.is_ready:
            raise AssertionError(f"The launch {self.name} did not become ready: {reason}")


class Launcher:
    """Restarts the one server with other edits, and remembers each launch."""

    def __init__(self, commands, report):
        self.commands = commands
        self.report = report
        self.launches = []

    def up(self, name, edits, options=(), meanwhile=None):
        """`meanwhile` is called again and again until the launch has ended."""
        sets = [f"--set={edit}" for edit in edits]
        command = self.commands.servedeck("up", PROFILE, *sets, *options, "--yes", "--json")

        def has_ended():
            if meanwhile:
                meanwhile()
            return not command.is_running()

        wait_for(has_ended, DEADLINE_S, command.last_words)
        seconds = time.monotonic() - command.began
        document = command.document(status=None)
        launch = Launch(name, list(edits), document, self.save_log(name, document.get("run")), seconds)
        self.launches.append(launch)
        self.report.add_launch(launch)
        assert command.process.returncode == (0 if launch.is_ready else 1), command.last_words()
        return launch

    def save_log(self, name, run):
        """Through `logs`, which masks secrets: a report is for passing on."""
        if run is None:
            log = "A check refused the launch, so nothing was started.\n"
        else:
            command = self.commands.servedeck("logs", "--run", run)
            log = command.output()
            command.stdout.unlink()
        self.report.save(f"logs/{name}.log", log)
        return log

    def read_again(self, launch):
        """With all that it has logged since it became ready."""
        return replace(launch, log=self.save_log(launch.name, launch.document.get("run")))

    def close(self):
        """Stops whatever still runs, and saves the logs again with all that came after each launch."""
        self.commands.servedeck("down", "--yes").output(status=None)
        for launch in self.launches:
            self.read_again(launch)
