"""The Bench pane: the table of experiments with its queue, and the last benchmark or comparison."""

from collections.abc import Awaitable

from textual.app import ComposeResult
from textual.widget import Widget

from servedeck.backends.measure import row_actions
from servedeck.backends.measure.table import Row, Table, edit_label
from servedeck.backends.measure.table_export import markdown
from servedeck.backends.operations.draft import Draft
from servedeck.backends.protocol.results import AbResult, BenchResult
from servedeck.profiles.errors import ServedeckError
from servedeck.tui import keymap
from servedeck.tui.actions import benchmarks, changes, experiment_rows, trials, tuning, workloads
from servedeck.tui.actions.copying import save_and_copy_markdown
from servedeck.tui.archive import Archive
from servedeck.tui.panes.bench_result import LastResult
from servedeck.tui.panes.bench_tables import TableReader
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane
from servedeck.tui.render.bench_lines import history_table
from servedeck.tui.render.experiments import QueuedTrial, row_lines, table_caption, table_lines
from servedeck.tui.render.text import Line, dim, joined, spaced
from servedeck.tui.session import Session
from servedeck.tui.widgets.row_list import RowList
from servedeck.tui.widgets.text_view import TextView

TABLE_ACTIONS = (
    "stage_row",
    "keep_row",
    "diff_row",
    "copy_row",
    "show_answers",
    "hide_row",
    "show_hidden",
    "next_workload",
    "zoom_result",
    "back_to_profile",
)
"""They need a table on screen."""
STARTING_ACTIONS = (
    "benchmark",
    "quick_comparison",
    "full_comparison",
    "back_to_profile",
    "check_answers",
    "choose_preset",
    "choose_concurrency",
    "choose_rates",
    "find_capacity",
    "tune",
)
"""They start a job, and so must wait for the one that is running."""


def _trial_label(trial: Draft) -> str:
    return ", ".join(edit_label(edit) for edit, _ in trial.staged) or "(measuring the profile)"


