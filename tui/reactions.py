"""What each update starts, apart from drawing: alerts, loading, and telling other operators of staged edits."""

import contextlib
from typing import TYPE_CHECKING

from servedeck.backends.nodes.server import Server, ServerId
from servedeck.profiles.errors import ServedeckError

if TYPE_CHECKING:
    from servedeck.tui.app import Console


class Reactions:
    def __init__(self, app: "Console") -> None:
        self.app = app
        self.session = app.session
        self._filled: set[ServerId] = set()
        """The servers whose charts have been filled from their history."""
        self._announced: set[str] = set()
        """The nodes that have been told of staged edits."""

    def act_on_changes(self) -> None:
        if self.app.first_view.is_chosen:
            self._keep_view()
            self.app.first_view.remember()
            self._notice_saved_edits()
        if self.app.jobs.current is None:  # this console's own restart takes its edits with it
            self.session.drafts.follow_restarts()
        self.app.alerts.look_for_changes()
        self._announce_edits()
        self._load()

    def _keep_view(self) -> None:
        session = self.session
        job = self.app.jobs.current
        is_replacing = job is not None and (job.node, job.port) == (session.node.name, session.port)
        if successor := session.pin(is_replacing):
            replaced = f"{successor.record.user} has replaced it with {successor.name}."
            self.app.say(f"{replaced} Press s to show that server.", "warn")

    def _load(self) -> None:
        session = self.session
        server = session.server
        archive = session.archive
        if archive.claim_reading():
            self.app.start(session.read_archive(archive, server))
        if server and session.node.state.stale:
            self._filled.discard(server.full_id)
        elif server and server.state == "ready" and server.full_id not in self._filled:
            self._filled.add(server.full_id)
            self.app.start(self._fill_charts(server))
        if pane := self.app.main.mounted_pane:
            pane.load()

    def _notice_saved_edits(self) -> None:
        """The edits that a server was launched with may have been saved since, which only its file tells."""
        session = self.session
        with contextlib.suppress(ServedeckError):
            if session.unsaved_count and (draft := session.draft):
                session.follow_file(draft)

    async def _fill_charts(self, server: Server) -> None:
        from servedeck.backends.serving.backfill import fill_recent

        with contextlib.suppress(ServedeckError):
            await fill_recent(self.session.fleet.node(server.node), server)

    def _announce_edits(self) -> None:
        presences = self.session.drafts.presences()
        for name in presences.keys() | self._announced:
            self.session.fleet.node(name).announce(presences.get(name, ()))
        self._announced = set(presences)
