"""`profile list`, `show`, `edit` and `import`."""

import asyncio
import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import click

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations import importing, install, local_tools
from servedeck.backends.operations.choosing import Selection, one_node, selected_server
from servedeck.backends.operations.command_line import command_line
from servedeck.backends.operations.import_files import from_file
from servedeck.backends.operations.lost_commands import require_importable
from servedeck.backends.operations.orders import require_shell
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.operations.server_specs import server_specs
from servedeck.backends.operations.setups import as_on_live_server
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.runs import MarkImported
from servedeck.backends.runs.diff_sides import side_of_log
from servedeck.backends.runs.lookup import interpreters, mark_imported, open_run
from servedeck.profiles.edits import changes
from servedeck.profiles.errors import InputError, ServedeckError
from servedeck.profiles.files import create_text
from servedeck.profiles.model import Profile
from servedeck.profiles.store import ProfileStore, examples, profile_text, read_profile, write_profile
from servedeck.profiles.text import visible
from servedeck.tui.cli.fit import new_profile
from servedeck.tui.cli.printing import emit, emit_json, say
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import json_option, port_option, profile_argument
from servedeck.tui.render.text import Cell, Line, dim, line, table


@click.group(short_help="Make, list, show, edit and import profiles.")
def profile() -> None:
    """Launch profiles are TOML files in ~/.config/servedeck/profiles.

    \b
      servedeck profile import big --from box1
      servedeck profile show big --command
    """


profile.add_command(new_profile)


@dataclass(frozen=True)
class _Entry:
    """One row of `profile list`."""

    name: str
    engine: str | None
    description: str | None
    error: str | None = None

    def cells(self) -> list[Cell]:
        last: Cell = (self.error, "bad") if self.error else self.description or ""
        return [self.name, dim(self.engine or ""), last]


def _read_entry(store: ProfileStore, name: str) -> _Entry:
    try:
        saved = read_profile(store.folder / f"{name}.toml").profile
    except InputError as error:
        return _Entry(name, None, None, error.problem)
    return _Entry(name, saved.engine, saved.description)


@profile.command("list")
@json_option
def list_profiles(as_json: bool) -> None:
    """List the saved profiles and the examples."""
    store = Fleet().profiles
    saved = [_read_entry(store, name) for name in store.names()]
    shipped = [_Entry(example.name, example.profile.engine, example.profile.description) for example in examples()]

    def draw(width: int) -> list[Line]:
        return [
            *(table([entry.cells() for entry in saved], "<<<", width) or [[dim(f" None in {store.folder}")]]),
            [],
            [dim("Examples, for `servedeck profile import NAME --example EXAMPLE`:")],
            *table([entry.cells() for entry in shipped], "<<<", width),
        ]

    emit(as_json, {"profiles": encode(saved), "examples": encode(shipped, compact=True)}, draw)


@profile.command("show")
@profile_argument("name")
@click.option("--command", "as_command", is_flag=True, help="Print a command line that a shell can run.")
@json_option
def show_profile(name: str, as_command: bool, as_json: bool) -> None:
    """Show a profile with what it extends filled in. Secrets are left out."""
    written = Fleet().profiles.load(name).profile
    found = without_secrets(written)
    if in_clear := [edit.key for edit, _ in changes(written, found)]:
        say(f"note: The file holds these in clear, so do not share it as it is: {', '.join(in_clear)}.")
    if not as_command:
        emit(as_json, found.document(), lambda width: [line(row) for row in profile_text(found).splitlines()])
        return
    specs = server_specs(found, None, found.addresses, Path(name).stem)
    commands = [(spec, command_line(found.cwd, spec.variables(), spec.argv(), spec.launcher)) for spec in specs]
    if as_json:
        emit_json({"commands": [{"node": spec.node, "command": command} for spec, command in commands]})
        return
    for spec, command in commands:
        if len(commands) > 1:
            click.echo("# " + visible(spec.label).replace("\n", " "))
        click.echo(command)


