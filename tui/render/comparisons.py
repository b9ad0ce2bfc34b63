"""An experiment's result, as lines for a pane or a terminal."""

from collections.abc import Sequence

from servedeck.backends.measure import verdicts
from servedeck.backends.protocol.results import (
    AbResult,
    FailedLaunch,
    MeasuredLaunch,
    SkippedTrial,
    Verdict,
)
from servedeck.profiles.values import counted
from servedeck.tui.render.answers import difference_lines, verdict_lines
from servedeck.tui.render.bench_lines import note_lines
from servedeck.tui.render.plans import label
from servedeck.tui.render.text import Cell, Line, dim, figure, left_and_right, line, rule, table, wrapped

LEAST_REACH = 0.15
"""The chart spans at least this share to each side of its middle, so that a small difference looks small."""
_VERDICT_STYLES: dict[Verdict | None, str] = {"faster": "good", "slower": "warn", "invalid": "bad"}


def stored_launches_text(launch: MeasuredLaunch) -> str:
    return counted(len(launch.pooled_values or ()), "earlier launch")


def skipped_lines(skipped: Sequence[SkippedTrial], width: int) -> list[Line]:
    texts = [f"{one.label}: {one.why.rstrip('.')}." for one in skipped]
    return [row for text in texts for row in wrapped(text, width, "dim", label("skip"))]


def _dots(values: list[float], low: float, high: float, size: int) -> str:
    cells = ["╌"] * size
    for value in values:
        cells[round((value - low) / (high - low or 1) * (size - 1))] = "●"
    return "".join(cells)


def _last_accept_length(result: AbResult, side: int) -> float | None:
    for launch in reversed(result.launches):
        if isinstance(launch, MeasuredLaunch) and launch.side == side and launch.accept_length:
            return launch.accept_length
    return None


def _launches_chart(result: AbResult, size: int) -> list[Line]:
    """A dot for each launch, with both sides on one scale."""
    a, b = result.values_by_side()
    both = a + b
    if not both:
        return []
    middle = (min(both) + max(both)) / 2
    low = min(*both, middle * (1 - LEAST_REACH))
    high = max(*both, middle * (1 + LEAST_REACH))
    rows = []
    for side, values in enumerate((a, b)):
        if not values:
            continue
        figures = " ".join(map(figure, values))
        if accept_length := _last_accept_length(result, side):
            figures += f"  accept {accept_length:.2f}"
        rows.append(line(dim(f" {'AB'[side]}   "), (_dots(values, low, high, size), "accent"), f"  {figures}"))
    scale = [(" " * 5, ""), *left_and_right([dim(figure(low))], [dim(figure(high))], size)]
    return [*rows, scale]


def _interval_chart(result: AbResult, size: int) -> list[Line]:
    if result.interval_pct is None or result.change_pct is None:
        return []
    low, high = result.interval_pct
    reach = max(abs(low), abs(high), 3)
    cell_percents = [(position / (size - 1) * 2 - 1) * reach for position in range(size)]
    cells = ["━" if low <= percent <= high else " " for percent in cell_percents]
    cells[round((result.change_pct / reach + 1) / 2 * (size - 1))] = "●"
    cells[(size - 1) // 2] = "│"
    return [line(dim(" B-A "), ("".join(cells), "accent"), f"  {low:+.1f}% to {high:+.1f}%", dim("  (│ is 0)"))]


def _trial_cells(result: AbResult, launch: MeasuredLaunch | FailedLaunch) -> list[Cell]:
    name = result.sides[launch.side]
    if isinstance(launch, FailedLaunch):
        return ["", name, "-", "", "", (launch.problem or "failed to launch", "bad")]
    streams = counted(launch.capacity.concurrency, "stream") if launch.capacity and launch.capacity.concurrency else ""
    if launch.side == 0:
        source = f"from {stored_launches_text(launch)}" if launch.pooled_values else f"in run {launch.run}"
        source = verdicts.why_no_capacity(launch.capacity) or source
        return [dim("A"), name, figure(launch.value), streams, "", dim(source)]
    baseline = next(iter(result.values_by_side()[0]), None)
    change = f"{launch.value / baseline - 1:+.1%}" if launch.value and baseline else ""
    objections = ", and ".join(verdicts.objections_to(result, launch.side))
    answers = verdicts.answers_of(result, launch.side)
    verdict = "not checked" if answers == verdicts.NOT_COMPARED else answers.verdict
    remark = (objections, "bad") if objections else dim(f"answers {verdict}")
    return [dim("B" if launch.side == result.best else ""), name, figure(launch.value), streams, change, remark]


def _trials_lines(result: AbResult, width: int) -> list[Line]:
    cells = [_trial_cells(result, launch) for launch in result.launches]
    has_long_labels = max(map(len, result.sides)) > width // 2  # their ends tell the trials apart
    return table(cells, "<<>>><", width, shrink=[1, 5] if has_long_labels else [5]) if cells else []


def _verdict_lines(result: AbResult, width: int) -> list[Line]:
    sentence = result.sentence or "Not finished. The same comparison resumes where it stopped."
    rows = wrapped(sentence, width, _VERDICT_STYLES.get(result.verdict, "strong"))
    if result.best or (len(result.sides) == 2 and not result.is_tuning):
        rows += wrapped(result.sides[result.best or 1], width, "accent", dim(" B is "))
    if result.answers and result.answers != verdicts.NOT_COMPARED:
        rows += verdict_lines(result.answers, width)
    return rows


def comparison_lines(result: AbResult, width: int) -> list[Line]:
    about = result.metric_text
    if result.simulated:
        about += " · SIMULATED"
    has_two_sides = len(result.sides) == 2 and (result.sweep is not None or not result.is_tuning)
    title = "A/B" if has_two_sides else "Trials"
    rows = [rule("Tuning" if result.is_tuning else title, width, dim(about)), *_verdict_lines(result, width)]
    rows += wrapped(result.left_running or "", width, "strong")
    if has_two_sides:
        chart_width = max(9, min(41, width - 42)) | 1  # odd, so that one cell is the middle
        rows += [*_launches_chart(result, chart_width), *_interval_chart(result, chart_width)]
    else:
        rows += _trials_lines(result, width)
    sweep_notes = result.sweep.notes if result.sweep else None
    rows += note_lines(list(dict.fromkeys([*(sweep_notes or ()), *(result.notes or ())])), width)
    if result.sweep and (result.is_tuning or len(result.sweep.sides) > 2):
        rows += [rule("Trials", width, dim("one launch each, against A's")), *_trials_lines(result.sweep, width)]
    rows += skipped_lines(result.skipped or (), width)
    if result.answers and result.answers.verdict == "changed":
        rows += difference_lines(result.answers, ("A", "B"), width)
    return rows
