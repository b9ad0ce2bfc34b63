"""The Profile pane: requested beside effective, edited in place. Edits are only staged."""

from dataclasses import replace

from servedeck.backends.operations import install, local_tools, predictions
from servedeck.backends.operations.checks import flag_objection
from servedeck.backends.operations.draft import Draft, draft_for
from servedeck.backends.operations.flag_table import Setting, settings_table
from servedeck.backends.operations.import_files import from_shell
from servedeck.backends.operations.orders import resolve_specs
from servedeck.backends.operations.staging import open_on_node
from servedeck.backends.protocol.masking import is_secret_flag
from servedeck.backends.runs.history import mark_imported
from servedeck.profiles.edits import Edit, apply_edits, parse_edit
from servedeck.profiles.errors import InputError, ServedeckError
from servedeck.profiles.model import Profile
from servedeck.profiles.store import examples
from servedeck.profiles.values import flag_name, show_value, value_text
from servedeck.tui.host import Host
from servedeck.tui.panes.pane import Pane
from servedeck.tui.render.settings import explanation, settings_lines
from servedeck.tui.render.text import Line, dim, line, padded, rule, wrapped

DETAIL_ROWS, LONG_VALUE = 3, 20


class ProfilePane(Pane):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.everything = False
        self.filter_text = ""
        self._studied: Draft | None = None
        self._catalog_note = ""
        self._earlier: list[predictions.EarlierRun] = []
        self._hidden_settings: dict[str, object] = {}
        self._gpus: str | None = None

    def _draft(self) -> Draft:
        if self.session.draft is None:
            raise ServedeckError("There is no profile here yet. Press o to open or make one.")
        return self.session.draft

    def _settings(self) -> list[Setting]:
        draft, server = self._draft(), self.session.server
        own = server if server and server.address == draft.replaces else None
        rows = settings_table(draft, own, self.session.model_config, self.everything or bool(self.filter_text))
        return [row for row in rows if flag_name(self.filter_text).lower() in flag_name(row.edit.key).lower()]

    def _chosen(self) -> Setting:
        settings = self._settings()
        if not settings:
            raise ServedeckError("There is no flag here. Press a to add one.")
        return settings[min(self.cursor, len(settings) - 1)]

    def draw(self, width: int, height: int) -> list[Line]:
        draft = self.session.draft
        if draft is None:
            return self.empty(
                "No profile here yet. Press o to open one, or to make one from an example or a command.", width
            )
        if draft is not self._studied:
            self.cursor = self.cursor if self._studied and self._studied.name == draft.name else 0
            self._studied, self._catalog_note, self._earlier = draft, "reading the engine's flags…", []
            self.host.background(self._study(draft))
        settings = self._settings()
        head, *rows = settings_lines(settings, width)
        about = [
            draft.engine.title,
            "" if draft.file else "not saved",
            f"/{self.filter_text}" * bool(self.filter_text),
            self._catalog_note,
        ]
        room = height - 3 - DETAIL_ROWS
        listed = padded(self.listed(rows, width, room, 2), room)
        chosen = settings[self.cursor] if settings else None
        detail = wrapped(explanation(chosen), width, "accent") + wrapped(chosen.help, width, "dim") if chosen else []
        value = show_value(chosen.edit.value) if chosen else ""
        detail = wrapped(value, width)[:2] * (len(value) > LONG_VALUE) + detail
        if draft.staged and len(detail) < DETAIL_ROWS:
            detail += self._prediction_rows(draft.profile, width)
        detail += (
            wrapped(
                " ".join(draft.engine.advisor.suggestions(draft.engine.flags.settings(draft.profile.flags))),
                width,
                "dim",
                " Tip: ",
            )
            if not detail
            else []
        )
        title = rule(draft.name or "From the running server", width, dim(" · ".join(filter(None, about))))
        return [title, head, *listed, rule(chosen.edit.key if chosen else "", width), *detail]

    async def _study(self, draft: Draft) -> None:
        """The installed engine's flags, and the earlier launches that a prediction rests on."""
        try:
            spec = (await resolve_specs(self.session.fleet, draft))[0]
            node = self.session.fleet.node(spec.node)
            earlier = await predictions.earlier_runs(node, spec.engine, spec.settings)
            if draft is self._studied:
                self._earlier, self._hidden_settings = earlier, {}
            found = await install.inspect(node, spec, draft.profile)
            earlier = earlier or await predictions.earlier_runs(node, spec.engine, found.settings)
        except ServedeckError as error:
            if draft is self._studied:
                self._catalog_note = error.problem
            return
        draft.catalog = found.catalog
        if draft is self._studied:
            self._catalog_note = "" if found.catalog else f"flags unchecked: {found.why_no_catalog}"
            self._earlier = earlier
            self._gpus = found.inspection.env.get("CUDA_VISIBLE_DEVICES")
            self._hidden_settings = {name: value for name, value in found.settings.items() if name not in spec.settings}

    def _prediction_rows(self, profile: Profile, width: int) -> list[Line]:
        engine = self._draft().engine
        found = predictions.best_prediction(
            engine, self._earlier, {**self._hidden_settings, **engine.flags.settings(profile.flags)}, self._gpus
        )
        return (
            wrapped(found[1].describe(found[0]), width, "" if found[1].verdict in ("fits", "unknown") else "warn")
            if found
            else []
        )

    def _advise(self, edit: Edit, width: int) -> list[Line]:
        draft = self._draft()
        flag = draft.catalog.find(edit.name) if draft.catalog and edit.table == "flags" else None
        checked = edit.table == "flags" and edit.value is not None and edit.role != "router"
        if (
            checked
            and draft.catalog
            and (objection := flag_objection(draft.engine, draft.catalog, edit.name, edit.value))
        ):
            raise InputError(objection)
        rows = self._prediction_rows(apply_edits(draft.profile, [edit], draft.canonical), width)
        if draft.engine.flags.field(edit.name) not in draft.engine.flags.key_flags and rows == self._prediction_rows(
            draft.profile, width
        ):
            rows = []
        rows += wrapped(f"One of {', '.join(flag.choices)}.", width)[:2] if flag and flag.choices else []
        return (
            rows + wrapped(flag.help if flag else "", width, "dim") + [[dim(" An empty value unsets it.")]] * (not rows)
        )

    def show(self) -> None:
        self.host.show_pane("Profile")

    def show_all(self) -> None:
        self.everything = not self.everything

    async def filter(self) -> None:
        self.filter_text, self.cursor = (
            (await self.host.ask_text("Filter the flags", self.filter_text, rows=0) or "").strip(),
            0,
        )

    def _stage(self, edit: Edit) -> None:
        draft = self._draft()
        draft.stage([edit])
        self.host.say(f"Staged {edit.key}. R restarts with it, w saves it, U undoes it.")
        keys = [replace(e, name=draft.canonical(e.name)).key for e in (edit, *(row.edit for row in self._settings()))]
        self.cursor = keys.index(keys[0], 1) - 1 if keys[0] in keys[1:] else self.cursor

    async def edit(self) -> None:
        setting = self._chosen()
        edit = setting.edit
        current = value_text(setting.running if edit.value is None else edit.value, edit.table)
        typed = await self.host.ask_text(
            edit.key,
            "" if is_secret_flag(edit.name) else current,
            advise=lambda text, width: self._advise(parse_edit(f"{edit.key}={text}"), width),
            secret=is_secret_flag(edit.name),
            rows=4,
        )
        if typed is not None:
            self._stage(parse_edit(f"{edit.key}={typed}"))

    def toggle(self) -> None:
        setting = self._chosen()
        value = setting.running if setting.edit.value is None else setting.edit.value
        switched = (
            {"0": "1", "1": "0"}.get(value)
            if setting.edit.table == "env" and isinstance(value, str)
            else not value
            if isinstance(value, bool | None)
            else None
        )
        if switched is None:
            raise ServedeckError(f"{setting.edit.key} is not a switch. Press e to edit it.")
        self._stage(replace(setting.edit, value=switched))

    def unset(self) -> None:
        self._stage(replace(self._chosen().edit, value=None))

    def _added(self, text: str) -> Edit:
        name, space, value = text.strip().partition(" ")
        return parse_edit(text if "=" in name else f"{name}={value.removeprefix('= ') if space else 'true'}")

    async def add(self) -> None:
        draft = self._draft()

        def matches(text: str) -> list[Line]:
            found = draft.catalog.search(flag_name(text))[:6] if draft.catalog else []
            return [line((f" {flag.name}", "accent"), dim(f"  {flag.help}")) for flag in found]

        def advise(text: str, width: int) -> list[Line]:
            if not text.strip():
                raise InputError("Type FLAG=VALUE, a switch's name, or env.NAME=VALUE.")
            naming = (
                "=" not in text
                and " " not in text.strip()
                and draft.catalog
                and not draft.catalog.spelled(flag_name(text))
            )
            return (naming and matches(text)) or self._advise(self._added(text), width)

        def complete(text: str) -> str:
            name = flag_name(text)
            if not draft.catalog or "=" in text or not (found := draft.catalog.search(name)):
                return text
            # A flag's other spelling can be its negation.
            spellings = [found[0].name, *(flag_name(spelling) for spelling in found[0].spellings)]
            chosen = name if name in spellings else next((s for s in spellings if s.startswith(name)), found[0].name)
            return chosen + "=" * (not found[0].switch)

        if typed := await self.host.ask_text("Add a flag or a variable", advise=advise, complete=complete, rows=6):
            edit = self._added(typed if "=" in typed or " " in typed.strip() else complete(typed).removesuffix("="))
            self._advise(edit, 80)
            self._stage(edit)

    def undo(self) -> None:
        self.host.say("Undid the last edit." if self._draft().undo() else "There is nothing to undo.")

    async def _ask_name(self, suggestion: str) -> str | None:
        def advise(text: str, width: int) -> list[Line]:
            path = self.session.fleet.profiles.path_of(text)
            if path.exists():
                raise InputError(f"A profile named {text} exists already.")
            return wrapped(str(path), width, "dim")

        return await self.host.ask_text("Name the profile", suggestion, advise=advise)

    async def write(self) -> None:
        draft = self._draft()
        name = draft.name if draft.file else await self._ask_name(draft.name or draft.engine.name)
        if name and draft.changed_on_disk:
            text = "The file changed on disk after it was opened. Your staged edits can go on top of its new content."
            if not await self.host.show(
                f"{draft.name} changed", lambda width: wrapped(text, width), {"y": "do that and write"}, guarded=True
            ):
                return
            draft.reload()
        server = self.session.server
        if name and server and not draft.file and server.run in draft.secrets_from:
            await mark_imported(self.session.node, server, name)
        if name:
            self.host.say(f"Wrote {draft.save(self.session.fleet.profiles, name).path}", "good")

    async def open_editor(self) -> None:
        draft = self._draft()
        if draft.file is None:
            await self.write()
        if draft.file:
            await self.host.lend_terminal(local_tools.edit_file(draft.file.path))
            draft.reload()
            self._studied = None

    def _adopt(self, draft: Draft) -> None:
        open_on_node(draft, self.session.node, self.session.server)
        self.session.pick(draft)
        self.cursor, self.filter_text = 0, ""
        self.show()

    async def choose(self) -> None:
        store, server = self.session.fleet.profiles, self.session.server
        shipped = {f"example {example.name}": example for example in examples()}
        choices = {name: f"saved     {name}" for name in store.names()}
        choices |= {"the server": f"new       from {server.label}"} if server else {}
        choices |= {"a command": "new       from a command line that you type or paste"}
        choices |= {key: f"example   {example.name}: {example.profile.description}" for key, example in shipped.items()}
        match await self.host.choose(f"A profile for {self.session.node.name}", choices):
            case None:
                return
            case "a command":
                await self.import_command(await self.host.ask_text("The launch command", rows=0) or "")
            case "the server" if server:
                found = draft_for(self.session.fleet, server)
                self.session.pick(Draft("", found.profile, None, found.on, found.replaces, found.secrets_from))
                self.show()
                await self.write()
            case key if key in shipped:
                self._adopt(Draft(shipped[key].name, shipped[key].profile))
                self.host.say("Set the model with e. w saves the profile, and R starts it.")
            case name:
                self._adopt(Draft.of_file(store.load(name)))

    async def import_command(self, text: str) -> None:
        if not text.strip():
            return
        imported = from_shell(text)
        self._adopt(Draft("", imported.profile))
        self.host.say("Imported the command without running it. w saves it, and R starts it.", "good")
        if imported.notes:
            await self.host.show(
                "Left for you",
                lambda width: [row for note in imported.notes for row in wrapped(note, width, lead=" · ")],
            )
