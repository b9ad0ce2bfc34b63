"""`profile list`, `show`, `edit` and `import`."""

import asyncio
import contextlib
import os
from pathlib import Path

import click

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations import desk, importing, install
from servedeck.backends.operations.members import members_of
from servedeck.backends.operations.plans import require_shell
from servedeck.backends.runs.diff import side_of_log
from servedeck.backends.runs.history import interpreters, mark_imported
from servedeck.profiles.edits import changes
from servedeck.profiles.errors import InputError, ServedeckError
from servedeck.profiles.files import create_text
from servedeck.profiles.model import Profile
from servedeck.profiles.store import examples, profile_text, read_profile, write_profile
from servedeck.profiles.text import visible
from servedeck.tui.cli import common
from servedeck.tui.cli.common import emit, json_option, say, with_fleet
from servedeck.tui.views.text import Cell, Line, dim, line, table


@click.group(short_help="List, show, edit and import profiles.")
def profile() -> None:
    """Launch profiles are TOML files in ~/.config/servedeck/profiles.

    \b
      servedeck profile import big --from box1
      servedeck profile show big --command
    """


@profile.command("list")
@json_option
def list_profiles(as_json: bool) -> None:
    """List the saved profiles and the examples."""
    store, entries = Fleet().profiles, []
    for name in store.names():
        try:
            found = read_profile(store.folder / f"{name}.toml").profile
            entries.append({"name": name, "engine": found.engine, "description": found.description, "error": None})
        except InputError as error:
            entries.append({"name": name, "engine": None, "description": None, "error": error.problem})
    shipped = [{"name": e.name, "engine": e.profile.engine, "description": e.profile.description} for e in examples()]

    def draw(width: int) -> list[Line]:
        def rows(listed: list[dict[str, str | None]]) -> list[list[Cell]]:
            return [
                [
                    e["name"] or "",
                    dim(e["engine"] or ""),
                    (e.get("error") or e["description"] or "", "bad" * bool(e.get("error"))),
                ]
                for e in listed
            ]

        saved = table(rows(entries), "<<<", width) or [[dim(f" None in {store.folder}")]]
        return [
            *saved,
            [],
            [dim("Examples, for `servedeck profile import NAME --example EXAMPLE`:")],
            *table(rows([{**e} for e in shipped]), "<<<", width),
        ]

    emit(as_json, {"profiles": entries, "examples": shipped}, draw)


@profile.command("show")
@common.profile_argument("name")
@click.option("--command", "as_command", is_flag=True, help="Print a command line that a shell can run.")
@json_option
def show_profile(name: str, as_command: bool, as_json: bool) -> None:
    """Show a profile with what it extends filled in. Secrets are left out."""
    written = Fleet().profiles.load(name).profile
    found = importing.without_secrets(written)
    if in_clear := [edit.key for edit, _ in changes(written, found)]:
        say(f"note: The file holds these in clear, so do not share it as it is: {', '.join(in_clear)}.")
    if not as_command:
        emit(as_json, found.document(), lambda width: [line(row) for row in profile_text(found).splitlines()])
        return
    members = members_of(found, None, found.addresses)
    commands = [importing.command_line(found.cwd, member.variables(), member.argv()) for member in members]
    labels = [visible(member.label).replace("\n", " ") for member in members]
    several = [f"# {label}\n{command}" for label, command in zip(labels, commands, strict=True)]
    if as_json:
        emit(
            True,
            {"commands": [{"node": m.node, "command": c} for m, c in zip(members, commands, strict=True)]},
            lambda width: [],
        )
    else:
        click.echo("\n".join(several if members[1:] else commands))


@profile.command("edit")
@common.profile_argument("name")
def edit_profile(name: str) -> None:
    """Open a profile in $EDITOR, and check it afterwards."""
    path = Fleet().profiles.locate(name)
    asyncio.run(desk.edit_file(path))
    read_profile(path)


async def _catalog_on(fleet: Fleet, node: str | None, engine: str) -> Catalog | None:
    """The installed engine's defaults tell which of a log's hundreds of values were given."""
    with contextlib.suppress(ServedeckError):
        source = await common.one_node(fleet, node)
        pythons = await interpreters(source, ENGINES[engine])
        blank = Profile.model_validate({"engine": engine, "python": pythons[0] if pythons else ""})
        return (await install.look(source, members_of(blank, source.name, {})[0], blank, {})).catalog
    return None


@profile.command("import")
@click.argument("name")
@click.option(
    "--file",
    "file",
    type=click.Path(path_type=Path),
    help="A command line, a shell script or an engine's YAML; - is stdin.",
)
@click.option("--log", type=click.Path(path_type=Path), help="A log with the engine's argument dump.")
@click.option("--from", "node", metavar="NODE", help="The server that runs on a node.")
@click.option("--example", metavar="EXAMPLE", help="One of the examples in `profile list`.")
@common.port_option
@click.option("--on", metavar="NODE", help="With --log: the node whose installed engine gives the defaults.")
@click.option("--engine", type=click.Choice(list(ENGINES)), help="With a YAML file: whose it is.")
@json_option
@with_fleet
async def import_profile(
    fleet: Fleet,
    name: str,
    file: Path | None,
    log: Path | None,
    node: str | None,
    example: str | None,
    port: int | None,
    on: str | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """Make the profile NAME from what you already have. Nothing is executed, and no profile is overwritten."""
    if sum(source is not None for source in (file, log, node, example)) != 1:
        raise click.UsageError("Give exactly one of --file, --log, --from and --example.")
    path = fleet.profiles.path_of(name)
    if os.path.lexists(path):
        raise InputError(f"{path} exists already.", "Choose another name.")
    notes: tuple[str, ...] = ()
    if example:
        texts = {shipped.name: shipped.text for shipped in examples()}
        if example not in texts:
            raise InputError(f"There is no example {example}.", f"Choose from {', '.join(texts)}.")
        create_text(path, texts[example])
    else:
        if file:
            imported = importing.from_file(Path("/dev/stdin") if str(file) == "-" else file, engine)
        elif log:
            report = side_of_log(log).report
            imported = importing.from_log(report, await _catalog_on(fleet, on, report.engine))
        else:
            server = await common.chosen_server(fleet, node, port, None)
            source = require_shell(fleet.node(server.node))
            imported = importing.from_record(server.record, source.name, source.hello["env"])
            await mark_imported(source, server, name)
        write_profile(path, imported.profile)
        notes = imported.notes
    for note in notes:
        say(f"note: {note}")
    emit(
        as_json,
        {**read_profile(path).profile.document(), "path": str(path), "notes": list(notes)},
        lambda width: [line(f"Wrote {path}")],
    )
