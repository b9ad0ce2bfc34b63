"""The profiles that this console is editing: one for each server, and those that were opened without a server."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Address, Server
from servedeck.backends.protocol.sharing import Presence
from servedeck.backends.runs.failures import RolledBack

if TYPE_CHECKING:
    from servedeck.backends.operations.draft import Draft
    from servedeck.profiles.model import Profile


@dataclass(frozen=True)
class _ServerDraft:
    """The draft that was made from a server's record."""

    launch_id: str
    as_made: "Profile"
    draft: "Draft"

    @property
    def is_edited(self) -> bool:
        return self.draft.profile != self.as_made


@dataclass(frozen=True, eq=False)
class Opened:
    """A profile that is not running, on the node that it would start on."""

    node: str
    draft: "Draft"

    @property
    def name(self) -> str:
        return self.draft.name or "(not saved)"

    @property
    def port(self) -> int:
        from servedeck.backends.operations.server_specs import port_of

        return port_of(self.draft.profile)


def _draft_address(server: Server) -> Address:
    """A deployment's servers share one draft, unless it was launched under names that mean other nodes here."""
    addresses = server.deployment_addresses
    return addresses[0] if any(address.node == server.node for address in addresses) else server.address


class Drafts:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.opened: list[Opened] = []
        self._made: dict[Address, _ServerDraft] = {}
        self._assigned: dict[Address, Draft] = {}
        """These stand in for the ones from the records, until they are launched."""

    def existing(self, server: Server) -> "Draft | None":
        """Making a draft loads pydantic, which the first frame does not wait for."""
        address = _draft_address(server)
        if address in self._assigned:
            return self._assigned[address]
        made = self._made.get(address)
        was_restarted = made and made.launch_id != server.launch_id and not made.is_edited
        return made.draft if made and not was_restarted else None

    def of_server(self, server: Server) -> "Draft":
        from servedeck.backends.operations.draft import draft_for

        draft = self.existing(server)
        if draft is None:
            draft = draft_for(self.fleet, server)
            self._made[_draft_address(server)] = _ServerDraft(server.launch_id, draft.profile, draft)
        return draft

    def assign(self, server: Server, draft: "Draft") -> None:
        if server.name in ("", draft.name):
            draft.replaces = server.address
        self._assigned[_draft_address(server)] = draft

    def find_opened(self, node: str, name: str) -> Opened | None:
        return next((one for one in self.opened if (one.node, one.name) == (node, name)), None)

    def open(self, node: str, draft: "Draft") -> Opened:
        opened = Opened(node, draft)
        self.opened = [*(one for one in self.opened if (one.node, one.name) != (node, opened.name)), opened]
        return opened

    def keep_edits(self, failed: Server, launched: "Draft") -> None:
        """A failed launch's edits stay staged, with any that were made since, so that a fix goes on top of them."""
        address = _draft_address(failed)
        made = self._made.get(address)
        is_edited_since = made and made.launch_id == failed.launch_id and made.is_edited
        self._assigned[address] = made.draft if made and is_edited_since else launched

    def hand_over(self, failed: Server, returning: Server) -> None:
        if draft := self._assigned.pop(_draft_address(failed), None):
            self.assign(returning, draft)

    def of_failure(self, failure: RolledBack, returned: Server) -> "Draft":
        from servedeck.backends.operations.draft import draft_of_record

        address = _draft_address(returned)
        if address not in self._assigned:
            self.assign(returned, draft_of_record(self.fleet, failure.record, failure.node))
        return self._assigned[address]

    def _edited(self) -> list[tuple[Address, "Draft"]]:
        """Those whose edits may be neither in their file nor in a run's record."""
        made = [(address, one.draft) for address, one in self._made.items() if one.is_edited]
        opened = [(Address(one.node, one.port), one.draft) for one in self.opened]
        return [*made, *self._assigned.items(), *opened]

    def unsaved(self) -> list[str]:
        """The names of the profiles whose staged edits would be lost."""
        return list(dict.fromkeys(draft.name or "an unnamed profile" for _, draft in self._edited() if draft.staged))

    def presences(self) -> dict[str, tuple[Presence, ...]]:
        """By node, what other operators are told of the staged edits."""
        found: dict[str, tuple[Presence, ...]] = {}
        for address, draft in self._edited():
            if names := tuple(edit.key for edit, _ in draft.staged):
                found[address.node] = (*found.get(address.node, ()), Presence(port=address.port, staged=names))
        return found

    def edits_dropped_by(self, draft: "Draft", addresses: list[Address]) -> list[str]:
        """What is staged for these addresses, and would go when another draft is launched there."""
        from servedeck.profiles.edits import changes

        dropped = []
        for address in addresses:
            made = self._made.get(address)
            assigned = self._assigned.get(address)
            if assigned and assigned is not draft:
                dropped += [edit.name for edit, _ in assigned.staged]
            if made and made.draft is not draft:
                staged = {edit.key for edit, _ in made.draft.staged}
                edits = changes(made.as_made, made.draft.profile, made.draft.canonical)
                dropped += [edit.name for edit, _ in edits if edit.key in staged]
        return list(dict.fromkeys(dropped))

    def launched(self, draft: "Draft", addresses: list[Address], confirmed_at: float) -> None:
        """From now on the new run's own record says what its profile is. An edit made since the plan stays staged."""

        def is_kept(other: "Draft", address: Address) -> bool:
            return other.edited_at > confirmed_at or (other is not draft and address not in addresses)

        self.opened = [one for one in self.opened if one.draft is not draft]
        self._assigned = {at: assigned for at, assigned in self._assigned.items() if is_kept(assigned, at)}
        self._made = {
            at: made
            for at, made in self._made.items()
            if is_kept(made.draft, at) and (made.is_edited or at not in addresses)
        }
        if draft.edited_at > confirmed_at and all(made.draft is not draft for made in self._made.values()):
            self._assigned[addresses[0]] = draft
