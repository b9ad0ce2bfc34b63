"""Opening, importing and saving profiles."""

from typing import TYPE_CHECKING

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations import local_tools, staging
from servedeck.backends.operations.choosing import choose_server, servers_of_profile
from servedeck.backends.operations.draft import Draft, draft_for
from servedeck.backends.operations.import_engines import UnknownEngineError
from servedeck.backends.operations.import_files import SeveralServersError, from_text
from servedeck.backends.operations.importing import Imported
from servedeck.backends.runs.lookup import mark_imported
from servedeck.profiles.store import examples
from servedeck.profiles.text import visible
from servedeck.profiles.values import change_text, counted
from servedeck.tui.dialogs.launch_text import LaunchTextDialog
from servedeck.tui.drafts import OpenedProfile
from servedeck.tui.render.text import Line, wrapped
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.tui.app import Console


def open_draft(session: Session, draft: Draft, node_name: str) -> OpenedProfile:
    """Opens it on the node that its profile names, or else on `node_name`."""
    node = session.fleet.node(staging.node_for(draft.profile, node_name))
    opened = session.drafts.open(node.name, draft)
    on_its_port = choose_server(server for server in node.servers if server.port == opened.port)
    staging.open_on_node(draft, node, on_its_port)
    return opened


def open_saved(app: "Console", name: str) -> None:
    """Shows its server where it has one. Edits that are staged on it stay."""
    session = app.session
    file = session.fleet.profiles.load(name)
    node = session.fleet.node(staging.node_for(file.profile, session.node.name))
    server = choose_server(servers_of_profile(node.servers, file.name, file.profile))
    if server is None:
        opened = session.drafts.find_opened(node.name, file.name)
        if opened is None or opened.draft.file is None:
            opened = open_draft(session, Draft.of_file(file), node.name)
        session.show_opened(opened)
        return
    session.show_server(server)
    current = session.drafts.of_server(server).file
    is_running_from_it = current is not None and current.path == file.path and server.present
    if not (is_running_from_it or session.drafts.has_edits_for(server, file.path)):
        draft = Draft.of_file(file)
        staging.open_on_node(draft, node, server)
        session.drafts.assign(server, draft)


async def _show_new(app: "Console", draft: Draft) -> None:
    app.session.show_opened(open_draft(app.session, draft, app.session.node.name))
    await app.main.show_pane("Profile")


async def _ask_name(app: "Console", title: str, suggestion: str) -> str | None:
    def advise(text: str, width: int) -> list[Line]:
        return wrapped(str(app.session.fleet.profiles.path_of_new(text)), width, "dim")

    return await app.ask_text(title, suggestion, advise)


async def save_as(app: "Console") -> None:
    session = app.session
    draft = session.require_draft()
    server = session.server
    if name := await _ask_name(app, "Save as a new profile", f"{draft.name or draft.engine.name}-2"):
        file = await staging.save_as(session.fleet, draft, name, server)
        if server and server.name:  # the running server keeps its old profile
            session.show_opened(session.drafts.detach(server, draft))
        elif server:
            session.drafts.assign(server, draft)
        app.say(f"Wrote {file.path}", "good")


async def may_write(app: "Console", draft: Draft) -> bool:
    if draft.file and draft.belongs_elsewhere(app.session.fleet.profiles):
        text = f"This server was launched from {draft.file.path}, which is not in your own profile folder."
        key = await app.confirm("Change that file?", text, {"y": "change it", "W": "save a copy of your own"})
        if key == "W":
            await save_as(app)
        if key != "y":
            return False
    if draft.changed_on_disk:
        text = "The file changed on disk after it was opened. Your staged edits can go on top of its new content."
        if not await app.confirm(f"{draft.name} changed", text, {"y": "do that and write"}):
            return False
        draft.reload()
    return True


async def _may_write_inherited_edits(app: "Console", draft: Draft, server: Server | None) -> bool:
    """Asks before saving edits that came with the launch, unless it was the operator's own and it worked."""
    if server is None or not (draft.file and draft.inherited):
        return True
    record = server.record
    if record.user == app.session.fleet.user and not record.rollback_of and server.state != "failed":
        return True
    origin = "A rollback brought it back" if record.rollback_of else f"{record.user} launched it"
    outcome = " That launch failed." if server.state == "failed" else ""
    text = f"{origin} with edits that its file lacks: {draft.inherited_text}.{outcome}"
    return bool(await app.confirm("Save the edits of that launch too?", text, {"y": "write them"}))


