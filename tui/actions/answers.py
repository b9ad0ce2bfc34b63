"""Comparing the answers of the server in view with an earlier run's."""

from typing import TYPE_CHECKING

from servedeck.backends.measure.answer_prompts import built_in_prompts
from servedeck.backends.measure.answers import check_answers
from servedeck.tui.render.answers import answers_check_lines

if TYPE_CHECKING:
    from servedeck.tui.app import Console


async def check_running_answers(app: "Console") -> None:
    session = app.session
    server = session.require_server()
    with app.working("checking the answers of", cancellable=True):
        check = await check_answers(session.fleet, server, built_in_prompts(), app.jobs.show_progress)
    session.archive.mark_outdated()
    await app.show(f"Answers of {server.label}", lambda width: answers_check_lines(check, width))
