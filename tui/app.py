"""The console: wiring between the fleet, the main screen and the keyboard."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

from textual import events
from textual.actions import ActionParseResult
from textual.app import SuspendNotSupported
from textual.dom import DOMNode
from textual.driver import Driver
from textual.message import Message
from textual.worker import Worker, WorkerState

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.choosing import Selection
from servedeck.backends.protocol.messages import SAMPLE_S
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.actions.leaving import leave
from servedeck.tui.alerts import Alerts
from servedeck.tui.dialog_app import DialogApp
from servedeck.tui.dialogs.base import Dialog
from servedeck.tui.first_view import FirstView
from servedeck.tui.forwards import Forwards
from servedeck.tui.jobs import Job, Jobs
from servedeck.tui.keyboard import Keyboard, Typed
from servedeck.tui.keymap import BY_ACTION
from servedeck.tui.main_screen import MainScreen
from servedeck.tui.reactions import Reactions
from servedeck.tui.render.look import Look
from servedeck.tui.render.text import wrapped
from servedeck.tui.session import Session
from servedeck.tui.terminal import TerminalDriver

COALESCE_S = 0.04
"""News that arrives within this time is drawn as one update."""
CLOCK_SLACK_S = 0.2
"""The update that only moves the clock waits this much longer, so that a sample usually comes first."""


@dataclass(frozen=True)
class Options:
    look: Look = field(default_factory=Look)
    selection: Selection = field(default_factory=Selection)
    """The server to open on."""
    refresh_s: float | None = None
    opening: Callable[[], Coroutine[Any, Any, None]] | None = None
    """Runs once the console is up. The demo starts its servers with it."""
    stories: Mapping[str, str] = field(default_factory=dict)
    """The demo's note for each profile."""


