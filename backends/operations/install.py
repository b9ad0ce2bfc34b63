"""What a node has for a launch: its program, interpreter, models and flag catalog."""

from dataclasses import dataclass
from typing import Any

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations.members import Member
from servedeck.backends.protocol.codec import encode
from servedeck.backends.runs.history import Run, find_runs
from servedeck.profiles.errors import ServedeckError, UnreachableError
from servedeck.profiles.model import Profile

Json = dict[str, Any]


@dataclass(frozen=True)
class Install:
    seen: Json
    """What the agent found."""
    settings: Json
    """The profile's flags, over those that its wrapper added in an earlier run."""
    transparent: bool
    """Whether those are all the flags that the engine will get."""
    catalog: Catalog | None = None
    no_catalog: str = ""
    engine_missing: bool = False


def launch_request(member: Member, profile: Profile, sources: Json, catalog: Catalog | None = None) -> Json:
    """`sources` tells the node which earlier runs hold the launch's secrets."""
    commands = {"stop_command": profile.stop_command, "log_command": profile.log_command}
    words = encode({"argv": member.argv(catalog), "env": member.variables()}, compact=True)
    return {**words, "cwd": profile.cwd, **commands, **sources}


def _wrapper_settings(member: Member, run: Run | None) -> Json | None:
    if run is None:
        return None
    words, ours = member.engine.program.split(run.process["argv"])[1], run.record["argv"][len(member.command) :]
    added = words[: len(words) - len(ours)] if words[len(words) - len(ours) :] == ours else None
    return None if added is None else member.engine.flags.settings(member.engine.flags.syntax.parse(added)[0])


def _wrapper_variables(run: Run | None) -> dict[str, str]:
    given, got = (run.record.get("env") or {}, run.process.get("env") or {}) if run else ({}, {})
    return {name: value for name, value in got.items() if given.get(name) != value}


async def look(node: Node, member: Member, profile: Profile, sources: Json) -> Install:
    engine, command = member.engine, member.masked_command
    wrapped = None if member.is_direct else next(iter(await find_runs(node, command=command, has="process")), None)
    added = {} if member.is_direct else _wrapper_settings(member, wrapped)
    settings = {**(added or {}), **member.settings}
    runs = await find_runs(node, 5, command=command, has="facts")
    pythons = [python for run in runs if (python := (run.facts.get("code") or {}).get("python"))]
    request = {
        **launch_request(member, profile, sources),
        "python": profile.python,
        "earlier_python": pythons[0] if pythons and not profile.stop_command else "",
        "engine": engine.name,
        "port": member.port,
        "models": engine.flags.models(settings),
    }
    seen = {**await node.call("inspect", launch=request), "wrapper_env": _wrapper_variables(wrapped)}
    transparent = added is not None
    if engine.catalog.script:
        argv = [seen["python"], "-c", engine.catalog.script]
    else:
        argv = [seen["program"] if member.is_direct else None, "--help"]
    if not argv[0] or member.role == "router" or not seen["cwd_exists"]:
        return Install(
            seen, settings, transparent, no_catalog="set `python` in the profile to the server's interpreter"
        )
    try:
        plain = {name: value for name, value in request["env"].items() if isinstance(value, str)}
        found = await node.call(
            "catalog",
            argv=argv,
            env=plain,
            cwd=profile.cwd,
            package=engine.program.package,
            catalog_env=engine.catalog.env,
        )
        if found["output"] is None:
            missing = found["code"] is not None
            problem = f"{engine.title} is not installed for {argv[0]}" if missing else f"{argv[0]} does not run"
            return Install(seen, settings, transparent, no_catalog=problem, engine_missing=missing)
        catalog = engine.catalog.read(found["output"])
        return Install(seen, settings, transparent, catalog if catalog.flags else None, "it listed no flags")
    except UnreachableError:
        raise
    except (ServedeckError, ValueError, LookupError) as error:
        return Install(seen, settings, transparent, no_catalog=str(error))
