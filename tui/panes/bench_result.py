"""The lower part of the Bench pane: the last benchmark or comparison, or the one that is under way."""

import contextlib
from typing import TYPE_CHECKING

from servedeck.backends.measure.attainment import with_other_limits
from servedeck.backends.measure.bench_figures import compare_to_baseline
from servedeck.backends.measure.storing import finished_at, newest_benchmark, stored_order
from servedeck.backends.protocol.results import AbResult, BenchResult
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.actions import workloads
from servedeck.tui.archive import Archive
from servedeck.tui.jobs import Job
from servedeck.tui.panes.pane import empty_lines
from servedeck.tui.render.bench_lines import bench_lines, levels_table
from servedeck.tui.render.comparisons import comparison_lines
from servedeck.tui.render.schedules import schedule_lines
from servedeck.tui.render.text import Line, rule, wrapped
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.tui.app import Console


class LastResult:
    """Chooses the result to show for the server in view, and turns it into lines."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._with_timings: BenchResult | None = None
        """The newest benchmark. Its requests' timings, which listings leave out, are added once they are read."""
        self._with_typed_limits: BenchResult | None = None
        """The same, checked against the limits that the operator has typed since."""

    def load(self, app: "Console") -> None:
        result = self._newest()
        if isinstance(result, BenchResult) and not self._has_loaded(result):
            self._with_timings = result
            if not result.levels[0].timings:
                app.start(self._read_timings(self.session.lead_archive))

    def _has_loaded(self, result: BenchResult) -> bool:
        return self._with_timings is not None and self._with_timings.time == result.time

    async def _read_timings(self, archive: Archive) -> None:
        with contextlib.suppress(ServedeckError):
            whole = await newest_benchmark(archive.node, archive.of)
            if whole and self._has_loaded(whole):
                self._with_timings = whole

    def _newest(self) -> BenchResult | AbResult | None:
        """The node's newest, whoever measured it, unless this console has a later one that is not listed."""
        archive = self.session.lead_archive
        stored: list[BenchResult | AbResult] = list(archive.run_list.benchmarks[:1])
        if archive.comparison and archive.comparison.launches:
            stored.append(archive.comparison)
        newest = max(stored, key=stored_order, default=None) if archive.of else None
        own = self.session.bench.latest
        if own is None or newest is None:
            return own or newest
        is_later = own.time != newest.time and finished_at(own) > finished_at(newest)
        return own if is_later else newest

    def current(self) -> BenchResult | AbResult | None:
        result = self._newest()
        if not isinstance(result, BenchResult):
            return result
        if self._with_timings and self._has_loaded(result):
            result = self._with_timings
        limits = self.session.bench.limits
        if not (limits and limits != result.slo and result.levels[0].timings):
            return result
        checked = self._with_typed_limits
        if checked is None or (checked.time, checked.slo) != (result.time, limits):
            checked = with_other_limits(result, limits)
            self._with_typed_limits = checked
        return checked

    def result_lines(self, width: int) -> list[Line]:
        past = self.session.lead_archive.run_list
        result = self.current()
        if isinstance(result, AbResult):
            return comparison_lines(result, width)
        if result:
            return bench_lines(result, compare_to_baseline(result, past.benchmarks, past.baseline), width)
        levels = ", ".join(map(str, workloads.workload_in_use(self.session).concurrency))
        advice = (
            f"Press b to benchmark at concurrency {levels}, e to choose another, or enter for a preset.\n"
            "Press i to choose what is sent, m to find the capacity within latency limits, or T to tune.\n"
            "To try a flag, stage it on the Profile pane and press B. To try several, press Q after each, then B."
        )
        return empty_lines(advice, width)

    def lines(self, width: int) -> list[Line]:
        """The levels of a benchmark that did not finish come before the last result."""
        levels = self.session.bench.unfinished_levels
        if not levels:
            return self.result_lines(width)
        rows = [rule("Not finished, and not stored", width)]
        rows += levels_table(levels, width, workloads.limits_in_use(self.session))
        return rows + (self.result_lines(width) if self.current() else [])

    def progress_lines(self, job: Job | None, width: int) -> list[Line]:
        bench = self.session.bench
        rows = wrapped(job.text if job else "", width, "accent")
        if bench.runner:
            rows += [rule("As it was planned", width), *schedule_lines(bench.runner.planned, width)]
        elif bench.levels_so_far:
            rows += levels_table(bench.levels_so_far, width, workloads.limits_in_use(self.session))
        return rows
