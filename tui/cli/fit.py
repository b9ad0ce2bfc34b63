"""`fit` and `profile new`: a model that has no profile yet."""

import os
import shlex

import click

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.engines.sizing.estimate import Estimate
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.choosing import one_node
from servedeck.backends.operations.first_profile import first_profile
from servedeck.backends.operations.fitting import Fit, Option, fit_model
from servedeck.backends.operations.redaction import without_secrets
from servedeck.profiles.errors import InputError
from servedeck.profiles.store import profile_text, write_profile
from servedeck.tui.cli.printing import emit, say
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import json_option, set_option, set_options_text
from servedeck.tui.render.memory import fit_lines
from servedeck.tui.render.text import Line, dim, line, rule, wrapped

engine_option = click.option(
    "--engine", type=click.Choice(list(ENGINES)), required=True, help="The engine to serve it."
)
node_option = click.option("--on", metavar="NODE", default="local", help="The node; by default this machine.")
command_option = click.option(
    "--command", default="", help="The engine's executable, Python or whole command, if servedeck does not find it."
)


async def _fit(fleet: Fleet, model: str, engine: str, on: str, edits: tuple[str, ...], command: str) -> Fit:
    if not model.strip():
        raise InputError("The model's name is empty.", "Give a folder, a GGUF file or a hub name.")
    node = await one_node(fleet, on)
    if node.name == "local":  # its agent does not start in this folder
        model = os.path.abspath(model) if os.path.exists(model) else model
        command = shlex.quote(os.path.abspath(command)) if os.path.isfile(command) else command
    return await fit_model(fleet, node, engine, model, list(edits), command)


def _option_lines(options: list[Option], width: int) -> list[Line]:
    """The options are never wrapped, so that they can be copied."""
    rows = []
    for option in options:
        rows.append(line(" ", (set_options_text(option.edits), "accent")))
        rows += wrapped(option.why, width, "dim", "   ")
    return rows


def _options_heading(memory: Estimate) -> str:
    if memory.cache is None and not memory.kv_tokens:
        return "What would hold the weights"
    return "Other layouts that fit" if memory.fits_well else "What would fit"


def _lines(found: Fit, width: int) -> list[Line]:
    engine = found.predictor.spec.engine
    title = f"{engine.title} {found.inputs.version}".strip()
    rows = wrapped(f"{found.inputs.model.files.name} with {title} on {found.predictor.node.name}", width, "strong")
    rows += fit_lines(found.estimate, width)
    if options := found.options():
        rows += [[], rule(_options_heading(found.estimate), width), *_option_lines(options, width)]
    elif found.estimate.fails and not found.estimate.is_refused:
        rows += [[], *wrapped("No layout on this node's free memory was found that fits.", width, "dim")]
    return rows


@click.command(short_help="Say whether a model fits a node, and with which flags.")
@click.argument("model")
@engine_option
@node_option
@set_option
@command_option
@json_option
@with_fleet
async def fit(
    fleet: Fleet, model: str, engine: str, on: str, edits: tuple[str, ...], command: str, as_json: bool
) -> None:
    """Work out what MODEL would take on the node's emptiest GPUs. Nothing is launched, and no weights are read.

    MODEL is a folder, a GGUF file, or the hub's name of a model in the node's cache.

    \b
      servedeck fit Qwen/Qwen3-32B --engine vllm --on box1
      servedeck fit /models/llama-70b --engine sglang --set tp-size=4 --set kv-cache-dtype=fp8_e4m3
    """
    found = await _fit(fleet, model, engine, on, edits, command)
    emit(as_json, found.document(), lambda width: _lines(found, width))


@click.command("new")
@click.argument("name")
@click.option("--model", required=True, help="A folder, a GGUF file or a hub name.")
@engine_option
@node_option
@set_option
@command_option
@json_option
@with_fleet
async def new_profile(
    fleet: Fleet, name: str, model: str, engine: str, on: str, edits: tuple[str, ...], command: str, as_json: bool
) -> None:
    """Make a first profile for a model: the smallest layout that fits, on a free port of the loopback.

    \b
      servedeck profile new qwen --model Qwen/Qwen3-32B --engine sglang --on box1
    """
    path = fleet.profiles.path_of_new(name)
    found = await _fit(fleet, model, engine, on, edits, command)
    first = await first_profile(fleet, found)
    if without_secrets(first.profile) != first.profile:
        raise InputError("Nothing was written, since a secret would stand in the file.", 'Give it as { env = "NAME" }.')
    write_profile(path, first.profile)
    if not (first.profile.command or first.profile.python):
        say(f"note: {ENGINES[engine].title} was not found on {on}. Name it with `command` or `python` in the profile.")

    def draw(width: int) -> list[Line]:
        text = [[dim(f"   {row}")] for row in profile_text(first.profile).splitlines()]
        next_step = shlex.join(["servedeck", "check" if first.estimate.fails else "up", name])
        return [line(f"Wrote {path}"), *text, [], *fit_lines(first.estimate, width), [], line(f" Next: {next_step}")]

    emit(as_json, {**first.profile.document(), "path": str(path), "fit": first.estimate.document()}, draw)