class BenchPane(Pane):
    """Shows what was measured on the server in view, and starts new measurements."""

    BINDINGS = keymap.bindings(keymap.OF_PANE["Bench"])

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._table_view = RowList("Experiments", id="experiments")
        self._details = TextView("Set-up", id="experiment-details")
        self._result_view = TextView("Benchmark", id="bench-result", focusable=True)
        self._earlier_view = TextView("Earlier benchmarks", id="bench-earlier")
        self._reader = TableReader(session)
        self._result = LastResult(session)
        self._drawn: tuple[Table, tuple[Row, ...]] | None = None
        """The table and its rows as they are on screen, which a frozen or slow console may not have renewed."""
        self._shows_hidden = False
        self._is_zoomed = False
        self._was_measuring = False

    def compose(self) -> ComposeResult:
        yield self._table_view
        yield self._details
        yield self._result_view
        yield self._earlier_view

    @property
    def keyboard_target(self) -> Widget:
        return self._table_view if self._drawn and not self._is_zoomed else self._result_view

    @property
    def _archive(self) -> Archive:
        return self.session.lead_archive

    def load(self) -> None:
        archive = self._archive
        if archive.claim_reading():
            self.app.start(self.session.read_archive(archive, self.session.lead_server))
        self._result.load(self.app)
        self._reader.load(self.app)

    # Drawing

    def _queued(self) -> tuple[QueuedTrial, ...]:
        bench = self.session.bench
        runner = bench.runner
        if runner is None:
            return tuple(QueuedTrial(_trial_label(trial)) for trial in bench.waiting)
        waiting = runner.result.remaining if runner.is_trying else ()
        sides = runner.experiment.sides
        return tuple(
            QueuedTrial(_trial_label(sides[side]), f"running: {runner.step}" if side == runner.side_in_progress else "")
            for side in waiting
        )

    def _redraw_table(self, table: Table) -> None:
        rows = table.all_rows if self._shows_hidden else table.rows
        queued = self._queued()
        self._drawn = (table, rows)
        view = self._table_view
        view.set_row_keys([*(row.label for row in rows), *(("queued", trial.label) for trial in queued)])
        if wanted := next((row for row in rows if self._reader.run_to_highlight in row.runs), None):
            view.highlight(rows.index(wanted))
        self._reader.run_to_highlight = None
        hidden = len(table.all_rows) - len(rows)
        caption = joined(table_caption(table), f"{hidden} hidden (v)" if hidden else "")
        view.set_titles(f"Experiments: {self.session.title}", [dim(caption)])
        view.show(table_lines, table, rows, queued)
        self._details.display = self.app.main.is_tall and not self._is_zoomed and view.cursor < len(rows)
        if view.cursor < len(rows):
            self._details.show(row_lines, rows[view.cursor])

    def _redraw_result(self) -> None:
        bench = self.session.bench
        # A result appears together with its row, so that the keys which it suggests act on that row.
        is_measuring = any(one is not None for one in (bench.runner, bench.levels_so_far, bench.run_to_highlight))
        if is_measuring and not self._was_measuring:
            self._result_view.scroll_to(y=0, animate=False)
        self._was_measuring = is_measuring
        title = "Under way" if is_measuring else "Last result"
        self._result_view.set_titles(title if self._table_view.display else f"Bench: {self.session.title}")
        if is_measuring:
            self._result_view.show(lambda width: spaced(self._result.progress_lines(self.app.jobs.current, width)))
        else:
            self._result_view.show(lambda width: spaced(self._result.lines(width)))

    def redraw(self) -> None:
        archive = self._archive
        table = self._reader.table
        if table and (table.load or len(table.all_rows) > 1 or self.session.bench.queue):
            self._redraw_table(table)
        else:
            self._drawn = None
            self._reader.run_to_highlight = None
            self._details.display = False
        self._table_view.display = self._drawn is not None and not self._is_zoomed
        if self.screen.focused in (self._table_view, self._result_view, None) and not self.keyboard_target.has_focus:
            self.screen.set_focus(self.keyboard_target, scroll_visible=False)
        self._redraw_result()
        earlier = archive.run_list.benchmarks if archive.of and not self._drawn else ()
        self._earlier_view.display = len(earlier) > 1
        self._earlier_view.show(history_table, earlier, archive.node.hello.utc_offset)

    def report(self) -> tuple[list[Line], BenchResult | AbResult | None]:
        return self._result.result_lines(REPORT_WIDTH), self._result.current()

    def can_act(self) -> dict[str, bool]:
        if self._drawn is None:
            return dict.fromkeys(TABLE_ACTIONS, False)
        table, rows = self._drawn
        row = rows[self._table_view.cursor] if self._table_view.cursor < len(rows) else None
        is_trial = row is not None and not row.is_profile
        can_act = {
            "stage_row": is_trial,
            "keep_row": is_trial and row is not None and bool(row.values),
            "diff_row": is_trial,
            "copy_row": row is not None,
            "show_answers": row is not None and row.answers is not None,
            "hide_row": is_trial or row is None,
            "show_hidden": len(table.rows) < len(table.all_rows),
            "next_workload": len(table.loads) > 1,
            "back_to_profile": self.session.is_running and not table.profile_row.is_running,
        }
        if self.app.jobs.current:
            can_act |= dict.fromkeys(STARTING_ACTIONS, False)
        return can_act

    # Benchmarks

    def action_choose_preset(self) -> None:
        self.app.start(benchmarks.choose_preset(self.app))

    def action_choose_concurrency(self) -> None:
        self.app.start(benchmarks.choose_concurrency(self.app))

    def action_choose_rates(self) -> None:
        self.app.start(benchmarks.choose_rates(self.app))

    def action_choose_workload(self) -> None:
        self.app.start(workloads.choose_workload(self.app))

    def action_set_limits(self) -> None:
        self.app.start(workloads.set_limits(self.app))

    def action_find_capacity(self) -> None:
        self.app.start(benchmarks.run(self.app, finds_capacity=True))

    def action_tune(self) -> None:
        self.app.start(tuning.tune(self.app))

    # The table

    def _highlighted(self) -> tuple[Table, Row]:
        if self._drawn is None:
            raise ServedeckError("Nothing has been measured here yet. Press b, or stage an edit and press B.")
        if self.session.bench.run_to_highlight or self._reader.run_to_highlight:
            raise ServedeckError("The table is still loading. Try again in a moment.")
        table, rows = self._drawn
        if self._table_view.cursor >= len(rows):
            raise ServedeckError("That trial has not run yet. Press B to run the queue, or x to remove it.")
        return table, rows[self._table_view.cursor]

    async def _then_read_again(self, work: Awaitable[None]) -> None:
        archive = self._archive
        await work
        archive.mark_outdated()

    def action_stage_row(self) -> None:
        experiment_rows.stage(self.app, *self._highlighted())

    def action_keep_row(self) -> None:
        self.app.start(experiment_rows.keep(self.app, *self._highlighted()))

    def action_full_comparison(self) -> None:
        if self._drawn is None or self._highlighted()[1].is_profile or self._has_unmeasured_edits():
            self.app.start(trials.confirm_trial(self.app, None, allows_changed_answers=False))
        else:
            self.app.start(experiment_rows.confirm(self.app, *self._highlighted()))

    def _has_unmeasured_edits(self) -> bool:
        return self.session.staged_count > 0 and not self.session.require_draft().is_whole_setup

    def action_diff_row(self) -> None:
        self.app.start_dialog(experiment_rows.diff(self.app, self._archive.node, *self._highlighted()))

    def action_copy_row(self) -> None:
        if self._drawn is None or self._is_zoomed:
            self.app.main.action_save_report()
        else:
            self.app.start(experiment_rows.copy(self.app, self._highlighted()[1]))

    def action_show_answers(self) -> None:
        archive = self._archive
        showing = experiment_rows.show_answers(self.app, archive.node, self._highlighted()[1], archive.comparison)
        self.app.start(self._then_read_again(showing))

    def action_hide_row(self) -> None:
        bench = self.session.bench
        place_in_queue = self._table_view.cursor - len(self._drawn[1]) if self._drawn else -1
        if place_in_queue < 0:
            row = self._highlighted()[1]
            self.app.start(self._then_read_again(row_actions.set_hidden(self._archive.node, row, not row.is_hidden)))
        elif bench.runner:
            raise ServedeckError("The queue is running. Press esc to cancel it first.")
        elif place_in_queue < len(bench.waiting):
            trial = bench.queue.pop(bench.trials_done + place_in_queue)
            self.app.say(f"Took {_trial_label(trial)} off the queue.")

    def action_show_hidden(self) -> None:
        self._shows_hidden = not self._shows_hidden

    def action_next_workload(self) -> None:
        table = self._drawn[0] if self._drawn else None
        if table is None or table.load is None or len(table.loads) < 2:
            raise ServedeckError("No other workload has been measured here. Press enter or e to choose one.")
        self.session.bench.has_new_workload = False
        self.session.bench.shown_load = table.loads[(table.loads.index(table.load) + 1) % len(table.loads)]

    def action_export_table(self) -> None:
        if self._drawn is None:
            self.app.main.action_save_report()
        else:
            self.app.start(save_and_copy_markdown(self.app, markdown(self._drawn[0]), self._result.current()))

    def action_zoom_result(self) -> None:
        self._is_zoomed = not self._is_zoomed

    def action_back_to_profile(self) -> None:
        draft = trials.editable_draft(self.session)
        table = self._drawn[0] if self._drawn else None
        if table and table.is_for(draft.saved) and table.profile_row.is_running:
            raise ServedeckError("It is running as its profile is saved. Press R to restart it.")
        self.app.start(changes.launch(self.app, draft.copy(draft.saved)))
