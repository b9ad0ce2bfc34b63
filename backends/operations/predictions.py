"""Predicts a launch's memory from its model's files, the GPUs' free memory, and the node's earlier launches."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from servedeck.backends.engines.checks import Problem
from servedeck.backends.engines.sizing.estimate import Estimate, estimate
from servedeck.backends.engines.sizing.inputs import Device, EarlierRun, LaunchInputs
from servedeck.backends.engines.sizing.model import Model
from servedeck.backends.engines.sizing.registry import MEMORY_RULES
from servedeck.backends.engines.sizing.rule import MemoryRule
from servedeck.backends.engines.sizing.suggestions import Search, Suggestion
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.checks import Checks
from servedeck.backends.operations.earlier_runs import earlier_runs
from servedeck.backends.operations.install import Install
from servedeck.backends.operations.launch_env import VISIBLE_DEVICES, launch_env
from servedeck.backends.operations.launch_gpus import GpuRoom, launch_gpus
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.masking import MASK
from servedeck.backends.protocol.operations.models import ModelFiles, Place, ReadModel
from servedeck.backends.protocol.records import PredictedMemory
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.model import Profile

_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME")
MOST_HOST_RANKS = 256
_NO_MODEL = ModelFiles("", problem="The profile names no model.")


def _device(gpu: GpuRoom) -> Device:
    return Device((gpu.free_mib + gpu.held_mib) / 1024, gpu.free_mib / 1024, gpu.index, gpu.name)


@dataclass(frozen=True)
class Predictor:
    """Holds what was read from the node for one launch, so that its estimates need no further round trip."""

    node: Node
    spec: ServerSpec
    profile: Profile
    install: Install
    replaced: list[Server]
    """The servers that would be stopped first."""
    files: dict[str, ModelFiles]
    """By the model's name."""
    earlier: list[EarlierRun]

    @property
    def rule(self) -> MemoryRule:
        return MEMORY_RULES[self.spec.engine.name]

    def for_edited(self, spec: ServerSpec) -> "Predictor":
        """The same launch with other flags and variables."""
        flags = spec.engine.flags
        install = self.install
        own = flags.settings(self.spec.settings, install.catalog)
        hidden = {field: value for field, value in install.settings.items() if field not in own}
        inherited = {name: value for name, value in install.inspection.env.items() if name not in self.spec.variables()}
        variables = {name: word for name, word in spec.variables().items() if isinstance(word, str)}
        install = replace(
            install,
            settings=hidden | flags.settings(spec.settings, install.catalog),
            inspection=replace(install.inspection, env=inherited | variables),
        )
        return replace(self, spec=spec, install=install)

    def _files(self, name: str) -> ModelFiles:
        return self.files.get(name) or ModelFiles(name, problem="Its files are read once the edit is staged.")

    @property
    def _is_on_host(self) -> bool:
        variables = launch_env(self.spec, self.install).variables
        has_gpus = bool(self.node.state.gpus)
        return self.install.has_cpu_build or self.rule.uses_host_memory(self.install.settings, variables, has_gpus)

    def _host(self, ranks: int = 1) -> tuple[Device, ...]:
        """The host's memory, in an equal part for each rank."""
        host = self.node.state.host
        if host is None or not host.ram_total_mib or host.ram_used_mib is None:
            return ()
        total = host.ram_total_mib / 1024
        leaving = [server.report.memory for server in self.replaced if server.alive]
        freed = sum((memory.weights or 0) + (memory.kv or 0) for memory in leaving)
        free = min(total, total - host.ram_used_mib / 1024 + freed)
        return (Device(total / ranks, free / ranks),) * ranks

    def _numa_node_gib(self) -> float | None:
        host = self.node.state.host
        return host.ram_total_mib / 1024 / (host.numa_nodes or 1) if host and host.ram_total_mib else None

    def usable_devices(self) -> list[Device]:
        """The devices that it can see, in the order in which the engine would take them."""
        if self._is_on_host:
            return list(self._host())
        return [_device(gpu) for gpu in launch_gpus(self.spec, self.node.state, self.install, self.replaced).visible]

    def inputs(self) -> LaunchInputs:
        install = self.install
        settings = install.settings
        names = self.spec.engine.flags.models(settings)
        model = Model(
            self._files(names["model"]) if "model" in names else _NO_MODEL, self.rule.config_overrides(settings)
        )
        env = launch_env(self.spec, install)
        if self._is_on_host:
            layout = self.rule.layout(settings, model)
            devices = self._host(min(MOST_HOST_RANKS, layout.attention * layout.pipeline * layout.replicas))
            assumptions = ["the host's free memory stays as it is"]
            if install.has_cpu_build and self.node.state.gpus:
                assumptions.append("it uses no GPU, since its torch is a CPU build")
        else:
            gpus = launch_gpus(self.spec, self.node.state, install, self.replaced)
            devices = tuple(map(_device, gpus.used))
            assumptions = [gpus.assumption]
        knows_free_memory = not any(assumptions)
        assumptions.append(env.assumption)
        if env.in_container and not self.spec.launcher:
            assumptions.append("the model's path means the same in the container")
        return LaunchInputs(
            settings,
            model,
            devices,
            draft=Model(self._files(names["draft"]), {}) if "draft" in names else None,
            env=env.variables,
            version=install.engine(self.spec).version or "",
            assumptions=tuple(dict.fromkeys(filter(None, assumptions))),
            knows_free_memory=knows_free_memory,
            host_free=next((round(host.free) for host in self._host()), None),
            numa_node_gib=self._numa_node_gib(),
        )

    def checks(self) -> Checks:
        names = self.spec.engine.flags.models(self.install.settings).values()
        files = [self._files(name) for name in names]
        return Checks(self.spec, self.profile, self.node.state, self.install, self.replaced, files)

    def _refusal(self, settings: Settings) -> Problem | None:
        """Why these settings would be refused, however much memory were free."""
        names = self.spec.engine.flags.models(settings)
        known = self.install.inspection.models
        models = {role: facts for role, facts in known.items() if facts.name == names.get(role)}
        install = replace(self.install, settings=settings, inspection=replace(self.install.inspection, models=models))
        problems = replace(self, install=install).checks().model_problems()
        return next((problem for problem in problems if problem.severity == "error"), None)

    def estimate(self, inputs: LaunchInputs) -> Estimate:
        memory = estimate(self.rule, inputs, self.earlier)
        refusal = self._refusal(inputs.settings)
        if refusal is None and not inputs.devices:  # it may need more GPUs than it has
            errors = [problem for problem in self.checks().all() if problem.severity == "error"]
            refusal = next((problem for problem in errors if problem.cause == "parallelism_mismatch"), None)
        return memory.refused(refusal.cause or "bad_flag", refusal.message) if refusal else memory

    def search(self, inputs: LaunchInputs, fixed: Collection[str] = ()) -> Search:
        return Search(self.rule, inputs, self.earlier, self._refusal, fixed)

    @property
    def may_choose_gpus(self) -> bool:
        """Whether CUDA_VISIBLE_DEVICES would choose its GPUs, and not `gpus`, its command or the engine's flags."""
        env = launch_env(self.spec, self.install)
        is_set_by_command = env.variables.get(VISIBLE_DEVICES) != self.install.inspection.env.get(VISIBLE_DEVICES)
        if self.spec.gpus or env.in_container or is_set_by_command:
            return False
        count = len(self.node.state.gpus)
        usable = self.spec.engine.topology.placement(self.install.settings, env.variables, count).usable
        return count > 1 and usable == list(range(count))

    def pinning_edits(self, devices: Sequence[Device]) -> list[str]:
        """The edits that put the launch on these GPUs."""
        indexes = sorted(device.index for device in devices if device.index is not None)
        if not (indexes and self.may_choose_gpus):
            return []
        edits = [f"env.{VISIBLE_DEVICES}={','.join(map(str, indexes))}"]
        are_alike = len({gpu.name for gpu in self.node.state.gpus}) == 1
        return edits if are_alike else [*edits, "env.CUDA_DEVICE_ORDER=PCI_BUS_ID"]

    def best_devices(self) -> list[Device]:
        """The usable devices, the emptiest first if it may choose. Differences of a few MiB do not reorder them."""
        devices = self.usable_devices()
        return sorted(devices, key=lambda device: -round(device.free)) if self.may_choose_gpus else devices

    def edits_for(self, suggestion: Suggestion) -> tuple[str, ...]:
        """The suggestion's edits, and those that pin its GPUs if the engine would otherwise take others."""
        devices = suggestion.estimate.devices
        usual = self.usable_devices()
        if self.spec.engine.topology.parallelism(self.install.settings).gpus is not None:
            usual = usual[: len(devices)]
        is_usual = {device.index for device in devices} == {device.index for device in usual}
        return suggestion.edits if is_usual else (*suggestion.edits, *self.pinning_edits(devices))

    def fix(self) -> Fix | None:
        """Edits that make it fit: on its own GPUs, else on as many emptier ones, else on the fewest that will do."""
        inputs = self.inputs()
        search = self.search(inputs)
        found = search.made_to_fit({}, inputs.devices)
        if found is None and self.spec.ranks == 1 and self.spec.role == "":
            devices = self.best_devices()
            found = search.made_to_fit({}, tuple(devices[: len(inputs.devices)]))
            found = found or next(iter(search.smallest_layouts(devices)), None)
        edits = self.edits_for(found) if found else ()
        if not (found and edits):
            return None
        if found.estimate.kv_tokens is None:
            return Fix(edits, "That holds the weights. The size of its cache is not known.")
        return Fix(edits, f"That should fit, with at least {found.estimate.kv_tokens[0]:,} KV tokens.")


