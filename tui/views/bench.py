"""Benchmarks and comparisons."""

from typing import Any

from servedeck.backends.measure.ab import values_of
from servedeck.backends.measure.bench import P99_SAMPLES
from servedeck.profiles.values import counted
from servedeck.tui.views.text import Cell, Line, dim, ends, figure, heading, line, meter, rule, table, wrapped

Json = dict[str, Any]
LEAST_REACH = 0.15
"""Of the chart, to each side of its middle, so that a small difference looks small."""
_VERDICTS = {"faster": "good", "slower": "warn", "invalid": "bad"}


def _tail(spread: Json) -> str:
    """A p99 of a few samples is only their largest."""
    return figure(spread["p99"]) if spread["samples"] >= P99_SAMPLES else "-"


def levels_table(levels: list[Json], width: int) -> list[Line]:
    wide, drafted = width >= 120, any(level.get("accept_length") for level in levels)
    extra = ("TPOT ms", "gap p50", "gap p99", "cached") if wide else ()
    rows: list[list[Cell]] = [
        heading(
            "streams", "total tok/s", "per stream", "TTFT ms", "p99", *extra, "accept" * drafted, "errors", "suspect"
        )
    ]
    for level in levels:
        gaps = level["chunk_gap_ms"]
        more = (
            (figure(level["tpot_ms"]), figure(gaps["p50"]), _tail(gaps), figure(level["cached_tokens"])) if wide else ()
        )
        accepted = f"{level['accept_length']:.2f}" if level.get("accept_length") else "-" * drafted
        flaws = [(f"{level[key]}/{level['requests']}", "bad" if level[key] else "dim") for key in ("errors", "suspect")]
        speed: list[Cell] = [(figure(level["total_tok_s"]), "strong"), figure(level["decode_tok_s"])]
        rows.append(
            [
                str(level["concurrency"]),
                *speed,
                figure(level["ttft_ms"]["p50"]),
                _tail(level["ttft_ms"]),
                *more,
                accepted,
                *flaws,
            ]
        )
    return table(rows, ">" * len(rows[0]), width)


def bars(entries: list[tuple[str, float | None]], unit: str, width: int) -> list[Line]:
    top = max((value or 0 for _, value in entries), default=0) or 1
    label_width = min(width // 2, max((len(label) for label, _ in entries), default=0))
    size = max(4, min(60, width - label_width - 18))
    return [
        line(
            dim(f" {label[-label_width:]:>{label_width}} "), *meter((value or 0) / top, size), f" {figure(value, unit)}"
        )
        for label, value in entries
    ]


def bench_lines(result: Json, against: str | None, width: int) -> list[Line]:
    levels, workload = result["levels"], result["workload"]
    about = (
        f"run {result['run'] or '-'} · {workload['prompts']} · {workload['max_tokens']} tokens"
        + " · SIMULATED" * result["simulated"]
    )
    rows = [rule("Benchmark", width, dim(about)), *levels_table(levels, width)]
    if len(levels) > 1:
        rows += [
            rule("Total tok/s by streams", width),
            *bars([(str(level["concurrency"]), level["total_tok_s"]) for level in levels], "", width),
        ]
    for level in levels:
        for message, count in level["error_messages"].items():
            rows += wrapped(f"{counted(count, 'error')} at {level['concurrency']}: {message}", width, "bad")
        if level["suspect"]:
            first = f", against {levels[0]['suspect'] / levels[0]['requests']:.0%} at {levels[0]['concurrency']}" * (
                level is not levels[0]
            )
            rows += wrapped(
                f"{level['suspect'] / level['requests']:.0%} suspect at {level['concurrency']} streams{first}.",
                width,
                "bad",
            )
            rows += [line(dim(f"   {excerpt['reason']}: "), excerpt["text"]) for excerpt in level["excerpts"][:2]]
    rows += [row for note in result["notes"] for row in wrapped(note, width, "warn")] + wrapped(against or "", width)
    return rows + wrapped(" ".join(levels[0]["sample"].split()), width, "dim", dim(" sample: "))[:2]


def _strip(values: list[float], low: float, high: float, size: int) -> str:
    cells = ["╌"] * size
    for value in values:
        cells[round((value - low) / (high - low or 1) * (size - 1))] = "●"
    return "".join(cells)


def _interval(result: Json, size: int) -> list[Line]:
    if not result.get("interval_pct"):
        return []
    low, high = result["interval_pct"]
    reach = max(abs(low), abs(high), 3)
    cells = ["━" if low <= (n / (size - 1) * 2 - 1) * reach <= high else " " for n in range(size)]
    cells[round((result["change_pct"] / reach + 1) / 2 * (size - 1))] = "●"
    cells[(size - 1) // 2] = "│"
    return [line(dim(" B-A "), ("".join(cells), "accent"), f"  {low:+.1f}% to {high:+.1f}%", dim("  (│ is 0)"))]


def comparison_lines(result: Json, width: int) -> list[Line]:
    values, size = values_of(result), max(9, min(41, width - 42)) | 1
    everything = [value for side in values for value in side]
    rows = comparison_lines(result["sweep"], width) if result.get("sweep") else []
    rows += [
        rule(
            "Sweep" if len(values) > 2 else "A/B",
            width,
            dim(f"{result['metric']} at concurrency {result['concurrency']}" + " · SIMULATED" * result["simulated"]),
        )
    ]
    closing = wrapped(result.get("left_running", ""), width, "strong")
    if len(values) > 2:
        entries = [(label, side[0] if side else None) for label, side in zip(result["sides"], values, strict=True)]
        verdict = wrapped(result["sentence"], width, "bad") if result.get("verdict") == "invalid" else []
        return rows + bars(entries, "", width) + verdict + closing
    rows += wrapped(
        result.get("sentence") or "Interrupted; the same comparison resumes where it stopped.",
        width,
        _VERDICTS.get(result.get("verdict", ""), "strong"),
    )
    rows += wrapped(result["sides"][1], width, "accent", dim(" B is "))
    middle = (min(everything) + max(everything)) / 2 if everything else 0
    low, high = min([*everything, middle * (1 - LEAST_REACH)]), max([*everything, middle * (1 + LEAST_REACH)])
    for number, (name, side) in enumerate(zip("AB", values, strict=True)):
        accepted = [
            one["accept_length"] for one in result["launches"] if one["side"] == number and one.get("accept_length")
        ]
        figures = " ".join(map(figure, side)) + (f"  accept {accepted[-1]:.2f}" if accepted else "")
        rows += [line(dim(f" {name}   "), (_strip(side, low, high, size), "accent"), f"  {figures}")] if side else []
    rows += [[(" " * 5, ""), *ends([dim(figure(low))], [dim(figure(high))], size)]] if everything else []
    return (
        rows
        + _interval(result, size)
        + [row for note in result.get("notes", []) for row in wrapped(note, width, "warn")]
        + closing
    )
