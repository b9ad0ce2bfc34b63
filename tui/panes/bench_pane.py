"""The Bench pane: the benchmark, and the A/B of the staged edits."""

import asyncio
import re
import time
from dataclasses import replace

from servedeck.backends.measure import ab
from servedeck.backends.measure.bench import BenchProgress, benchmark
from servedeck.backends.measure.bench_figures import compare_to_baseline
from servedeck.backends.measure.comparison import Comparison, TakenOverError
from servedeck.backends.measure.workload import PRESETS, Workload, make_workload
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.draft import draft_for
from servedeck.backends.operations.orders import require_shell
from servedeck.backends.protocol.results import AbResult, BenchResult, Level
from servedeck.backends.runs.history import open_run
from servedeck.profiles.errors import InputError, ServedeckError
from servedeck.tui.changes import confirming_keys, rollback_key
from servedeck.tui.dialogs import TOGGLE_KEY
from servedeck.tui.host import Host
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane
from servedeck.tui.render.bench_lines import bench_lines, comparison_lines, history_lines, levels_table
from servedeck.tui.render.plans import schedule_lines
from servedeck.tui.render.text import Line, wrapped


def _stored_order(result: BenchResult | AbResult) -> tuple[int, float]:
    """Results from before they were numbered go by their time."""
    updated = result.updated if isinstance(result, AbResult) else None
    return result.sequence or 0, updated or result.time


