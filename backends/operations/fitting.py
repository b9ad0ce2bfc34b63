"""Whether a model that has no profile yet would fit a node, with which flags, and its first profile."""

import os
import re
import shlex
from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.engines.sizing.estimate import Estimate
from servedeck.backends.engines.sizing.inputs import Device, LaunchInputs
from servedeck.backends.engines.sizing.suggestions import Suggestion
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations import install
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.inventory import installed_engines
from servedeck.backends.operations.launch_env import VISIBLE_DEVICES
from servedeck.backends.operations.orders import require_shell, resolve_specs
from servedeck.backends.operations.predictions import Predictor, make_predictor
from servedeck.profiles.edits import apply_edits, parse_edit
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile
from servedeck.profiles.values import counted


@dataclass(frozen=True)
class Option:
    """A suggestion, with all the edits that lead to it."""

    suggestion: Suggestion
    edits: tuple[str, ...]

    @property
    def why(self) -> str:
        fitting = self.suggestion.estimate
        where = "the host" if fitting.devices[0].index is None else counted(len(fitting.devices), "GPU")
        if fitting.kv_tokens is None:
            room = "it holds the weights. The size of its cache is not known"
        else:
            longest = f", requests up to {fitting.context:,}" if fitting.context else ""
            room = f"at least {fitting.kv_tokens[0]:,} KV tokens{longest}"
        return f"On {where}: {room}. {self.suggestion.cost}".strip()


@dataclass(frozen=True)
class Fit:
    """A model on a node, with the flags that were given and on the emptiest GPUs."""

    profile: Profile
    predictor: Predictor
    inputs: LaunchInputs
    devices: list[Device]
    """All the devices that it could use, the emptiest first."""
    estimate: Estimate

    def options(self) -> list[Option]:
        """The smallest layouts that fit, and where it does not fit as it is, what would make room."""
        search = self.predictor.search(self.inputs)
        suggestions = search.smallest_layouts(self.devices)
        if not self.estimate.fits_well:
            as_laid_out = search.made_to_fit({}, self.inputs.devices)
            suggestions = [*filter(None, [as_laid_out]), *suggestions, *search.savings()]
        options: dict[tuple[str, ...], Option] = {}
        for suggestion in suggestions:
            if edits := self.predictor.edits_for(suggestion):
                options.setdefault(edits, Option(suggestion, edits))
        return list(options.values())

    def document(self) -> dict[str, Any]:
        suggestions = [{"edits": list(option.edits), "why": option.why} for option in self.options()]
        return {**self.estimate.document(), "suggestions": suggestions}


def _how_to_start(engine: Engine, command: str) -> dict[str, Any]:
    """The keys of a profile, from a whole command, an executable, or the Python of the engine's environment."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"The command cannot be read: {error}.") from None
    name = os.path.basename(words[0]) if len(words) == 1 else ""
    if engine.program.package and re.fullmatch(r"python[\d.]*t?", name):
        return {"python": words[0]}
    return {"command": engine.program.completed(words[0]) if name else words}


async def _bare_profile(node: Node, engine: Engine, model: str, command: str) -> Profile:
    if not command:
        installed = [one for one in await installed_engines(node) if one.engine == engine.name]
        command = shlex.quote(installed[0].program) if installed else ""
    flags = {engine.flags.model_flags["model"][0]: model}
    return Profile.model_validate({"engine": engine.name, "flags": flags, **_how_to_start(engine, command)})


def _refuse_bad_flags(predictor: Predictor) -> None:
    """Raises for a flag that the engine would refuse, which the estimate would otherwise silently ignore."""
    for problem in predictor.checks().all():
        if problem.severity == "error" and problem.cause == "bad_flag":
            raise InputError(problem.message)


async def fit_model(fleet: Fleet, node: Node, engine_name: str, model: str, edits: list[str], command: str = "") -> Fit:
    """Without a `command`, the engine is looked for on the node."""
    engine = ENGINES[engine_name]
    bare = await _bare_profile(require_shell(node), engine, model, command)
    profile = apply_edits(bare, [parse_edit(edit) for edit in edits], engine.flags.syntax.canonical)
    spec = (await resolve_specs(fleet, Draft("", profile, on=node.name)))[0]
    predictor = await make_predictor(node, spec, profile, await install.inspect(node, spec, profile), replaced=[])
    inputs = predictor.inputs()
    files = inputs.model.files
    if files.where == "missing":
        raise InputError(f"{files.name} does not exist on {node.name}.", "Give a folder, a GGUF file or a hub name.")
    devices = predictor.best_devices()
    if predictor.may_choose_gpus and VISIBLE_DEVICES not in profile.env and not inputs.is_on_host:
        inputs = replace(inputs, devices=tuple(devices[: len(inputs.devices)]))
    if edits and predictor.install.catalog is None:
        inputs = replace(inputs, assumptions=(*inputs.assumptions, "the edits are spelled as the engine spells them"))
    _refuse_bad_flags(predictor)
    return Fit(profile, predictor, inputs, devices, predictor.estimate(inputs))
