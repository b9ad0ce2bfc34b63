"""Finds the folder or the file that a model's name stands for."""

from __future__ import annotations

import os
import re

from servedeck.backends.agent.installs.site import NODE, Site
from servedeck.backends.agent.processes import procs
from servedeck.backends.protocol.facts import ModelPlace


def hub_cache(env: dict[str, str], user_home: str = "~") -> str:
    cache = env.get("XDG_CACHE_HOME") or os.path.join(user_home, ".cache")
    home = env.get("HF_HOME") or os.path.join(cache, "huggingface")
    return os.path.expanduser(env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub"))


def hub_snapshot(cache: str, name: str, revision: str = "") -> str | None:
    folder = os.path.join(cache, "models--" + name.replace("/", "--"))
    commit = procs.read(os.path.join(folder, "refs", revision or "main")).strip() or revision
    snapshot = os.path.join(folder, "snapshots", commit)
    return snapshot if commit and os.path.isdir(snapshot) else None


def locate(name: str, cwd: str, cache: str, revision: str = "", site: Site = NODE) -> tuple[ModelPlace, str | None]:
    """Returns where a model is, and its path on the node. A model that only its container can see has no path."""
    path = site.node_path(os.path.join(cwd, site.folder(name) if name.startswith("~") else name))
    if path and os.path.exists(path):
        return "local", path
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?|\w+://.*", name) and not name.endswith(".gguf")
    if not is_hub_name:
        return ("missing", None) if path else ("local", None)
    node_cache = site.node_path(cache)
    snapshot = hub_snapshot(node_cache, name, revision) if node_cache else None
    return ("cache", snapshot) if snapshot else ("hub", None)
