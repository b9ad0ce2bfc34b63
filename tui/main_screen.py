"""The screen under all dialogs: header, tabs, one pane, status line and footer. It has the general keys."""

import asyncio
from dataclasses import replace

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding

from servedeck.backends.nodes.server import Server
from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.values import counted
from servedeck.tui import keymap
from servedeck.tui.actions.general import GeneralActions
from servedeck.tui.keymap import PANES, Key, PaneName
from servedeck.tui.panes import pane_class
from servedeck.tui.panes.pane import Pane
from servedeck.tui.render.header import Header, header_line
from servedeck.tui.render.live import activity_line
from servedeck.tui.render.notices import presence_text, presences_at
from servedeck.tui.render.text import Line, left_and_right, length
from servedeck.tui.session import Session
from servedeck.tui.widgets.key_bar import Footer, Hint, KeyBar
from servedeck.tui.widgets.reused_lines import Column
from servedeck.tui.widgets.text_view import TextView

WIDE = 130
TALL = 34
CRAMPED = 16
NAMED_TABS_WIDTH = 76
ON_SERVER_IN_VIEW = {
    *(key.action for key in keymap.EVERYWHERE if (key.changes or key.needs_shell) and key.action != "open_profile"),
    "connect",
    "open_server",
}
"""The actions that work on the server in view. They are refused while a pane highlights another one."""


class HeaderBar(TextView):
    """A click on it shows all servers, where the trouble that it names is."""

    ALLOW_SELECT = False
    ground = "raised"

    def on_click(self) -> None:
        self.app.simulate_key("0")