async def make_predictor(
    node: Node, spec: ServerSpec, profile: Profile, install: Install, replaced: list[Server]
) -> Predictor:
    settings = install.settings
    variables = launch_env(spec, install).variables
    env = {name: variables[name] for name in _CACHE_VARIABLES if variables.get(name, MASK) != MASK}
    cache_folder = MEMORY_RULES[spec.engine.name].cache_folder(settings)
    names = spec.engine.flags.models(settings)
    files = {}
    for role, name in names.items():
        revision = str(settings.get("revision") or "") if role == "model" else ""
        files[name] = await node.ask(ReadModel(name, Place(profile.cwd, env, spec.launcher), revision, cache_folder))
    own_files = files[names["model"]] if "model" in names else _NO_MODEL
    earlier = await earlier_runs(node, spec.engine, own_files, install.inspection.models.get("model"))
    return Predictor(node, spec, profile, install, replaced, files, earlier)


def as_recorded(memory: Estimate | None) -> PredictedMemory | None:
    """What a run's record keeps, to be shown beside what the launch really took."""
    if memory is None or memory.parts is None:
        return None
    parts = memory.parts
    return PredictedMemory(
        total_gib=round(parts.total, 3),
        free_gib=round(parts.total - parts.others, 3) if memory.knows_free_memory else None,
        gpus=sum(device.index is not None for device in memory.devices),
        weights_gib=round(parts.weights, 3),
        kv_gib=round(parts.kv, 3) if memory.kv_tokens else None,
        kv_tokens=list(memory.kv_tokens) if memory.kv_tokens else None,
    )
