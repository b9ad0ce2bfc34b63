"""What the Profile pane says while a flag is typed: objections, memory, help and completions."""

import contextlib

from servedeck.backends.engines.catalog import Flag
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.checks import flag_objection
from servedeck.backends.operations.completion import complete_path
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.draft_memory import DraftMemory
from servedeck.backends.operations.server_specs import nodes_of
from servedeck.profiles.edits import Edit, apply_edits, parse_edit
from servedeck.profiles.errors import InputError, ServedeckError
from servedeck.profiles.values import flag_name
from servedeck.tui.dialogs.input import Completion, completed
from servedeck.tui.render.memory import estimate_lines
from servedeck.tui.render.text import Line, dim, line, wrapped

MOST_MATCHES = 6


def edit_of(text: str) -> Edit:
    """`flag=value`, `flag value`, or a switch's name."""
    name, space, value = text.strip().partition(" ")
    if "=" in name:
        return parse_edit(text)
    if not space:
        return parse_edit(f"{name}=true")
    return parse_edit(f"{name}={value.removeprefix('= ')}")


class FlagAdvice:
    """Advice on one draft, from the installed engine's flags, the model's files and earlier launches.

    `study` fetches those from the node.
    """

    def __init__(self, fleet: Fleet, draft: Draft) -> None:
        self.fleet = fleet
        self.draft = draft
        self.note = "reading the engine's flags…"
        self.memory = DraftMemory(fleet, draft)
        self._saved = draft.saved

    def is_for(self, draft: Draft) -> bool:
        is_same_engine = (draft.saved.command, draft.saved.engine) == (self._saved.command, self._saved.engine)
        return draft is self.draft and is_same_engine

    async def read_node(self) -> None:
        try:
            found = await self.memory.read_node()
        except ServedeckError as error:
            self.note = error.problem
            return
        self.draft.catalog = found.catalog
        self.note = "" if found.catalog else f"flags unchecked: {found.why_no_catalog}"

    def _memory_lines(self, edit: Edit, width: int) -> list[Line]:
        """Only for a flag that bears on memory."""
        draft = self.draft
        edited = self.memory.estimate(apply_edits(draft.profile, [edit], draft.canonical))
        is_key_flag = draft.engine.flags.field(edit.name) in draft.engine.flags.key_flags
        if edited is None or (not is_key_flag and edited == self.memory.estimate(draft.profile)):
            return []
        return estimate_lines(edited, width)

    def _flag(self, edit: Edit) -> Flag | None:
        catalog = self.draft.catalog
        return catalog.find(edit.name) if catalog and edit.table == "flags" else None

    def require_acceptable(self, edit: Edit) -> None:
        catalog = self.draft.catalog
        is_checked = edit.table == "flags" and edit.value is not None and edit.role != "router"
        if is_checked and catalog and (objection := flag_objection(self.draft.engine, catalog, edit.name, edit.value)):
            raise InputError(objection)

    def edit_lines(self, edit: Edit, width: int) -> list[Line]:
        self.require_acceptable(edit)
        rows = self._memory_lines(edit, width)
        if flag := self._flag(edit):
            rows += wrapped(f"One of {', '.join(flag.choices)}." if flag.choices else "", width)[:2]
            rows += wrapped(flag.help, width, "dim")
        return rows or [[dim(" An empty value unsets it.")]]

    def addition_lines(self, text: str, width: int) -> list[Line]:
        if not text.strip():
            raise InputError("Type FLAG=VALUE, a switch's name, or env.NAME=VALUE.")
        catalog = self.draft.catalog
        is_naming = "=" not in text and " " not in text.strip()
        if is_naming and catalog and not catalog.spelled(flag_name(text)):
            found = catalog.search(flag_name(text))[:MOST_MATCHES]
            if found:
                return [line((f" {flag.name}", "accent"), dim(f"  {flag.help}")) for flag in found]
        return self.edit_lines(edit_of(text), width)

    def complete_name(self, text: str) -> str:
        name = flag_name(text)
        found = self.draft.catalog.search(name) if self.draft.catalog else []
        if not found:
            return text
        # A flag's other spelling can be its negation.
        spellings = [found[0].name, *(flag_name(spelling) for spelling in found[0].spellings)]
        beginning = next((spelling for spelling in spellings if spelling.startswith(name)), found[0].name)
        chosen = name if name in spellings else beginning
        return chosen if found[0].switch else f"{chosen}="

    async def complete_value(self, edit: Edit, text: str) -> Completion:
        """One of the flag's choices, or else a path on the node."""
        flag = self._flag(edit)
        if flag and flag.choices:
            choices = [choice for choice in flag.choices if choice.lower().startswith(text.lower())]
            is_whole = not choices or text in flag.choices
            return Completion(text, flag.choices) if is_whole else completed(text, choices)
        with contextlib.suppress(ServedeckError):
            node = self.fleet.node(nodes_of(self.draft.profile, self.draft.on)[0])
            return completed(text, await complete_path(node, text))
        return Completion(text)

    async def complete_addition(self, text: str) -> Completion:
        name, equals, value = text.partition("=")
        if not equals:
            flags = self.draft.catalog.flags if self.draft.catalog else []
            names = [flag.name for flag in flags if flag.name.startswith(flag_name(text)) and not flag.removed]
            is_ambiguous = len(names) > 1 and flag_name(text) not in names
            return completed(text, names) if is_ambiguous else Completion(self.complete_name(text))
        with contextlib.suppress(InputError):
            completion = await self.complete_value(parse_edit(f"{name}="), value)
            return Completion(f"{name}={completion.text}", completion.candidates)
        return Completion(text)
