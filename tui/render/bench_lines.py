"""Benchmarks and comparisons, as lines for a pane or a terminal."""

from collections.abc import Sequence

from servedeck.backends.measure.storing import why_not_comparable
from servedeck.backends.protocol.results import (
    BenchResult,
    Distribution,
    Level,
)
from servedeck.profiles.values import counted
from servedeck.tui.render.text import Cell, Line, clock, dim, figure, heading, line, meter, rule, table, wrapped

P99_SAMPLES = 100
LISTED_BENCHMARKS = 12


def _p99(distribution: Distribution) -> str:
    """A p99 of a few samples is only their largest."""
    return figure(distribution.p99) if distribution.samples >= P99_SAMPLES else "-"


def _flaw_cell(count: int, requests: int) -> Cell:
    return f"{count}/{requests}", "bad" if count else "dim"


def _level_cells(level: Level, is_wide: bool, has_drafts: bool) -> list[Cell]:
    cells: list[Cell] = [
        str(level.concurrency),
        (figure(level.total_tok_s), "strong"),
        figure(level.decode_tok_s),
        figure(level.ttft_ms.p50),
        _p99(level.ttft_ms),
    ]
    if is_wide:
        gaps = level.chunk_gap_ms
        cells += [figure(level.tpot_ms), figure(gaps.p50), _p99(gaps), figure(level.cached_tokens)]
    if level.accept_length:
        cells.append(f"{level.accept_length:.2f}")
    else:
        cells.append("-" if has_drafts else "")
    return [*cells, _flaw_cell(level.errors, level.requests), _flaw_cell(level.suspect, level.requests)]


def levels_table(levels: Sequence[Level], width: int) -> list[Line]:
    is_wide = width >= 120
    has_drafts = any(level.accept_length for level in levels)
    names = ["streams", "total tok/s", "per stream", "TTFT ms", "p99"]
    if is_wide:
        names += ["TPOT ms", "gap p50", "gap p99", "cached"]
    names += ["accept" if has_drafts else "", "errors", "suspect"]
    rows = [heading(*names), *(_level_cells(level, is_wide, has_drafts) for level in levels)]
    return table(rows, ">" * len(names), width)


def bars(entries: Sequence[tuple[str, float | None]], unit: str, width: int) -> list[Line]:
    top = max((value or 0 for _, value in entries), default=0) or 1
    label_width = min(width // 2, max((len(label) for label, _ in entries), default=0))
    size = max(4, min(60, width - label_width - 18))
    return [
        line(
            dim(f" {label[-label_width:]:>{label_width}} "), *meter((value or 0) / top, size), f" {figure(value, unit)}"
        )
        for label, value in entries
    ]


def _flaw_lines(level: Level, first: Level, width: int) -> list[Line]:
    rows = []
    for message, count in level.error_messages.items():
        rows += wrapped(f"{counted(count, 'error')} at {level.concurrency}: {message}", width, "bad")
    if level.suspect:
        text = f"{level.suspect / level.requests:.0%} suspect at {level.concurrency} streams"
        if level is not first:
            text += f", against {first.suspect / first.requests:.0%} at {first.concurrency}"
        rows += wrapped(f"{text}.", width, "bad")
        rows += [line(dim(f"   {excerpt.reason}: "), excerpt.text) for excerpt in level.excerpts[:2]]
    return rows


def note_lines(notes: Sequence[str], width: int) -> list[Line]:
    return [row for note in notes for row in wrapped(note, width, "warn")]


def bench_lines(result: BenchResult, against_baseline: str | None, width: int) -> list[Line]:
    levels = result.levels
    about = f"run {result.run or '-'} · {result.workload.prompts} · {result.workload.max_tokens} tokens"
    if result.simulated:
        about += " · SIMULATED"
    rows = [rule("Benchmark", width, dim(about)), *levels_table(levels, width)]
    if len(levels) > 1:
        rows.append(rule("Total tok/s by streams", width))
        rows += bars([(str(level.concurrency), level.total_tok_s) for level in levels], "", width)
    for level in levels:
        rows += _flaw_lines(level, levels[0], width)
    if available := result.workload.prompts_available:
        sent = max(level.prompts_sent or 0 for level in levels)
        rows += wrapped(f"{sent:,} of the file's {available:,} prompts were sent, the same ones every time.", width)
    rows += note_lines(result.notes, width)
    rows += wrapped(against_baseline or "", width)
    return rows + wrapped(" ".join(levels[0].sample.split()), width, "dim", dim(" sample: "))[:2]


def history_table(benchmarks: Sequence[BenchResult], utc_offset: int, width: int) -> list[Line]:
    """The last level of each benchmark, newest first."""
    rows = [heading("when", "run", "prompts", "streams", "total tok/s", "per stream", "")]
    for result in benchmarks[:LISTED_BENCHMARKS]:
        level = result.levels[-1]
        rows.append(
            [
                dim(clock(result.time, utc_offset, "%m-%d %H:%M")),
                str(result.run or "-"),
                result.workload.prompts,
                str(level.concurrency),
                figure(level.total_tok_s),
                figure(level.decode_tok_s),
                dim("not comparable" if why_not_comparable(result, benchmarks[0]) else ""),
            ]
        )
    return table(rows, "<><>>><", width)
