"""`experiments` and `answers`."""

from pathlib import Path

import click

from servedeck.backends.measure import row_actions
from servedeck.backends.measure.answers import check_answers
from servedeck.backends.measure.bench import own_limits
from servedeck.backends.measure.export import FORMATS
from servedeck.backends.measure.storing import last_comparison
from servedeck.backends.measure.table import Row, Table
from servedeck.backends.measure.table_export import export_table
from servedeck.backends.measure.table_reading import read_table
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.choosing import Selection, selected_server, server_once_known
from servedeck.backends.operations.deployments import deployment_of
from servedeck.backends.operations.draft import draft_for
from servedeck.backends.operations.exports import write_text_export
from servedeck.backends.operations.orders import require_shell
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.results import Metric
from servedeck.backends.runs.lookup import server_of
from servedeck.backends.runs.speeds import LoadChoice
from servedeck.profiles.errors import InputError
from servedeck.tui.cli.comparing import metric_option
from servedeck.tui.cli.export_option import export_option_for
from servedeck.tui.cli.measuring import answer_prompts_from, answer_prompts_option, narrator
from servedeck.tui.cli.printing import emit, say
from servedeck.tui.cli.running import with_fleet
from servedeck.tui.cli.shared_options import json_option, node_argument, port_option, profile_option
from servedeck.tui.cli.workload_options import chosen_limits, slo_option
from servedeck.tui.render.answers import answers_check_lines
from servedeck.tui.render.experiments import experiments_lines


def _row_of(table: Table, run: int) -> Row:
    row = next((row for row in table.all_rows if run in row.runs), None)
    if row is None:
        raise InputError(f"Run {run} is in no row of this table.", "--json lists each row's runs.")
    return row


@click.command(short_help="List the set-ups that were tried on a server.")
@node_argument
@port_option
@profile_option
@click.option(
    "--concurrency", type=click.IntRange(1), help="Show the workload with this many streams, in place of the newest."
)
@click.option("--prompts", metavar="SET|FILE", help="Show the workload with these prompts.")
@click.option("--max-tokens", type=click.IntRange(1), help="Show the workload with this answer length.")
@slo_option("Shows the throughput at capacity within them.")
@metric_option
@click.option("--accept", type=click.IntRange(1), metavar="RUN", help="Accept the changed answers of that run's row.")
@click.option("--keep", type=click.IntRange(1), metavar="RUN", help="Write that run's row to the profile.")
@click.option("--hide", type=click.IntRange(1), metavar="RUN", help="Hide that run's row, or show it again.")
@export_option_for(FORMATS)
@json_option
@with_fleet
async def experiments(
    fleet: Fleet,
    node: str | None,
    port: int | None,
    profile: str | None,
    concurrency: int | None,
    prompts: str | None,
    max_tokens: int | None,
    slo: str | None,
    metric: Metric | None,
    accept: int | None,
    keep: int | None,
    hide: int | None,
    export: Path | None,
    as_json: bool,
) -> None:
    """One row for each set-up that was tried on the server on NODE, against its saved profile.

    \b
      servedeck experiments box1 --profile big --export flags.md
    """
    chosen = await selected_server(fleet, Selection(node, port, profile))
    server = Outcome(await deployment_of(fleet, [chosen])).lead
    source = require_shell(fleet.node(server.node))
    draft = draft_for(fleet, server)
    limits = chosen_limits(slo, None, own_limits(fleet, server)) if slo else None
    wanted = LoadChoice(concurrency, Path(prompts).name if prompts else None, max_tokens, metric=metric, slo=limits)

    async def read() -> Table:
        return await read_table(source, server_of(server), draft.saved, wanted)

    if accept:
        row = _row_of(await read(), accept)
        await row_actions.accept_answers(source, row, await last_comparison(source, server_of(server)))
    if hide:
        row = _row_of(await read(), hide)
        await row_actions.set_hidden(source, row, not row.is_hidden)
    if keep:
        row = _row_of(await read(), keep)
        row_actions.require_keepable(row, draft)
        if draft.file is None or (profile is None and draft.belongs_elsewhere(fleet.profiles)):
            raise InputError(
                "This server has no profile of yours.", f"Use `servedeck profile import NAME --run {keep}`."
            )
        say(f"Wrote {row.label} to {row_actions.keep_row(fleet.profiles, draft, row).path}")
        if not row.is_running:
            say(f"To launch it: servedeck up {draft.name}")
    table = await read()
    emit(as_json, table.document(), lambda width: experiments_lines(table, width))
    if export:
        write_text_export(export, export_table(table, export.suffix))


@click.command(short_help="Compare a running server's answers with the baseline run's.")
@node_argument
@port_option
@profile_option
@click.option("--against", type=click.IntRange(1), metavar="RUN", help="A run, in place of the baseline.")
@answer_prompts_option
@json_option
@with_fleet
async def answers(
    fleet: Fleet,
    node: str | None,
    port: int | None,
    profile: str | None,
    against: int | None,
    answer_prompts: Path | None,
    as_json: bool,
) -> int:
    """Record the answers of the server on NODE, and compare them with the baseline run's, or else with its last
    recorded ones. Nothing is restarted. Exits 1 if they changed.

    \b
      servedeck answers box1    # before an upgrade, and again after it
    """
    prompts = answer_prompts_from(answer_prompts)
    server = await server_once_known(fleet, Selection(node, port, profile))
    check = await check_answers(fleet, server, prompts, narrator(), against)
    document = {**encode(check.comparison), "run": check.run, "against": check.against, "note": check.note or None}
    emit(as_json, document, lambda width: answers_check_lines(check, width))
    return 1 if check.comparison.verdict == "changed" else 0
