"""What an operation's handler works with."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Container, Iterator

from servedeck.backends.agent.background import wait_until
from servedeck.backends.agent.boot import Bundle
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.logs.feed import LogFile
from servedeck.backends.agent.server_api.client import Endpoint
from servedeck.backends.agent.servers.judge import WITHHELD
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.servers.watching import ServingWatch
from servedeck.backends.agent.store import run_secrets
from servedeck.backends.agent.store.events import EventLog
from servedeck.backends.agent.store.presences import OwnPresences
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.masking import Mask
from servedeck.backends.protocol.messages import AgentSettings, Event
from servedeck.backends.protocol.operations.base import Target
from servedeck.backends.protocol.operations.watching import LogSource

LONGEST_EXIT_DELAY_S = 10


class Context:
    """One agent's view of its node."""

    def __init__(self, bundle: Bundle, settings: AgentSettings, send: Callable[[Event], None]) -> None:
        self.bundle = bundle
        self.settings = settings
        self.send = send
        self.user = settings.user
        self.records = Records(settings.state_dir)
        self.events = EventLog(self.records)
        self.presences = OwnPresences(settings.user)
        self.gpus = Gpus()
        self.servers = Servers(settings.engines, self.records, self.gpus, settings.readonly)
        self.watches: dict[str, ServingWatch] = {}
        self.sample_now = threading.Event()
        self._delaying: set[object] = set()

    def endpoint(self, target: Target) -> Endpoint:
        if target.url:
            return Endpoint.of_url(target.url)
        server = self.servers.get(target.server)
        reach = server.reach()
        if reach.unproved:
            raise AgentError(
                f"No request is sent to port {server.port}, which cannot be proved to be this server's: "
                f"{reach.unproved}. To measure it, give its URL in place of the node.",
                "refused",
            )
        if reach.endpoint is None:
            raise AgentError(f"The server is not listening on port {server.port}.")
        return reach.endpoint

    def masks(self, target: Target) -> list[Mask]:
        if target.url:
            return [target.url.key]
        return self.servers.get(target.server).masks

    def log_of(self, source: LogSource) -> LogFile:
        if source.run is not None and run_secrets.is_withheld(self.records, source.run):
            raise AgentError(f"Run {source.run} is another user's: {WITHHELD}.", "refused")
        if source.server is None and source.run is not None:
            from servedeck.backends.agent.store import past_runs

            return past_runs.log_file(self.records, source.run)
        return self.servers.get(source.server or "").log_file()

    def stop_watches(self, except_for: Container[str] = ()) -> None:
        for key in list(self.watches):
            if key not in except_for and (watch := self.watches.pop(key, None)):
                watch.stop()

    @contextlib.contextmanager
    def delaying_exit(self) -> Iterator[None]:
        """The agent does not exit while this block runs, for up to `LONGEST_EXIT_DELAY_S`."""
        work = object()
        self._delaying.add(work)
        try:
            yield
        finally:
            self._delaying.remove(work)

    def wait_until_exit_is_safe(self) -> None:
        wait_until(lambda: not self._delaying, LONGEST_EXIT_DELAY_S, pause_s=0.05)
