"""Where the probe's ranks run: on the node, or in the server's container, with its torch, NCCL and shared memory."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import time
from typing import Iterator

from servedeck.backends.agent.background import ASK_S
from servedeck.backends.agent.containers import sites
from servedeck.backends.agent.containers.details import Container
from servedeck.backends.agent.installs.site import Site
from servedeck.backends.agent.processes import procs
from servedeck.backends.protocol.errors import AgentError

CONTAINER_START_S = 120


class RankHost:
    """Starts, reads and signals ranks on the node itself. `folder` holds their files."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def start(self, rank: int, argv: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
        return _start(argv, env, self.folder)

    def read(self, name: str) -> str:
        return procs.read(f"{self.folder}/{name}")

    def send_signal(self, rank: int, process: subprocess.Popen[bytes], number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def _start(argv: list[str], env: dict[str, str], cwd: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=env,
        cwd=cwd,
        start_new_session=True,
    )


class _InContainer(RankHost):
    """Does the same inside a running container."""

    def __init__(self, site: sites.RunningSite) -> None:
        super().__init__(f"/tmp/servedeck-probe-{os.urandom(6).hex()}")
        self.site = site

    def run(self, *argv: str) -> tuple[int | None, str]:
        return self.site.run(list(argv), ASK_S, self.site.env, "/")

    def start(self, rank: int, argv: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
        """A signal to the `exec` client would not reach the rank, so the rank writes its pid to a file."""
        passed, hidden = self.site.env_options(env)
        with_id = ["sh", "-c", f'echo $$ > pid.{rank}; exec "$@"', "sh", *argv]
        return _start(
            self.site.command(with_id, ["--interactive", *passed], self.folder), {**os.environ, **hidden}, "/"
        )

    def read(self, name: str) -> str:
        status, output = self.run("cat", f"{self.folder}/{name}")
        return output if status == 0 else ""

    def send_signal(self, rank: int, process: subprocess.Popen[bytes], number: int) -> None:
        self.run("sh", "-c", f"kill -{int(number)} $(cat {self.folder}/pid.{rank})")


@contextlib.contextmanager
def _idle_container(site: sites.ImageSite) -> Iterator[Container]:
    """A container for the ranks. It waits for the end of its input, so it ends when the agent does."""
    name = f"servedeck-probe-{os.urandom(6).hex()}"
    with _start(site.idle_command(name), dict(os.environ), "/") as client:
        assert client.stdout
        try:
            deadline = time.monotonic() + CONTAINER_START_S
            while client.poll() is None and time.monotonic() < deadline:
                container = site.runtime.find_container(name)
                if container and container.status.is_running:
                    yield container
                    return
                time.sleep(0.2)
            client.kill()
            raise AgentError(
                f"The probe's container did not start: {client.stdout.read().decode(errors='replace')[-300:]}"
            )
        finally:
            with contextlib.suppress(AgentError):
                site.runtime.run("kill", name)


@contextlib.contextmanager
def rank_host_in(site: Site) -> Iterator[RankHost]:
    with contextlib.ExitStack() as stack:
        if isinstance(site, sites.ImageSite):
            site = sites.RunningSite(stack.enter_context(_idle_container(site)))
        if not isinstance(site, sites.RunningSite):
            yield RankHost(stack.enter_context(tempfile.TemporaryDirectory(prefix="servedeck-probe-")))
            return
        host = _InContainer(site)
        status, output = host.run("mkdir", "-p", host.folder)
        if status != 0:
            raise AgentError(f"The probe cannot write in the container: {output.strip()[-300:]}")
        stack.callback(host.run, "rm", "-rf", host.folder)
        yield host
