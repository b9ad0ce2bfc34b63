"""What a node has for a launch: its program, interpreter, models and flag catalog."""

from dataclasses import dataclass, replace

from servedeck.backends.engines.catalog import Catalog, CatalogSource
from servedeck.backends.engines.checks import Installed
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.facts import CodeFacts
from servedeck.backends.protocol.operations.launching import Command, Inspect, Inspection, ReadCatalog, SecretSources
from servedeck.backends.protocol.operations.runs import RunFilter
from servedeck.backends.protocol.words import SecretReference, Variable, Word
from servedeck.backends.runs.lookup import find_runs
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import ServedeckError, UnreachableError
from servedeck.profiles.model import Profile
from servedeck.profiles.values import flag_name

NO_SOURCES = SecretSources()


@dataclass(frozen=True)
class Install:
    """What was found on a node for one server."""

    inspection: Inspection
    settings: Settings
    """The profile's flags, over those that its wrapper added in an earlier run."""
    knows_all_flags: bool
    """Whether those are all the flags that the engine will get."""
    wrapper_env: dict[str, str]
    """The variables that its wrapper set in an earlier run."""
    catalog: Catalog | None = None
    why_no_catalog: str = ""
    engine_missing: bool = False
    code: CodeFacts | None = None
    wrapper_is_proven: bool = False
    """Whether the wrapper, as it is now, has been seen to pass on its flags."""
    wrapper_drops_flags: bool = False
    """Whether the wrapper has been seen to keep some flags for itself."""
    wrapper_sees_node_paths: bool = False
    """Whether the wrapper has been seen to serve a model by its path on the node."""

    def engine(self, spec: ServerSpec) -> Installed:
        version = self.code.versions.get(spec.engine.program.package) if self.code else None
        return Installed(version, self.catalog)

    @property
    def has_cpu_build(self) -> bool:
        return self.code is not None and (self.code.versions.get("torch") or "").endswith("+cpu")


def command_of(spec: ServerSpec, profile: Profile, sources: SecretSources, catalog: Catalog | None = None) -> Command:
    return Command(
        spec.argv(catalog),
        spec.variables(),
        profile.cwd,
        profile.stop_command,
        profile.log_command,
        sources,
        spec.launcher,
    )


def _wrapper_settings(spec: ServerSpec, run: Run) -> Settings | None:
    """The flags that the wrapper put before ours in this run. None if it changed the command line in another way."""
    _, words = spec.engine.program.split(run.process.argv)
    ours = run.record.argv[len(spec.command) :]
    first_of_ours = len(words) - len(ours)
    if words[first_of_ours:] != ours:
        return None
    flags, _ = spec.engine.flags.syntax.parse(words[:first_of_ours])
    return spec.engine.flags.settings(flags)


def _drops_flags(spec: ServerSpec, run: Run) -> bool:
    given = {word for word in run.record.argv[len(spec.command) :] if word.startswith("-")}
    return not given <= set(run.process.argv)


def _served_node_path(run: Run) -> bool:
    model = run.facts.models.get("model")
    return bool(run.status.ready_at and model and model.where == "local")


def _wrapper_variables(run: Run) -> dict[str, str]:
    given = run.record.env or {}
    return {name: value for name, value in (run.process.env or {}).items() if given.get(name) != value}


async def inspect(
    node: Node,
    spec: ServerSpec,
    profile: Profile,
    sources: SecretSources = NO_SOURCES,
    replaced_run: int | None = None,
) -> Install:
    added: Settings | None = {}
    wrapper_env: dict[str, str] = {}
    wrapped: list[Run] = []
    if not spec.is_direct:
        wrapped = await find_runs(node, RunFilter(command=spec.masked_command, has="process"))
        added = _wrapper_settings(spec, wrapped[0]) if wrapped else None
        wrapper_env = _wrapper_variables(wrapped[0]) if wrapped else {}
    settings = {**(added or {}), **spec.settings}
    runs = await find_runs(node, RunFilter(command=spec.masked_command, has="facts"), limit=5)
    pythons = [run.facts.python for run in runs if run.facts.python]
    request = Inspect(
        command_of(spec, profile, sources),
        spec.engine.name,
        spec.port,
        spec.engine.flags.models(settings),
        profile.python,
        earlier_python=pythons[0] if pythons and not (profile.stop_command or spec.launcher) else "",
        replaced_run=replaced_run,
    )
    found = Install(await node.ask(request), settings, added is not None, wrapper_env)
    if wrapped:
        is_unchanged = (found.inspection.script_changed_at or 0) <= wrapped[0].record.started
        found = replace(
            found,
            wrapper_is_proven=found.knows_all_flags and is_unchanged and not profile.stop_command,
            wrapper_drops_flags=is_unchanged and _drops_flags(spec, wrapped[0]),
            wrapper_sees_node_paths=is_unchanged and not profile.stop_command and _served_node_path(wrapped[0]),
        )
    found = await _with_catalog(node, spec, profile, found)
    return replace(found, settings=spec.engine.flags.settings(settings, found.catalog))


def _catalog_command(spec: ServerSpec, source: CatalogSource, inspection: Inspection) -> list[Word] | None:
    if not inspection.cwd_exists:
        return None
    if source.script:
        return [inspection.python, "-c", source.script] if inspection.python else None
    command, _ = spec.engine.program.split(spec.command)
    return [inspection.program, *command[1:], "--help"] if inspection.program and spec.is_direct else None


async def _with_catalog(node: Node, spec: ServerSpec, profile: Profile, found: Install) -> Install:
    engine = spec.engine
    if found.inspection.why_unseen:
        return found
    variant = engine.program.variant(spec.command)
    source = variant.catalog or engine.catalog
    if variant.why_no_catalog:
        return replace(found, why_no_catalog=variant.why_no_catalog)
    if spec.is_router and variant.catalog is None:
        return replace(found, why_no_catalog="the profile's command is not the engine's own router")
    argv = _catalog_command(spec, source, found.inspection)
    if argv is None:
        if not source.script:
            return replace(found, why_no_catalog="the profile's command is not the engine itself")
        return replace(found, why_no_catalog="set `python` in the profile to the server's interpreter")
    plain_env: dict[str, Variable] = {
        name: word for name, word in spec.variables().items() if not isinstance(word, SecretReference)
    }
    request = ReadCatalog(
        Command(argv, plain_env, profile.cwd, launcher=spec.launcher),
        source.package or engine.program.package,
        source.env,
    )
    try:
        answer = await node.ask(request)
        if answer.code is None:
            return replace(found, why_no_catalog=f"{argv[0]} does not run")
        if answer.output is None:
            title = flag_name(source.package) or engine.title
            return replace(found, why_no_catalog=f"{title} is not installed for {argv[0]}", engine_missing=True)
        if source is engine.catalog:
            found = replace(found, code=answer.code)
        catalog = source.read(answer.output)
    except UnreachableError:
        raise
    except (ServedeckError, ValueError, LookupError) as error:
        return replace(found, why_no_catalog=str(error))
    if not catalog.flags:
        return replace(found, why_no_catalog="it listed no flags")
    fitted = engine.checks.catalog_for(catalog, spec.command, found.settings, found.inspection.models)
    return replace(found, catalog=fitted, why_no_catalog="" if fitted else "this kind of model has flags of its own")