class BenchPane(Pane):
    """Shows a node's last benchmark or comparison, and starts new ones."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._workloads: dict[str, Workload] = {}
        self.experiment: ab.Experiment | None = None
        self._partial: tuple[Level, ...] = ()
        self._latest: dict[str, BenchResult | AbResult] = {}

    @property
    def workload(self) -> Workload:
        return self._workloads.get(self.session.node.name) or make_workload()

    @property
    def has_choice(self) -> bool:
        return self.experiment is not None and not self.host.job and self._is_here(self.experiment)

    def _is_here(self, experiment: ab.Experiment) -> bool:
        if not isinstance(self._latest.get(self.session.node.name), AbResult):
            return False
        return any(server.name == experiment.sides[0].name for server in self.session.deployment_servers)

    def _result(self) -> BenchResult | AbResult | None:
        """This console's own last result, or else the node's newest."""
        if own := self._latest.get(self.session.node.name):
            return own
        archive = self.session.archive
        stored: list[BenchResult | AbResult] = [result for result in archive.comparisons if result.launches]
        stored += archive.run_list.benchmarks[:1]
        return max(stored, key=_stored_order, default=None)

    def _lines(self, width: int) -> list[Line]:
        past = self.session.archive.run_list
        result = self._result()
        rows = []
        if isinstance(result, AbResult):
            rows += comparison_lines(result, width)
        elif result:
            rows += bench_lines(result, compare_to_baseline(result, past.benchmarks, past.baseline), width)
        if len(past.benchmarks) > 1:
            rows += history_lines(past.benchmarks, self.session.node.state.utc_offset, width)
        return rows

    def draw(self, width: int, height: int) -> list[Line]:
        if running := self.job_lines("Benchmark", ("benchmarking", "comparing"), width):
            return running + (levels_table(self._partial, width) if self._partial else [])
        levels = ", ".join(map(str, self.workload.concurrency))
        advice = (
            f"Press b to benchmark at concurrency {levels}; e chooses another, and enter "
            "a preset. Stage an edit and press B to compare it."
        )
        return self.scrolled(self._lines(width), width, height) or self.empty(advice, width)

    def report(self) -> tuple[list[Line], BenchResult | AbResult | None]:
        return self._lines(REPORT_WIDTH), self._result()

    def _server(self) -> Server:
        if self.session.server is None:
            raise ServedeckError("There is no server here to measure. R starts one.")
        return self.session.server

    def _progress(self, progress: BenchProgress) -> None:
        self._partial = progress.levels
        self.host.progress(progress.text, progress.done, progress.total)

    async def run(self) -> None:
        server = self._server()
        self.host.show_pane("Bench")
        with self.host.working("benchmarking", cancellable=True):
            self._partial = ()
            self.cursor = 0
            self._latest[server.node] = await benchmark(self.session.fleet, server, self.workload, self._progress)

    async def choose_preset(self) -> None:
        choices = {name: f"{name:<8} {preset.description}" for name, preset in PRESETS.items()}
        if preset := await self.host.choose("Benchmark", choices):
            self._workloads[self.session.node.name] = make_workload(preset)
            await self.run()

    def _with_levels(self, text: str) -> Workload:
        if not re.fullmatch(r"[ ,]*(\d{1,6}[ ,]*)+", text[:60]):
            raise InputError("Give one or more numbers of streams, such as 1,8,32.")
        return make_workload(self.workload.preset, tuple(map(int, re.findall(r"\d+", text))))

    async def choose_concurrency(self) -> None:
        def advise(text: str, width: int) -> list[Line]:
            workload = self._with_levels(text)
            return wrapped(
                f"{sum(map(workload.conversations, workload.concurrency))} requests "
                f"of up to {workload.max_tokens} tokens.",
                width,
                "dim",
            )

        if typed := await self.host.ask_text(
            "Concurrency", ",".join(map(str, self.workload.concurrency)), advise=advise
        ):
            self._workloads[self.session.node.name] = self._with_levels(typed)
            await self.run()

    async def _staged_experiment(self) -> ab.Experiment:
        server = self._server()
        node = require_shell(self.session.node)
        if server.state != "ready" or not server.run or not self.session.draft:
            raise ServedeckError("A comparison starts from a server that is ready.")
        running = draft_for(self.session.fleet, server)
        running.stage_run(await open_run(node, server.run), node.hello.env)
        return ab.Experiment([running, self.session.draft.copy()], self.workload, launches=1, running=server)

    async def quick(self) -> None:
        experiment = await self._staged_experiment()
        if experiment.is_a_a:
            raise ServedeckError("Stage an edit first. F on the Bench pane measures launch noise without one.")
        await self._compare(experiment)

    async def full(self) -> None:
        experiment = self.experiment if self.experiment and self.has_choice else await self._staged_experiment()
        await self._compare(replace(experiment, launches=4, running=None))

    async def _compare(self, experiment: ab.Experiment) -> None:
        fleet = self.session.fleet
        node = self.session.node.name
        with self.host.working("checking both sides", cancellable=True):
            planned = await ab.schedule(fleet, experiment)
        keys = confirming_keys(
            "compare", any(plan.refusal for plan in planned.plans), any(plan.errors for plan in planned.plans)
        )
        shown = planned
        while (key := await self._confirm(node, shown, keys)) == TOGGLE_KEY:
            shown = planned.without_rollback() if shown is planned else planned
        if not key:
            return
        confirmed_at = time.monotonic()
        self.host.show_pane("Bench")
        comparison = Comparison(fleet, shown, self._progress, force=key == "F")
        try:
            with self.host.working("comparing", cancellable=True):
                result = await comparison.run()
        except asyncio.CancelledError:
            self.host.say(f"Cancelled comparing. {comparison.closing_words}", "warn")
            raise
        except TakenOverError:
            raise
        except ServedeckError as error:
            raise ServedeckError(f"{error.problem} {comparison.closing_words}", error.next_step) from None
        self._latest[node] = result
        self.cursor = 0
        self.experiment = None if result.failure else experiment
        if self.session.existing_draft and not comparison.returning:
            self.session.launched(self.session.existing_draft, planned.plans[1].addresses, confirmed_at)

    async def _confirm(self, node: str, planned: ab.Schedule, keys: dict[str, str]) -> str | None:
        offered = keys | rollback_key(planned.plans[0].way_back.enabled) if keys else {}
        return await self.host.show(
            f"Compare on {node}?", lambda width: schedule_lines(planned, width), offered, guarded=True
        )

    async def keep(self) -> None:
        assert self.experiment
        experiment = self.experiment
        self.experiment = None
        result = self._result()
        if isinstance(result, AbResult) and result.running_side == 1:
            self.host.perform("Profile.write")
        else:
            self.host.perform("changes.launch", experiment.sides[1])

    def go_back(self) -> None:
        assert self.experiment
        self.host.perform("changes.launch", self.experiment.sides[0])
