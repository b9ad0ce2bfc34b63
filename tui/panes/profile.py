"""The Profile pane: requested beside effective, edited in place. Edits are only staged."""

from dataclasses import replace
from typing import Any

from textual.app import ComposeResult
from textual.widget import Widget

from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.flag_table import Setting, settings_table
from servedeck.backends.protocol.masking import is_secret_flag
from servedeck.profiles.edits import Edit, parse_edit
from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.values import flag_name, show_value, value_text
from servedeck.tui import keymap
from servedeck.tui.dialogs.input import Completion
from servedeck.tui.panes.flag_advice import FlagAdvice, edit_of
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane, empty_lines
from servedeck.tui.render.memory import brief_lines, estimate_lines, tokens_text, verdict
from servedeck.tui.render.settings import explanation, settings_lines
from servedeck.tui.render.text import Line, dim, joined, wrapped
from servedeck.tui.session import Session
from servedeck.tui.widgets.row_list import RowList
from servedeck.tui.widgets.text_view import TextView

LONG_VALUE = 16


def _current_value(setting: Setting) -> Any:
    """The profile's, or else the one that the server runs with."""
    return setting.running if setting.edit.value is None else setting.edit.value


def _detail_lines(draft: Draft, chosen: Setting | None, width: int) -> list[Line]:
    """The highlighted flag's long values in full, its origin and its help. With none of those, tips."""
    if chosen is None:
        return wrapped("No flag matches. Press esc to clear the filter, or a to add a flag.", width, "dim")
    rows = []
    in_profile = show_value(chosen.edit.value)
    running = show_value(chosen.running)
    if len(in_profile) > LONG_VALUE:
        rows += wrapped(in_profile, width, lead=dim(" profile: "))
    if len(running) > LONG_VALUE and running != in_profile:
        rows += wrapped(running, width, lead=dim(" running: "))
    rows += wrapped(explanation(chosen), width, "accent")
    rows += wrapped(chosen.help, width, "dim")
    if rows:
        return rows
    tips = draft.engine.checks.suggestions(draft.engine.flags.settings(draft.profile.flags))
    return wrapped(" ".join(tips), width, "dim", " Tip: ")


