"""Tells what kind of launch file a text is, and hands it to that reader."""

import re

from servedeck.profiles.importing import compose, kubernetes, llama_swap, sparkrun, systemd
from servedeck.profiles.importing.launch import Launch, Source
from servedeck.profiles.importing.pasted import without_prompts
from servedeck.profiles.importing.scripts import read_script
from servedeck.profiles.importing.slurm import directive_notes
from servedeck.profiles.importing.yaml_nodes import documents

_YAML_START = re.compile(r"""(?:- )?["']?[\w.-]+["']?[ \t]*:(?:\s|$)|\{\s*(?:"|$)|\{\{|%YAML""")


def read_launches(text: str, source: Source) -> list[Launch] | None:
    """None for YAML that is no launch file, and so may be an engine's own config."""
    if systemd.is_unit(text):
        return systemd.read_unit(text, source)
    if not _is_yaml(text, source):
        notes = directive_notes(text)
        return [launch.noting(*notes[:50]) for launch in read_script(without_prompts(text), source)]
    found = documents(text)
    for document in found[:1]:
        if llama_swap.is_llama_swap(document):
            return llama_swap.read_models(document, source)
        if sparkrun.is_recipe(document):
            return sparkrun.read_recipe(document, source)
        if compose.services_of(document):
            return compose.read_compose(document, source)
    if any(document.get("apiVersion") for document in found) or kubernetes.pods_in(found):
        return kubernetes.read_manifests(found, source)
    return None


def _is_yaml(text: str, source: Source) -> bool:
    if source.path and source.path.suffix.lower() in (".yaml", ".yml", ".json"):
        return True
    lines = (line.strip() for line in text.split("\n"))
    first = next((line for line in lines if line and not line.startswith(("#", "---"))), "")
    return bool(_YAML_START.match(first)) and not text.startswith("#!")
