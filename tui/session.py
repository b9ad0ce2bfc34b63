"""What the operator is looking at: the node, its server, the draft of its profile and the node's history."""

import contextlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Address, Server
from servedeck.backends.operations.choosing import choose_server
from servedeck.backends.protocol.records import RunId
from servedeck.backends.runs.failures import RolledBack, compare_with_last_good, failure_behind
from servedeck.backends.runs.history import PAGE, RunList, list_runs
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import ServedeckError

if TYPE_CHECKING:
    from servedeck.backends.operations.draft import Draft
    from servedeck.backends.protocol.results import AbResult, ProbeResult
    from servedeck.profiles.model import Profile


@dataclass
class Archive:
    """A node's stored runs and results, read again whenever something happens on it."""

    run_list: RunList = field(default_factory=RunList)
    comparisons: tuple["AbResult", ...] = ()
    probes: tuple["ProbeResult", ...] = ()
    last_good: dict[str, Run | None] = field(default_factory=dict)
    """By the server's id."""
    limit: int = PAGE
    read_for: object = None
    loaded: bool = False


@dataclass(frozen=True)
class _ServerDraft:
    """The draft that was made from a server's record."""

    launch_id: str
    as_made: "Profile"
    draft: "Draft"

    @property
    def is_edited(self) -> bool:
        return self.draft.profile != self.as_made


def _draft_address(server: Server) -> Address:
    """A deployment's servers share one draft, unless it was launched under names that mean other nodes here."""
    addresses = server.deployment_addresses
    return addresses[0] if any(address.node == server.node for address in addresses) else server.address


