"""A launch's memory: as it is estimated beforehand, and beside what it really took."""

from servedeck.backends.engines.sizing.estimate import Estimate, MemoryParts
from servedeck.tui.render.text import Line, Span, dim, fit, length, line, number_range, size_text, stacked_bar, wrapped

WIDEST_BAR = 100
_SHORT_NAMES = {"KV cache": "KV", "other processes": "others"}


def _shares(parts: MemoryParts) -> list[tuple[str, str, float]]:
    """Each with its style and its name, in the colours of the GPUs' own bars."""
    return [
        ("weights", "weights", parts.weights),
        ("kv", "KV cache", parts.kv),
        ("graphs", "state", parts.state),
        ("server", "overhead", parts.overhead),
        ("other", "other processes", parts.others),
        ("free", "free", max(0, parts.free)),
    ]


def _bar(parts: MemoryParts, width: int) -> Line:
    """If the launch needs more memory than there is, the whole bar stands for what it needs."""
    scale = max(parts.total, parts.total - parts.free) or 1
    spans = stacked_bar([(style, gib) for style, _, gib in _shares(parts)], scale, width)
    return [(text, style) for text, style in spans if text]


def _gib(gib: float) -> str:
    return f"{gib:.2f}" if gib < 1 else f"{gib:.1f}"


def _legend(parts: MemoryParts, width: int, indent: Span) -> list[Line]:
    rows = _legend_rows(parts, width, indent, {})
    return rows if len(rows) == 1 else _legend_rows(parts, width, indent, _SHORT_NAMES)


def _legend_rows(parts: MemoryParts, width: int, indent: Span, names: dict[str, str]) -> list[Line]:
    entries = []
    for style, name, gib in _shares(parts):
        if style == "free" and parts.free <= -0.05:
            entries.append([(f"{_gib(-parts.free)} too much", "bad")])
        elif gib >= 0.05 or style in ("weights", "free"):
            entries.append(line(("▇", style), dim(f" {names.get(name, name)} "), _gib(gib)))
    rows: list[Line] = []
    for entry in entries:
        if rows and length(rows[-1]) + 2 + length(entry) <= width:
            rows[-1] += [("  ", ""), *entry]
        else:
            rows.append([indent, *entry])
    return [fit(row, width) if length(row) > width else row for row in rows]


def _where(memory: Estimate, parts: MemoryParts) -> str:
    indexes = [device.index for device in memory.devices if device.index is not None]
    if not indexes:
        each = f" for each of {len(memory.devices)} ranks" if len(memory.devices) > 1 else ""
        return f"{parts.total:.1f} GiB of host memory{each}"
    if len(indexes) == 1:
        return f"{parts.total:.1f} GiB of GPU {indexes[0]}"
    return f"{parts.total:.1f} GiB on each of GPUs {number_range(sorted(indexes), ', ')}"


def _bar_lines(memory: Estimate, width: int, lead: Span = (" ", "")) -> list[Line]:
    if memory.parts is None:
        return []
    where = f"  {_where(memory, memory.parts)}"
    room = max(8, min(WIDEST_BAR, width - len(lead[0]) - len(where) - 1))
    indent = (" " * len(lead[0]), "")
    return [[lead, *_bar(memory.parts, room), dim(where)], *_legend(memory.parts, width, indent)]


def tokens_text(memory: Estimate) -> str:
    if not memory.kv_tokens:
        return ""
    low, high = memory.kv_tokens
    tokens = f"{high:,}" if low == high else f"{low:,} to {high:,}"
    each = f" in each of {memory.replicas} replicas" if memory.replicas > 1 else ""
    return f"{tokens} KV tokens{each}"


def _requests_text(memory: Estimate, most: int = 3) -> str:
    """As in `12 requests of 32,768 tokens, or 3 of 131,072`."""
    holding = [requests for requests in memory.requests if requests.count]
    longest_of_each = list({requests.count: requests for requests in holding}.values())[-most:]
    if not longest_of_each:
        return ""
    first, *others = longest_of_each
    texts = [f"{first.count:,} {'request' if first.count == 1 else 'requests'} of {first.tokens:,} tokens"]
    texts += [f"{requests.count:,} of {requests.tokens:,}" for requests in others]
    return ", or ".join(texts)


def _source_text(memory: Estimate) -> str:
    if memory.weights_from:
        return f"from run {memory.weights_from}"
    corrected = f" and run {memory.overhead_from}" if memory.overhead_from else ""
    return f"from the model's files{corrected}"


def verdict(memory: Estimate) -> Span:
    if memory.verdict == "fits":
        return ("It fits, but only just.", "warn") if memory.is_cramped else ("It fits.", "good")
    if memory.verdict == "unknown":
        return "It is not known whether it fits.", "warn"
    if memory.is_refused:
        return "It cannot start as it is.", "bad"
    if memory.is_certain_to_fail:
        return "It does not fit as it is.", "bad"
    return "It is likely to fail.", "bad"


def _why_style(memory: Estimate) -> str:
    if memory.fails:
        return "bad"
    return "dim" if memory.fits_well else "warn"


def estimate_lines(memory: Estimate, width: int, lead: Span = (" ", ""), with_why: bool = True) -> list[Line]:
    """The bar, what the cache would hold, and what is wrong."""
    indent = " " * len(lead[0])
    if memory.is_refused:
        return wrapped(memory.why, width, "bad", lead)
    if memory.parts is None:
        return wrapped(f"No estimate. {memory.why}", width, "dim", lead)
    rows = _bar_lines(memory, width, lead)
    if memory.kv_tokens and not memory.fails:
        requests = _requests_text(memory, most=2)
        holds = f": {requests}" if requests else ""
        rows += wrapped(f"Estimate {_source_text(memory)}: {tokens_text(memory)}{holds}.", width, lead=indent)
    if with_why:
        rows += wrapped(memory.why, width, _why_style(memory), indent)
    return rows


def brief_lines(memory: Estimate, width: int) -> list[Line]:
    """Two rows: the bar, and its legend or else what is wrong."""
    if memory.is_refused:
        return wrapped(memory.why, width, "bad", " ")[:2]
    rows = _bar_lines(memory, width)
    return rows[:2] if memory.fits_well else [*rows[:1], line((f" {memory.why}", _why_style(memory)))]


def _field(name: str) -> Span:
    return dim(f" {name:<10}")


def _cache_text(memory: Estimate) -> str:
    cache = memory.cache
    if cache is None:
        return "unknown"
    text = f"{cache.token_bytes:,.0f} bytes a token ({memory.formula})"
    if cache.window_bytes:
        text += f", of which {cache.window_bytes:,.0f} only for the last {cache.window:,} tokens"
    if cache.state_bytes:
        text += f", and {size_text(cache.state_bytes)} of state a request"
    return text


def fit_lines(memory: Estimate, width: int) -> list[Line]:
    """All that is known, as `fit` prints it."""
    weights = "unknown" if memory.weights_gib is None else f"{memory.weights_gib:.2f} GiB"
    text, style = verdict(memory)
    rows = wrapped(f"{text} {memory.why}", width, style)
    rows += [[], line(_field("weights"), weights)]
    rows += wrapped(_cache_text(memory), width, lead=_field("KV cache"))
    rows += _bar_lines(memory, width, _field("memory"))
    if memory.kv_tokens:
        rows += wrapped(tokens_text(memory), width, "strong", _field("holds"))
        rows += wrapped(_requests_text(memory), width, lead=_field("at once"))
    if memory.parts:
        basis = f"An estimate {_source_text(memory)}. {memory.assumptions_text}"
        rows += wrapped(basis, width, "dim", _field(""))
    return rows
