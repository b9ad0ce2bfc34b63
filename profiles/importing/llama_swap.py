"""llama-swap's config, where each model has a command."""

import re

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Launch, Source
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.scripts import resolve
from servedeck.profiles.importing.words import check_length, split_command
from servedeck.profiles.importing.yaml_nodes import Item
from servedeck.profiles.values import whole

FIRST_PORT = 5800
_MACRO = re.compile(r"\$\{(env\.)?([\w-]+)\}", re.ASCII)
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_DEEPEST_MACRO = 10
_NOT_SWAPPED = "The profile launches it without llama-swap, which then does not swap it."


def is_llama_swap(document: Item) -> bool:
    return any(model.get("cmd") for model in document.get("models").table.values())


def read_models(config: Item, source: Source) -> list[Launch]:
    models = config.get("models").table
    shared = {name: item.text for name, item in config.get("macros").table.items()}
    source.settings.update((name.upper().replace("-", "_"), value) for name, value in shared.items())
    port = whole(config.get("startPort").text, FIRST_PORT)
    launches = {}
    for name in sorted(models):  # llama-swap gives out its ports in this order
        model = models[name]
        cmd = model.get("cmd")
        macros = shared | {key: item.text for key, item in model.get("macros").table.items()} | {"MODEL_ID": name}
        macros["PORT"] = "${PORT}"
        text = _expanded(cmd, macros)
        notes = [Note(Severity.REMARK, model.line, _NOT_SWAPPED)]
        if "${PORT}" in text:
            notes.append(Note(Severity.REMARK, cmd.line, f"${{PORT}} became {port}, as it would in llama-swap."))
            text = text.replace("${PORT}", str(port))
            port += 1
        settings = (_expanded(item, macros).partition("=") for item in model.get("env").items)
        env = {variable: value for variable, _, value in settings}
        words = split_command(text.replace("\\\n", " "), cmd.line)
        launches[name] = resolve(Launch(cmd.line, words, env=env, name=name, notes=tuple(notes)), source)
    return [launch for name in models for launch in launches[name]]


def _expanded(item: Item, macros: dict[str, str]) -> str:
    def value(macro: re.Match[str]) -> str:
        if macro[1]:
            return unknowns.variable(macro[2], item.line)
        return macros.get(macro[2], unknowns.other(macro[0], item.line))

    text = _COMMENT.sub("", item.text)
    for _ in range(_DEEPEST_MACRO):
        check_length(sum(len(macros.get(name, "")) for _, name in _MACRO.findall(text)), item.line)
        text = _COMMENT.sub("", _MACRO.sub(value, text))
    return text
