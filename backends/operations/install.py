"""What a node has for a launch: its program, interpreter, models and flag catalog."""

from dataclasses import dataclass, replace

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.facts import CodeFacts
from servedeck.backends.protocol.operations.launching import Command, Inspect, Inspection, ReadCatalog, SecretSources
from servedeck.backends.protocol.operations.runs import RunFilter
from servedeck.backends.protocol.words import Word
from servedeck.backends.runs.history import find_runs
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import ServedeckError, UnreachableError
from servedeck.profiles.model import Profile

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


def command_of(spec: ServerSpec, profile: Profile, sources: SecretSources, catalog: Catalog | None = None) -> Command:
    return Command(
        spec.argv(catalog), spec.variables(), profile.cwd, profile.stop_command, profile.log_command, sources
    )


def _wrapper_settings(spec: ServerSpec, run: Run) -> Settings | None:
    """None where the wrapper did more than put flags before ours."""
    _, words = spec.engine.program.split(run.process.argv)
    ours = run.record.argv[len(spec.command) :]
    first_of_ours = len(words) - len(ours)
    if words[first_of_ours:] != ours:
        return None
    flags, _ = spec.engine.flags.syntax.parse(words[:first_of_ours])
    return spec.engine.flags.settings(flags)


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
        earlier_python=pythons[0] if pythons and not profile.stop_command else "",
        replaced_run=replaced_run,
    )
    found = Install(await node.ask(request), settings, added is not None, wrapper_env)
    return await _with_catalog(node, spec, profile, found)


def _catalog_command(spec: ServerSpec, inspection: Inspection) -> list[Word] | None:
    if spec.role == "router" or not inspection.cwd_exists:
        return None
    if script := spec.engine.catalog.script:
        return [inspection.python, "-c", script] if inspection.python else None
    return [inspection.program, "--help"] if inspection.program and spec.is_direct else None


async def _with_catalog(node: Node, spec: ServerSpec, profile: Profile, found: Install) -> Install:
    engine = spec.engine
    argv = _catalog_command(spec, found.inspection)
    if argv is None:
        if not engine.catalog.script:
            return replace(found, why_no_catalog="the profile's command is not the engine itself")
        return replace(found, why_no_catalog="set `python` in the profile to the server's interpreter")
    plain_env: dict[str, Word] = {name: word for name, word in spec.variables().items() if isinstance(word, str)}
    request = ReadCatalog(Command(argv, plain_env, profile.cwd), engine.program.package, engine.catalog.env)
    try:
        answer = await node.ask(request)
        if answer.code is None:
            return replace(found, why_no_catalog=f"{argv[0]} does not run")
        if answer.output is None:
            return replace(found, why_no_catalog=f"{engine.title} is not installed for {argv[0]}", engine_missing=True)
        found = replace(found, code=answer.code)
        catalog = engine.catalog.read(answer.output)
    except UnreachableError:
        raise
    except (ServedeckError, ValueError, LookupError) as error:
        return replace(found, why_no_catalog=str(error))
    return replace(found, catalog=catalog) if catalog.flags else replace(found, why_no_catalog="it listed no flags")
