"""Quitting and cancelling, which ask first where something would be lost."""

from typing import TYPE_CHECKING

from servedeck.profiles.values import counted
from servedeck.tui.dialogs.text import QuitDialog
from servedeck.tui.jobs import Job
from servedeck.tui.render.text import wrapped

if TYPE_CHECKING:
    from servedeck.tui.app import Console


def _is_running_trials(app: "Console") -> bool:
    return any(bench.runner for bench in app.session.benches.values())


def cancel_job(app: "Console", job: Job) -> None:
    """Escape also closes dialogs, so one press too many must not restart a server."""

    def cancel() -> None:
        if job.cancel and app.jobs.current is job:
            job.cancel()
            app.say(f"Cancelled {job.title} {job.subject}.", "warn")

    async def ask_first() -> None:
        text = "The trial under way is lost, and the server is restored as planned. The finished trials are kept."
        if await app.confirm(f"Cancel {job.title} {job.subject}?", text, {"y": "cancel it"}):
            cancel()

    if _is_running_trials(app):
        app.start(ask_first())
    else:
        cancel()


def _losses(app: "Console") -> list[str]:
    """A sentence for each thing that quitting now would lose."""
    losses = []
    job = app.jobs.current
    if job and _is_running_trials(app):
        losses.append(f"Still {job.title} {job.subject}. Quitting cancels that, and restores the server as planned.")
    elif job and job.cancel:
        losses.append(f"Still {job.title} {job.subject}. Quitting cancels that.")
    elif job and not job.outlives_console:
        losses.append(f"Still {job.title} {job.subject}. Quitting leaves that half done.")
    elif app.guarded_launches:
        losses.append("The launch continues if you quit, but nothing rolls it back if it fails.")
    if names := dict.fromkeys(draft.name or "an unnamed profile" for _, draft in app.session.drafts.unsaved()):
        losses.append(f"The staged edits of {', '.join(names)} would be lost.")
    if queued := sum(len(bench.waiting) for bench in app.session.benches.values() if not bench.runner):
        losses.append(f"The queue of {counted(queued, 'trial')} would be lost.")
    return losses


async def _show_edits(app: "Console") -> None:
    unsaved = app.session.drafts.unsaved()
    if not unsaved:
        return
    address, draft = unsaved[0]
    app.session.show_draft(address.node, draft)
    await app.main.show_pane("Profile")
    app.say("Press w to save these edits, or U to undo them.")


def leave(app: "Console") -> None:
    losses = _losses(app)
    if not losses or isinstance(app.screen, QuitDialog):
        app.exit()
        return

    def on_answer(key: str | None) -> None:
        if key == "q":
            app.exit()
        elif key:
            app.start(_show_edits(app))

    offers_edits = bool(app.session.drafts.unsaved()) and app.screen is app.main

    # It does not wait its turn, since ctrl+q works inside other dialogs too.
    app.push_screen(QuitDialog(lambda width: wrapped("\n".join(losses), width, "warn"), offers_edits), on_answer)
