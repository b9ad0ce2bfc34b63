"""The Runs pane: the launches of the server in view, or of its whole node."""

from textual.app import ComposeResult
from textual.widget import Widget

from servedeck.backends.operations.command_line import command_of_run
from servedeck.backends.protocol.operations.runs import CapLog, DiskUse, Prune, SetNote
from servedeck.backends.runs import lookup
from servedeck.backends.runs.lookup import PAGE, RunList, open_run
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.values import counted
from servedeck.tui import keymap
from servedeck.tui.actions import runs as run_actions
from servedeck.tui.actions.copying import copy_command, save_and_copy
from servedeck.tui.archive import Archive
from servedeck.tui.panes.log import show_log_pane
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane, empty_lines
from servedeck.tui.render.runs import run_brief_lines, run_lines, runs_table, speed_caption
from servedeck.tui.render.text import Line, dim, joined, size_text, wrapped
from servedeck.tui.session import Session
from servedeck.tui.widgets.row_list import RowList
from servedeck.tui.widgets.text_view import TextView

LARGE_LOG_BYTES = 1 << 30
CAP_BYTES = 256 << 20
KEPT_RUNS = 20
ROWS_AHEAD = 3
"""More runs are read once the highlight is this near the end of the list."""


def _table_lines(run_list: RunList, utc_offset: int, is_whole_node: bool, width: int) -> list[Line]:
    return runs_table(run_list, width, utc_offset, names_servers=is_whole_node)


def _detail_lines(run_list: RunList, run: Run, utc_offset: int, width: int) -> list[Line]:
    rows = run_brief_lines(run, run_list.before(run), utc_offset, width)
    large = next((one for one in run_list.runs if one.stored.log_bytes > LARGE_LOG_BYTES), None)
    if large is None:
        return rows
    warning = f"Run {large.number}'s log has {size_text(large.stored.log_bytes)}. Press L on it to cap it."
    return wrapped(warning, width, "warn") + rows


def _why_no_runs(archive: Archive) -> str:
    if archive.node.spec.url:
        return "A URL has no runs."
    return "No runs yet. Press R to start one." if archive.is_loaded else "No runs have been read from this node."


