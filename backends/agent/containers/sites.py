"""Runs checks where the server would run: in a new container from its image, or in a running one."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from dataclasses import dataclass

from servedeck.backends.agent.background import error_summary, run_command
from servedeck.backends.agent.containers.details import Container, Image
from servedeck.backends.agent.containers.runtime import Runtime
from servedeck.backends.agent.installs.programs import PYTHON_PATH
from servedeck.backends.agent.installs.site import NODE, Lookup, Site
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.launchers import Network, option_name, option_values
from servedeck.backends.protocol.variables import is_harmless

LOOK_S = 60
_FOR_CHECKS = (
    *("volume", "mount", "volumes-from", "tmpfs", "user", "group-add", "userns", "security-opt", "platform"),
    *("gpus", "device", "runtime", "privileged", "env-file"),
)
"""The options that decide which files and GPUs a check sees. None of them can disturb a running server."""
_FOR_RANKS = ("ipc", "shm-size", "ulimit", "cap-add", "cpuset-cpus", "cpuset-mems")
_LOOK = """
cd "$1" 2>/dev/null
program=$(command -v "$2")
case $program in */*) [ -x "$program" ] || program=;; esac
echo "@program $program"
[ -z "$program" ] || { read -r first 2>/dev/null <"$program"; case $first in '#!'*) echo "@first $first";; esac; }
echo "@wanted $(command -v "${3:-python3}")"
shift 3
for path; do [ -e "$path" ] || echo "@missing $path"; done
exit 0
"""
_CLIENT_VARIABLES = re.compile(r"PATH|HOME|XDG_\w+|DOCKER_(HOST|CONTEXT|CONFIG)|CONTAINER_HOST|CONTAINERS_\w+")
"""Variables that would change how the `docker` client itself behaves, so they cannot be passed through it."""


def variable_options(env: dict[str, str], secrets: list[str] | None = None) -> tuple[list[str], dict[str, str]]:
    """The options that pass variables on, and those variables that the client must have for that.

    Any user of the node can read a command line, so a secret is only named there.
    """
    hidden = {
        name: value
        for name, value in env.items()
        if (value in (secrets or []) or masking.is_secret_variable(name, value))
        and not _CLIENT_VARIABLES.fullmatch(name)
    }
    return [f"--env={name}" if name in hidden else f"--env={name}={value}" for name, value in env.items()], hidden


def with_home(option: str) -> str:
    """Expands `~` in an option's path on the node, as a shell would have."""
    return re.sub(r"^(--volume=|--env-file=|--mount=(?:.*,)?(?:source|src)=)~(?=[/:])", _home_after, option)


def _home_after(found: re.Match[str]) -> str:
    return found[1] + os.path.expanduser("~")


@dataclass(frozen=True)
class Mount:
    source: str
    """A path on the node, or a volume's name."""
    target: str


def mounts_in(options: list[str]) -> list[Mount]:
    volumes = [value.split(":") for value in option_values(options, "volume")]
    mounts = [Mount(parts[0], parts[1]) for parts in volumes if len(parts) > 1]
    for value in option_values(options, "mount"):
        fields = dict(field.partition("=")[::2] for field in value.split(","))
        target = fields.get("target") or fields.get("destination") or fields.get("dst")
        source = fields.get("source") or fields.get("src")
        if source and target:
            mounts.append(Mount(source, target))
    return mounts


class ContainerSite(Site):
    """A site inside a container. The node sees its files only through its mounts."""

    is_container = True

    def __init__(self, runtime: Runtime, env: dict[str, str], cwd: str, mounts: list[Mount]) -> None:
        super().__init__(env, cwd)
        self._inherited_env = env
        """The variables that a command gets without being given them."""
        self.runtime = runtime
        self.mounts = sorted(mounts, key=lambda mount: -len(mount.target))

    @property
    def home(self) -> str:
        return self.env.get("HOME") or "/root"

    def node_path(self, path: str) -> str | None:
        path = posixpath.normpath(path)
        for mount in self.mounts:
            target = mount.target.rstrip("/")
            if path == target or path.startswith(target + "/"):
                is_open = mount.source.startswith("/") and os.access(mount.source, os.R_OK)
                return mount.source + path[len(target) :] if is_open else None
        return None

    def env_options(self, env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """Like `variable_options`, for the variables that the container lacks.

        Any of a running server's variables may be a secret, so only the harmless ones go on the command line.
        """
        own = {name: value for name, value in env.items() if self._inherited_env.get(name) != value}
        return variable_options(own, [value for name, value in own.items() if not is_harmless(name, value)])

    def look_up(self, name: str, python: str, env: dict[str, str], cwd: str, paths: list[str]) -> Lookup | None:
        status, output = self.run(["sh", "-c", _LOOK, "sh", cwd, name, python, *paths], LOOK_S, env, "/")
        if status != 0:
            self.why_unavailable = self.why_unavailable or error_summary(output) or "it has no sh"
            return None
        answers = [line[1:].partition(" ")[::2] for line in output.splitlines() if line.startswith("@")]
        found = dict(answers)
        program = found.get("program") or None
        interpreter = None
        if python:
            interpreter = found.get("wanted") or None
        elif program and PYTHON_PATH.fullmatch(program):
            interpreter = program
        elif program:
            interpreter = next(filter(PYTHON_PATH.fullmatch, found.get("first", "")[2:].split()), None)
        return Lookup(program, interpreter, [path for kind, path in answers if kind == "missing"])


class ImageSite(ContainerSite):
    """Each command gets a container of its own, which has no network and is removed afterwards."""

    def __init__(
        self, runtime: Runtime, image: Image | None, options: list[str], env: dict[str, str], cwd: str = ""
    ) -> None:
        """`env` and `cwd` are those of a Compose service."""
        self.options = [with_home(option) for option in options]
        inherited = {**(image.env if image else {}), **env}
        super().__init__(runtime, inherited, cwd or (image.cwd if image else "/"), mounts_in(self.options))
        self._image = image
        if image:
            self.image = image.digest
            self._inherited_env = image.env
        else:
            self.why_unavailable = "its image is not on the node yet"

    def idle_command(self, name: str) -> list[str]:
        """The command that starts a container like the server's, on the node's network.

        It idles until its input ends.
        """
        options = ["--rm", "--interactive", f"--name={name}", "--network=host", "--entrypoint=sh"]
        image = self._image.id if self._image else ""
        return [
            self.runtime.program,
            "run",
            *options,
            *self._options((*_FOR_CHECKS, *_FOR_RANKS)),
            image,
            "-c",
            "read _",
        ]

    def _options(self, names: tuple[str, ...]) -> list[str]:
        """The options with these names, less any mount whose source is missing.

        Docker would create that folder, and a check must change nothing.
        """
        wanted = [option for option in self.options if option_name(option) in names]
        return [option for option in wanted if not missing_sources([option])]

    def run(self, argv: list[str], timeout: float, env: dict[str, str], cwd: str) -> tuple[int | None, str]:
        if self._image is None:
            return None, self.why_unavailable
        passed, hidden = self.env_options(env)
        name = f"servedeck-check-{os.urandom(6).hex()}"
        options = ["--rm", f"--name={name}", "--network=none", f"--workdir={cwd}", f"--entrypoint={argv[0]}"]
        command = [
            self.runtime.program,
            "run",
            *options,
            *self._options(_FOR_CHECKS),
            *passed,
            self._image.id,
            *argv[1:],
        ]
        status, output = run_command(command, timeout, {**os.environ, **hidden})
        if status is None:  # ending the client leaves its container running
            with contextlib.suppress(AgentError):
                self.runtime.run("rm", "--force", name)
        return status, output


def missing_sources(options: list[str]) -> list[str]:
    """The mount sources that are known not to exist. One inside a folder that this user cannot read is not listed."""
    missing = []
    for mount in mounts_in(options):
        try:
            if mount.source.startswith("/"):
                os.stat(mount.source)
        except FileNotFoundError:
            missing.append(mount.source)
        except OSError:
            continue
    return missing


class RunningSite(ContainerSite):
    """A site inside a container that is already running."""

    def __init__(self, container: Container, options: list[str] | None = None) -> None:
        mounts = [Mount(mount.get("Source") or "", mount["Destination"]) for mount in container.mounts]
        super().__init__(Runtime(container.runtime), container.env, container.cwd, mounts)
        self.container = container
        self.options = options or []

    def node_path(self, path: str) -> str | None:
        through_mount = super().node_path(path)
        pid = self.container.status.pid
        if through_mount or pid is None:
            return through_mount
        root = f"/proc/{pid}/root"
        return root + path if os.access(root, os.R_OK) else None

    def command(self, argv: list[str], passed: list[str], cwd: str) -> list[str]:
        options = [*self.options, f"--workdir={cwd}", *passed]
        return [self.runtime.program, "exec", *options, self.container.id, *argv]

    def run(self, argv: list[str], timeout: float, env: dict[str, str], cwd: str) -> tuple[int | None, str]:
        passed, hidden = self.env_options(env)
        return run_command(self.command(argv, passed, cwd), timeout, {**os.environ, **hidden})


def of_running(network: Network) -> Site:
    """The site of a running server's container. Falls back to the node if the container is gone."""
    runtime = Runtime(network.runtime)
    try:
        container = runtime.container(network.container)
        site = RunningSite(container)
        site.image = container.instance(runtime.find_image(container.image_id)).image_digest
    except AgentError:
        return NODE
    return site
