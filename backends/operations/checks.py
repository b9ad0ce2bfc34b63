"""What can be known to go wrong before anything is stopped. A check that cannot be made says so."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from servedeck.backends.agent.gpus.nvml import MISMATCH
from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.checks import Problem
from servedeck.backends.engines.model_config import text_config
from servedeck.backends.nodes.state import Gpu, NodeState, Server
from servedeck.backends.operations.install import Install
from servedeck.backends.operations.members import Member
from servedeck.backends.protocol.codec import decode
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.states import CauseId
from servedeck.profiles.model import Profile
from servedeck.profiles.values import whole

GIB = 1 << 30
TOLERATED_SHARE = 0.1
"""SGLang refuses GPUs whose free memory differs by more than this."""


def error(cause: CauseId | None, message: str) -> Problem:
    return Problem("error", cause, message)


def warning(cause: CauseId | None, message: str) -> Problem:
    return Problem("warning", cause, message)


def flag_objection(engine: Engine, catalog: Catalog, name: str, value: Any) -> str | None:
    """Why the installed engine would refuse a flag."""
    flag = catalog.find(name)
    if flag and not flag.removed:
        objection = None if "." in name else flag.objection(value)
        return objection and f"{name} {objection}."
    if value is False:
        return None
    if successor := engine.flags.successor(name, catalog):
        return f"{name} does not exist in this version of {engine.title}; use {successor.replace(' ', ' and ')}."
    if flag:
        return f"{name}: {flag.removed}"
    options = [candidate.name for candidate in catalog.candidates(name)][:4] or catalog.closest(name)
    return f"{name} is not a flag of this {engine.title}." + (
        f" Did you mean {' or '.join(options)}?" if options else ""
    )


@dataclass(frozen=True)
class Checks:
    member: Member
    profile: Profile
    node: NodeState
    install: Install
    replaced: list[Server]
    """The servers on this node that the plan stops."""

    def all(self) -> list[Problem]:
        groups = [self._program(), self._port(), self._environment(), self._space()]
        if self.member.role != "router":
            groups += [self._flags(), self._models(), self._gpus(), self._parallelism()]
        return [problem for group in groups for problem in group]

    def _path_severity(self, cause: CauseId, message: str) -> Problem:
        """A container's paths differ from the node's."""
        return (warning if self.profile.stop_command and not self.member.is_direct else error)(cause, message)

    def _program(self) -> Iterator[Problem]:
        seen, program = self.install.seen, self.member.command[0]
        if not seen["cwd_exists"]:
            yield error("broken_install", f"The folder {self.profile.cwd} does not exist. Correct `cwd`.")
        if not seen["program"]:
            yield error(
                "broken_install", f"{program} was not found or is not executable. Give its full path in `command`."
            )
        elif self.install.engine_missing and self.member.is_direct:
            yield error("broken_install", f"{self.install.no_catalog}. Name the right interpreter in `command`.")
        if self.profile.python and not seen["python"]:
            yield error("broken_install", f"The interpreter {self.profile.python} was not found. Correct `python`.")
        yield from (error("broken_install", problem) for problem in seen["start_problems"])
        yield from (error(None, problem) for problem in seen["secret_problems"])

    def _flags(self) -> Iterator[Problem]:
        catalog, engine = self.install.catalog, self.member.engine
        if self.member.file_problem:
            yield self._path_severity("bad_flag", self.member.file_problem)
        if catalog is None:
            if self.install.seen["program"] and not (self.install.engine_missing and self.member.is_direct):
                yield warning(None, f"The flags could not be checked: {self.install.no_catalog}.")
            return
        names: dict[str, str] = {}
        for name, value in self.member.all_flags.items():
            flag, twin = catalog.find(name), names.setdefault(engine.flags.syntax.canonical(name, catalog), name)
            if objection := flag_objection(engine, catalog, name, value):
                yield error("bad_flag", objection)
            elif twin != name:
                yield error("bad_flag", f"{twin} and {name} are the same flag; keep one.")
            elif flag and flag.deprecated and value is not False:
                yield warning("bad_flag", f"{name} is deprecated. {flag.help}"[:200])

    def _port(self) -> Iterator[Problem]:
        holder, port = self.install.seen["port_holder"], self.member.port
        typed = self.member.settings.get("port", port)
        if not (isinstance(typed, int) and 0 < typed < 65536):
            yield error("bad_flag", "port must be a number from 1 to 65535.")
        ours = {member["pid"] for server in self.replaced for member in server.members}
        # A container's port is held by the runtime's proxy, and another user's holder cannot be seen.
        indirect = any(
            s.port == port and s.alive and (s.record.get("stop_command") or s.record.get("supervisor"))
            for s in self.replaced
        )
        if holder and holder["pid"] not in ours and not indirect:
            who = (
                f"{holder['title']} (pid {holder['pid']}, {holder['owner']})"
                if holder["pid"]
                else "another user's process"
            )
            level = warning if self.member.rank else error  # a follower takes no requests
            yield level("port_in_use", f"Port {port} is held by {who}, which is never touched. Choose another port.")

    def _models(self) -> Iterator[Problem]:
        models = self.install.seen["models"]
        for role, model in models.items():
            if model["where"] == "missing":
                yield self._path_severity(
                    "model_unavailable", f"The {role} {model['name']} does not exist on the node."
                )
            elif model["where"] == "hub":
                yield warning(None, f"The {role} {model['name']} is not on the node yet, so it could not be checked.")
        if "model" not in models:
            yield warning(None, "The profile names no model, so the model could not be checked.")
        facts = {role: decode(ModelFacts, model) for role, model in models.items()}
        yield from self.member.engine.advisor.check(self.install.settings, self.install.seen["env"], facts)

    def _wanted_gpus(self, count: int | None) -> tuple[list[Gpu], list[str]]:
        visible = self.install.seen["env"].get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            first = whole(self.install.settings.get("base_gpu_id"))
            return list(self.node.gpus[first:][:count]), []
        names = [name.strip() for name in visible.split(",") if name.strip() and not name.startswith("MIG-")]
        found = {
            n: next((g for g in self.node.gpus if n == str(g.index) or (g.uuid or "").startswith(n)), None)
            for n in names
        }
        return [gpu for gpu in found.values() if gpu][:count], [name for name, gpu in found.items() if not gpu]

    def _gpus(self) -> Iterator[Problem]:
        shape = self.member.engine.topology.parallelism(self.install.settings)
        nodes = max(self.member.ranks, whole(self.install.settings.get("nnodes"), 1))
        count = shape.gpus and max(1, shape.gpus // nodes)
        if count == 0 and not self.member.gpus:
            return
        sure = self.member.gpus or (count and (self.install.transparent or shape.tensor_parallel > 1))
        severity = error if sure else warning
        if self.node.gpu_note == MISMATCH:
            yield severity("broken_install", f"{MISMATCH} Running servers go on, but a new one cannot use the GPUs.")
            return
        if not self.node.gpus or any(gpu.mig for gpu in self.node.gpus):
            yield warning(None, f"The GPUs could not be checked. {self.node.gpu_note or 'They are split by MIG.'}")
            return
        gpus, absent = self._wanted_gpus(count or None)
        if absent:
            yield error(
                "parallelism_mismatch", f"There is no GPU {', '.join(absent)}; the node has {len(self.node.gpus)}."
            )
        elif count and count > len(gpus):
            yield severity("parallelism_mismatch", f"It needs {count} GPUs here, and {len(gpus)} are visible to it.")
        leaving = {server.id for server in self.replaced}
        occupied: dict[tuple[Any, str], list[tuple[int, int]]] = {}
        for gpu in gpus:
            others = [holder for holder in gpu.holders if holder.server not in leaving]
            # Where the driver's process ids are not ours, memory without an owner may be the old server's.
            unowned = gpu.unattributed_mib if not gpu.unified else 0
            held = sum(holder.mib or 0 for holder in others if holder.title) + unowned
            share, names = held / (gpu.total_mib or 1), ", ".join(map(str, others)) or "no process that can be seen"
            fits = shape.memory_share is not None and shape.memory_share + share <= 1 and count == 1
            doubtful = unowned > held / 2 and any(
                server.alive and not self.node.gpus_of(server) for server in self.replaced
            )
            if gpu.problem or gpu.age_s:
                yield severity("cuda_fault", f"GPU {gpu.index}: {gpu.trouble}.")
            elif gpu.xid or gpu.ecc_errors:  # an Xid can be no more than the last server's own fault
                yield warning("cuda_fault", f"GPU {gpu.index}: {gpu.trouble}.")
            if held > 2048:
                level = severity if share > TOLERATED_SHARE and not (fits or doubtful) else warning
                occupied.setdefault((level, names), []).append((gpu.index, held))
        for (level, names), entries in occupied.items():
            indexes, most = ", ".join(str(index) for index, _ in entries), max(held for _, held in entries)
            yield level("gpu_occupied", f"GPU {indexes}: up to {most / 1024:.1f} GiB are held by {names}.")

    def _parallelism(self) -> Iterator[Problem]:
        shape = self.member.engine.topology.parallelism(self.install.settings)
        config = text_config(self.install.seen["models"].get("model", {}).get("config"))
        size, heads, kv_heads = (
            shape.attention_parallel,
            whole(config.get("num_attention_heads")),
            whole(config.get("num_key_value_heads")),
        )
        if shape.gpus and shape.gpus % self.member.ranks:
            yield error(
                "parallelism_mismatch", f"{shape.gpus} GPUs cannot be split evenly over {self.member.ranks} nodes."
            )
        # On a CPU the engines pad the heads.
        if shape.gpus != 0 and heads and (heads % size or (kv_heads % size and size % kv_heads)):
            fitting = [n for n in range(1, 17) if not (heads % n or (kv_heads % n and n % kv_heads))]
            message = (
                f"{size} ranks do not divide {heads} attention and {kv_heads or heads} KV heads. These do: {fitting}."
            )
            yield error("parallelism_mismatch", message)

    def _environment(self) -> Iterator[Problem]:
        env = self.install.seen["env"]
        proxies = [name for name in env if name.lower() in ("http_proxy", "all_proxy") and env[name]]
        exempt = env.get("no_proxy") or env.get("NO_PROXY") or ""
        if proxies and "127.0.0.1" not in exempt and exempt != "*":
            yield warning(
                "warmup_unreachable",
                f"{proxies[0]} is set and no_proxy lacks 127.0.0.1: the warm-up may go to the proxy.",
            )

    def _space(self) -> Iterator[Problem]:
        seen = self.install.seen
        if not seen["state_writable"]:
            yield error(
                "disk_full", f"{seen['state_dir']} cannot be written. Set `state_dir` for this node in config.toml."
            )
        elif seen["disk_free"] is not None and seen["disk_free"] < GIB:
            level = error if seen["disk_free"] < GIB / 50 else warning
            yield level(
                "disk_full", f"Only {seen['disk_free'] / GIB:.2f} GiB are free for the log in {seen['state_dir']}."
            )
        several = self.member.engine.topology.parallelism(self.install.settings).tensor_parallel > 1
        if several and seen["shm_free"] is not None and seen["shm_free"] < GIB:
            yield warning("shm_too_small", f"/dev/shm has {seen['shm_free'] >> 20} MiB free; NCCL wants about 1 GiB.")