class RunsPane(Pane):
    BINDINGS = keymap.bindings(keymap.OF_PANE["Runs"])

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._table = RowList("Runs", id="runs")
        self._details = TextView("Run", id="run-details")
        self._shows_whole_node = False
        self._disk_bytes: dict[str, int] = {}
        self._measured_for: object = None

    def compose(self) -> ComposeResult:
        yield self._table
        yield self._details

    @property
    def keyboard_target(self) -> Widget:
        return self._table

    @property
    def _archive(self) -> Archive:
        return self.session.archive_of(None) if self._shows_whole_node else self.session.archive

    def load(self) -> None:
        archive = self._archive
        runs = archive.run_list.runs
        if self._table.cursor >= len(runs) - ROWS_AHEAD and len(runs) == archive.limit < archive.run_list.total:
            archive.limit += PAGE
        if archive.claim_reading():
            self.app.start(self.session.read_archive(archive, None if self._shows_whole_node else self.session.server))
        measured_for = (archive.node, archive.run_list.total)
        if runs and archive.of is None and measured_for != self._measured_for:
            self._measured_for = measured_for
            self.app.start(self._measure_disk(archive))

    async def _measure_disk(self, archive: Archive) -> None:
        self._disk_bytes[archive.node.name] = await archive.node.ask(DiskUse())

    def redraw(self) -> None:
        archive = self._archive
        run_list = archive.run_list
        node = archive.node
        used = self._disk_bytes.get(node.name) if archive.of is None else None
        about = joined(
            speed_caption(run_list), counted(run_list.total, "run"), f"{size_text(used)} on disk" if used else ""
        )
        title = f"Runs on {node.name}" if archive.of is None else f"Runs of {self.session.title}"
        self._table.set_titles(title, [dim(about)] if run_list.runs else None)
        keys = [(archive.node.name, archive.of, run.number) for run in run_list.runs]
        if not set(keys) & set(self._table.row_keys):
            self._table.set_row_keys([])  # another list, whose highlight starts at the top
        self._table.set_row_keys(keys)
        self._details.display = bool(run_list.runs) and not self.app.main.is_cramped
        if not run_list.runs:
            self._table.show(empty_lines, _why_no_runs(archive))
            return
        run = run_list.runs[self._table.cursor]
        self._table.show(_table_lines, run_list, node.hello.utc_offset, archive.of is None)
        self._details.set_titles(f"Run {run.number}")
        self._details.show(_detail_lines, run_list, run, node.hello.utc_offset)

    def report(self) -> tuple[list[Line], None]:
        return _table_lines(self._archive.run_list, self.session.node.hello.utc_offset, True, REPORT_WIDTH), None

    def _highlighted(self) -> Run:
        """As it is on screen, which a frozen or slow console may not have renewed."""
        keys = self._table.row_keys
        number = keys[self._table.cursor][-1] if keys else None
        run = self._archive.run_list.get(number)
        if run is None:
            raise ServedeckError("There is no run here yet.")
        return run

    def require_server_in_view(self) -> None:
        own = self.session.archive.of
        if own and self._shows_whole_node and self._table.row_keys:
            run = self._highlighted()
            if not own.is_same_server(lookup.server_of(run)):
                raise ServedeckError(
                    f"Run {run.number} is not a run of {self.session.title}. Press u to stage it, or a to go back."
                )

    def _reread(self) -> None:
        self.session.archive.mark_outdated()
        self.session.archive_of(None).mark_outdated()

    # Keys

    def action_show_whole_node(self) -> None:
        self._shows_whole_node = not self._shows_whole_node

    def action_open_run(self) -> None:
        self.app.start_dialog(self._open(self._highlighted()))

    async def on_row_list_opened(self) -> None:
        await self.app.run_action("open_run", self)

    async def _open(self, listed: Run) -> None:
        node = self.session.fleet.node(listed.node)
        run = await open_run(node, listed.number)

        def draw(width: int) -> list[Line]:
            return run_lines(run, command_of_run(run), node.hello.utc_offset, width)

        title = f"Run {run.number} {run.name}".strip()
        keys = {"l": "log", "c": "copy its command", "M": "copy all"} | run_actions.staging_key(self.app, "this run")
        match await self.app.show(title, draw, keys):
            case "l":
                (await show_log_pane(self.app)).open_run(node, run.number)
            case "c":
                await copy_command(self.app, command_of_run(run), f"run {run.number}")
            case "M":
                await save_and_copy(self.app, title, draw(REPORT_WIDTH))
            case "u":
                run_actions.stage(self.app, run)

    def action_stage_run(self) -> None:
        run_actions.stage(self.app, self._highlighted())

    def action_diff_run(self) -> None:
        run = self._highlighted()
        other = self._archive.run_list.to_compare_with(run)
        if other is None:
            raise ServedeckError("There is no earlier run to compare with. Press m to mark a baseline.")
        self.app.start_dialog(run_actions.compare(self.app, self.session.node, other, run.number))

    def action_mark_baseline(self) -> None:
        self.app.start(self._mark_baseline(self._highlighted()))

    async def _mark_baseline(self, run: Run) -> None:
        is_marked = run.number == self._archive.run_list.baseline
        await lookup.set_baseline(self.session.fleet.node(run.node), None if is_marked else run.number)
        self._reread()
        if not (is_marked or run.stored.fingerprints or run.status.ended):
            self.app.say(f"Run {run.number} is the baseline. Press V to record its answers before an upgrade.")

    def action_add_note(self) -> None:
        self.app.start(self._add_note(self._highlighted()))

    async def _add_note(self, run: Run) -> None:
        note = await self.app.ask_text(f"A note on run {run.number}", run.note)
        if note is not None:
            await self.session.fleet.node(run.node).ask(SetNote(run.number, note.strip()))
            self._reread()

    def action_prune(self) -> None:
        self.app.start_dialog(self._confirm_prune())

    async def _confirm_prune(self) -> None:
        node = self.session.node
        old = await node.ask(Prune(KEPT_RUNS))
        if not old:
            raise ServedeckError(f"Nothing to prune: the node's last {KEPT_RUNS} runs always stay.")
        text = (
            f"Remove {counted(len(old), 'run')} on {node.name}, {min(old)} to {max(old)}, with their logs? "
            f"The last {KEPT_RUNS}, the baseline, runs with a note, and each profile's last good run and secrets stay."
        )
        if await self.app.confirm(f"Prune {node.name}?", text, {"y": "remove them"}):
            removed = await node.ask(Prune(KEPT_RUNS, confirmed=old))
            self.app.say(f"Removed {counted(len(removed), 'run')}.")
            self._reread()

    def action_cap_log(self) -> None:
        self.app.start(self._cap_log(self._highlighted()))

    async def _cap_log(self, run: Run) -> None:
        text = (
            f"Keep the launch and the latest {size_text(CAP_BYTES)} of this log, "
            "now and from now on. The part between is lost."
        )
        if await self.app.confirm(f"Cap the log of run {run.number}?", text, {"y": "cap it"}):
            await self.session.fleet.node(run.node).ask(CapLog(run.number, CAP_BYTES))
            self._reread()
