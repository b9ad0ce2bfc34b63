"""Examines a launch before it happens, and reads the engine's config file that it names."""

from __future__ import annotations

import os
from dataclasses import replace

from servedeck.backends.agent.containers.entry_points import is_engine
from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.installs.programs import find_program, why_not_runnable
from servedeck.backends.agent.installs.site import Lookup, Site
from servedeck.backends.agent.installs.survey import port_holder, space
from servedeck.backends.agent.launchers.kinds.base import Launch
from servedeck.backends.agent.launchers.resolving import Resolver
from servedeck.backends.agent.processes import command_lines
from servedeck.backends.agent.server_api import keys
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.backends.protocol.launchers import Preview
from servedeck.backends.protocol.masking import MASK
from servedeck.backends.protocol.operations.launching import ConfigFile, Inspect, Inspection

CONFIG_S = 180
CONFIG_BYTES = 1 << 20
LONGEST_WORD_BYTES = 128 << 10
"""Linux starts no program with a longer argument or variable."""


def _why_it_cannot_start(resolved: Resolver) -> list[str]:
    env = resolved.env
    problems = [why_not_runnable(resolved.argv, env, resolved.cwd)]
    for name, words in resolved.helper_commands.items():
        if words and not find_program(words[0], env, resolved.cwd):
            problems.append(f"The program of {name}, {words[0]}, was not found or is not executable.")
        elif words and os.path.isabs(words[0]):
            problems.append(why_not_runnable(words[:1], env, resolved.cwd))
    if any(len(word.encode(errors="replace")) >= LONGEST_WORD_BYTES for word in [*resolved.argv, *env.values()]):
        problems.append("A flag or a variable is longer than the 128 KiB that Linux can pass. Put it in a file.")
    return [problem for problem in problems if problem]


def _last_written(names: list[str], cwd: str) -> float | None:
    paths = [os.path.join(cwd, name) for name in names]
    return max((os.path.getmtime(path) for path in paths if os.path.isfile(path)), default=None)


def _models(resolved: Resolver, names: dict[str, str], lookup: Lookup | None) -> dict[str, ModelFacts]:
    """In a container, what the container itself sees decides, since a symbolic link can lead elsewhere there."""
    models = {role: facts.model(name, resolved.env, resolved.cwd, resolved.site) for role, name in names.items()}
    if lookup is None or not resolved.site.is_container:
        return models
    for role, model in models.items():
        is_there = os.path.join(resolved.cwd, model.name) not in lookup.missing
        if is_there or model.where in ("local", "missing"):
            models[role] = replace(model, where="local" if is_there else "missing")
    return models


def _preview(resolved: Resolver, launch: Launch) -> Preview:
    """The preview's files are built from the masked words, so that no quoting can let a secret through."""
    refusal = resolved.launcher.why_not_allowed()
    if refusal:
        return Preview(refusal=refusal)
    shown = resolved.recorded_env()
    command = replace(launch.command, argv=resolved.masked_argv())
    own_env = {name: shown.get(name, MASK) for name in launch.own_env}
    return resolved.launcher.preview(replace(launch, command=command, own_env=own_env, secrets=[MASK]))


def inspect(records: Records, engine: EngineTraits, request: Inspect) -> Inspection:
    resolved = Resolver(records, request.command)
    site = resolved.site
    env = resolved.env
    cwd = resolved.cwd
    launch = resolved.launch(engine)
    argv = resolved.launcher.whole_argv(launch)
    is_behind_entry_point = argv[-len(resolved.argv) :] == resolved.argv and is_engine(resolved.argv, engine)
    name = resolved.argv[0] if is_behind_entry_point else argv[0]
    paths = [cwd, *(os.path.join(cwd, model) for model in request.models.values())]
    lookup = site.look_up(name, request.python, env, cwd, paths)
    if lookup and not lookup.python and not request.python and request.earlier_python:
        lookup = site.look_up(name, request.earlier_python, env, cwd, paths)
    found = lookup or Lookup(name, request.python or None)  # what cannot be examined is assumed to be there
    return Inspection(
        found.program,
        found.python,
        cwd_exists=cwd not in found.missing,
        env=resolved.recorded_env(),
        models=_models(resolved, request.models, lookup),
        space=space(records),
        has_key=keys.FIRST_KEY in keys.keys_in(resolved.argv, env, _paths_in(site, cwd), engine),
        port_holder=port_holder(request.port),
        start_problems=[] if site.is_container else _why_it_cannot_start(resolved),
        secret_problems=resolved.problems,
        changed_secrets=resolved.secrets_changed_since(request.replaced_run),
        script_changed_at=None if site.is_container else _last_written([found.program or "", *resolved.argv[1:2]], cwd),
        preview=_preview(resolved, launch),
        image=site.image,
        home=site.home,
        why_unseen="" if lookup else masking.mask_text(site.why_unavailable, resolved.used.values()),
    )


def _paths_in(site: Site, cwd: str) -> command_lines.NodePath:
    return lambda path: site.node_path(os.path.join(cwd, path)) or ""


def read_config(site: Site, path: str, cwd: str) -> ConfigFile:
    whole = os.path.join(site.folder(cwd), site.folder(path) if path.startswith("~") else path)
    on_node = site.node_path(whole)
    if on_node is None:
        status, output = site.run(["cat", whole], CONFIG_S, site.env, "/")
        text = masking.mask_text(output[:CONFIG_BYTES])
        return ConfigFile(text) if status == 0 else ConfigFile(error=text.strip()[-200:])
    try:
        with open(on_node, "rb") as file:
            return ConfigFile(masking.mask_text(file.read(CONFIG_BYTES).decode("utf-8-sig", "replace")))
    except OSError as error:
        return ConfigFile(error=error.strerror or str(error))