class MainScreen(GeneralActions):
    AUTO_FOCUS = ""
    HORIZONTAL_BREAKPOINTS = [(0, "-tiny"), (70, "-narrow"), (WIDE, "-wide")]
    VERTICAL_BREAKPOINTS = [(0, "-cramped"), (CRAMPED, "-short"), (TALL, "-tall")]
    BINDINGS = [
        *keymap.bindings(keymap.EVERYWHERE),
        *(Binding(str(number), f"show_pane({name!r})", name) for number, name in enumerate(PANES)),
        Binding("ctrl+c", "copy_or_leave", "quit"),
        Binding("ctrl+z", "refuse_to_suspend", show=False),
        Binding("tab", "step_pane(1)", show=False),
        Binding("shift+tab", "step_pane(-1)", show=False),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.pane_name: PaneName = "Live"
        self.drawn_server: Server | None = None
        """The server in view as the screen shows it, which lags while it is frozen or seldom refreshed."""
        self._is_steady = False
        self._changing_pane = asyncio.Lock()
        self._panes: dict[PaneName, Pane] = {}
        self._header = HeaderBar(id="header")
        self._tabs = KeyBar(id="tabs")
        self._body = Column(id="body")
        self._status = TextView(id="status")
        self._footer = Footer(id="footer")

    def compose(self) -> ComposeResult:
        self._add_size_classes()
        self._panes[self.pane_name] = pane_class(self.pane_name)(self.session)
        yield self._header
        yield self._tabs
        with self._body:
            yield self.pane
        yield self._status
        yield self._footer

    def _add_size_classes(self) -> None:
        """Textual would add them only after every widget has been styled once without them."""
        width, height = self.app.size
        for size, breakpoints in ((width, self.HORIZONTAL_BREAKPOINTS), (height, self.VERTICAL_BREAKPOINTS)):
            reached = [name for least, name in breakpoints or [] if least <= size]
            self.add_class(reached[-1], update=False)

    def on_mount(self) -> None:
        self.set_focus(self.pane.keyboard_target)
        self.redraw()  # so that the first layout is already the right one

    def on_resize(self) -> None:
        self.redraw()
        self.call_after_refresh(self.app.update_now)

    @property
    def is_wide(self) -> bool:
        return self.app.size.width >= WIDE

    @property
    def is_tall(self) -> bool:
        return self.app.size.height >= TALL

    @property
    def is_large(self) -> bool:
        return self.is_wide and self.is_tall

    @property
    def is_cramped(self) -> bool:
        return self.app.size.height < CRAMPED

    # Panes

    @property
    def pane(self) -> Pane:
        return self._panes[self.pane_name]

    @property
    def mounted_pane(self) -> Pane | None:
        pane = self._panes.get(self.pane_name)
        return pane if pane and pane.is_mounted else None

    async def show_pane(self, name: PaneName) -> Pane:
        if name != "Servers":
            self.session.connect_node_in_view()
        async with self._changing_pane:
            if name != self.pane_name:
                await self._change_pane(name)
        return self.pane

    async def wait_until_ready(self) -> None:
        """Holds the next key back while a pane or a dialog is opening, since it is meant for that one."""
        await self.app.wait_for_coming_dialog()
        async with self._changing_pane:
            pass

    async def _change_pane(self, name: PaneName) -> None:
        with self.app.batch_update():
            if name not in self._panes:
                self._panes[name] = pane_class(name)(self.session)
                await self._body.mount(self._panes[name])
            self.pane_name = name
            for other_name, pane in self._panes.items():
                pane.display = other_name == name
            self.set_focus(self.pane.keyboard_target, scroll_visible=False)
            self.app.jobs.clear_message()
            self.app.update_now()

    async def action_show_pane(self, name: PaneName) -> None:
        await self.show_pane(name)

    async def action_step_pane(self, step: int) -> None:
        await self.show_pane(PANES[(PANES.index(self.pane_name) + step) % len(PANES)])

    @property
    def follows_closely(self) -> bool:
        """Whether news of the node in view is drawn at once."""
        return self.pane_name == "Log" or not self._is_steady

    # Keys

    def _refusal(self, key: Key) -> ServedeckError | None:
        if key.changes and self.session.fleet.readonly:
            return ServedeckError("This console is read-only.")
        spec = self.session.node.spec
        return spec.no_shell() if key.needs_shell and spec.url else None

    def require_allowed(self, key: Key) -> None:
        if refusal := self._refusal(key):
            raise refusal
        if key.action in ON_SERVER_IN_VIEW:
            self.pane.require_server_in_view()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Escape is the pane's own, unless there is something to cancel."""
        job = self.app.jobs.current
        return action != "cancel_job" or bool(job and job.cancel and job.pane == self.pane_name)

    def on_key(self, event: events.Key) -> None:
        if event.key in self.active_bindings or event.key in ("escape", "left", "right", "end"):
            return
        panes = [name for name in PANES if any(key.key == event.key for key in keymap.OF_PANE[name])]
        if panes:
            self.app.say(f"{keymap.key_name(event.key)} does nothing on this pane. It works on {', '.join(panes)}.")

    def on_paste(self, event: events.Paste) -> None:
        from servedeck.tui.actions.profiles import import_command

        if refusal := self._refusal(keymap.BY_ACTION["open_profile"]):
            self.app.report(refusal)
        else:
            self.app.start(import_command(self.app, event.text))

    # Drawing

    def redraw(self) -> None:
        pane = self.mounted_pane
        if pane is None:
            return
        session = self.session
        self.drawn_server = session.server
        has_launch = any(one.state in ("starting", "stopping") for one in session.node.servers)
        self._is_steady = session.node.state.age_s is not None and not has_launch
        self._header.show(self._header_lines)
        self._status.show(self._status_lines)
        self._tabs.show_hints(*self._tab_hints())
        try:
            pane.redraw()
            self._footer.show_hints(*self._footer_hints(pane))
        except ServedeckError as error:
            self.app.say(str(error), "bad")
        except Exception as error:  # a fault in drawing one pane must not end the console
            self.app.say(self.app.note_drawing_error(error), "bad")

    def _tab_hints(self) -> list[Hint]:
        """A narrow screen names only the pane in view."""
        names_all = self.app.size.width >= NAMED_TABS_WIDTH
        hints = []
        for number, name in enumerate(PANES):
            is_current = name == self.pane_name
            hints.append(Hint(str(number), name if names_all or is_current else "", is_current, is_essential=True))
        return hints

    def _header_lines(self, width: int) -> list[Line]:
        session = self.session
        modes = {
            "FROZEN": self.app.is_frozen,
            "READ-ONLY": session.fleet.readonly,
            "SIMULATED": session.fleet.simulated,
        }
        header = Header(
            session.node.state,
            session.server,
            profile=session.opened.name if session.opened else "",
            nodes=[node.state for node in session.nodes],
            modes=[mode for mode, is_on in modes.items() if is_on],
            news=self.app.alerts.news(),
        )
        return [header_line(header, width + 1)]

    def _status_lines(self, width: int) -> list[Line]:
        """A message on the left, and marks on the right. A long message pushes the marks out."""
        session = self.session
        node = session.node.state
        others = [] if self.pane.shows_presences else presences_at(node, session.server)[:2]
        marks = [(f" {presence_text(one)} ", "accent") for one in others]
        if staged := session.staged_count:
            marks.append((f" {counted(staged, 'staged edit')}", "warn"))
        elif unsaved := session.unsaved_count:
            running = " running," if session.is_running else ""
            marks.append((f" {counted(unsaved, 'edit')}{running} not saved", "accent"))
        if session.bench.waiting and not session.bench.runner:
            marks.append((f"  {counted(len(session.bench.waiting), 'trial')} queued", "accent"))
        message = self.app.jobs.status_line()
        if message and length(message + marks) > width:
            return [message]
        is_offered = node.activity and not self.pane.shows_activity
        activity = activity_line(node.activity[-1], node.utc_offset) if is_offered else []
        return [left_and_right(message or self.app.alerts.missed_line() or activity, marks, width)]

    def _footer_hints(self, pane: Pane) -> list[Hint]:
        """The pane's keys that could act now. Reconnecting and cancelling come first, when there is a use for them."""
        can_cancel = self.check_action("cancel_job", ())
        can_act = self.can_act() | pane.can_act() | {"cancel_job": can_cancel}
        usable = {
            key.name: key
            for key in keymap.keys_on(self.pane_name)
            if can_act.get(key.action, True) and not self._refusal(key)
        }
        if "R" in usable and not self.session.is_running:
            usable["R"] = replace(usable["R"], label="start")
        names = ["r", *keymap.FOOTER[self.pane_name].split(), ":"]
        if can_cancel:
            names.insert(0, "esc")
        hints = [Hint(usable[name].key, usable[name].label) for name in dict.fromkeys(names) if name in usable]
        return [*hints, Hint("question_mark", "help", is_essential=True), Hint("q", "quit", is_essential=True)]
