"""The options and steps that `ab` and `tune` share."""

import asyncio
import contextlib
import signal

import click

from servedeck.backends.measure.bench import TakenOverError
from servedeck.backends.measure.schedule import Schedule
from servedeck.backends.measure.trial_runner import TrialRunner, require_no_errors
from servedeck.backends.measure.verdicts import HIGHER_IS_BETTER
from servedeck.backends.protocol.results import AbResult
from servedeck.profiles.errors import InterruptError, RefusedError, ServedeckError
from servedeck.tui.cli.measuring import answer_prompts_option
from servedeck.tui.cli.printing import say, show
from servedeck.tui.cli.prompts import confirm
from servedeck.tui.cli.running import cancel_on
from servedeck.tui.cli.shared_options import F, force_option, on_option, replace_option
from servedeck.tui.render.schedules import schedule_lines

metric_option = click.option(
    "--metric",
    type=click.Choice(list(HIGHER_IS_BETTER)),
    help="What to compare by.  [default: decode_tok_s for one stream, else total_tok_s]",
)


def trial_options(command: F) -> F:
    options = [
        click.option("--no-answers", is_flag=True, help="Do not compare the answers."),
        click.option("--allow-changed-answers", is_flag=True, help="Let a set-up win although its answers changed."),
        answer_prompts_option,
        click.option(
            "--beside", is_flag=True, help="Leave the live server alone, and launch on spare GPUs and another port."
        ),
        on_option,
        replace_option,
        force_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


async def confirm_schedule(planned: Schedule, question: str, yes: bool, may_replace: bool, force: bool) -> None:
    show(lambda width: schedule_lines(planned, width), err=True)
    names = {side.name for side in planned.experiment.sides}
    others = [server for plan in planned.plans for server in plan.other_servers if server.name not in names]
    if others and yes and not may_replace:
        raise RefusedError(
            f"{others[0].label} is on that port and belongs to neither side.", "Add --replace to stop it."
        )
    require_no_errors(planned, force)
    await confirm(question, yes)


async def run_to_the_end(runner: TrialRunner) -> AbResult:
    """Ctrl-C, TERM and a closed terminal all end it in order. A second Ctrl-C only stops the waiting."""
    cancel_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    try:
        return await runner.run()
    except TakenOverError:
        raise
    except (ServedeckError, asyncio.CancelledError) as error:
        with contextlib.suppress(ServedeckError, asyncio.CancelledError):
            await asyncio.create_task(runner.server.finish_going_back())
        say(runner.what_is_running)
        if isinstance(error, asyncio.CancelledError):
            raise InterruptError("Interrupted.", "Run the same command again to resume it.") from None
        raise
