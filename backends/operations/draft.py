"""A profile that is being edited: its saved version, and the staged edits with their undo history."""

import contextlib
import time
from dataclasses import dataclass, field, replace
from typing import Any

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Address, Server
from servedeck.backends.operations.importing import from_record, why_not_importable
from servedeck.backends.operations.lost_commands import require_command
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.protocol.masking import mask_text
from servedeck.backends.protocol.records import RunRecord
from servedeck.backends.protocol.states import Role
from servedeck.backends.runs.run import Run
from servedeck.profiles.edits import Edit, apply_edits, changes, parse_edit
from servedeck.profiles.errors import InputError, RefusedError
from servedeck.profiles.files import read_text
from servedeck.profiles.model import Profile
from servedeck.profiles.store import ProfileFile, ProfileStore, copy_profile, read_profile, write_profile
from servedeck.profiles.values import KEEP, change_text


@dataclass
class Draft:
    """A profile with the edits that are staged on top of its file."""

    name: str
    saved: Profile
    file: ProfileFile | None = None
    on: str | None = None
    """The node to launch on, in place of the profile's own."""
    replaces: Address | None = None
    """The address of a server that its launch replaces, even if that has another name or port."""
    secrets_from: list[int] = field(default_factory=list)
    """The runs in which the node looks for the secrets that the profile does not spell out."""
    catalog: Catalog | None = None
    relaunches: dict[tuple[str, Role], Run] = field(default_factory=dict)
    """By node and role, the runs to start again with exactly their command line and environment."""
    edited_at: float = field(default=0, compare=False)
    """On the monotonic clock."""
    path_is_from_record: bool = False
    """Whether its file was named by a run's record, and not opened by the operator."""
    refusal: str = ""
    """Why it may be neither launched nor saved: it lacks some setting of the server that it was made from."""
    as_launched: Profile | None = None
    """The file with the edits that its server runs with, which anyone may have made. None once it is saved."""
    _whole_setups: list[Profile] = field(default_factory=list, compare=False)
    _versions: list[Profile] = field(default_factory=list)

    @classmethod
    def of_file(cls, file: ProfileFile, on: str | None = None, edits: list[str] | None = None) -> "Draft":
        draft = cls(file.name, file.profile, file, on)
        draft.stage([parse_edit(edit) for edit in edits or []])
        return draft

    @property
    def profile(self) -> Profile:
        return self._versions[-1] if self._versions else self.saved

    @property
    def engine(self) -> Engine:
        return ENGINES[self.profile.engine]

    def canonical(self, name: str) -> str:
        return self.engine.flags.syntax.canonical(name, self.catalog)

    @property
    def staged(self) -> list[tuple[Edit, Any]]:
        """Each edit with the saved value, secrets hidden."""
        if not self._versions:
            return []
        hidden = changes(without_secrets(self.saved), without_secrets(self.profile), self.canonical)
        listed = {edit.key for edit, _ in hidden}
        other_secrets = [edit for edit in self._edits if edit.key not in listed]
        return hidden + [(replace(edit, value=KEEP), KEEP) for edit in other_secrets]

    @property
    def _edits(self) -> list[Edit]:
        """Like `staged`, but with the secrets as they were typed."""
        return self._edits_between(self.saved, self.profile)

    @property
    def base(self) -> Profile:
        """What this operator's own edits go on top of."""
        return self.as_launched or self.saved

    @property
    def own_edits(self) -> list[Edit]:
        return self._edits_between(self.base, self.profile)

    @property
    def inherited(self) -> list[tuple[Edit, Any]]:
        """The edits in `staged` that came with its server's launch, and not from this operator."""
        own = {edit.key for edit in self.own_edits}
        return [(edit, saved) for edit, saved in self.staged if edit.key not in own]

    @property
    def inherited_text(self) -> str:
        return ", ".join(change_text(edit.key, saved, edit.value) for edit, saved in self.inherited)

    def _edits_between(self, old: Profile, new: Profile) -> list[Edit]:
        return [edit for edit, _ in changes(old, new, self.canonical)]

    def stage(self, edits: list[Edit]) -> None:
        self.become(apply_edits(self.profile, edits, self.canonical))

    def become(self, profile: Profile) -> None:
        """Stages a profile as one undo step. [slo] and on_alert always stay as in the file."""
        profile = profile.model_copy(update={"slo": self.saved.slo, "on_alert": self.saved.on_alert})
        if profile != self.profile:
            self._versions.append(profile)
            self.relaunches = {}
            self.edited_at = time.monotonic()

    def become_whole(self, profile: Profile) -> None:
        """Stages a complete set-up, such as a past run's. `stage` adds edits to what the server runs with."""
        self.become(profile)
        self._whole_setups.append(self.profile)

    @property
    def is_whole_setup(self) -> bool:
        return any(version in self._whole_setups for version in self._versions)

    def own_trial(self) -> "Draft":
        """The saved profile with only the operator's own edits, so that one trial's edits do not leak into the next."""
        if self.is_whole_setup:
            return self.copy()
        return self.copy(apply_edits(self.saved, self.own_edits, self.canonical))

    def unstage(self) -> None:
        """Drops the operator's own edits."""
        self._versions = [] if self.base == self.saved else [self.base]

    def undo(self) -> bool:
        """Drops the latest staged step. False if there is none."""
        if not self._versions:
            return False
        self._versions.pop()
        return True

    def copy(self, profile: Profile | None = None) -> "Draft":
        other = Draft(self.name, self.saved, self.file, self.on, self.replaces, list(self.secrets_from), self.catalog)
        other.become(profile or self.profile)
        other.relaunches = dict(self.relaunches)
        other.path_is_from_record = self.path_is_from_record
        other.refusal = self.refusal
        return other

    def stage_run(self, run: Run, login_env: dict[str, str]) -> None:
        """Stages a past run as it was requested, so that a flag which was unset then is unset again."""
        past = from_record(run.record, run.node, login_env, exact=True).profile
        kept = {"nodes"}
        if run.record.adopted:  # a server that was started by hand has no values for these
            kept |= {"description", "stop_command", "log_command", "python"}
        self.become_whole(past.model_copy(update={key: getattr(self.profile, key) for key in kept}))
        self.secrets_from.insert(0, run.number)

    @property
    def file_changed_at(self) -> int | None:
        """The file's modification time, which is cheaper to poll than `changed_on_disk`."""
        with contextlib.suppress(OSError):
            return self.file.path.stat().st_mtime_ns if self.file else None
        return None

    @property
    def changed_on_disk(self) -> bool:
        return bool(self.file and self.file.path.exists() and read_text(self.file.path) != self.file.text)

    def reload(self) -> None:
        """Reads the file again and stages the same edits. An inherited edit is dropped if the file changed that key."""
        if self.file is None:
            return
        file = read_profile(self.file.path)
        rewritten = {edit.key for edit in self._edits_between(self.saved, file.profile)}
        own = {edit.key for edit in self.own_edits}
        edits = [edit for edit in self._edits if edit.key in own or edit.key not in rewritten]
        if self.as_launched:
            inherited = [edit for edit in self._edits_between(self.saved, self.base) if edit.key not in rewritten]
            self.as_launched = apply_edits(file.profile, inherited, self.canonical)
        self.file = file
        self.saved = file.profile
        self._versions = []
        self.stage(edits)

    def move_onto(self, running: "Draft") -> None:
        """Rebases the operator's own edits onto a later launch of the same file. A staged past run is left alone."""
        is_same_file = bool(self.file and running.file and self.file.path == running.file.path)
        edited_tables = {"flags", "env", "roles"}
        has_only_edits = self.profile.model_dump(exclude=edited_tables) == self.base.model_dump(exclude=edited_tables)
        if self.relaunches or not (is_same_file and has_only_edits):
            return
        own_steps = [*(version for version in self._versions if version != self.base), self.profile]
        moved = [apply_edits(running.profile, self._edits_between(self.base, one), self.canonical) for one in own_steps]
        self.file = running.file
        self.saved = running.saved
        self.as_launched = running.profile
        self.replaces = running.replaces
        self.secrets_from = [*running.secrets_from, *self.secrets_from]
        self._versions = list(running._versions)
        for version in moved:  # so that they are still undone one at a time
            self.become(version)

    def belongs_elsewhere(self, store: ProfileStore) -> bool:
        """Whether `save` would rewrite a file outside this operator's profile folder that they did not open."""
        if self.file is None or not self.path_is_from_record:
            return False
        return self.file.path.parent.resolve() != store.folder.resolve()

    def require_no_typed_secret(self) -> None:
        hidden = {edit.key: edit for edit, _ in self.staged}
        if typed := [edit.key for edit in self._edits if edit.value != hidden[edit.key].value]:
            raise InputError(
                f"Nothing was written, since {', '.join(typed)} would put a secret into the file.",
                'Restart with it first, so that the node keeps it, or give it as { file = "/path" }.',
            )

    def save(self, store: ProfileStore, name: str | None = None) -> ProfileFile:
        """Write the staged edits. A secret that is in the file already is left alone."""
        if self.refusal:
            raise RefusedError(self.refusal)
        self.require_no_typed_secret()
        profile = self.profile
        if self.file is None:
            nodes = [self.on] if self.on and self.on != "local" and not profile.roles else profile.nodes
            profile = without_secrets(profile).model_copy(update={"nodes": nodes})
        path = self.file.path if self.file else store.path_of(name or self.name)
        return self._take_file(write_profile(path, profile, self.file))

    def save_as(self, store: ProfileStore, name: str) -> ProfileFile:
        """Writes a new profile without secrets, and switches to it. `staging.save_as` also has the node keep them."""
        path = store.path_of_new(name)
        if self.file is None:
            return self.save(store, name)
        self.require_no_typed_secret()
        secrets = [str(value) for _, value in changes(self.saved, without_secrets(self.saved))]
        copy = copy_profile(self.file, path, without_secrets(self.profile), lambda text: mask_text(text, secrets))
        self.path_is_from_record = False
        return self._take_file(copy)

    def _take_file(self, file: ProfileFile) -> ProfileFile:
        self.file = file
        self.name = file.name
        self.saved = file.profile
        self.as_launched = None
        self._versions = []
        return file


