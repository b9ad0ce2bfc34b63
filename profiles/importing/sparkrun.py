"""sparkrun recipes. sparkrun chooses the container's mounts, network and hosts, so only the command is taken."""

import itertools
import json
import re
from dataclasses import replace
from typing import Any

from servedeck.profiles.errors import InputError
from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Launch, Source
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.scripts import read_script, resolve
from servedeck.profiles.importing.words import check_length
from servedeck.profiles.importing.yaml_nodes import Item
from servedeck.profiles.values import scalar

_PLACEHOLDER = re.compile(r"\{\{|\}\}|(?<!\$)\{(?:config\.)?([A-Za-z_][\w.]*)\}")
_MOST_VALUES = 2000
_SET_UP = ("mods", "pre_exec", "post_exec", "post_commands", "builder", "build_args", "overrides", "model_revision")
_COMMANDS = {
    "vllm": (
        ["vllm", "serve"],
        {"tensor_parallel": "tensor-parallel-size", "pipeline_parallel": "pipeline-parallel-size"},
    ),
    "sglang": (
        ["python3", "-m", "sglang.launch_server", "--model-path"],
        {
            "tensor_parallel": "tp-size",
            "pipeline_parallel": "pp-size",
            "gpu_memory_utilization": "mem-fraction-static",
            "max_model_len": "context-length",
        },
    ),
    "llama": (
        ["llama-server", "-hf"],
        {"max_model_len": "ctx-size", "served_model_name": "alias", "tensor_parallel": ""},
    ),
}
"""For a recipe with no command: the words before the model, and the defaults whose flags have other names."""


def is_recipe(document: Item) -> bool:
    keys = document.table
    if "recipe_version" in keys or "sparkrun_version" in keys:
        return True
    return document.get("container").is_text and bool({"command", "defaults", "runtime"} & set(keys))


def read_recipe(recipe: Item, source: Source) -> list[Launch]:
    defaults = recipe.get("defaults")
    values = {"model": recipe.get("model").text} if recipe.get("model") else {}
    values |= {name: _text(item) for name, item in defaults.table.items() if item}
    values = {name: _filled(value, values, defaults.line, False) for name, value in values.items()}
    source.settings.update((name.upper(), value) for name, value in values.items())
    env = {}
    for name, item in recipe.get("env").table.items():
        env[name] = _filled(item.text, values, item.line, False) if "{config." in item.text else item.text
    command = recipe.get("command")
    start = Launch(command.text_line or defaults.line, [], env=env, notes=tuple(_notes(recipe, values)))
    if not command:
        return resolve(_from_defaults(start, recipe, values), source)
    has_doubled_braces = recipe.get("recipe_version").text == "1" or "{{" in command.text
    script = _filled(command.text, values, command.line, has_doubled_braces)
    return read_script(script, replace(source, path=None), start).launches


def _text(default: Item) -> str:
    """A default's value as text. A table or a list becomes JSON."""
    count = itertools.count()

    def data(item: Item) -> Any:
        if next(count) > _MOST_VALUES:  # YAML's aliases can make a few lines hold any number
            raise InputError(f"line {default.line}: it holds more than {_MOST_VALUES:,} values.")
        if item.is_text or not item:
            return scalar(item.text) if item else None
        if item.is_table:
            return {key: data(value) for key, value in item.table.items()}
        return [data(value) for value in item.items]

    return default.text if default.is_text else json.dumps(data(default))


def _filled(text: str, values: dict[str, str], line: int, has_doubled_braces: bool) -> str:
    def value(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0][0] if has_doubled_braces else found[0]
        return values.get(found[1], unknowns.other(found[0], line))

    check_length(sum(len(values.get(name, "")) for name in _PLACEHOLDER.findall(text)), line)
    return _PLACEHOLDER.sub(value, text)


def _from_defaults(start: Launch, recipe: Item, values: dict[str, str]) -> Launch:
    runtime = re.split("[-_.]", recipe.get("runtime").text or "vllm")[0]
    if runtime not in _COMMANDS or "model" not in values:
        raise InputError("The recipe has no command, and no model for a runtime that servedeck knows.")
    command, renamed = _COMMANDS[runtime]
    words = [*command, values["model"]]
    for key, value in values.items():
        flag = renamed.get(key, key.replace("_", "-"))
        if flag and key != "model" and value.lower() != "false":
            words += [f"--{flag}"] if value.lower() == "true" else [f"--{flag}", value]
    text = "The recipe has no command, so its defaults were made into flags. sparkrun may choose others."
    return replace(start, words=words).noting(Note(Severity.GUESSED, start.line, text))


def _notes(recipe: Item, values: dict[str, str]) -> list[Note]:
    notes = [
        Note(Severity.LEFT_OUT, item.line, "Left out of the recipe", key)
        for key in _SET_UP
        if (item := recipe.get(key))
    ]
    if image := recipe.get("container"):
        text = f"Only the command was taken. It runs directly on the node, not in the image {image.text}."
        notes.append(Note(Severity.GUESSED, image.line, text))
    if included := recipe.get("include"):
        notes.append(Note(Severity.BROKEN, included.line, "The recipe that it includes was not read."))
    if values.get("tensor_parallel", "1") != "1" or recipe.get("min_nodes").text not in ("", "1"):
        line = (recipe.get("min_nodes") or recipe.get("defaults", "tensor_parallel")).line
        text = "sparkrun may spread it over several hosts. For that, list them in nodes."
        notes.append(Note(Severity.LEFT_OUT, line, text))
    return notes
