"""The Bench pane: the benchmark, and the A/B of the staged edits."""

import asyncio
import contextlib
import functools
import re
import time
from collections.abc import Iterator
from dataclasses import replace

from textual.app import ComposeResult
from textual.widget import Widget

from servedeck.backends.measure import ab
from servedeck.backends.measure.bench import BenchProgress, benchmark
from servedeck.backends.measure.bench_figures import compare_to_baseline
from servedeck.backends.measure.comparison import Comparison, TakenOverError
from servedeck.backends.measure.workload import PRESETS, Workload, make_workload
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.draft import draft_for
from servedeck.backends.operations.orders import require_shell
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.protocol.results import AbResult, BenchResult, Level
from servedeck.backends.runs.history import RunsOf, open_run, server_of
from servedeck.profiles.errors import InputError, ServedeckError
from servedeck.profiles.values import counted
from servedeck.tui import keymap
from servedeck.tui.actions import changes, profiles
from servedeck.tui.actions.changes import FORCE_KEY, confirming_keys, rollback_key
from servedeck.tui.archive import Archive
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane, empty_lines
from servedeck.tui.render.bench_lines import bench_lines, comparison_lines, history_table, levels_table
from servedeck.tui.render.plans import schedule_lines
from servedeck.tui.render.text import Line, spaced, wrapped
from servedeck.tui.session import Session
from servedeck.tui.widgets.text_view import TextView

Subject = tuple[str, RunsOf | None]
"""A node, and the server on it that takes the requests."""


def _stored_order(result: BenchResult | AbResult) -> tuple[int, float]:
    """Results from before they were numbered go by their time."""
    updated = result.updated if isinstance(result, AbResult) else None
    return result.sequence or 0, updated or result.time


def _traffic_warning(server: Server) -> str:
    """Of requests that are there now, or that ended in the last minute and were no benchmark's."""
    throughput = server.report.throughput
    present = (throughput.running or 0) + (throughput.queued or 0) if throughput else 0
    if present:
        return f"{server.label} has {counted(present, 'request')} at this moment."
    traffic = server.traffic
    if traffic and traffic.requests and not traffic.benchmark and traffic.basis != "since_launch":
        return f"{server.label} has served {counted(traffic.requests, 'request')} in the last minute."
    return ""


