"""What the operator is looking at: the node, its server, the draft of its profile and the node's history."""

import contextlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import Server
from servedeck.backends.protocol.operations.measuring import FindBenchmarks, FindComparisons, FindProbes
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.results import AbResult, ProbeResult
from servedeck.backends.runs.history import PAGE, History, Run, last_good_before, open_run, read_history
from servedeck.profiles.errors import ServedeckError

if TYPE_CHECKING:
    from servedeck.backends.operations.draft import Draft
    from servedeck.profiles.model import Profile

Json = dict[str, Any]


@dataclass
class Archive:
    """A node's stored runs and results, read again whenever something happens on it."""

    history: History = field(default_factory=History)
    comparisons: tuple[AbResult, ...] = ()
    probes: tuple[ProbeResult, ...] = ()
    last_good: dict[str, Run | None] = field(default_factory=dict)
    """By the server's id."""
    limit: int = PAGE
    read_for: object = None
    loaded: bool = False


@dataclass(frozen=True)
class RolledBack:
    """A failed launch whose place the old server has taken again."""

    node: str
    run: int
    record: Json
    report: Report


def _draft_place(server: Server) -> tuple[str, int]:
    """A deployment's members share one draft, unless it was launched under names that mean other nodes here."""
    return server.places[0] if server.node in dict(server.places) else (server.node, server.port)


