"""The checks that run before anything is stopped. A check that cannot be made gives a warning."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.checks import Problem, Severity, assuming
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.operations.flag_fixes import flag_fix
from servedeck.backends.operations.gpu_checks import GpuChecks
from servedeck.backends.operations.install import Install
from servedeck.backends.operations.launch_env import LaunchEnv, launch_env
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.operations.models import ModelFiles
from servedeck.backends.protocol.report import Fix
from servedeck.backends.protocol.states import CauseId
from servedeck.profiles.edits import Edit
from servedeck.profiles.model import Profile

GIB = 1 << 30
LEAST_DISK_BYTES = GIB / 50
_GGUF_ON_HUB = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+|/.+\.gguf)")
"""The Python engines download `owner/name:Q4_K_M` and `owner/name/file.gguf`."""


def error(cause: CauseId | None, message: str, fix: Fix | None = None) -> Problem:
    return Problem("error", cause, message, fix)


def warning(cause: CauseId | None, message: str, fix: Fix | None = None) -> Problem:
    return Problem("warning", cause, message, fix)


def flag_objection(engine: Engine, catalog: Catalog, name: str, value: Any) -> str | None:
    """Why the installed engine would refuse a flag."""
    flag = catalog.find(name)
    if flag and not flag.removed:
        objection = None if "." in name else flag.objection(value)
        return f"{name} {objection}." if objection else None
    if value is False:
        return None
    if successor := engine.flags.successor(name, catalog):
        return f"{name} does not exist in this version of {engine.title}; use {successor.replace(' ', ' and ')}."
    if flag:
        return f"{name}: {flag.removed}"
    message = f"{name} is not a flag of this {engine.title}."
    options = [candidate.name for candidate in catalog.candidates(name)][:4] or catalog.closest(name)
    return f"{message} Did you mean {' or '.join(options)}?" if options else message


@dataclass(frozen=True)
class Checks:
    """The checks of one server that a plan would start."""

    spec: ServerSpec
    profile: Profile
    node: NodeState
    install: Install
    replaced: list[Server]
    """The servers on this node that the plan stops."""
    files: Sequence[ModelFiles] = ()
    """The files of its model and of its draft model."""

    def all(self) -> list[Problem]:
        problems = [*self._program(), *self._port(), *self._disk(), *self._flags(), *self._search_paths()]
        if not self.spec.is_router:
            problems += [*self._shared_memory(), *self._models(), *self._limits(), *self.model_problems()]
            problems += self._gpu_checks.gpu_problems()
        return problems

    def model_problems(self) -> list[Problem]:
        """The problems that no amount of free memory would solve."""
        return [*self._files(), *self._engine(), *self._gpu_checks.split_problems()]

    @property
    def _gpu_checks(self) -> GpuChecks:
        return GpuChecks(self.spec, self.node, self.install, self.replaced)

    @cached_property
    def _env(self) -> LaunchEnv:
        return launch_env(self.spec, self.install)

    @property
    def _where(self) -> str:
        return "in the container" if self.spec.launcher and self.spec.launcher.is_container else "on the node"

    def _assuming_node_paths(self, problem: Problem, path: str) -> Problem:
        """Softens a problem with a path to a warning where a container or a wrapper may see other paths than we do."""
        stays_in_folder = self.spec.is_direct or path.startswith(("/", "~"))
        if self.spec.launcher and self.spec.is_direct and not self.install.inspection.why_unseen:
            return problem
        may_be_elsewhere = self._env.assumption and not self.install.wrapper_sees_node_paths
        if self._env.in_container or may_be_elsewhere or not stays_in_folder:
            return assuming(problem, "the engine sees the node's paths")
        return problem

    @property
    def _lacks_engine(self) -> bool:
        """Known only for a direct command, since a wrapper may run the engine under another interpreter."""
        return self.install.engine_missing and self.spec.is_direct

    def _program(self) -> Iterator[Problem]:
        inspection = self.install.inspection
        if not inspection.cwd_exists:
            yield error("broken_install", f"The folder {self.profile.cwd} does not exist. Correct `cwd`.")
        if not inspection.program:
            message = f"{self.spec.command[0]} was not found or is not executable {self._where}."
            yield error("broken_install", f"{message} Give its full path in `command`.")
        elif self._lacks_engine:
            advice = "Install it, or name the right interpreter in `command`."
            yield error("broken_install", f"{self.install.why_no_catalog}. {advice}")
        if self.profile.python and not inspection.python:
            yield error("broken_install", f"The interpreter {self.profile.python} was not found. Correct `python`.")
        for problem in inspection.start_problems:
            yield error("broken_install", problem)
        for problem in inspection.secret_problems:
            yield error(None, problem)

    def _flags(self) -> Iterator[Problem]:
        catalog = self.install.catalog
        engine = self.spec.engine
        if self.spec.file_problem:
            config_file = str(self.spec.settings[engine.flags.config_flag])
            yield self._assuming_node_paths(error("bad_flag", self.spec.file_problem), config_file)
        if catalog is None:
            if self.install.inspection.program and not (self._lacks_engine or self.install.inspection.why_unseen):
                yield warning(None, f"The flags could not be checked: {self.install.why_no_catalog}.")
            return
        first_spellings: dict[str, str] = {}
        for name, value in self.spec.all_flags.items():
            flag = catalog.find(name)
            first_spelling = first_spellings.setdefault(engine.flags.syntax.canonical(name, catalog), name)
            if objection := flag_objection(engine, catalog, name, value):
                yield assuming(error("bad_flag", objection, flag_fix(self.spec, catalog, name)), self._flags_assumption)
            elif first_spelling != name:
                yield warning("bad_flag", f"{first_spelling} and {name} are the same flag, and the later one counts.")
            elif flag and "." not in name and (doubt := flag.doubt(value)):
                yield warning("bad_flag", f"{name} {doubt}.")
            elif flag and flag.deprecated and value is not False:
                yield warning("bad_flag", f"{name} is deprecated. {flag.help}"[:200])

    @property
    def _flags_assumption(self) -> str:
        """What a flag error has to assume, since a wrapper or a Python program may take flags of its own."""
        inspection = self.install.inspection
        is_own_program = not self.spec.is_direct and inspection.program == inspection.python
        if self.install.wrapper_drops_flags or is_own_program:
            return "the command has no such option of its own"
        return ""

    def _search_paths(self) -> Iterator[Problem]:
        for name, value in self.spec.env.items():
            if name.endswith("PATH") and isinstance(value, str) and re.search(r"\$\{?\w", value):
                edit = Edit("env", name, {"expand": value})
                fix = Fix((str(edit),), "The node then fills in the variables that it names.")
                yield warning(None, f"{name} is passed as it is written, with its dollar sign.", fix)

    def _limits(self) -> Iterator[Problem]:
        api = self.spec.engine.api
        if self.profile.slo.limits_times and not api.times_requests(self.spec.settings):
            fix = Fix((api.metrics_edit,), "Turns on the metrics that time its requests.") if api.metrics_edit else None
            yield warning(None, f"The limits in [slo] cannot be checked without the edit {api.metrics_edit}.", fix)

    def _port(self) -> Iterator[Problem]:
        port = self.spec.port
        typed = self.spec.settings.get("port", port)
        if not (isinstance(typed, int) and 0 < typed < 65536):
            yield error("bad_flag", "port must be a number from 1 to 65535.")
        holder = self.install.inspection.port_holder
        if self.spec.launcher and self.spec.launcher.is_guest and self.spec.network.is_own:
            return  # its container holds the published port all the time
        if holder is None or not self.spec.has_node_port:
            return
        if any(self._frees_port(server, holder.pid) for server in self.replaced):
            return
        who = f"{holder.title} (pid {holder.pid}, {holder.owner})" if holder.pid else "another user's process"
        message = f"Port {port} is held by {who}, which is never touched. Choose another port."
        severity: Severity = "warning" if self.spec.rank else "error"  # a follower takes no requests
        yield Problem(severity, "port_in_use", message)

    def _frees_port(self, server: Server, holder_pid: int | None) -> bool:
        if any(process.pid == holder_pid for process in server.processes):
            return True
        # A container's port is held by the runtime's proxy, and another user's holder cannot be seen.
        return server.port == self.spec.port and server.present and server.owner.is_supervisor

    def _models(self) -> Iterator[Problem]:
        inspection = self.install.inspection
        for role, model in inspection.models.items():
            is_on_hub = self.spec.engine.program.package and _GGUF_ON_HUB.fullmatch(model.name)
            if model.where == "missing" and not is_on_hub:
                message = f"The {role} {model.name} does not exist {self._where}."
                yield self._assuming_node_paths(error("model_unavailable", message), model.name)
            elif model.where in ("hub", "missing"):
                yield warning(None, f"The {role} {model.name} is not on the node yet, so it could not be checked.")
        if "model" not in inspection.models:
            yield warning(None, "The profile names no model, so the model could not be checked.")

    def _files(self) -> Iterator[Problem]:
        for files in self.files:
            if problem := self.spec.engine.checks.check_files(self.install.settings, files):
                yield self._assuming_node_paths(problem, files.name)

    def _engine(self) -> Iterator[Problem]:
        install = self.install
        checks = self.spec.engine.checks
        for problem in checks.check(
            install.settings, self._env.variables, install.inspection.models, install.engine(self.spec)
        ):
            is_lifted_by_variable = problem.severity == "error" and problem.cause == "context_exceeds_model"
            yield assuming(problem, self._env.assumption) if is_lifted_by_variable else problem

    def _disk(self) -> Iterator[Problem]:
        space = self.install.inspection.space
        if not space.state_writable:
            message = f"{space.state_dir} cannot be written. Set `state_dir` for this node in config.toml."
            yield error("disk_full", message)
        elif space.disk_free is not None and space.disk_free < GIB:
            severity: Severity = "error" if space.disk_free < LEAST_DISK_BYTES else "warning"
            message = f"Only {space.disk_free / GIB:.2f} GiB are free for the log in {space.state_dir}."
            yield Problem(severity, "disk_full", message)

    def _shared_memory(self) -> Iterator[Problem]:
        free = self.install.inspection.space.shm_free
        parallelism = self.spec.engine.topology.parallelism(self.install.settings)
        if parallelism.tensor_parallel > 1 and not self._env.in_container and free is not None and free < GIB:
            yield warning("shm_too_small", f"/dev/shm has {free >> 20} MiB free; NCCL wants about 1 GiB.")
