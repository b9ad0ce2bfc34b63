"""The Runs pane, and the keys that compare or bring back runs."""

from servedeck.backends.operations.staging import stage_logged_flags, stage_run
from servedeck.backends.protocol.operations.runs import CapLog, DiskUse, Prune, SetNote
from servedeck.backends.runs import history
from servedeck.backends.runs.diff import Diff, diff_named, diff_runs
from servedeck.backends.runs.history import PAGE, open_run
from servedeck.backends.runs.run import Run
from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.values import counted
from servedeck.tui.host import Host
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane
from servedeck.tui.render.launch import report_lines
from servedeck.tui.render.runs import diff_lines, runs_table
from servedeck.tui.render.text import Line, clock, dim, rule, size_text, wrapped

LARGE_LOG_BYTES, CAP_BYTES, KEPT_RUNS = 1 << 30, 256 << 20, 20


class RunsPane(Pane):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._disk: dict[str, tuple[int, int | None]] = {}
        self._table: tuple[object, int, list[Line]] = (None, 0, [])

    def draw(self, width: int, height: int) -> list[Line]:
        archive, node = self.session.archive, self.session.node
        past = archive.run_list
        if not past.runs:
            return self.empty(
                "No runs on this node yet. R starts one."
                if archive.loaded
                else "No history has been read from this node.",
                width,
            )
        if self._disk.get(node.name, (0, None))[0] != past.total:
            self._disk[node.name] = (past.total, None)
            self.host.background(self._measure_disk(past.total))
        if self.cursor >= len(past.runs) - 3 and len(past.runs) == archive.limit < past.total:
            archive.limit += PAGE
        if self._table[0] is not past or self._table[1] != width:
            self._table = (past, width, runs_table(past, width, node.state.utc_offset))
        head, *rows = self._table[2]
        used = self._disk[node.name][1]
        large = [
            f"Run {run.number}'s log has {size_text(run.stored.log_bytes)}. L caps it."
            for run in past.runs
            if run.stored.log_bytes > LARGE_LOG_BYTES
        ]
        warning = wrapped("".join(large[:1]), width, "warn")
        title = rule(
            f"Runs on {node.name}",
            width,
            dim(f"{past.total}" + f" · {size_text(used or 0)} on disk · P prunes" * bool(used)),
        )
        return [title, head, *self.listed(rows, width, height - 2 - len(warning), 2), *warning]

    async def _measure_disk(self, total: int) -> None:
        node = self.session.node
        self._disk[node.name] = (total, await node.ask(DiskUse()))

    def _chosen(self) -> Run:
        runs = self.session.archive.run_list.runs
        if not runs:
            raise ServedeckError("There is no run here yet.")
        return runs[min(self.cursor, len(runs) - 1)]

    def _reread(self) -> None:
        self.session.archive.read_for = None

    async def open(self) -> None:
        run = await open_run(self.session.node, self._chosen().number)

        def draw(width: int) -> list[Line]:
            assert run.report and run.engine
            when = clock(run.record.started, self.session.node.state.utc_offset, "%Y-%m-%d %H:%M:%S")
            rows = wrapped(f"{run.report.state}; started {when} by {run.record.user}. {run.note}", width)
            rows += report_lines(run.report, run.summary.phase_s, list(run.engine.log.landmarks), width)
            return [*rows, rule("Command", width), *wrapped(" ".join(run.process.argv), width, "dim")]

        title = f"Run {run.number} {run.name}"
        match await self.host.show(title, draw, {"l": "log", "c": "copy", **self._staging("this run")}):
            case "l":
                self.host.show_pane("Log").show_run(run)
            case "c":
                await self.host.save_report(title, draw(REPORT_WIDTH))
            case "u":
                self._stage(run)

    def _staging(self, what: str) -> dict[str, str]:
        return {} if self.session.fleet.readonly else {"u": f"stage {what}"}

    def _stage(self, run: Run) -> None:
        current = self.session.draft
        draft = stage_run(self.session.node, run, current)
        if draft is not current:
            self.session.pick(draft)
        self.host.say(f"Staged run {run.number} as it was requested. R starts it.", "good")

    def stage(self) -> None:
        self._stage(self._chosen())

    def _last_good(self) -> Run:
        if self.session.last_good is None:
            raise ServedeckError("This server has no earlier good run. D compares with a log file.")
        return self.session.last_good

    def stage_last_good(self) -> None:
        self._stage(self._last_good())

    async def _show_diff(self, diff: Diff, first: Run | None = None) -> None:
        title, from_file = (
            f"{diff.a.label} against {diff.b.label}",
            diff.a.requested is None and bool(diff.a.report.flags),
        )
        keys = {"c": "copy", **(self._staging(diff.a.label) if first or from_file else {})}
        match await self.host.show(title, lambda width: diff_lines(diff, width), keys):
            case "c":
                await self.host.save_report(title, diff_lines(diff, REPORT_WIDTH))
            case "u" if first:
                self._stage(first)
            case "u" if (draft := self.session.draft) and draft.engine is diff.a.engine:
                stage_logged_flags(draft, diff)
                self.host.say("Staged the log's values. It does not show who chose them.", "good")

    async def _compare(self, first: int, second: int) -> None:
        a, b = await open_run(self.session.node, first), await open_run(self.session.node, second)
        await self._show_diff(diff_runs(self.session.fleet, a, b), a)

    async def diff(self) -> None:
        run = self._chosen()
        other = self.session.archive.run_list.to_compare_with(run)
        if other is None:
            raise ServedeckError("There is no earlier run to compare with. Mark a baseline with m.")
        await self._compare(other, run.number)

    async def diff_last_good(self) -> None:
        good, server, failure = self._last_good(), self.session.server, self.session.rolled_back
        if failure and failure.node == good.node:
            await self._compare(good.number, failure.run)
            return
        await self._compare(good.number, server.run if server and server.run else good.number)

    async def diff_servers(self) -> None:
        server = self.session.server
        if server is None or not server.run:
            raise ServedeckError("There is no server with a run record here to compare.")
        own, peers = f"{server.node}/{server.run}", [m for m in self.session.deployment_servers if m.role != "router"]
        others = {
            f"{s.node}/{s.run}": f"{s.label} {s.role}"
            for s in [*peers, *self.session.fleet.servers()]
            if s.run and s.role != "router"
        }
        choices = {key: label for key, label in others.items() if key != own}
        other = await self.host.choose(f"Compare {own} with", {**choices, "typed": "a log file or a run, by name"})
        if other == "typed":
            other = await self.host.ask_text("A log file on this machine, or a run such as box1/41", rows=0)
        if other:
            await self._show_diff(await diff_named(self.session.fleet, other.strip(), own, server.node))

    async def mark_baseline(self) -> None:
        number = self._chosen().number
        await history.set_baseline(
            self.session.node, None if number == self.session.archive.run_list.baseline else number
        )
        self._reread()

    async def add_note(self) -> None:
        run = self._chosen()
        note = await self.host.ask_text(f"A note on run {run.number}", run.note, rows=0)
        if note is not None:
            await self.session.node.ask(SetNote(run.number, note.strip()))
            self._reread()

    async def prune(self) -> None:
        node = self.session.node
        old = await node.ask(Prune(KEPT_RUNS))
        if not old:
            raise ServedeckError(f"Nothing to prune: the last {KEPT_RUNS} runs always stay.")
        text = (
            f"Remove {counted(len(old), 'run')}, {min(old)} to {max(old)}, with their logs? The last {KEPT_RUNS}, "
            "the baseline, runs with a note, and each profile's last good run and secrets stay."
        )
        if await self.host.show(
            f"Prune {node.name}?", lambda width: wrapped(text, width), {"y": "remove them"}, guarded=True
        ):
            removed = await node.ask(Prune(KEPT_RUNS, confirmed=old))
            self.host.say(f"Removed {counted(len(removed), 'run')}.")
            self._reread()

    async def cap(self) -> None:
        run = self._chosen()
        text = (
            f"Keep the launch and the latest {size_text(CAP_BYTES)} of this log, "
            "now and from now on. The part between is lost."
        )
        if await self.host.show(
            f"Cap the log of run {run.number}?", lambda width: wrapped(text, width), {"y": "cap it"}, guarded=True
        ):
            await self.session.node.ask(CapLog(run.number, CAP_BYTES))
            self._reread()