@profile.command("edit")
@profile_argument("name")
def edit_profile(name: str) -> None:
    """Open a profile in $EDITOR, and check it afterwards."""
    path = Fleet().profiles.locate(name)
    asyncio.run(local_tools.edit_file(path))
    read_profile(path)


async def _catalog_on(fleet: Fleet, node: str | None, engine: str) -> Catalog | None:
    """The installed engine's defaults tell which of a log's hundreds of values were given."""
    with contextlib.suppress(ServedeckError):
        source = await one_node(fleet, node)
        pythons = await interpreters(source, ENGINES[engine])
        blank = Profile.model_validate({"engine": engine, "python": pythons[0] if pythons else ""})
        return (await install.inspect(source, server_specs(blank, source.name, {})[0], blank)).catalog
    return None


async def _from_run(fleet: Fleet, text: str, here: str, name: str) -> importing.Imported:
    node_name, _, number = text.rpartition("/")
    if not (number.isascii() and number.isdigit()):
        raise InputError(f"--run {text}: not a run.", "Write its number, as in 41 or box1/41.")
    node = require_shell(await one_node(fleet, node_name or here))
    run = await open_run(node, int(number))
    require_importable(run.record)
    await node.ask(MarkImported(run.number, name))
    return importing.from_record(as_on_live_server(run.record), node.name, node.hello.env, exact=True)


@profile.command("import")
@click.argument("name")
@click.option(
    "--file",
    "file",
    type=click.Path(path_type=Path),
    help="A script, a Compose file, a unit, a manifest, a recipe or an engine's YAML; - is stdin.",
)
@click.option("--pick", metavar="NAME", help="The server to import, from a file that has several.")
@click.option("--log", type=click.Path(path_type=Path), help="A log with the engine's argument dump.")
@click.option("--from", "node", metavar="NODE", help="The server that runs on a node.")
@click.option("--run", metavar="RUN", help="A past run: 41 on this machine, or box1/41.")
@click.option("--example", metavar="EXAMPLE", help="One of the examples in `profile list`.")
@port_option
@click.option(
    "--on", metavar="NODE", help="With --log, the node whose engine gives the defaults; with --run, its node."
)
@click.option("--engine", type=click.Choice(list(ENGINES)), help="The engine, if the file does not show which it is.")
@json_option
@with_fleet
async def import_profile(
    fleet: Fleet,
    name: str,
    file: Path | None,
    pick: str | None,
    log: Path | None,
    node: str | None,
    run: str | None,
    example: str | None,
    port: int | None,
    on: str | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """Make the profile NAME from what you already have. Nothing is executed, and no profile is overwritten."""
    if sum(source is not None for source in (file, log, node, run, example)) != 1:
        raise click.UsageError("Give exactly one of --file, --log, --from, --run and --example.")
    if pick is not None and file is None:
        raise click.UsageError("--pick goes with --file.")
    path = fleet.profiles.path_of(name)
    if os.path.lexists(path):
        raise InputError(f"{path} exists already.", "Choose another name.")
    notes: tuple[str, ...] = ()
    if example:
        texts = {shipped.name: shipped.text for shipped in examples()}
        if example not in texts:
            raise InputError(f"There is no example {example}.", f"Choose from {', '.join(texts)}.")
        create_text(path, texts[example])
        written = read_profile(path).profile
    else:
        if file:
            imported = from_file(Path("/dev/stdin") if str(file) == "-" else file, engine, pick)
        elif log:
            report = side_of_log(log).report
            imported = importing.from_log(report, await _catalog_on(fleet, on, report.engine))
        elif run:
            imported = await _from_run(fleet, run, on or "local", name)
        else:
            server = await selected_server(fleet, Selection(node, port))
            source = require_shell(fleet.node(server.node))
            require_importable(server.record)
            imported = importing.from_record(server.record, source.name, source.hello.env)
            await mark_imported(source, server, name)
        write_profile(path, imported.profile)
        written = imported.profile
        notes = imported.notes
    for note in notes:
        say(f"note: {note}")
    emit(
        as_json,
        {**written.document(), "path": str(path), "notes": list(notes)},
        lambda width: [line(f"Wrote {path}")],
    )