def _written_text(draft: Draft) -> str:
    """Names what leaves the file, since nothing else shows it afterwards."""
    removed = [change_text(edit.key, saved, None) for edit, saved in draft.staged if edit.value is None]
    more = len(draft.staged) - len(removed)
    if not removed:
        return "Wrote"
    others = f" and {counted(more, 'more edit')}" if more else ""
    return f"Wrote {', '.join(removed)}{others} to"


async def save(app: "Console") -> None:
    session = app.session
    draft = session.require_draft()
    server = session.server
    if draft.file and not draft.staged:
        app.say(f"Nothing is staged, so {draft.name} is saved as it is.")
        return
    name = draft.name if draft.file else await _ask_name(app, "Name the profile", draft.name or draft.engine.name)
    if not (name and await may_write(app, draft) and await _may_write_inherited_edits(app, draft, server)):
        return
    if server and not draft.file and server.run in draft.secrets_from:
        await mark_imported(session.fleet.node(server.node), server, name)
    written = _written_text(draft)
    session.keep_draft(draft)
    app.say(f"{written} {draft.save(session.fleet.profiles, name).path}", "good")


async def open_editor(app: "Console") -> None:
    draft = app.session.require_draft()
    if draft.file is None:
        await save(app)
    elif draft.belongs_elsewhere(app.session.fleet.profiles) and not await may_write(app, draft):
        return
    if file := draft.file:
        await app.lend_terminal(lambda: local_tools.edit_file(file.path))
        draft.reload()


async def _from_server(app: "Console") -> None:
    session = app.session
    server = session.require_server()
    found = draft_for(session.fleet, server)
    session.show_server(server)
    session.drafts.assign(server, Draft("", found.profile, None, found.on, found.replaces, found.secrets_from))
    await app.main.show_pane("Profile")
    await save(app)


async def _for_model(app: "Console") -> None:
    from servedeck.tui.actions.first_profile import (
        ask_first_profile,  # slow to import, since it loads all of the sizing
    )

    if chosen := await ask_first_profile(app):
        draft, outcome = chosen
        await _show_new(app, draft)
        app.say(outcome)


async def choose(app: "Console") -> None:
    session = app.session
    server = session.server
    shipped = {f"example {example.name}": example for example in examples()}
    choices = {name: f"saved     {name}" for name in session.fleet.profiles.names()}
    choices["a model"] = f"new       for a model that is on {session.node.name}"
    if server:
        choices["the server"] = f"new       from {server.label}"
    choices["a command"] = "new       from a command line that you type or paste"
    choices |= {key: f"example   {example.name}: {example.profile.description}" for key, example in shipped.items()}
    match await app.choose(f"A profile for {session.node.name}", choices):
        case None:
            return
        case "a model":
            await _for_model(app)
        case "a command":
            await import_command(app, await app.answer_to(LaunchTextDialog()) or "")
        case "the server":
            await _from_server(app)
        case key if key in shipped:
            await _show_new(app, Draft(shipped[key].name, shipped[key].profile))
            app.say("Press e to set the model, w to save the profile, and R to start it.")
        case name:
            open_saved(app, name)
            await app.main.show_pane("Profile")


async def _import_asking(app: "Console", text: str) -> Imported | None:
    """Asks for what the text leaves open. None if the operator cancels."""
    engine = None
    pick = None
    while True:
        try:
            return from_text(text, engine, pick)
        except SeveralServersError as error:
            servers = {name: f"{visible(name)}  {what}" for name, what in error.choices.items()}
            pick = answer = await app.choose("Which of its servers?", servers)
        except UnknownEngineError:
            engines = {name: one.title for name, one in ENGINES.items()}
            engine = answer = await app.choose("Which engine does that command start?", engines)
        if answer is None:
            return None


async def import_command(app: "Console", text: str) -> None:
    imported = await _import_asking(app, text) if text.strip() else None
    if imported is None:
        return
    await _show_new(app, Draft("", imported.profile))
    app.say("Imported the command without running it. Press w to save it, or R to start it.", "good")
    if imported.notes:
        await app.show(
            "Import warnings",
            lambda width: [row for note in imported.notes for row in wrapped(note, width, lead=" · ")],
        )
