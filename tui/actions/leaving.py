"""Quitting, which asks first where something would be lost."""

from typing import TYPE_CHECKING

from servedeck.tui.dialogs.text import QuitDialog
from servedeck.tui.render.text import wrapped

if TYPE_CHECKING:
    from servedeck.tui.app import Console


def _losses(app: "Console") -> list[str]:
    losses = []
    job = app.jobs.current
    if job and job.cancel:
        losses.append(f"Still {job.title} {job.subject}. Quitting ends that.")
    elif job and not job.outlives_console:
        losses.append(f"Still {job.title} {job.subject}. Quitting leaves that half done.")
    elif app.guarded_launches:
        losses.append("The launch goes on, but only this console can roll it back.")
    if names := app.session.drafts.unsaved():
        losses.append(f"Staged edits would be lost: those of {', '.join(names)}. Press esc, then w to save them.")
    return losses


def leave(app: "Console") -> None:
    losses = _losses(app)
    if not losses or isinstance(app.screen, QuitDialog):
        app.exit()
        return

    def on_answer(key: str | None) -> None:
        if key:
            app.exit()

    # It does not wait its turn, since ctrl+q works inside other dialogs too.
    app.push_screen(QuitDialog(lambda width: wrapped("\n".join(losses), width, "warn")), on_answer)
