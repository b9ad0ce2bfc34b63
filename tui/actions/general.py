"""The methods behind the keys that work on every pane. The modules that do the work are imported when they are used."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from textual.screen import Screen

from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.values import counted
from servedeck.tui.actions.leaving import cancel_job, leave
from servedeck.tui.session import Session
from servedeck.tui.widgets.text_view import TextView

if TYPE_CHECKING:
    from servedeck.tui.app import Console
    from servedeck.tui.panes.probe import ProbePane


class GeneralActions(Screen[None]):
    app: "Console"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def can_act(self) -> dict[str, bool]:
        """By action, whether it could act now. The footer leaves out those that could not."""
        session = self.session
        server = session.server
        is_ready = server is not None and server.state == "ready"
        is_staged = session.staged_count > 0
        return {
            "stop": server is not None and (server.present or server.awaits_dismissal),
            "go_back": any(one.state == "failed" for one in session.deployment_servers),
            "hold": session.is_running,
            "connect": is_ready,
            "benchmark": is_ready,
            "quick_comparison": is_staged or bool(session.bench.queue),
            "queue_trial": is_staged,
            "check_answers": is_ready,
            "undo": is_staged or session.unsaved_count > 0,
            "stage_last_good": session.archive.last_good is not None,
            "diff_last_good": session.archive.last_good is not None,
            "next_node": len(session.nodes) > 1,
            "next_server": len(session.node.servers) > (1 if server else 0),
            "reconnect": session.node.error is not None,
        }

    # Servers

    def action_restart(self) -> None:
        from servedeck.tui.actions import changes

        self.app.start(changes.restart(self.app))

    def action_stop(self) -> None:
        from servedeck.tui.actions import changes

        drawn = self.app.main.drawn_server
        self.app.start(changes.stop(self.app, was_shown_running=drawn is not None and drawn.alive))

    def action_go_back(self) -> None:
        from servedeck.tui.actions import changes

        self.app.start(changes.go_back(self.app))

    def action_hold(self) -> None:
        from servedeck.tui.actions import holds

        self.app.start(holds.hold_or_release(self.app))

    def action_connect(self) -> None:
        from servedeck.tui.actions import connecting

        self.app.start_dialog(connecting.connect(self.app))

    # Profiles and runs

    async def action_edit_profile(self) -> None:
        await self.app.main.show_pane("Profile")

    def action_save_profile(self) -> None:
        from servedeck.tui.actions import profiles

        self.app.start(profiles.save(self.app))

    def action_save_profile_as(self) -> None:
        from servedeck.tui.actions import profiles

        self.app.start(profiles.save_as(self.app))

    def action_undo(self) -> None:
        draft = self.session.require_draft()
        running_edits = 0 if self.session.staged_count else len(draft.staged)
        if not draft.undo():
            raise ServedeckError("There is nothing to undo.")
        if running_edits and not draft.staged:
            edits = counted(running_edits, "edit")
            self.app.say(f"Staged the profile as it is saved, without the {edits} that it runs with.")
        else:
            self.app.say("Undid the last edit.")

    def action_open_profile(self) -> None:
        from servedeck.tui.actions import profiles

        self.app.start(profiles.choose(self.app))

    def action_open_editor(self) -> None:
        from servedeck.tui.actions import profiles

        self.app.start(profiles.open_editor(self.app))

    def action_stage_last_good(self) -> None:
        from servedeck.tui.actions import runs

        self.app.start(runs.stage_last_good(self.app))

    def action_diff_last_good(self) -> None:
        from servedeck.tui.actions import runs

        self.app.start_dialog(runs.diff_last_good(self.app))

    def action_diff_other(self) -> None:
        from servedeck.tui.actions import runs

        self.app.start(runs.diff_other(self.app))

    # Measuring

    async def action_benchmark(self) -> None:
        from servedeck.tui.actions import benchmarks

        self.session.require_server()
        await self.app.main.show_pane("Bench")
        self.app.start(benchmarks.run(self.app))

    def action_quick_comparison(self) -> None:
        from servedeck.tui.actions import trials

        self.app.start(trials.run_queue(self.app))

    def action_queue_trial(self) -> None:
        from servedeck.tui.actions import trials

        trials.queue_staged(self.app)

    def action_check_answers(self) -> None:
        from servedeck.tui.actions import answers

        self.app.start(answers.check_running_answers(self.app))

    async def action_probe(self) -> None:
        pane = cast("ProbePane", await self.app.main.show_pane("Probe"))
        self.app.start(pane.run_probe())

    def action_cancel_job(self) -> None:
        if job := self.app.jobs.current:
            cancel_job(self.app, job)

    # The view

    def action_next_node(self) -> None:
        self.session.step_through_nodes(1)
        self.app.jobs.clear_message()

    def action_previous_node(self) -> None:
        self.session.step_through_nodes(-1)
        self.app.jobs.clear_message()

    def action_next_server(self) -> None:
        self.session.next_server()
        self.app.jobs.clear_message()

    def action_reconnect(self) -> None:
        node = self.session.node
        self.session.connect_node_in_view()
        node.reconnect()
        is_connected = node.state.age_s is not None and not node.error
        self.app.say(f"{node.name} is connected." if is_connected else f"Connecting to {node.name}.")

    def action_save_report(self) -> None:
        from servedeck.tui.actions import copying

        main = self.app.main
        server = self.session.server
        title = f"{main.pane_name}: {server.label if server else self.session.title}"
        self.app.start(copying.save_and_copy(self.app, title, *main.pane.report()))

    def action_show_alerts(self) -> None:
        self.app.start(self.app.alerts.show_all())

    def action_freeze(self) -> None:
        self.app.is_frozen = not self.app.is_frozen

    def action_switch_theme(self) -> None:
        if not self.app.look.colour:
            raise ServedeckError("There are no themes without colour.")
        self.app.apply_theme(replace(self.app.look, light=not self.app.look.light))
        for view in self.query(TextView):
            view.refresh()

    def action_show_palette(self) -> None:
        from servedeck.tui.dialogs.palette import Palette

        self.app.push_screen(Palette())

    def action_show_help(self) -> None:
        self.app.start(self._show_help())

    async def _show_help(self) -> None:
        from servedeck.tui.render.help import help_lines

        pane = self.app.main.pane_name
        await self.app.show("Keys", lambda width: help_lines(pane, self.session.fleet.readonly, width))

    def action_leave(self) -> None:
        leave(self.app)

    def action_refuse_to_suspend(self) -> None:
        self.app.say("The console cannot be suspended: a rollback may need it. Press q to quit.")

    async def action_copy_or_leave(self) -> None:
        if self.get_selected_text():
            await self.app.on_text_selected()
            self.clear_selection()
        else:
            leave(self.app)
