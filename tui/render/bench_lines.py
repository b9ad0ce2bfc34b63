"""A benchmark or a capacity search, as lines for a pane or a terminal."""

from collections.abc import Sequence
from typing import Literal

from servedeck.backends.measure.attainment import attainment_text, reaches_target
from servedeck.backends.measure.capacity import capacity_sentences
from servedeck.backends.measure.storing import why_not_comparable
from servedeck.backends.protocol.results import BenchResult, Capacity, Level
from servedeck.backends.protocol.timings import Distribution, LatencyLimits
from servedeck.profiles.values import counted
from servedeck.tui.render.load_chart import load_chart, load_text
from servedeck.tui.render.text import Cell, Line, clock, dim, figure, heading, joined, line, meter, rule, table, wrapped

FEWEST_SAMPLES = {"p95": 20, "p99": 100}
Column = tuple[str, list[Cell]]
LISTED_BENCHMARKS = 12


def _tail_percentile(distribution: Distribution | None, name: Literal["p95", "p99"]) -> str:
    """A dash where there are too few samples: the p99 of a handful is only their largest."""
    if distribution is None or distribution.samples < FEWEST_SAMPLES[name]:
        return "-"
    return figure(distribution.p95 if name == "p95" else distribution.p99)


def _flaw_cell(count: int, requests: int) -> Cell:
    return f"{count}/{requests}", "bad" if count else "dim"


def _load_cell(level: Level, is_marked: bool) -> Cell:
    text = load_text(level)
    return (f"★ {text}", "good") if is_marked else text


def _attainment_cell(level: Level, limits: LatencyLimits) -> Cell:
    return attainment_text(level), "" if reaches_target(level, limits) else "warn"


def _latency_columns(levels: Sequence[Level], limits: LatencyLimits | None, is_wide: bool) -> list[Column]:
    given = limits.given if limits else {}
    columns: list[Column] = []
    if is_wide or not limits:
        columns.append(("per stream", [figure(level.decode_tok_s) for level in levels]))
    if is_wide or not limits or len(given) < 2:
        columns.append(("TTFT ms", [figure(level.ttft_ms.p50) for level in levels]))
        columns.append(("p95", [_tail_percentile(level.ttft_ms, "p95") for level in levels]))
    elif "ttft" in given:
        columns.append(("TTFT p95", [_tail_percentile(level.ttft_ms, "p95") for level in levels]))
    if not limits:
        columns.append(("p99", [_tail_percentile(level.ttft_ms, "p99") for level in levels]))
    if is_wide:
        columns.append(("TPOT ms", [figure(level.tpot_ms) for level in levels]))
    if "tpot" in given:
        columns.append(
            ("p95" if is_wide else "TPOT p95", [_tail_percentile(level.request_tpot_ms, "p95") for level in levels])
        )
    if "e2e" in given:
        columns.append(("e2e p95", [_tail_percentile(level.e2e_ms, "p95") for level in levels]))
    if is_wide and not limits:
        columns.append(("gap p50", [figure(level.chunk_gap_ms.p50) for level in levels]))
        columns.append(("gap p99", [_tail_percentile(level.chunk_gap_ms, "p99") for level in levels]))
    return columns


def levels_table(
    levels: Sequence[Level], width: int, limits: LatencyLimits | None = None, capacity: Capacity | None = None
) -> list[Line]:
    is_wide = width >= 120
    marked = [(capacity.concurrency, None), (None, capacity.rate)] if capacity else []
    loads = [_load_cell(level, (level.concurrency, level.rate) in marked) for level in levels]
    columns: list[Column] = [
        ("load" if any(level.rate for level in levels) else "streams", loads),
        ("total tok/s" if is_wide or not limits else "tok/s", [(figure(one.total_tok_s), "strong") for one in levels]),
        *_latency_columns(levels, limits, is_wide),
    ]
    if limits:
        columns.append(("met", [_attainment_cell(level, limits) for level in levels]))
        columns.append(("good/s", ["-" if one.goodput_rps is None else f"{one.goodput_rps:.2f}" for one in levels]))
    if is_wide:
        columns.append(("cached", [figure(level.cached_tokens) for level in levels]))
    if any(level.accept_length for level in levels):
        columns.append(("accept", [f"{one.accept_length:.2f}" if one.accept_length else "-" for one in levels]))
    columns.append(("errors", [_flaw_cell(level.errors, level.requests) for level in levels]))
    if is_wide or not limits or any(level.suspect for level in levels):
        columns.append(("suspect", [_flaw_cell(level.suspect, level.requests) for level in levels]))
    rows = [heading(*(name for name, _ in columns)), *zip(*(cells for _, cells in columns), strict=True)]
    return table(rows, ">" * len(columns), width)