class BenchPane(Pane):
    """Shows the last benchmark or comparison of the server in view, and starts new ones."""

    BINDINGS = keymap.bindings(keymap.OF_PANE["Bench"])

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._result_view = TextView("Benchmark", id="bench-result", focusable=True)
        self._earlier_view = TextView("Earlier benchmarks", id="bench-earlier")
        self._workloads: dict[Subject, Workload] = {}
        self._latest: dict[Subject, BenchResult | AbResult] = {}
        self._experiments: dict[Subject, ab.Experiment] = {}
        self._measured: Subject | None = None
        self._partial: tuple[Level, ...] = ()

    def compose(self) -> ComposeResult:
        yield self._result_view
        yield self._earlier_view

    @property
    def keyboard_target(self) -> Widget:
        return self._result_view

    @property
    def _lead(self) -> Server | None:
        servers = self.session.deployment_servers
        return Outcome(servers).lead if servers else None

    @property
    def _archive(self) -> Archive:
        lead = self._lead
        if lead is None:
            return self.session.archive
        return self.session.archive_of(server_of(lead), self.session.fleet.node(lead.node))

    @property
    def _subject(self) -> Subject:
        return self._archive.node.name, self._archive.of

    @property
    def _workload(self) -> Workload:
        return self._workloads.get(self._subject) or make_workload()

    def load(self) -> None:
        if self._archive.claim_reading():
            self.app.start(self.session.read_archive(self._archive, self._lead))

    def _result(self) -> BenchResult | AbResult | None:
        """The newest, whoever measured it."""
        archive = self._archive
        results: list[BenchResult | AbResult] = list(archive.run_list.benchmarks[:1])
        if archive.comparison and archive.comparison.launches:
            results.append(archive.comparison)
        if own := self._latest.get(self._subject):
            results.insert(0, own)
        return max(results, key=_stored_order, default=None) if archive.of else None

    def _result_lines(self, width: int) -> list[Line]:
        past = self._archive.run_list
        result = self._result()
        if isinstance(result, AbResult):
            return comparison_lines(result, width)
        if result:
            return bench_lines(result, compare_to_baseline(result, past.benchmarks, past.baseline), width)
        levels = ", ".join(map(str, self._workload.concurrency))
        advice = (
            f"Press b to benchmark at concurrency {levels}, e to choose another, or enter for a preset. "
            "Stage an edit and press B to compare it."
        )
        return empty_lines(advice, width)

    def _progress_lines(self, width: int) -> list[Line]:
        job = self.app.jobs.current
        rows = wrapped(job.text if job else "", width, "accent")
        return rows + (levels_table(self._partial, width) if self._partial else [])

    def redraw(self) -> None:
        archive = self._archive
        self._result_view.set_titles(f"Bench: {self.session.title}")
        draw = self._progress_lines if self._measured == self._subject else self._result_lines
        self._result_view.show(lambda width: spaced(draw(width)))
        benchmarks = archive.run_list.benchmarks if archive.of else ()
        self._earlier_view.display = len(benchmarks) > 1
        self._earlier_view.show(history_table, benchmarks, archive.node.hello.utc_offset)

    def report(self) -> tuple[list[Line], BenchResult | AbResult | None]:
        return self._result_lines(REPORT_WIDTH), self._result()

    def _open_choice(self) -> ab.Experiment | None:
        """The comparison on screen, where this console made it and has not yet chosen a side."""
        result = self._result()
        own = self._latest.get(self._subject)
        is_own = isinstance(result, AbResult) and own is not None and result.time == own.time
        return self._experiments.get(self._subject) if is_own and not self.app.jobs.current else None

    def idle_actions(self) -> set[str]:
        return set() if self._open_choice() else {"keep_b", "back_to_a"}

    # Benchmarks

    def _progress(self, progress: BenchProgress) -> None:
        self._partial = progress.levels
        self.app.jobs.progress(progress.text, progress.done, progress.total)

    @contextlib.contextmanager
    def _measuring(self, title: str, subject: Subject) -> Iterator[None]:
        with self.app.working(title, cancellable=True):
            self._measured = subject
            self._partial = ()
            self._result_view.scroll_to(y=0, animate=False)
            try:
                yield
            finally:
                self._measured = None

    async def run_benchmark(self) -> None:
        server = self.session.require_server()
        subject = self._subject
        workload = self._workload
        if warning := _traffic_warning(self._lead or server):
            text = f"{warning} A benchmark slows its users, and they blur its figures."
            if not await self.app.confirm("Benchmark a server that is in use?", text, {"y": "benchmark it"}):
                return
        with self._measuring("benchmarking", subject):
            self._latest[subject] = await benchmark(self.session.fleet, server, workload, self._progress)
        self._archive.outdate()

    def action_choose_preset(self) -> None:
        self.session.require_server()
        self.app.start(self._choose_preset())

    async def _choose_preset(self) -> None:
        choices = {name: f"{name:<8} {preset.description}" for name, preset in PRESETS.items()}
        if preset := await self.app.choose("Benchmark", choices):
            self._workloads[self._subject] = make_workload(preset)
            await self.run_benchmark()

    def _with_levels(self, text: str) -> Workload:
        if not re.fullmatch(r"[ ,]*(\d{1,6}[ ,]*)+", text[:60]):
            raise InputError("Give one or more numbers of streams, such as 1,8,32.")
        return make_workload(self._workload.preset, tuple(map(int, re.findall(r"\d+", text))))

    def action_choose_concurrency(self) -> None:
        self.session.require_server()
        self.app.start(self._choose_concurrency())

    async def _choose_concurrency(self) -> None:
        def advise(text: str, width: int) -> list[Line]:
            workload = self._with_levels(text)
            return wrapped(
                f"{sum(map(workload.conversations, workload.concurrency))} requests "
                f"of up to {workload.max_tokens} tokens.",
                width,
                "dim",
            )

        if typed := await self.app.ask_text("Concurrency", ",".join(map(str, self._workload.concurrency)), advise):
            self._workloads[self._subject] = self._with_levels(typed)
            await self.run_benchmark()

    # Comparisons

    async def _staged_experiment(self) -> ab.Experiment:
        server = self.session.require_server()
        node = require_shell(self.session.node)
        staged = self.session.require_draft().copy()
        workload = self._workload
        if server.state != "ready" or not server.run:
            raise ServedeckError("A comparison starts from a server that is ready.")
        running = draft_for(self.session.fleet, server)
        running.stage_run(await open_run(node, server.run), node.hello.env)
        return ab.Experiment([running, staged], workload, launches=1, running=server)

    async def compare_quickly(self) -> None:
        subject = self._subject
        experiment = await self._staged_experiment()
        if experiment.is_a_a:
            raise ServedeckError("Stage an edit first, or press F to measure launch noise without one.")
        await self._compare(experiment, subject)

    def action_full_comparison(self) -> None:
        self.app.start(self._compare_fully(self._subject))

    async def _compare_fully(self, subject: Subject) -> None:
        experiment = self._open_choice() or await self._staged_experiment()
        await self._compare(replace(experiment, launches=4, running=None), subject)

    async def _confirm(self, planned: ab.Schedule) -> str | None:
        plans = planned.plans
        keys = confirming_keys("compare", any(plan.refusal for plan in plans), any(plan.errors for plan in plans))
        if keys:
            keys |= rollback_key(plans[0].way_back.enabled)
        title = f"Compare on {', '.join(plans[0].nodes)}?"
        return await self.app.confirm(title, functools.partial(schedule_lines, planned), keys)

    async def _compare(self, experiment: ab.Experiment, subject: Subject) -> None:
        fleet = self.session.fleet
        draft = self.session.existing_draft
        with self.app.working("checking both sides of", cancellable=True):
            planned = await ab.schedule(fleet, experiment)
        key, shown = await changes.confirm_with_rollback_choice(self._confirm, planned, ab.Schedule.without_rollback)
        if not key:
            return
        confirmed_at = time.monotonic()
        comparison = Comparison(fleet, shown, self._progress, force=key == FORCE_KEY)
        try:
            with self._measuring("comparing", subject):
                result = await comparison.run()
        except asyncio.CancelledError:
            self.app.say(f"Cancelled comparing. {comparison.closing_words}", "warn")
            raise
        except TakenOverError:
            raise
        except ServedeckError as error:
            raise ServedeckError(f"{error.problem} {comparison.closing_words}", error.next_step) from None
        self._latest[subject] = result
        self._experiments.pop(subject, None)
        if not result.failure:
            self._experiments[subject] = experiment
        if draft and not comparison.returning:
            self.session.drafts.launched(draft, planned.plans[1].addresses, confirmed_at)

    def _require_choice(self) -> ab.Experiment:
        if experiment := self._open_choice():
            return experiment
        raise ServedeckError("There is no comparison to choose a side of. Stage an edit and press B.")

    def action_keep_b(self) -> None:
        experiment = self._require_choice()
        result = self._result()
        del self._experiments[self._subject]
        is_running = isinstance(result, AbResult) and result.running_side == 1
        self.app.start(profiles.save(self.app) if is_running else changes.launch(self.app, experiment.sides[1]))

    def action_back_to_a(self) -> None:
        self.app.start(changes.launch(self.app, self._require_choice().sides[0]))
