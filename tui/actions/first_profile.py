"""From a model that is on the node to a profile that fits it: the questions of the key `o`."""

import os
import re
import shlex
from typing import TYPE_CHECKING

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.engines.sizing.registry import MEMORY_RULES
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations.completion import complete_path
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.first_profile import first_profile
from servedeck.backends.operations.fitting import fit_model
from servedeck.backends.operations.inventory import installed_engines, models_on
from servedeck.backends.operations.orders import require_shell
from servedeck.backends.protocol.operations.models import InstalledEngine, ListedModel, ModelFormat
from servedeck.tui.dialogs.input import Completion, completed
from servedeck.tui.render.live import short_name
from servedeck.tui.render.text import wrapped

if TYPE_CHECKING:
    from servedeck.tui.app import Console

ELSEWHERE = ""
"""The program of an engine that was not found, whose path the operator must type."""
LONGEST_NAME = 40


async def _ask_path(app: "Console", node: Node, title: str, advice: str) -> str | None:
    async def complete(text: str) -> Completion:
        return completed(text, await complete_path(node, text))

    typed = await app.ask_text(title, "", lambda text, width: wrapped(advice, width, "dim"), complete)
    return (typed or "").strip() or None


def _model_text(model: ListedModel, name_width: int) -> str:
    """Its name first, since a long path is cut at its end."""
    name = short_name(model.name)
    folder = os.path.dirname(model.name) if name != model.name else "in the hub's cache"
    return f"{model.bytes / (1 << 30):7.1f} GiB  {name:<{name_width}}  {folder}"


async def _ask_model(app: "Console", node: Node) -> str | None:
    models = await models_on(node)
    name_width = min(LONGEST_NAME, max((len(short_name(model.name)) for model in models), default=0))
    choices = {model.name: _model_text(model, name_width) for model in models}
    if choices:
        chosen = await app.choose(f"A model on {node.name}", {**choices, "?": f"{'':13}another one: type its path"})
        if chosen != "?":
            return chosen
    advice = "A folder with config.json, a GGUF file, or a hub name such as Qwen/Qwen3-8B."
    none_found = "" if choices else "No model was found in the hub's cache or in the usual folders. "
    return await _ask_path(app, node, f"The model's path on {node.name}", none_found + advice)


async def _ask_engine(app: "Console", node: Node, model: str) -> InstalledEngine | None:
    model_format: ModelFormat = "gguf" if model.lower().endswith(".gguf") else "transformers"
    able = [name for name in ENGINES if model_format in MEMORY_RULES[name].formats]
    options = [one for one in await installed_engines(node) if one.engine in able]
    options += [InstalledEngine(name, ELSEWHERE) for name in able]
    choices = {}
    for index, one in enumerate(options):
        title = f"{ENGINES[one.engine].title} {one.version}"
        choices[str(index)] = f"{title:<24} {one.program or 'installed elsewhere: type its path'}"
    key = await app.choose(f"An engine for {short_name(model)}", choices) if len(choices) > 1 else "0"
    if key is None:
        return None
    chosen = options[int(key)]
    if chosen.program:
        return InstalledEngine(chosen.engine, shlex.quote(chosen.program))
    engine = ENGINES[chosen.engine]
    what = "The Python of its environment" if engine.program.package else f"The path of {engine.program.command[0]}"
    command = await _ask_path(app, node, f"Where {engine.title} is on {node.name}", f"{what}, or a whole command.")
    return InstalledEngine(chosen.engine, command) if command else None


def _free_name(model: str, taken: list[str]) -> str:
    stem = os.path.basename(model.rstrip("/")).lower().removesuffix(".gguf")
    stem = re.sub(r"[^a-z0-9]+", "-", stem).strip("-")[:LONGEST_NAME] or "model"
    names = [stem, *(f"{stem}-{number}" for number in range(2, len(taken) + 2))]
    return next(name for name in names if name not in taken)


async def ask_first_profile(app: "Console") -> tuple[Draft, str] | None:
    """A draft that is not saved yet, and what to say of it."""
    fleet = app.session.fleet
    node = require_shell(app.session.node)
    model = await _ask_model(app, node)
    engine = await _ask_engine(app, node, model) if model else None
    if model is None or engine is None:
        return None
    app.say(f"Reading {short_name(model)} and the flags of {ENGINES[engine.engine].title}…")
    first = await first_profile(fleet, await fit_model(fleet, node, engine.engine, model, [], engine.program))
    taken = [*fleet.profiles.names(), *(server.name for server in node.servers)]
    draft = Draft(_free_name(model, taken), first.profile)
    if first.estimate.is_refused:
        return draft, first.estimate.why
    if first.estimate.fails:
        return draft, f"No layout was found that fits the free memory on {node.name}. Press e to edit a flag."
    return draft, "Press R to start it, and w to save the profile."
