"""The profiles that this console is editing: one for each server, and those that were opened without a server."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Address, Server
from servedeck.backends.protocol.sharing import Presence
from servedeck.backends.runs.failures import RolledBack
from servedeck.profiles.errors import InputError

if TYPE_CHECKING:
    from servedeck.backends.operations.draft import Draft


DraftKey = tuple[str, str | int]
"""A node, and a server's profile or else its port. So edits never pass to another profile that takes the port."""


@dataclass(frozen=True)
class _Entry:
    """A server's draft."""

    draft: "Draft"
    address: Address
    launch_id: str | None = None
    """The launch that its edits are on top of. None until that launch is ready."""
    has_failed: bool = False
    """Whether a launch of this draft has failed."""

    @property
    def has_edits(self) -> bool:
        """Whether it has been edited here, so that it cannot be rebuilt from the run's record."""
        return self.draft.profile != self.draft.base


@dataclass(frozen=True, eq=False)
class OpenedProfile:
    """A profile that is not running, on the node that it would start on."""

    node: str
    draft: "Draft"

    @property
    def name(self) -> str:
        return self.draft.name or "(not saved)"

    @property
    def is_unsaved(self) -> bool:
        return self.draft.file is None or bool(self.draft.staged)

    @property
    def port(self) -> int:
        from servedeck.backends.operations.server_specs import port_of

        return port_of(self.draft.profile)


def _address_of(server: Server) -> Address:
    """A deployment's servers share one draft, unless it was launched under names that mean other nodes here."""
    addresses = server.deployment_addresses
    return addresses[0] if any(address.node == server.node for address in addresses) else server.address


def _key(address: Address, name: str) -> DraftKey:
    return address.node, name or address.port


def _key_of(server: Server) -> DraftKey:
    return _key(_address_of(server), server.name)


