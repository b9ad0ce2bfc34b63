"""What differs between two launches."""

import os

from servedeck.backends.nodes.phase_names import PHASE_NAMES
from servedeck.backends.protocol.cause_names import cause_name
from servedeck.backends.runs.diff import CHOSEN_BY_ENGINE, EXPECTED, MUST_AGREE, Diff, Difference
from servedeck.backends.runs.diff_sides import Section
from servedeck.profiles.values import show_value
from servedeck.tui.render.text import Cell, Line, dim, duration, figure, heading, line, rule, table, wrapped

SHARED_CHARACTERS = 4
"""Of two long values, this much stays before the place where they differ."""
SECTION_NAMES: dict[Section, str] = {
    "flags": "flags",
    "env": "variables",
    "code": "code",
    "model": "model",
    "hardware": "hardware",
}
MEMORY_NAMES = {"weights": "weights", "kv": "KV pool", "graphs": "graphs", "free_at_capture": "free at capture"}


def _side_names(diff: Diff) -> list[str]:
    if diff.a.profile == diff.b.profile:
        return [diff.a.label, diff.b.label]
    return [f"{side.label} {side.profile}".strip() for side in (diff.a, diff.b)]


def _is_engines_choice(difference: Difference) -> bool:
    return difference.remark.startswith(CHOSEN_BY_ENGINE)


def _value_texts(difference: Difference, room: int) -> list[str]:
    """Two values that are too long lose the start that they share."""
    texts = [show_value(difference.a), show_value(difference.b)]
    excess = max(map(len, texts)) - room
    shared = os.path.commonprefix(texts)  # noqa: RUF071  they need not be paths
    cut = min(excess + 1, len(shared) - SHARED_CHARACTERS)
    return [f"…{text[cut:]}" for text in texts] if excess > 0 and cut > 1 else texts


def _row(diff: Diff, difference: Difference, room: int) -> list[Cell]:
    is_expected = difference.remark == EXPECTED
    name = difference.name.replace("_", "-") if difference.section == "flags" else difference.name
    cells: list[Cell] = [dim(name) if is_expected else name]
    values = (difference.a, difference.b)
    for side, value, text in zip((diff.a, diff.b), values, _value_texts(difference, room), strict=True):
        is_marked = value is not None and _is_engines_choice(difference) and side.left_to_engine(difference.name)
        mark = " *" if is_marked else ""
        cells.append((f"{text}{mark}", "dim" if is_expected else "accent"))
    remark = "" if _is_engines_choice(difference) else difference.remark
    return [*cells, (remark, "bad" if remark == MUST_AGREE else "dim")]


def _difference_lines(diff: Diff, width: int) -> list[Line]:
    """One table, so that the columns of all sections line up."""
    if not diff.differences:
        return [line((" No differences.", "good"))]
    room = width // 4
    rows = [heading("", *_side_names(diff), ""), *(_row(diff, one, room) for one in diff.differences)]
    header, *body = table(rows, "<<<<", width, shrink=[0, 1, 2, 3])
    lines = [header]
    for section, name in SECTION_NAMES.items():
        own = [(one, row) for one, row in zip(diff.differences, body, strict=True) if one.section == section]
        if own:
            legend = [dim(f"* {CHOSEN_BY_ENGINE}")] if any(_is_engines_choice(one) for one, _ in own) else []
            lines += [rule(name.capitalize(), width, *legend), *(row for _, row in own)]
    return lines


def _figure_lines(diff: Diff, width: int) -> list[Line]:
    sides = (diff.a, diff.b)
    rows: list[list[Cell]] = [
        heading("", *_side_names(diff)),
        ["outcome", *(cause_name(side.report.cause) if side.report.cause else side.report.state for side in sides)],
    ]
    for phase in {**diff.a.phase_s, **diff.b.phase_s}:
        rows.append([PHASE_NAMES[phase], *(duration(side.phase_s.get(phase)) for side in sides)])
    rows.append(["KV tokens", *(figure(side.report.kv_tokens) for side in sides)])
    for field, name in MEMORY_NAMES.items():
        values_gib = [getattr(side.report.memory, field) for side in sides]
        if any(values_gib):
            rows.append([f"{name}, GiB", *map(figure, values_gib)])
    rows += [[f"tok/s: {one.load}", figure(one.a), figure(one.b)] for one in diff.speeds]
    return table(rows, "<>>", width)


def diff_lines(diff: Diff, width: int) -> list[Line]:
    lines = [*_difference_lines(diff, width), []]
    for label, sections, style in (("same", diff.same, "good"), ("unknown", diff.unknown, "warn")):
        lines += wrapped(", ".join(SECTION_NAMES[one] for one in sections), width, lead=(f" {label}: ", style))
    lines += wrapped(", ".join(diff.folded), width, lead=dim(" left out: "))
    return [
        *lines,
        [],
        rule("Times, memory and speed" if diff.speeds else "Times and memory", width),
        *_figure_lines(diff, width),
    ]
