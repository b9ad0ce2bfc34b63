"""Log rows."""

from servedeck.backends.nodes.logbook import Row
from servedeck.tui.render.text import Line, dim, line

_STYLES = {"error": "bad", "progress": "accent", "rate": "dim", "noise": "dim"}


def log_line(row: Row, source: str = "", search: str = "", shift: int = 0, numbered: bool = False) -> Line:
    if row.kind == "gap":
        return line((f" ··· {row.text}; enter loads more, and / searches it on the node ···", "warn"))
    ranks = f"×{len(row.ranks)}" if len(row.ranks) > 1 else "".join(row.ranks)[-12:]
    head = (
        f" {row.line or '':>5}" * numbered
        + f" {row.clock[-8:] if ':' in row.clock else row.clock:<8} {source}{ranks:<4}"
    )
    text, style = row.text[shift : shift + 600], _STYLES.get(row.kind, "")
    at = text.lower().find(search.lower()) if search else -1
    if at < 0:
        return line(dim(head + " " * (not head.endswith(" "))), (text, style))
    end = at + len(search)
    return line(
        dim(head + " " * (not head.endswith(" "))),
        (text[:at], style),
        (text[at:end], "key+selected"),
        (text[end:], style),
    )


def merged(books: dict[str, list[Row]], count: int) -> list[tuple[str, Row]]:
    """The last rows of several servers' logs in order of time. A row with no time keeps that of the one before it."""
    width, timed = max(map(len, books), default=0) + 1 if len(books) > 1 else 0, []
    for source, rows in books.items():
        moment = ""
        for row in rows[-count:]:
            moment = row.clock or moment
            timed.append((moment if width else "", source.ljust(width) if width else "", row))
    return [(source, row) for _, source, row in sorted(timed, key=lambda entry: entry[0])[-count:]] if count > 0 else []
