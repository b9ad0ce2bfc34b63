"""The console: wiring between the fleet, the panes and the keyboard."""

import asyncio
import contextlib
import importlib
import inspect
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any

from textual import events
from textual.app import ComposeResult

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.profiles.errors import ServedeckError
from servedeck.tui import chrome
from servedeck.tui.actions import ACTIONS, PANES, Action, key_name
from servedeck.tui.alerts import Alerts
from servedeck.tui.changes import Changes
from servedeck.tui.dialog_app import DialogApp
from servedeck.tui.dialogs import MOVES, Dialog, InputDialog
from servedeck.tui.host import Job
from servedeck.tui.keyboard import Keyboard, Typed, key_of
from servedeck.tui.lines_view import LinesView
from servedeck.tui.panes.pane import Pane
from servedeck.tui.render.look import Look
from servedeck.tui.render.text import Line, line, padded, wrapped
from servedeck.tui.reports import save_report
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.backends.protocol.results import StoredResult

MESSAGE_S, MESSAGE_OVER_JOB_S = 12, 3
COALESCE_S = 0.04
CHROME_ROWS = 4


def _pane_class(name: str) -> Any:
    module = {"Bench": "bench_pane", "Probe": "probe_pane"}.get(name, name.lower())
    return getattr(importlib.import_module(f"servedeck.tui.panes.{module}"), f"{name}Pane")


