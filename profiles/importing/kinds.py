"""Tells what kind of launch file a text is, and hands it to that reader."""

import re
from dataclasses import replace
from pathlib import Path

from servedeck.profiles.errors import InputError
from servedeck.profiles.importing import compose, kubernetes, llama_swap, sparkrun, systemd, unknowns
from servedeck.profiles.importing.inline import mentions_launch
from servedeck.profiles.importing.launch import Launch, Source
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.pasted import MOST_BLOCKS, without_prompts
from servedeck.profiles.importing.scripts import read_script
from servedeck.profiles.importing.shell.branches import Command
from servedeck.profiles.importing.slurm import directive_notes
from servedeck.profiles.importing.yaml_nodes import documents

_MOST_DIRECTIVES = 50
_YAML_START = re.compile(r"""(?:- )?["']?[\w.-]+["']?[ \t]*:(?:\s|$)|\{\s*(?:"|$)|\{\{|%YAML""")


def read_launches(text: str, source: Source) -> list[Launch] | None:
    """The launches in a text. None for YAML that is not a launch file, and so may be an engine's own config."""
    if systemd.is_unit(text):
        return systemd.read_unit(text, source)
    if not _is_yaml(text, source):
        return _read_shell(text, source)
    found = documents(text)
    if not found:
        raise InputError("It is empty, or holds only comments.")
    first = found[0]
    if llama_swap.is_llama_swap(first):
        return llama_swap.read_models(first, source)
    if sparkrun.is_recipe(first):
        return sparkrun.read_recipe(first, source)
    if compose.is_compose(first):
        return compose.read_compose(first, source)
    if any(document.get("apiVersion") for document in found) or kubernetes.pods_in(found):
        return kubernetes.read_manifests(found, source)
    return None


def _read_shell(text: str, source: Source) -> list[Launch]:
    script = read_script(without_prompts(text), source)
    launches = script.launches
    if not any(launch.engine or launch.launcher for launch in launches):
        writers = [command for command in script.commands if command.stdin and {"cat", "tee"} & set(command.argv[:2])]
        mentioning = [command for command in writers if _may_hold_launch(command.stdin or "", source)]
        written = [launch for command in mentioning[:MOST_BLOCKS] for launch in _read_written_file(command, source)]
        launches = [launch for launch in written if launch.engine or launch.image] or launches
    notes = directive_notes(text)[:_MOST_DIRECTIVES]
    return [launch.noting(*notes) for launch in launches]


def _may_hold_launch(text: str, source: Source) -> bool:
    return mentions_launch(text, source) or "image:" in text


def _read_written_file(command: Command, source: Source) -> list[Launch]:
    """The launches in a here-document that the script writes to a file, as installers do."""
    target = command.output_file if command.argv[0] == "cat" else command.argv[-1]
    if not target or target.startswith("/dev/") or target.isdigit():  # it is a usage message
        return []
    line = command.node.stdin_line
    text = "\n" * (line - 1) + unknowns.replaced(command.stdin or "", _as_text)
    path = Path("/", unknowns.shown(target)) if target.endswith(".service") else None
    try:
        launches = read_launches(text, replace(source, path=path)) or []
    except InputError:
        return []
    note = Note(Severity.REMARK, line, "The launch is in a file that the script writes; its other steps are left out.")
    return [launch.noting(note, *command.doubts) for launch in launches]


def _as_text(unknown: unknowns.Unknown) -> str:
    """Writes an unknown value in a form that every reader will take for an unknown again."""
    if unknown.is_inherited:
        return "${HOME}" if unknown.is_home else f"${{{unknown.name}}}"
    return f"<FROM_LINE_{unknown.line}>"


def _is_yaml(text: str, source: Source) -> bool:
    if source.path and source.path.suffix.lower() in (".yaml", ".yml", ".json"):
        return True
    lines = (line.strip() for line in text.split("\n"))
    first = next((line for line in lines if line and not line.startswith(("#", "---"))), "")
    return bool(_YAML_START.match(first)) and not text.startswith("#!")