def draft_of_record(fleet: Fleet, record: RunRecord, node: str) -> Draft:
    """The run's profile with its edits staged. If that file cannot be used, a profile made from the record."""
    draft = None
    if record.name:
        try:
            draft = Draft.of_file(fleet.profiles.load(record.path or record.name), None, record.edits)
            draft.path_is_from_record = bool(record.path)
        except InputError:
            draft = None  # another operator's profile, or a file that is broken now: the record has a copy
    if draft is None or draft.profile.engine != record.engine:
        login_env = fleet.node(node).hello.env
        kept = replace(record, profile=record.kept_profile or record.profile)
        draft = Draft(record.name, from_record(kept, node, login_env).profile)
        draft.become(from_record(record, node, login_env).profile)
        draft.refusal = why_not_importable(record)
    draft.on = None if len(record.deployment_servers) > 1 else node
    return draft


def draft_for(fleet: Fleet, server: Server) -> Draft:
    """A draft of the server's launch. After a restart that was cut short, of the launch that was to follow."""
    record = server.stop.next if server.stop and server.stop.next else server.record
    draft = draft_of_record(fleet, record, server.node)
    draft.as_launched = draft.profile
    draft.replaces = server.address
    draft.secrets_from = [server.run] if server.run else []
    return draft


def draft_to_relaunch(fleet: Fleet, runs: list[Run], supervised_by: Profile | None = None) -> Draft:
    """A draft that starts the runs of one past launch again, under their own name and exactly as they ran."""
    first = runs[0]
    require_command(first.record.argv)
    draft = draft_of_record(fleet, first.record, first.node)
    past = from_record(first.record, first.node, fleet.node(first.node).hello.env).profile
    draft.secrets_from = [first.number]
    has_other_way = first.record.launcher and not (supervised_by and supervised_by.stop_command)
    if first.record.adopted and first.record.owner.is_supervisor and supervised_by and not has_other_way:
        # Its own command line means something only inside the supervisor, so the profile's command gets its flags.
        draft.become(supervised_by.model_copy(update={"flags": past.flags}))
    else:
        draft.become(past)
        draft.refusal = ""  # the old container itself is started again, so nothing is lacking
        draft.relaunches = {(run.node, run.record.role): run for run in runs}
    return draft