def bars(entries: Sequence[tuple[str, float | None]], unit: str, width: int) -> list[Line]:
    top = max((value or 0 for _, value in entries), default=0) or 1
    label_width = min(width // 2, max((len(label) for label, _ in entries), default=0))
    size = max(4, min(60, width - label_width - 18))
    rows = []
    for label, value in entries:
        name = label[-label_width:].rjust(label_width)
        rows.append(line(dim(f" {name} "), *meter((value or 0) / top, size), f" {figure(value, unit)}"))
    return rows


def _flaw_lines(level: Level, first: Level, width: int) -> list[Line]:
    rows = []
    for message, count in level.error_messages.items():
        rows += wrapped(f"{counted(count, 'error')} at {level.label}: {message}", width, "bad")
    if level.suspect:
        text = f"{level.suspect / level.requests:.0%} suspect at {level.label}"
        if level is not first:
            text += f", against {first.suspect / first.requests:.0%} at {first.label}"
        rows += wrapped(f"{text}.", width, "bad")
        rows += [line(dim(f"   {excerpt.reason}: "), excerpt.text) for excerpt in level.excerpts[:2]]
    return rows


def note_lines(notes: Sequence[str], width: int) -> list[Line]:
    return [row for note in notes for row in wrapped(note, width, "warn")]


def _lengths_text(result: BenchResult) -> str:
    """The lengths as the server counted them. Empty unless lengths were asked for, or differ from the title's."""
    answered = sum(level.requests - level.errors for level in result.levels)
    prompt_tokens = sum(level.prompt_tokens or 0 for level in result.levels)
    output_tokens = sum(level.output_tokens for level in result.levels)
    workload = result.workload
    is_as_titled = 0.5 <= output_tokens / (answered * workload.max_tokens or 1) <= 1
    if not prompt_tokens or (is_as_titled and not (workload.input_tokens or workload.shared_prefix)):
        return ""
    text = f"By the server's count, a request had {prompt_tokens / answered:,.0f} tokens in"
    text += f" and {output_tokens / answered:,.0f} out"
    cached = [level.cached_tokens for level in result.levels if level.cached_tokens is not None]
    return f"{text}; {sum(cached) / prompt_tokens:.0%} of its input was cached." if cached else f"{text}."


def _chart_lines(result: BenchResult, width: int) -> list[Line]:
    levels = result.levels
    if result.slo or levels[0].rate:
        return load_chart(result, width)
    if len(levels) < 2:
        return []
    speeds = [(str(level.concurrency), level.total_tok_s) for level in levels]
    return [rule("Total tok/s by streams", width), *bars(speeds, "", width)]


def bench_lines(result: BenchResult, against_baseline: str | None, width: int) -> list[Line]:
    levels = result.levels
    run = f"run {result.run}" if result.run else ""
    about = joined(run, result.workload.prompts_text, f"{result.workload.max_tokens} tokens")
    if result.simulated:
        about += " · SIMULATED"
    rows = [rule("Capacity" if result.capacity else "Benchmark", width, dim(about))]
    if limits := result.slo:
        rows += wrapped(f"{limits.target_pct:g}% of requests must meet {limits}.", width, "dim")
    for place, sentence in enumerate(capacity_sentences(result)):
        rows += wrapped(sentence, width, "" if place else "strong")
    table_rows = levels_table(levels, width, result.slo, result.capacity)
    if result.capacity and (chart := load_chart(result, width)):
        rows += [*chart, rule("Levels", width), *table_rows]
    else:
        rows += [*table_rows, *_chart_lines(result, width)]
    rows += wrapped(_lengths_text(result), width)
    for level in levels:
        rows += _flaw_lines(level, levels[0], width)
    if available := result.workload.prompts_available:
        sent = max(level.prompts_sent or 0 for level in levels)
        if sent < available:
            rows += wrapped(f"{sent:,} of the file's {available:,} prompts were sent, the same ones every time.", width)
    rows += note_lines(result.notes, width)
    rows += wrapped(against_baseline or "", width)
    return rows + wrapped(" ".join(levels[0].sample.split()), width, "dim", dim(" sample: "))[:2]


def history_table(benchmarks: Sequence[BenchResult], utc_offset: int, width: int) -> list[Line]:
    """The last level of each benchmark, or that at capacity, newest first."""
    rows = [heading("when", "run", "prompts", "streams", "total tok/s", "per stream", "")]
    for result in benchmarks[:LISTED_BENCHMARKS]:
        level = result.level_at_capacity or result.levels[-1]
        rows.append(
            [
                dim(clock(result.time, utc_offset, "%m-%d %H:%M")),
                str(result.run or "-"),
                result.workload.prompts,
                _load_cell(level, is_marked=level is result.level_at_capacity),
                figure(level.total_tok_s),
                figure(level.decode_tok_s),
                dim("not comparable" if why_not_comparable(result, benchmarks[0]) else ""),
            ]
        )
    return table(rows, "<><>>><", width)