class Drafts:
    """Keeps each draft with its profile while servers are restarted, replaced and rolled back."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.opened: list[OpenedProfile] = []
        self._entries: dict[DraftKey, _Entry] = {}
        self._restarting: list[Address] = []

    def existing(self, server: Server) -> "Draft | None":
        """Never makes a draft: that loads pydantic, which the first frame must not wait for."""
        entry = self._entries.get(_key_of(server))
        return entry.draft if entry and (entry.launch_id == server.launch_id or entry.has_edits) else None

    def of_server(self, server: Server) -> "Draft":
        from servedeck.backends.operations.draft import draft_for

        draft = self.existing(server)
        if draft is None:
            draft = draft_for(self.fleet, server)
            self._entries[_key_of(server)] = _Entry(draft, _address_of(server), server.launch_id)
        return draft

    def follow_restarts(self) -> None:
        """Staged edits go on top of what runs now. A launch counts once it is ready, since it may be rolled back."""
        if not self._entries:
            return
        for server in self.fleet.servers():
            entry = self._entries.get(_key_of(server))
            is_settled = server.state == "ready" and server.address not in self._restarting
            if entry and entry.launch_id != server.launch_id and is_settled:
                self._move_onto(entry, server)

    @contextlib.contextmanager
    def own_restart(self, addresses: list[Address]) -> Iterator[None]:
        """`follow_restarts` skips these addresses until the outcome of this console's own restart is known."""
        self._restarting += addresses
        try:
            yield
        finally:
            for address in addresses:
                self._restarting.remove(address)

    def _move_onto(self, entry: _Entry, server: Server) -> None:
        from servedeck.backends.operations.draft import draft_for

        if entry.has_edits:
            with contextlib.suppress(InputError):  # edits that do not fit the new launch stay as they are
                entry.draft.move_onto(draft_for(self.fleet, server))
            self._entries[_key_of(server)] = replace(entry, address=_address_of(server), launch_id=server.launch_id)
        else:
            del self._entries[_key_of(server)]

    def assign(self, server: Server, draft: "Draft") -> None:
        """Uses this draft in place of the one from the server's record, until the next launch."""
        if server.name in ("", draft.name):
            draft.replaces = server.address
        self.opened = [one for one in self.opened if one.draft is not draft]
        self._entries[_key_of(server)] = _Entry(draft, _address_of(server), server.launch_id)

    def has_edits_for(self, server: Server, path: Path) -> bool:
        """Whether this console has staged edits on that file for the server."""
        entry = self._entries.get(_key_of(server))
        return bool(entry and entry.has_edits and entry.draft.file and entry.draft.file.path == path)

    def detach(self, server: Server, draft: "Draft") -> OpenedProfile:
        """Takes the draft from its server, and keeps it as a profile that is not running."""
        self._entries.pop(_key_of(server), None)
        draft.replaces = None
        return self.open(server.node, draft)

    def find_opened(self, node: str, name: str) -> OpenedProfile | None:
        """The opened profile of that name, if it has unsaved edits. Edits for a server that is gone count too."""
        entry = self._entries.get((node, name))
        if entry and entry.draft.own_edits and all(_key_of(server) != (node, name) for server in self.fleet.servers()):
            del self._entries[node, name]
            entry.draft.replaces = None
            return self.open(node, entry.draft)
        return next((one for one in self.opened if (one.node, one.name) == (node, name) and one.is_unsaved), None)

    def open(self, node: str, draft: "Draft") -> OpenedProfile:
        opened = OpenedProfile(node, draft)
        others = [one for one in self.opened if one.is_unsaved and (one.node, one.name) != (node, opened.name)]
        self.opened = [*others, opened]
        return opened

    def close(self, opened: OpenedProfile) -> None:
        self.opened = [one for one in self.opened if one is not opened]

    def keep_edits(self, failed: Server, launched: "Draft") -> None:
        """A failed launch's edits stay staged, with any that were made since, so that a fix goes on top of them."""
        entry = self._entries.get(_key_of(failed))
        draft = entry.draft if entry and entry.has_edits else launched
        draft.as_launched = launched.as_launched
        draft.replaces = failed.address
        self._entries[_key_of(failed)] = _Entry(draft, _address_of(failed), has_failed=True)

    def follow_rollback(self, failed: Server, returning: Server) -> None:
        """Moves a failed launch's edits to the server that is back. If that is another profile, they are detached."""
        entry = self._entries.get(_key_of(failed))
        if entry is None:
            return
        staying = self._entries.get(_key_of(returning))
        has_other_edits = staying is not None and staying is not entry and staying.has_edits
        if returning.name not in ("", failed.name) or has_other_edits:
            self.detach(failed, entry.draft)
        else:
            del self._entries[_key_of(failed)]
            entry.draft.replaces = returning.address
            self._entries[_key_of(returning)] = replace(entry, address=_address_of(returning))

    def kept_after(self, failure: RolledBack) -> "Draft | None":
        """What this console has staged for the failed launch's profile, unless that is on top of another launch."""
        wanted = (failure.node, failure.record.name)
        for (node, _), entry in self._entries.items():
            if entry.has_failed and entry.has_edits and (node, entry.draft.name) == wanted:
                return entry.draft
        for opened in self.opened:
            if opened.is_unsaved and (opened.node, opened.draft.name) == wanted:
                return opened.draft
        return None

    def _all(self) -> list[_Entry]:
        return [*self._entries.values(), *(_Entry(one.draft, Address(one.node, one.port)) for one in self.opened)]

    def staged_here(self, draft: "Draft") -> int:
        return next((len(entry.draft.own_edits) for entry in self._all() if entry.draft is draft), 0)

    def unsaved(self) -> list[tuple[Address, "Draft"]]:
        """The drafts whose staged edits quitting would lose."""
        return [(entry.address, entry.draft) for entry in self._all() if entry.draft.own_edits and entry.draft.staged]

    def presences(self) -> dict[str, tuple[Presence, ...]]:
        """By node, what other operators are told of the staged edits. Never their values."""
        found: dict[str, tuple[Presence, ...]] = {}
        for entry in self._all():
            if names := tuple(edit.key for edit in entry.draft.own_edits):
                node, port = entry.address
                found[node] = (*found.get(node, ()), Presence(port=port, staged=names, profile=entry.draft.name))
        return found

    def _displaced_by(self, draft: "Draft", addresses: list[Address]) -> dict[DraftKey, _Entry]:
        """What launching the draft replaces: its own entries, its profile's, and unnamed servers' on its ports."""
        keys = {_key(address, name) for address in addresses for name in (draft.name, "")}
        return {key: entry for key, entry in self._entries.items() if key in keys or entry.draft is draft}

    def edits_dropped_by(self, draft: "Draft", addresses: list[Address]) -> list[str]:
        """What is staged now, and would go when another draft is launched in its place."""
        others = [entry for entry in self._displaced_by(draft, addresses).values() if entry.draft is not draft]
        names = [edit.name for entry in others if entry.draft.staged for edit in entry.draft.own_edits]
        return list(dict.fromkeys(names))

    def launched(self, draft: "Draft", addresses: list[Address], confirmed_at: float) -> None:
        """From now on the new run's own record says what its profile is. An edit made since the plan stays staged."""
        displaced = self._displaced_by(draft, addresses)
        self.opened = [one for one in self.opened if one.draft is not draft]
        for key in displaced:
            del self._entries[key]
        latest = max([draft, *(entry.draft for entry in displaced.values())], key=lambda one: one.edited_at)
        if latest.edited_at > confirmed_at:
            self._entries[_key(addresses[0], draft.name)] = _Entry(latest, addresses[0])
