"""What the operator is looking at: one server, or one profile that is not running. Only the operator moves it."""

import contextlib
import time
from typing import TYPE_CHECKING

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Address, Server
from servedeck.backends.operations.choosing import choose_server, servers_of_profile
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.records import RunId
from servedeck.backends.runs.failures import RolledBack, failure_behind
from servedeck.backends.runs.lookup import server_of
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import InputError, ServedeckError
from servedeck.tui.archive import Archive
from servedeck.tui.bench_state import BenchState
from servedeck.tui.drafts import Drafts, OpenedProfile

if TYPE_CHECKING:
    from servedeck.backends.operations.draft import Draft


def _is_other_profile(earlier: Server, later: Server) -> bool:
    """A rollback does not count: the view follows it, since the failure's cause is shown with it."""
    return bool(earlier.name and later.name) and earlier.name != later.name and later.record.rollback_of is None


class Session:
    """The node and the server in view, with its profile, its past runs and its measurements."""

    def __init__(self, fleet: Fleet, names: list[str]) -> None:
        self.fleet = fleet
        self.nodes = list({node.name: node for node in map(fleet.node, names)}.values())
        self.node = self.nodes[0]
        self.opened: OpenedProfile | None = None
        self.drafts = Drafts(fleet)
        self.view_changes = 0
        """Counts the changes of view, so that slow work can tell whether the view is still where it began."""
        self.file_note = ""
        """Why the profile in view differs from its file."""
        self._file_stamp: object = None
        self._ports: dict[str, int] = {}
        self._pinned: dict[str, Server] = {}
        """By node, the server in view as it was last seen."""
        self._chosen: Server | None = None
        self._chosen_from: tuple[object, ...] = (None, None, None, None)
        self._archives: dict[tuple[str, RunsOf | None], Archive] = {}
        self.benches: dict[tuple[str, object], BenchState] = {}
        self._opened_at = time.monotonic()
        self._failures: dict[RunId, RolledBack] = {}
        self._closed_failures: set[RunId] = set()

    # The server in view

    @property
    def port(self) -> int | None:
        return self.opened.port if self.opened else self._ports.get(self.node.name)

    @property
    def server(self) -> Server | None:
        """Cached until the node or the view changes, since one frame asks for it some thirty times."""
        known = (self.node.servers, self.opened, self.port, self._pinned.get(self.node.name))
        if self.opened or any(new is not old for new, old in zip(known, self._chosen_from, strict=True)):
            self._chosen_from = known
            self._chosen = self._choose_server()
        return self._chosen

    def _choose_server(self) -> Server | None:
        servers = self.node.servers
        if self.opened:
            draft = self.opened.draft
            return choose_server(servers_of_profile(servers, draft.name, draft.profile)) if draft.name else None
        pinned = self._pinned.get(self.node.name)
        if pinned and pinned.name:  # a restart may have moved its profile to another port
            same = [one for one in servers if (one.name, one.record.role) == (pinned.name, pinned.record.role)]
            if same and all(one.port != pinned.port for one in same):
                return choose_server(same)
        return choose_server(server for server in servers if self.port in (None, server.port))

    @property
    def is_running(self) -> bool:
        return self.server is not None and self.server.alive

    def require_server(self) -> Server:
        if server := self.server:
            return server
        if self.opened:
            raise ServedeckError(f"{self.opened.name} is not running. Press R to start it.")
        raise ServedeckError(f"There is no server here on {self.node.name}.")

    @property
    def title(self) -> str:
        if server := self.server:
            return f"{server.name or server.engine.title} on {self.node.name}"
        return f"{self.opened.name} on {self.node.name}" if self.opened else self.node.name

    def show(self, node: Node, port: int | None = None) -> None:
        """With no port, the server that was last shown there, or else the likeliest."""
        self.node = node
        self.opened = None
        self.view_changes += 1
        if port:
            self._ports[node.name] = port
            self._pinned.pop(node.name, None)

    def show_server(self, server: Server) -> None:
        self.show(self.fleet.node(server.node), server.port)

    def show_opened(self, opened: OpenedProfile) -> None:
        self.show(self.fleet.node(opened.node))
        self.opened = opened

    def show_whole_node(self, node: Node) -> None:
        self._ports.pop(node.name, None)
        self._pinned.pop(node.name, None)
        self.show(node)

    def connect_node_in_view(self) -> None:
        """A profile can be for a node that the console was not opened on."""
        if self.node not in self.nodes:
            self.nodes.append(self.node)
            self.node.start()

    def pin(self, is_replacing: bool) -> Server | None:
        """Keeps the view on its server or profile, whatever others start. Returns the server that has replaced it.

        `is_replacing` says that this console is itself launching something in its place.
        """
        server = self.server
        if server is None or not (server.present or server.awaits_dismissal):
            return None
        earlier = self._pinned.get(server.node)
        if self.opened:
            self.drafts.close(self.opened)
            if self.opened.is_unsaved or not server.name:
                self.drafts.assign(server, self.opened.draft)
            self.opened = None
        elif earlier and not is_replacing and _is_other_profile(earlier, server):
            del self._pinned[server.node]
            self.opened = self.drafts.detach(earlier, self.drafts.of_server(earlier))
            return server
        self._ports[server.node] = server.port
        self._pinned[server.node] = server
        return None

    def step_through_nodes(self, step: int) -> None:
        self.connect_node_in_view()
        if len(self.nodes) < 2:
            raise ServedeckError(f"{self.node.name} is the only node that is open.")
        self.show(self.nodes[(self.nodes.index(self.node) + step) % len(self.nodes)])

    def next_server(self) -> None:
        server = self.server
        ports = sorted({other.port for other in self.node.servers} - {server.port if server else None})
        if not ports:
            raise ServedeckError(f"There is no other server on {self.node.name}.")
        self.show(self.node, next((port for port in ports if server and port > server.port), ports[0]))

    def follow_launch(self, addresses: list[Address]) -> None:
        """Moves the view to the launch's server, on the node in view if it has one. A restart can change the port."""
        address = Address(self.node.name, self.port or 0)
        if address not in addresses:
            address = next((one for one in addresses if one.node == self.node.name), addresses[0])
        self.show(self.fleet.node(address.node), address.port)
        self.connect_node_in_view()

    def follow_rollback(self, returning: Server, failed: Server) -> None:
        """The view and the staged edits move from the failed server to the one that is brought back."""
        if self._ports.get(failed.node) == failed.port and returning.node == failed.node:
            self._ports[returning.node] = returning.port
        self.drafts.follow_rollback(failed, returning)

    @property
    def deployment_servers(self) -> list[Server]:
        """The server in view, with the others of its deployment."""
        server = self.server
        if server is None or len(server.deployment_addresses) < 2:
            return [server] if server else []
        return [other for other in self.fleet.servers() if other.launch_id == server.launch_id]

    @property
    def logged_servers(self) -> dict[str, Server]:
        """The deployment's servers that have a log, each under the shortest name that tells it from the others."""
        servers = [server for server in self.deployment_servers if server.has_log]
        roles = [server.record.role for server in servers]
        by_name = {}
        for role, server in zip(roles, servers, strict=True):
            is_unique = bool(role) and roles.count(role) == 1
            by_name[role if is_unique else f"{role} {server.node}".strip()] = server
        return by_name

    # Its profile

    @property
    def existing_draft(self) -> "Draft | None":
        """Unlike `draft`, it never makes one."""
        if self.opened:
            return self.opened.draft
        server = self.server
        return self.drafts.existing(server) if server else None

    @property
    def draft(self) -> "Draft | None":
        if self.opened:
            return self.opened.draft
        server = self.server
        return self.drafts.of_server(server) if server and not self.node.spec.url else None

    def use_draft(self, draft: "Draft") -> None:
        """Makes it the draft that R starts: of the server in view if it is that one's profile, or else a new view."""
        server = self.require_server()
        own = self.drafts.existing(server)
        if server.name not in ("", draft.name) or (own and own.staged and own.name != draft.name):
            self.show_opened(self.drafts.open(server.node, draft))
        else:
            draft.as_launched = draft.as_launched or self.drafts.of_server(server).base
            self.drafts.assign(server, draft)

    def keep_draft(self, draft: "Draft") -> None:
        """Call it before saving. A draft with no edits left would be replaced by one from a later, failed launch."""
        server = self.server
        if server and not self.opened and self.drafts.existing(server) is draft:
            self.drafts.assign(server, draft)

    def follow_file(self, draft: "Draft") -> None:
        """Reloads the profile when its file changes. Under staged edits it only sets `file_note`."""
        has_staged = self.staged_count > 0
        stamp = (draft.file, draft.file_changed_at, has_staged)
        if stamp == self._file_stamp:
            return
        self._file_stamp = stamp
        self.file_note = ""
        try:
            if not draft.changed_on_disk:
                return
            if has_staged:
                self.file_note = "file changed on disk; R or w reloads it"
            else:
                draft.reload()
        except InputError:
            self.file_note = "file cannot be read; press E to open it"

    def require_draft(self) -> "Draft":
        if draft := self.draft:
            return draft
        raise ServedeckError("There is no profile here yet. Press o to open or make one.")

    @property
    def staged_count(self) -> int:
        """How many edits this console has staged."""
        draft = self.existing_draft
        return self.drafts.staged_here(draft) if draft else 0

    @property
    def unsaved_count(self) -> int:
        """How many edits the profile's file lacks, whoever launched the server with them."""
        if draft := self.existing_draft:
            return len(draft.staged)
        server = self.server
        return len(server.record.edits) if server else 0

    def show_draft(self, node: str, draft: "Draft") -> None:
        server = choose_server(one for one in self.fleet.servers() if self.drafts.existing(one) is draft)
        opened = next((one for one in self.drafts.opened if one.draft is draft), None)
        if server:
            self.show_server(server)
        elif opened := opened or self.drafts.find_opened(node, draft.name):
            self.show_opened(opened)

    # Its past

    def archive_of(self, of: RunsOf | None, node: Node | None = None) -> Archive:
        node = node or self.node
        if (node.name, of) not in self._archives:
            self._archives[node.name, of] = Archive(node, of)
        return self._archives[node.name, of]

    @property
    def archive(self) -> Archive:
        """With no server and no profile in view, the whole node's."""
        if server := self.server:
            return self.archive_of(server_of(server))
        return self.archive_of(RunsOf(self.opened.name, "", self.opened.port) if self.opened else None)

    @property
    def lead_server(self) -> Server | None:
        """Of the deployment in view, the one that takes the requests."""
        from servedeck.backends.operations.outcomes import Outcome

        servers = self.deployment_servers
        return Outcome(servers).lead if servers else None

    @property
    def lead_archive(self) -> Archive:
        """The lead server's, where a deployment's measurements are stored."""
        lead = self.lead_server
        return self.archive_of(server_of(lead), self.fleet.node(lead.node)) if lead else self.archive

    async def loaded_lead_archive(self) -> Archive:
        """For a key that is pressed before the archive has first been read."""
        archive = self.lead_archive
        if not archive.is_loaded:
            await archive.read(self.lead_server)
        return archive

    @property
    def bench(self) -> BenchState:
        """The measuring state of the server or the profile in view. A deployment's servers share one."""
        node = self.node.name
        name = ""
        if server := self.server:
            node = server.deployment_addresses[0].node
            name = server.name
        elif self.opened:
            name = self.opened.draft.name
        return self.benches.setdefault((node, name or self.port), BenchState())

    @property
    def run(self) -> Run | None:
        server = self.server
        return self.archive.run_list.get(server.run) if server else None

    async def read_archive(self, archive: Archive, server: Server | None) -> None:
        await archive.read(server)
        open_since = archive.node.now() - (time.monotonic() - self._opened_at)
        if server is None or (server.state != "starting" and server.record.started < open_since):
            return  # a rollback from before the console was opened is not shown
        with contextlib.suppress(ServedeckError):
            if failure := await failure_behind(self.fleet, server, archive.last_good):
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

    def close_failure(self, failure: RolledBack) -> None:
        self._closed_failures.add(failure.id)
        del self._failures[failure.id]
