"""What a launch's plan predicted of its memory, beside what its log says it took."""

from servedeck.backends.protocol.records import PredictedMemory
from servedeck.backends.protocol.report import Report
from servedeck.tui.render.text import Cell, Line, dim, heading, table


def can_compare(predicted: PredictedMemory | None, report: Report) -> bool:
    return predicted is not None and bool(report.memory.weights or (report.kv_tokens and predicted.kv_tokens))


def _gib(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _rounded(tokens: int) -> str:
    return f"{tokens / 1000:,.0f}k" if tokens >= 100_000 else f"{tokens:,}"


def _range_text(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{_rounded(low)}-{_rounded(high)}"


def predicted_text(predicted: PredictedMemory | None, report: Report) -> str:
    if not (predicted and predicted.kv_tokens and report.kv_tokens):
        return ""
    return f"KV {report.kv_tokens:,}, predicted {_range_text(*predicted.kv_tokens)}."


def predicted_lines(predicted: PredictedMemory | None, report: Report, width: int) -> list[Line]:
    if predicted is None or not can_compare(predicted, report):
        return []
    rows: list[list[Cell]] = [heading("", "predicted", "actual")]
    if report.memory.weights:
        rows.append([dim("weights GiB"), _gib(predicted.weights_gib), _gib(report.memory.weights)])
    if predicted.kv_gib is not None and report.memory.kv:
        rows.append([dim("KV GiB"), _gib(predicted.kv_gib), _gib(report.memory.kv)])
    if predicted.kv_tokens and report.kv_tokens:
        low, high = predicted.kv_tokens
        style = "" if low <= report.kv_tokens <= high else "warn"
        rows.append([dim("KV tokens"), _range_text(low, high), (f"{report.kv_tokens:,}", style)])
    return table(rows, "<>>", width)