class Console(DialogApp):
    CSS_PATH = ["app.tcss", "dialogs/dialogs.tcss", "panes/live.tcss", "panes/panes.tcss"]

    class UpdateDue(Message):
        """The nodes have news, or time has passed."""

    def __init__(self, fleet: Fleet, names: list[str], options: Options | None = None) -> None:
        self.options = options or Options()
        super().__init__(self.options.look, fleet.simulated)
        self.session = Session(fleet, names)
        self.jobs = Jobs(self.update_soon)
        self.alerts = Alerts(self)
        self.forwards = Forwards(fleet, lambda text: self.say(text, "warn"))
        self.keyboard = Keyboard(self, self._dispatch_typed, self._after_typed)
        self.main = MainScreen(self.session)
        self.first_view = FirstView(self, names)
        self.reactions = Reactions(self)
        self.crash: BaseException | None = None
        self.is_frozen = False
        self.guarded_launches: set[object] = set()
        """The launches under way that only this console would roll back."""
        self._was_freeze_key = False
        self._is_terminal_lent = False
        self._has_first_frame = False
        self._updated_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._loop_of_app = asyncio.get_running_loop()

    def get_default_screen(self) -> MainScreen:
        return self.main

    def get_driver_class(self) -> type[Driver]:
        return TerminalDriver

    def on_mount(self) -> None:
        fleet = self.session.fleet
        fleet.prompter = self
        fleet.on_change = lambda node: self._on_news(node is self.session.node)
        for node in self.session.nodes:
            node.start()
        self.start(self.keyboard.deliver())
        self.start(self.first_view.open())
        if self.options.opening:
            self.start(self.options.opening())

    def on_ready(self) -> None:
        self._has_first_frame = True
        self.update_soon()

    async def on_unmount(self) -> None:
        self.session.fleet.on_change = lambda node: None
        workers = list(self.workers)
        self.workers.cancel_all()
        await asyncio.gather(*(worker.wait() for worker in workers), return_exceptions=True)
        if self._timer:
            self._timer.cancel()
        await self.forwards.close()
        await self.session.fleet.close()

    def _handle_exception(self, error: Exception) -> None:
        """Textual's own traceback prints local variables, which here can hold secrets."""
        self.crash = self.crash or error
        self.exit(return_code=1)

    # Updates

    def _update_at(self, moment: float) -> None:
        if self._timer is None or moment < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop_of_app.call_at(moment, self.post_message, self.UpdateDue())

    def _on_news(self, is_in_view: bool) -> None:
        """A launch and a log are followed at once. Everything else is drawn once for each sample."""
        is_urgent = is_in_view and self.main.follows_closely
        pause = self.options.refresh_s or (0 if is_urgent else SAMPLE_S - COALESCE_S)
        self._update_at(max(time.monotonic() + COALESCE_S, self._updated_at + pause))

    def update_soon(self) -> None:
        self._update_at(time.monotonic() + COALESCE_S)

    def on_console_update_due(self) -> None:
        self._update(draws=not self.is_frozen)

    def update_now(self) -> None:
        self._update(draws=True)

    def _update(self, draws: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._updated_at = time.monotonic()
        if not self.is_running or not self.screen_stack:
            return
        # Times on screen move on even without news.
        self._update_at(self._updated_at + (self.options.refresh_s or SAMPLE_S) + CLOCK_SLACK_S)
        if self._has_first_frame:  # what this loads and imports would hold up the first figures
            self.reactions.act_on_changes()
        if draws and not self._is_terminal_lent:
            self.main.redraw()
            if isinstance(self.screen, Dialog) and self.screen.is_mounted:
                self.screen.redraw()

    # Keys

    async def on_event(self, event: events.Event) -> None:
        if not isinstance(event, Typed) or event.is_forwarded:
            await super().on_event(event)
        elif not self._is_terminal_lent:
            self.keyboard.put(event)

    async def _dispatch_typed(self, event: Typed) -> None:
        self.first_view.has_been_used = True
        self._was_freeze_key = isinstance(event, events.Key) and event.key == BY_ACTION["freeze"].key
        await super().on_event(event)

    def _after_typed(self) -> None:
        """A frozen screen stays so until the key has acted, since the key goes by what is drawn."""
        if not self._was_freeze_key:
            self.is_frozen = False
        self.update_now()

    async def run_action(
        self,
        action: "str | ActionParseResult",
        default_namespace: DOMNode | None = None,
        namespaces: Mapping[str, DOMNode] | None = None,
    ) -> bool:
        """A key that cannot act says why."""
        key = BY_ACTION.get(action) if isinstance(action, str) else None
        try:
            if key:
                self.main.require_allowed(key)
            return await super().run_action(action, default_namespace, namespaces)
        except ServedeckError as error:
            self.report(error)
            return True

    async def action_quit(self) -> None:
        leave(self)

    # What panes and actions use

    def start(self, work: Awaitable[None]) -> None:
        self.run_worker(work, exit_on_error=False)

    def on_worker_state_changed(self, event: Worker.StateChanged) -> None:
        error = event.worker.error if event.state is WorkerState.ERROR else None
        if isinstance(error, ServedeckError):
            self.report(error)
        elif isinstance(error, Exception):
            self._handle_exception(error)
        if event.worker.is_finished:
            self.update_soon()

    def say(self, text: str, style: str = "") -> None:
        self.jobs.say(text, style)

    def report(self, error: ServedeckError) -> None:
        """Shows an error on the status line, and in a dialog too if it does not fit there."""
        self.say(" ".join(str(error).split()), "bad")
        if len(str(error)) > self.size.width - 2:
            self.start(self._show_error(str(error)))

    async def _show_error(self, text: str) -> None:
        await self.show("Not done", lambda width: wrapped(text, width))

    def working(self, title: str, cancellable: bool = False) -> contextlib.AbstractContextManager[Job]:
        session = self.session
        return self.jobs.running(
            Job(title, session.title, session.node.name, session.port, self.main.pane_name), cancellable
        )

    async def offer_to_clipboard(self, text: str) -> None:
        """A terminal may ignore the copy, and does not say so."""
        from servedeck.backends.operations.local_tools import copy_through_tmux

        if not await copy_through_tmux(text):
            self.copy_to_clipboard(text)

    async def on_text_selected(self) -> None:
        if not self.screen_stack:  # the console is closing
            return
        if text := self.screen.get_selected_text():
            await self.offer_to_clipboard(text)
            self.say("The selected text was offered to the clipboard.")

    async def lend_terminal(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Nothing is drawn meanwhile, keys typed ahead are dropped, and an error waits until the terminal is back."""
        if self._is_terminal_lent:
            return
        self._is_terminal_lent = True
        self.keyboard.drop_waiting()
        try:
            with self.suspend(), self.batch_update():
                (outcome,) = await asyncio.gather(work(), return_exceptions=True)
        except SuspendNotSupported:
            raise ServedeckError("This terminal cannot be handed over to an editor.") from None
        finally:
            self._is_terminal_lent = False
        if outcome:
            raise outcome