class Session:
    def __init__(self, fleet: Fleet, names: list[str]) -> None:
        self.fleet = fleet
        self.nodes = list({node.name: node for node in map(fleet.node, names)}.values())
        self.node = self.nodes[0]
        self.archives: dict[str, Archive] = {}
        self._ports: dict[str, int] = {}
        self._picked: dict[str, Draft] = {}
        self._drafts: dict[Address, _ServerDraft] = {}
        self._held: dict[Address, Draft] = {}
        self._failures: dict[RunId, RolledBack] = {}
        self._closed_failures: set[RunId] = set()

    @property
    def server(self) -> Server | None:
        servers = self.node.state.servers
        on_chosen_port = [server for server in servers if server.port == self._ports.get(self.node.name)]
        return choose_server(on_chosen_port or servers)

    def look_away(self) -> None:
        self._ports.pop(self.node.name, None)

    def show(self, node: Node, port: int | None = None) -> None:
        self.nodes += [node] * (node not in self.nodes)
        self.node = node
        if port:
            self._ports[node.name] = port

    @property
    def has_many(self) -> bool:
        return len(self.nodes) > 1

    @property
    def has_servers(self) -> bool:
        return len(self.node.state.servers) > 1

    @property
    def other_failures(self) -> list[Server]:
        """The node's failed servers that are not in view."""
        in_view = self.server.launch_id if self.server else None
        return [other for other in self.node.state.servers if other.awaits_dismissal and other.launch_id != in_view]

    @property
    def is_cut_off(self) -> bool:
        return self.node.error is not None

    def next_node(self, step: int = 1) -> None:
        nodes = self.nodes
        self.show(nodes[(nodes.index(self.node) + step) % len(nodes)])

    def previous_node(self) -> None:
        self.next_node(-1)

    def next_server(self) -> None:
        ports, server = sorted({server.port for server in self.node.state.servers}), self.server
        self.show(self.node, next((port for port in ports if server and port > server.port), ports[0]))

    def reconnect(self) -> None:
        self.node.reconnect()

    @property
    def deployment_servers(self) -> list[Server]:
        """The server in view, with the others of its deployment."""
        server = self.server
        if server is None or len(server.deployment_addresses) < 2:
            return [server] if server else []
        return [other for other in self.fleet.servers() if other.launch_id == server.launch_id]

    @property
    def logged_servers(self) -> dict[str, Server]:
        """Those with a log, each under the shortest name that tells it from the others."""
        servers = [server for server in self.deployment_servers if server.has_log]
        roles = [server.record.role for server in servers]
        return {
            role if role and roles.count(role) == 1 else f"{role} {server.node}".strip(): server
            for role, server in zip(roles, servers, strict=True)
        }

    @property
    def failed_server(self) -> Server | None:
        servers = [self.server, *self.deployment_servers]
        return next((server for server in servers if server and server.report.failure), None)

    @property
    def archive(self) -> Archive:
        return self.archives.setdefault(self.node.name, Archive())

    @property
    def last_good(self) -> Run | None:
        server = self.server
        return self.archive.last_good.get(server.id) if server else None

    @property
    def run(self) -> Run | None:
        server = self.server
        return self.archive.run_list.get(server.run) if server else None

    @property
    def model_config(self) -> dict[str, Any] | None:
        """The model's own config.json."""
        run = self.run
        return run.facts.model_config if run else None

    def archive_is_outdated(self) -> bool:
        state, archive = self.node.state, self.archive
        signs = (
            [(server.id, server.state, server.settled) for server in state.servers],
            state.activity[-1:],
            archive.limit,
        )
        outdated = state.age_s is not None and not state.stale and signs != archive.read_for
        archive.read_for = signs if outdated else archive.read_for
        return outdated

    async def read_archive(self) -> None:
        from servedeck.backends.protocol.operations.measuring import FindBenchmarks, FindComparisons, FindProbes

        node, archive = self.node, self.archive
        with contextlib.suppress(ServedeckError):
            if node.spec.url:  # its results lie among this machine's own
                archive.run_list = RunList(benchmarks=await node.ask(FindBenchmarks(limit=PAGE, node=node.name)))
                return
            archive.run_list = await list_runs(node, archive.limit)
            archive.loaded = True
            archive.comparisons = await node.ask(FindComparisons(limit=1))
            archive.probes = await node.ask(FindProbes(limit=1))
            for server in node.state.servers:
                good = await compare_with_last_good(node, server)
                archive.last_good[server.id] = good
                if failure := await failure_behind(self.fleet, server, good):
                    self.note_failure(failure)

    def note_failure(self, failure: RolledBack) -> None:
        if failure.id not in self._closed_failures:
            self._failures[failure.id] = failure

    @property
    def rolled_back(self) -> RolledBack | None:
        """The failure that the server in view was brought back after, until the operator closes it."""
        server = self.server
        if server is None or server.record.rollback_of is None or not server.alive or server.report.failure:
            return None
        return self._failures.get(server.record.rollback_of)

    def close_failure(self) -> None:
        if failure := self.rolled_back:
            self._closed_failures.add(failure.id)
            del self._failures[failure.id]

    def keep_edits(self, failed: Server, launched: "Draft") -> None:
        """A failed launch's edits stay staged, with any that were made since, so that a fix goes on top of them."""
        address = _draft_address(failed)
        made = self._drafts.get(address)
        if made and made.launch_id == failed.launch_id and made.is_edited:
            self._held[address] = made.draft
        else:
            self._held[address] = launched

    def came_back(self, server: Server, failed: Server) -> None:
        if self._ports.get(failed.node) == failed.port and server.node == failed.node:
            self._ports[server.node] = server.port
        if draft := self._held.pop(_draft_address(failed), None):
            self._hold(server, draft)

    def _hold(self, server: Server, draft: "Draft") -> None:
        if server.name in ("", draft.name):
            draft.replaces = server.address
        self._held[_draft_address(server)] = draft

    def draft_of_failure(self, failure: RolledBack) -> "Draft":
        from servedeck.backends.operations.draft import draft_of_record

        assert self.server
        address = _draft_address(self.server)
        if address not in self._held:
            self._hold(self.server, draft_of_record(self.fleet, failure.record, failure.node))
        return self._held[address]

    @property
    def existing_draft(self) -> "Draft | None":
        """The draft, if one has been made. Making one loads pydantic, which the first frame does not wait for."""
        server = self.server
        if self.node.name in self._picked or server is None:
            return self._picked.get(self.node.name)
        address = _draft_address(server)
        if address in self._held:
            return self._held[address]
        made = self._drafts.get(address)
        return made.draft if made else None

    @property
    def staged_count(self) -> int:
        if draft := self.existing_draft:
            return len(draft.staged)
        server = self.server
        return len(server.record.edits) if server else 0

    @property
    def has_unkept_edits(self) -> bool:
        """Whether a draft holds edits that are neither in its file nor in a run's record."""
        edited = [made.draft for made in self._drafts.values() if made.is_edited]
        return any(draft.staged for draft in (*edited, *self._picked.values(), *self._held.values()))

    @property
    def draft(self) -> "Draft | None":
        from servedeck.backends.operations.draft import draft_for

        server = self.server
        if self.node.name in self._picked or server is None or self.node.spec.url:
            return self._picked.get(self.node.name)
        address = _draft_address(server)
        if address in self._held:
            return self._held[address]
        made = self._drafts.get(address)
        if made is None or (made.launch_id != server.launch_id and not made.is_edited):  # somebody has restarted it
            draft = draft_for(self.fleet, server)
            self._drafts[address] = _ServerDraft(server.launch_id, draft.profile, draft)
        return self._drafts[address].draft

    def pick(self, draft: "Draft") -> None:
        self._picked[self.node.name] = draft

    def edits_dropped_by(self, draft: "Draft", addresses: list[Address]) -> list[str]:
        """What is staged for these addresses, and would go when another draft is launched there."""
        from servedeck.profiles.edits import changes

        return [
            edit.name
            for address, made in self._drafts.items()
            if address in addresses and made.draft is not draft
            for edit, _ in changes(made.as_made, made.draft.profile, made.draft.canonical)
            if any(edit.key == staged.key for staged, _ in made.draft.staged)
        ]

    def launched(self, draft: "Draft", addresses: list[Address], confirmed_at: float) -> None:
        """From now on the new run's own record says what its profile is. An edit made since the plan stays staged."""

        def is_kept(other: "Draft", address: Address | None = None) -> bool:
            return other.edited_at > confirmed_at or (other is not draft and address not in addresses)

        self._picked = {name: picked for name, picked in self._picked.items() if is_kept(picked)}
        self._held = {at: held for at, held in self._held.items() if is_kept(held, at)}
        self._drafts = {
            at: made
            for at, made in self._drafts.items()
            if is_kept(made.draft, at) and (made.is_edited or at not in addresses)
        }
        self.look_at(addresses)

    def look_at(self, addresses: list[Address]) -> None:
        for address in reversed(addresses):
            self._ports[address.node] = address.port
        if all(address.node != self.node.name for address in addresses):
            self.show(self.fleet.node(addresses[0].node))