class Session:
    def __init__(self, fleet: Fleet, names: list[str]) -> None:
        self.fleet = fleet
        self.nodes = list({node.name: node for node in map(fleet.node, names)}.values())
        self.node = self.nodes[0]
        self.archives: dict[str, Archive] = {}
        self._ports: dict[str, int] = {}
        self._picked: dict[str, Draft] = {}
        self._drafts: dict[tuple[str, int], tuple[str, Profile, Draft]] = {}
        self._held: dict[tuple[str, int], Draft] = {}
        self._failures: dict[tuple[str, int], RolledBack] = {}
        self._closed_failures: set[tuple[str, int]] = set()

    @property
    def server(self) -> Server | None:
        servers = self.node.state.servers
        chosen = [server for server in servers if server.port == self._ports.get(self.node.name)]
        ordered = sorted(
            chosen or servers,
            key=lambda s: (
                not s.alive,
                not (s.alive or s.awaits_dismissal),
                s.record.get("role") == "router",
                -(s.run or 0) * bool(chosen or not s.alive),
            ),
        )
        return next(iter(ordered), None)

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
    def members(self) -> list[Server]:
        """The server in view, with the others of its deployment."""
        server = self.server
        if server is None or len(server.places) < 2:
            return [server] if server else []
        return [member for member in self.fleet.servers() if member.deployment == server.deployment]

    @property
    def logged_members(self) -> dict[str, Server]:
        """Those with a log, each under the shortest name that tells it from the others."""
        members = [member for member in self.members if member.has_log]
        roles = [member.record.get("role") or "" for member in members]
        return {
            role if role and roles.count(role) == 1 else f"{role} {member.node}".strip(): member
            for role, member in zip(roles, members, strict=True)
        }

    @property
    def failed_member(self) -> Server | None:
        return next((member for member in [self.server, *self.members] if member and member.report.failure), None)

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
        return self.archive.history.get(server.run) if server else None

    @property
    def model_config(self) -> Json | None:
        run = self.run
        return (run.facts.get("models") or {}).get("model", {}).get("config") if run else None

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
        node, archive = self.node, self.archive
        with contextlib.suppress(ServedeckError):
            if node.spec.url:  # its results lie among this machine's own
                archive.history = History(benchmarks=await node.ask(FindBenchmarks(limit=PAGE, node=node.name)))
                return
            archive.history, archive.loaded = await read_history(node, archive.limit), True
            archive.comparisons = await node.ask(FindComparisons(limit=1))
            archive.probes = await node.ask(FindProbes(limit=1))
            for server in node.state.servers:
                good = archive.last_good[server.id] = await last_good_before(node, server)
                if server.state == "failed" and good:
                    report = (await open_run(node, good.number)).report
                    node.compare_with(server, report)
                await self._recall_failure(server, good)

    async def _recall_failure(self, server: Server, good: Run | None) -> None:
        """The launch that a rollback follows, which may have been another console's."""
        cause = server.record.get("rollback_of")
        if not cause or server.state != "starting" or cause["node"] not in self.fleet.nodes:
            return
        failed = await open_run(self.fleet.node(cause["node"]), cause["run"])
        if failed.engine and failed.report and failed.report.failure:
            good_report = (await open_run(self.fleet.node(server.node), good.number)).report if good else None
            report = failed.engine.advisor.advise(failed.report, good_report)
            self.note_failure(RolledBack(failed.node, failed.number, failed.record, report))

    def note_failure(self, failure: RolledBack) -> None:
        if (failure.node, failure.run) not in self._closed_failures:
            self._failures[failure.node, failure.run] = failure

    @property
    def rolled_back(self) -> RolledBack | None:
        """The failure that the server in view was brought back after, until the operator closes it."""
        server = self.server
        cause = server.record.get("rollback_of") if server and server.alive and not server.report.failure else None
        return self._failures.get((cause["node"], cause["run"])) if cause else None

    def close_failure(self) -> None:
        if failure := self.rolled_back:
            self._closed_failures.add((failure.node, failure.run))
            del self._failures[failure.node, failure.run]

    def keep_edits(self, failed: Server, launched: "Draft") -> None:
        """A failed launch's edits stay staged, with any that were made since, so that a fix goes on top of them."""
        made_for, as_made, draft = self._drafts.get(_draft_place(failed), ("", None, None))
        is_edited = draft and made_for == failed.launch_id and draft.profile != as_made
        self._held[_draft_place(failed)] = draft if draft and is_edited else launched

    def came_back(self, server: Server, failed: Server) -> None:
        if self._ports.get(failed.node) == failed.port and server.node == failed.node:
            self._ports[server.node] = server.port
        if draft := self._held.pop(_draft_place(failed), None):
            self._hold(server, draft)

    def _hold(self, server: Server, draft: "Draft") -> None:
        if server.name in ("", draft.name):
            draft.replaces = (server.node, server.port)
        self._held[_draft_place(server)] = draft

    def draft_of_failure(self, failure: RolledBack) -> "Draft":
        from servedeck.backends.operations.draft import draft_of_record

        assert self.server
        place = _draft_place(self.server)
        if place not in self._held:
            self._hold(self.server, draft_of_record(self.fleet, failure.record, failure.node))
        return self._held[place]

    @property
    def existing_draft(self) -> "Draft | None":
        """The draft, if one has been made. Making one loads pydantic, which the first frame does not wait for."""
        server = self.server
        made = self._drafts.get(_draft_place(server)) if server else None
        held = self._held.get(_draft_place(server)) if server else None
        return self._picked.get(self.node.name) or held or (made[2] if made else None)

    @property
    def staged_count(self) -> int:
        draft, server = self.existing_draft, self.server
        return len(draft.staged if draft else server.record.get("edits", ()) if server else ())

    @property
    def has_unkept_edits(self) -> bool:
        """Whether a draft holds edits that are neither in its file nor in a run's record."""
        edited = [draft for _, as_made, draft in self._drafts.values() if draft.profile != as_made]
        return any(draft.staged for draft in (*edited, *self._picked.values(), *self._held.values()))

    @property
    def draft(self) -> "Draft | None":
        from servedeck.backends.operations.draft import draft_for

        server = self.server
        if self.node.name in self._picked or server is None or self.node.spec.url:
            return self._picked.get(self.node.name)
        place, launch = _draft_place(server), server.launch_id
        if place in self._held:
            return self._held[place]
        made_for, as_made, draft = self._drafts.get(place, ("", None, None))
        if draft is None or (made_for != launch and draft.profile == as_made):  # somebody else has restarted it
            draft = draft_for(self.fleet, server)
            self._drafts[place] = (launch, draft.profile, draft)
        return draft

    def pick(self, draft: "Draft") -> None:
        self._picked[self.node.name] = draft

    def edits_dropped_by(self, draft: "Draft", places: list[tuple[str, int]]) -> list[str]:
        """What is staged for these places, and would go when another draft is launched there."""
        from servedeck.profiles.edits import changes

        return [
            edit.name
            for place, (_, as_made, other) in self._drafts.items()
            if place in places and other is not draft
            for edit, _ in changes(as_made, other.profile, other.canonical)
            if any(edit.key == staged.key for staged, _ in other.staged)
        ]

    def launched(self, draft: "Draft", places: list[tuple[str, int]]) -> None:
        """From now on the new run's own record says what its profile is."""
        self._picked = {name: picked for name, picked in self._picked.items() if picked is not draft}
        self._held = {place: held for place, held in self._held.items() if place not in places and held is not draft}
        self._drafts = {
            place: made for place, made in self._drafts.items() if place not in places and made[2] is not draft
        }
        self.look_at(places)

    def look_at(self, places: list[tuple[str, int]]) -> None:
        for name, port in reversed(places):
            self._ports[name] = port
        if all(name != self.node.name for name, _ in places):
            self.show(self.fleet.node(places[0][0]))