class Console(DialogApp):
    def __init__(
        self,
        fleet: Fleet,
        names: list[str],
        look: Look | None = None,
        opening: Callable[[], Coroutine[Any, Any, None]] | None = None,
    ) -> None:
        super().__init__(look or Look(), fleet.simulated)
        self.session = Session(fleet, names)
        self.job: Job | None = None
        self.crash: BaseException | None = None
        self.frozen = self._lent = False
        self.pane_name = PANES[0]
        self._opening = opening
        self._owners: dict[str, Any] = {"app": self, "session": self.session, "changes": Changes(self)}
        self._alerts = Alerts(self, self.bell)
        self._owners["alerts"] = self._alerts
        self._message: tuple[float, Line] = (0, [])
        self._warned = (0.0, "")
        self._drawn_at = 0.0
        self._draw_soon: asyncio.TimerHandle | None = None
        self._work: set[asyncio.Task[Any]] = set()
        self.keyboard = Keyboard(self, self._take, super().on_event)
        self.view = LinesView(self._draw, lambda: self.look)

    def compose(self) -> ComposeResult:
        yield self.view

    def on_mount(self) -> None:
        self.wear(self.look)
        self.session.fleet.prompter, self.session.fleet.on_change = self, self._on_node_change
        self.call_after_refresh(self._connect)

    def _connect(self) -> None:
        for node in self.session.nodes:
            node.start()
        self.background(self._keep_time())
        self.background(self.keyboard.deliver())
        self.background(self._load_panes())
        if self._opening:
            self.background(self._opening())

    async def on_unmount(self) -> None:
        self.session.fleet.on_change = lambda node: None
        if self._draw_soon:
            self._draw_soon.cancel()
        for task in self._work:
            task.cancel()
        await asyncio.gather(*self._work, return_exceptions=True)
        await self.session.fleet.close()

    def _handle_exception(self, error: Exception) -> None:
        """Textual's own traceback prints local variables, which here can hold secrets."""
        self.crash = self.crash or error
        self.exit(return_code=1)

    # Drawing

    def owner(self, name: str) -> Any:
        """Panes are imported after the first frame, which keeps that quick."""
        if name not in self._owners:
            self._owners[name] = _pane_class(name)(self)
        return self._owners[name]

    async def _load_panes(self) -> None:
        await asyncio.sleep(1)
        for name in PANES:
            await asyncio.to_thread(_pane_class, name)
        from servedeck.profiles.files import encoding_of

        await asyncio.to_thread(encoding_of, b"a")  # its first call loads its tables, which would delay a key

    @property
    def pane(self) -> Pane:
        pane: Pane = self.owner(self.pane_name)
        return pane

    def _draw(self, width: int, height: int) -> list[Line]:
        session, node = self.session, self.session.node.state
        flags = ["SIMULATED"] * node.simulated + ["READ-ONLY"] * session.fleet.readonly + ["FROZEN"] * self.frozen
        flags += [f"{other.name or other.port} FAILED, press s" for other in session.other_failures[:1]]
        body = height - CHROME_ROWS
        status = chrome.activity_line(node.activity[-1], node.utc_offset) if node.activity else []
        status = self._alerts.missed_line() or status
        status = chrome.job_line(self.job) if self.job else status
        status = self._message[1] if time.monotonic() < self._message[0] else status
        offered = [action for action in self._available() if self.pane_name in action.footer]
        offered = [action for action in offered if not (session.node.spec.url and action.needs_shell)]
        return [
            chrome.header(node, session.server, [other.state for other in session.nodes], flags, width),
            chrome.tabs(self.pane_name, session.staged_count, width),
            *padded(self.pane.draw(width, body), body),
            status,
            chrome.footer(offered, width),
        ]

    def redraw(self) -> None:
        self._drawn_at, self._draw_soon = time.monotonic(), None
        try:
            self._alerts.look_for_changes()
            if self.session.archive_is_outdated():
                self.background(self.session.read_archive())
            if not (self.frozen or self._lent):
                alone = self._driver and not self.is_headless and len(self.screen_stack) == 1
                self.view.redraw(self._driver.write if self._driver and alone else None)
            if self.screen_stack and isinstance(self.screen, InputDialog) and not self._lent:
                self.screen.view.redraw()  # its advice may rest on something that has only now been loaded
        except Exception as error:  # called from the event loop, which would only log it
            self._handle_exception(error)

    def _redraw_soon(self) -> None:
        self._draw_soon = self._draw_soon or asyncio.get_running_loop().call_later(COALESCE_S, self.redraw)

    def _on_node_change(self, node: Node) -> None:
        if node is self.session.node:
            self._redraw_soon()

    async def _keep_time(self) -> None:
        """Ages run on even when no node reports."""
        while True:
            await asyncio.sleep(max(0.1, self._drawn_at + 1.2 - time.monotonic()))
            if time.monotonic() - self._drawn_at >= 1.2:
                self.redraw()

    # Keys and mouse

    def _available(self) -> list[Action]:
        """The first action of each key that applies here and now."""
        found: dict[str, Action] = {}
        for action in ACTIONS:
            allowed = action.pane in ("", self.pane_name) and not (action.changes and self.session.fleet.readonly)
            if allowed and (not action.when or getattr(self.owner(action.handler.partition(".")[0]), action.when)):
                found.setdefault(action.key, action)
        return list(found.values())

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, Typed) and not event.is_forwarded:
            self.keyboard.put(event)
        else:
            await super().on_event(event)

    def _take(self, event: Typed) -> None:
        if isinstance(event, events.Key):
            self._press(key_of(event))
        elif not self.session.fleet.readonly:
            self.perform("Profile.import_command", event.text)

    def _press(self, key: str) -> None:
        action = next((action for action in self._available() if action.key == key), None)
        if action:
            self.perform(action.handler)
        elif key in [str(number + 1) for number in range(len(PANES))]:
            self.show_pane(PANES[int(key) - 1])
        elif key in MOVES:
            self.pane.move(MOVES[key])
        elif key in ("left", "right"):
            self.pane.shift(20 if key == "right" else -20)
        elif any(action.key == key and action.changes for action in ACTIONS) and self.session.fleet.readonly:
            self.say("This console is read-only.", "warn")
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        if isinstance(self.screen, Dialog):
            return
        if event.screen_y == 1:
            edges = [sum(map(len, chrome.tab_labels(self.size.width)[: n + 1])) for n in range(len(PANES))]
            self.show_pane(
                next((name for name, edge in zip(PANES, edges, strict=True) if event.screen_x < edge), self.pane_name)
            )
        elif 1 < event.screen_y < self.size.height - 2:
            self.pane.click(event.screen_x, event.screen_y - 2)
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self._wheel(3)

    def on_mouse_scroll_up(self) -> None:
        self._wheel(-3)

    def _wheel(self, rows: int) -> None:
        if not isinstance(self.screen, Dialog):
            self.pane.move(rows)
            self.redraw()

    # What panes may ask

    def show_pane(self, name: str) -> Any:
        self.pane_name, self._message = name, self._message if name == self.pane_name else (0, [])
        return self.pane

    def perform(self, handler: str, *arguments: Any) -> None:
        owner, _, method = handler.partition(".")
        try:
            result = getattr(self.owner(owner), method)(*arguments)
        except ServedeckError as error:
            self._report(error)
        else:
            if inspect.iscoroutine(result):
                self.background(result)

    def background(self, work: Coroutine[Any, Any, Any]) -> None:
        def finished(task: asyncio.Task[Any]) -> None:
            self._work.discard(task)
            error = None if task.cancelled() else task.exception()
            if isinstance(error, ServedeckError):
                self._report(error)
            elif isinstance(error, Exception):
                self._handle_exception(error)
            if not task.cancelled():
                self._redraw_soon()

        task = asyncio.create_task(work)
        self._work.add(task)
        task.add_done_callback(finished)

    def _report(self, error: ServedeckError) -> None:
        self.say(" ".join(str(error).split()), "bad")
        if len(str(error)) > self.size.width - 2:
            self.background(self.show("Not done", lambda width: wrapped(str(error), width)))

    def say(self, text: str, style: str = "") -> None:
        self._message = (time.monotonic() + (MESSAGE_OVER_JOB_S if self.job else MESSAGE_S), line((f" {text}", style)))
        self._redraw_soon()

    @contextlib.contextmanager
    def working(self, title: str, cancellable: bool = False) -> Iterator[Job]:
        if self.job:
            raise ServedeckError(
                f"Still {self.job.title}." + f" esc on the {self.job.pane} pane cancels that." * bool(self.job.cancel)
            )
        task = asyncio.current_task()
        self.job, self._message = (
            Job(title, self.session.node.name, self.pane_name, task.cancel if task and cancellable else None),
            (0, []),
        )
        self._redraw_soon()
        try:
            yield self.job
        finally:
            self.job = None

    async def lend_terminal(self, work: Coroutine[Any, Any, None]) -> None:
        """Nothing is drawn meanwhile, and an error waits until Textual has the terminal back."""
        self._lent = True
        with self.suspend():
            (outcome,) = await asyncio.gather(work, return_exceptions=True)
        self._lent = False
        if outcome:
            raise outcome

    def progress(self, text: str, done: int = 0, total: int = 0) -> None:
        if self.job:
            self.job.text, self.job.done, self.job.total = text, done, total
            self._redraw_soon()

    async def save_report(self, title: str, lines: list[Line], result: "StoredResult | None" = None) -> None:
        self.say(await save_report(self.session.fleet, title, lines, result, self.copy_to_clipboard))

    # The app's own actions

    @property
    def can_cancel(self) -> bool:
        return bool(self.job and self.job.cancel and self.job.pane == self.pane_name)

    def cancel_job(self) -> None:
        if self.job and self.job.cancel:
            self.job.cancel()
            self.say(f"Cancelled {self.job.title}.", "warn")

    async def copy_report(self) -> None:
        server = self.session.server
        await self.save_report(
            f"{self.pane_name}: {server.label if server else self.session.node.name}", *self.pane.report()
        )

    def freeze(self) -> None:
        self.frozen = not self.frozen
        self.view.redraw()

    def switch_theme(self) -> None:
        self.wear(Look(self.look.colour, self.look.unicode, not self.look.light))

    async def show_palette(self) -> None:
        actions = {action.handler: action for action in self._available()}
        panes = {name: f"{number:<6} Show the {name} pane" for number, name in enumerate(PANES, 1)}
        chosen = await self.choose(
            "Commands", {**{key: f"{key_name(a.key):<6} {a.help}" for key, a in actions.items()}, **panes}
        )
        if chosen:
            self.show_pane(chosen) if chosen in panes else self.perform(chosen)

    async def show_help(self) -> None:
        await self.show("Keys", lambda width: chrome.help_lines(width, self.session.fleet.readonly))

    def leave(self) -> None:
        warning = ""
        if self.job and self.job.cancel:
            warning = f"Still {self.job.title}. q again ends that and quits."
        elif self.job and not self.job.outlives_console:
            warning = f"Still {self.job.title}. q again quits and leaves that half done."
        elif self.owner("changes").owes_rollback:
            warning = "The launch goes on, but only this console can roll it back. q again quits."
        elif self.session.has_unkept_edits:
            warning = "Staged edits would be lost: w writes them, and q again quits."
        if warning and (time.monotonic() > self._warned[0] or warning != self._warned[1]):
            self._warned = (time.monotonic() + MESSAGE_S, warning)
            self.say(warning, "warn")
        else:
            self.exit()
