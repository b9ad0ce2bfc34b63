"""The saved profiles in brief, for a list that is shown while their files change."""

import contextlib
import os
from dataclasses import dataclass

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.operations.server_specs import port_of
from servedeck.backends.operations.staging import node_for
from servedeck.profiles.errors import InputError
from servedeck.profiles.store import ProfileStore, read_profile


@dataclass(frozen=True)
class SavedProfile:
    name: str
    node: str | None = None
    """Its first node. None where it names none, and so runs wherever it is started."""
    port: int | None = None
    model: str = ""
    description: str = ""
    problem: str = ""
    """Why its file cannot be read."""


class SavedProfiles:
    def __init__(self, store: ProfileStore) -> None:
        self._store = store
        self._read_at: dict[str, int] = {}

    def _change_times(self) -> dict[str, int]:
        with contextlib.suppress(OSError), os.scandir(self._store.folder) as entries:
            return {entry.name: entry.stat(follow_symlinks=False).st_mtime_ns for entry in entries}
        return {}

    def has_changed(self) -> bool:
        return self._change_times() != self._read_at

    def read(self) -> list[SavedProfile]:
        self._read_at = self._change_times()
        return [self._in_brief(name) for name in self._store.names()]

    def _in_brief(self, name: str) -> SavedProfile:
        try:
            profile = read_profile(self._store.folder / f"{name}.toml").profile
            node = node_for(profile, "") or None
        except InputError as error:
            return SavedProfile(name, problem=" ".join(error.problem.split()))
        flags = ENGINES[profile.engine].flags
        model = flags.models(flags.settings(profile.flags)).get("model", "")
        return SavedProfile(name, node, port_of(profile), model, profile.description)