class ProfilePane(Pane):
    BINDINGS = keymap.bindings(keymap.OF_PANE["Profile"])

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._table = RowList("Profile", id="settings")
        self._memory = TextView("Memory", id="profile-memory")
        self._details = TextView("Flag", id="setting-details")
        self._shows_defaults = False
        self._filter = ""
        self._advice: FlagAdvice | None = None

    def compose(self) -> ComposeResult:
        yield self._table
        yield self._memory
        yield self._details

    @property
    def keyboard_target(self) -> Widget:
        return self._table

    def load(self) -> None:
        draft = self.session.draft
        earlier = self._advice
        if draft is None:
            return
        self.session.follow_file(draft)
        if earlier is None or earlier.draft.name != draft.name:
            self._filter = ""
            self._table.set_row_keys([])
        advice = earlier if earlier and earlier.is_for(draft) else FlagAdvice(self.session.fleet, draft)
        self._advice = advice
        if advice.memory.has_become_outdated():
            self.app.start(advice.read_node())

    def _require_advice(self) -> FlagAdvice:
        self.session.require_draft()
        self.load()
        assert self._advice
        return self._advice

    def _settings(self) -> list[Setting]:
        draft = self.session.require_draft()
        server = self.session.server
        run = self.session.run
        own = server if server and server.address == draft.replaces else None
        everything = self._shows_defaults or bool(self._filter)
        rows = settings_table(draft, own, run.facts.model_config if run else None, everything)
        return [row for row in rows if flag_name(self._filter).lower() in flag_name(row.edit.key).lower()]

    def _highlighted(self) -> Setting:
        settings = self._settings()
        if not settings:
            raise ServedeckError("There is no flag here. Press a to add one.")
        self._table.set_row_keys([setting.edit.key for setting in settings])
        return settings[self._table.cursor]

    # Drawing

    def redraw(self) -> None:
        draft = self.session.draft
        self._details.display = draft is not None and not self.app.main.is_cramped
        self._draw_memory()
        if draft is None or self._advice is None:
            advice = "No profile here yet. Press o to open one, or to make one for a model or from a command."
            self._table.set_row_keys([])
            self._table.set_titles("Profile")
            self._table.show(empty_lines, "A URL has no profile." if self.session.node.spec.url else advice)
            return
        settings = self._settings()
        self._table.set_row_keys([setting.edit.key for setting in settings])
        self._table.show(settings_lines, settings, self.session.is_running)
        about = joined(
            draft.engine.title,
            "" if draft.file else "not saved",
            f"filter: {self._filter}" if self._filter else "",
            self.session.file_note or self._advice.note,
        )
        self._table.set_titles(f"Profile {draft.name}" if draft.name else "Profile with no name yet", [dim(about)])
        chosen = settings[self._table.cursor] if settings else None
        self._details.set_titles(chosen.edit.key if chosen else "No flag")
        self._details.show(lambda width: _detail_lines(draft, chosen, width))

    def _draw_memory(self) -> None:
        """A short screen has room for it only where a launch is being prepared, and there is a bar or a refusal."""
        draft = self.session.draft
        memory = self._advice.memory.estimate(draft.profile) if draft and self._advice else None
        is_preparing = draft is not None and (bool(draft.staged) or not self.session.is_running)
        says_something = memory is not None and (memory.parts is not None or memory.fails)
        has_room = self.app.main.is_tall or (is_preparing and says_something)
        self._memory.display = memory is not None and has_room and not self.app.main.is_cramped
        if memory is None:
            return
        title = "Memory after a restart" if self.session.is_running else "Memory"
        about = [verdict(memory)] if memory.parts or memory.fails else []
        if self.app.main.is_tall:
            self._memory.show(estimate_lines, memory)
        else:
            about += [dim(f" Estimate: {tokens_text(memory)}")] if memory.kv_tokens and not memory.fails else []
            self._memory.show(brief_lines, memory)
        self._memory.set_titles(title, about)

    def report(self) -> tuple[list[Line], None]:
        return settings_lines(self._settings(), self.session.is_running, REPORT_WIDTH), None

    def can_act(self) -> dict[str, bool]:
        return {"clear_filter": bool(self._filter)}

    # Keys

    def action_show_defaults(self) -> None:
        self._shows_defaults = not self._shows_defaults

    def action_clear_filter(self) -> None:
        self._filter = ""

    def action_filter_flags(self) -> None:
        self.app.start(self._ask_filter())

    async def _ask_filter(self) -> None:
        typed = await self.app.ask_text("Filter the flags", self._filter)
        if typed is not None:
            self._filter = typed.strip()
            self._table.set_row_keys([])

    def _stage(self, advice: FlagAdvice, edit: Edit) -> None:
        draft = advice.draft
        draft.stage([edit])
        verb = "restart" if self.session.is_running else "start"
        self.app.say(f"Staged {edit.key}. Press R to {verb} with it, w to save it, or U to undo.")
        if self.session.draft is not draft:
            return
        edits = [setting.edit for setting in self._settings()]
        self._table.set_row_keys([one.key for one in edits])
        canonical_keys = [replace(one, name=draft.canonical(one.name)).key for one in edits]
        staged = replace(edit, name=draft.canonical(edit.name)).key
        if staged in canonical_keys:
            self._table.highlight(canonical_keys.index(staged))

    def action_edit_value(self) -> None:
        self.app.start(self._edit(self._require_advice(), self._highlighted()))

    async def on_row_list_opened(self) -> None:
        await self.app.run_action("edit_value", self)

    async def _edit(self, advice: FlagAdvice, setting: Setting) -> None:
        edit = setting.edit
        is_secret = is_secret_flag(edit.name)
        current = "" if is_secret else value_text(_current_value(setting), edit.table)

        def advise(text: str, width: int) -> list[Line]:
            return advice.edit_lines(parse_edit(f"{edit.key}={text}"), width)

        async def complete(text: str) -> Completion:
            return await advice.complete_value(edit, text)

        typed = await self.app.ask_text(edit.key, current, advise, None if is_secret else complete, is_secret)
        if typed is not None:
            self._stage(advice, parse_edit(f"{edit.key}={typed}"))

    def action_toggle_switch(self) -> None:
        setting = self._highlighted()
        value = _current_value(setting)
        switched: bool | str
        if setting.edit.table == "env" and value in ("0", "1"):
            switched = "0" if value == "1" else "1"
        elif isinstance(value, bool | None):
            switched = not value
        else:
            raise ServedeckError(f"{setting.edit.key} is not a switch. Press e to edit it.")
        self._stage(self._require_advice(), replace(setting.edit, value=switched))

    def action_unset_flag(self) -> None:
        self._stage(self._require_advice(), replace(self._highlighted().edit, value=None))

    def action_add_flag(self) -> None:
        self.app.start(self._add(self._require_advice()))

    async def _add(self, advice: FlagAdvice) -> None:
        typed = await self.app.ask_text("Add a flag or a variable", "", advice.addition_lines, advice.complete_addition)
        if typed:
            has_value = "=" in typed or " " in typed.strip()
            edit = edit_of(typed if has_value else advice.complete_name(typed).removesuffix("="))
            advice.require_acceptable(edit)
            self._stage(advice, edit)
