"""Allreduce results and GPU topology, as lines for a pane or a terminal."""

from collections import Counter
from collections.abc import Sequence

from servedeck.backends.protocol.probe_results import (
    Link,
    LinkPath,
    PairSpeed,
    ProbeResult,
    SizeTiming,
    Topology,
    Variant,
    sums_are_right,
)
from servedeck.tui.render.bench_lines import bars
from servedeck.tui.render.text import Cell, Line, dim, figure, heading, length, meter, rule, size_text, table, wrapped

SLOWEST_PAIRS = 8
_PATH_NAMES: dict[LinkPath, str] = {
    "NV": "NVLink",
    "PIX": "one PCIe switch",
    "PXB": "several switches",
    "PHB": "host bridge",
    "NODE": "same socket",
    "SYS": "across sockets",
}
_PATH_STYLES: dict[LinkPath | None, str] = {"NV": "good", "PIX": "good", "SYS": "dim"}
_TRANSPORT_NAMES = {"P2P": "GPU to GPU", "SHM": "host memory", "NET": "network"}


def _size_cells(size: SizeTiming, is_wide: bool, has_graphs: bool) -> list[Cell]:
    return [
        size_text(size.bytes),
        (size.label or "", "accent"),
        (figure(size.latency_us), "strong"),
        dim("-".join(map(figure, size.range_us)) if is_wide else ""),
        figure(size.graph_latency_us) if has_graphs else "",
        f"{size.algbw_gb_s:.2f}" if is_wide else "",
        f"{size.busbw_gb_s:.2f}",
        ("ok", "good") if size.correct else ("WRONG", "bad"),
    ]


def _sizes_table(sizes: Sequence[SizeTiming], width: int) -> list[Line]:
    is_wide = width >= 100
    has_graphs = any(size.graph_latency_us for size in sizes)
    has_labels = any(size.label for size in sizes)
    names = heading(
        "size",
        "for" if has_labels else "",
        "eager us",
        "range" if is_wide else "",
        "graph us" if has_graphs else "",
        "algbw" if is_wide else "",
        "busbw GB/s",
        "sums",
    )
    head, *body = table([names, *(_size_cells(size, is_wide, has_graphs) for size in sizes)], "><>>>>><", width)
    room = width - length(head) - 2
    meter_width = max(0, min(30, room))
    top = max(size.busbw_gb_s for size in sizes)
    rows = [head]
    for cells, size in zip(body, sizes, strict=True):
        rows.append([*cells, (" ", ""), *meter(size.busbw_gb_s / top, meter_width)])
    return rows


def _transports_text(result: ProbeResult) -> str:
    counts = Counter(via for _, _, via in result.transports)
    return ", ".join(f"{count} via {via} ({_TRANSPORT_NAMES.get(via[:3], '?')})" for via, count in counts.items())


def _link_cell(link: Link | None) -> Cell:
    if link is None:
        return dim("·")
    text: str = link.path or "?"
    if link.p2p is False:
        text += "*"
    return text, _PATH_STYLES.get(link.path, "")


def _lanes_cell(now: int | None, most: int | None) -> Cell:
    if now and most and now < most:
        return f"x{now} of x{most}: narrowed", "bad"
    return dim(f"x{now}" if now else "-")


def topology_lines(topology: Topology | None, width: int) -> list[Line]:
    if not topology or not topology.links:
        return []
    links = {frozenset((link.a, link.b)): link for link in topology.links}
    gpus = range(len(topology.widths))
    rows = [heading("", *map(str, gpus), "link")]
    for gpu in gpus:
        cells = [_link_cell(links.get(frozenset((gpu, other)))) for other in gpus]
        rows.append([dim(str(gpu)), *cells, _lanes_cell(*topology.widths[gpu])])
    paths = {link.path for link in topology.links}
    legend = [f"{path} {name}" for path, name in _PATH_NAMES.items() if path in paths]
    if any(link.p2p is False for link in topology.links):
        legend.append("* no P2P")
    return [
        rule("Topology", width),
        *table(rows, "<" * len(rows[0]), width),
        *wrapped(" · ".join([*legend, *topology.iommu]), width, "dim"),
    ]


def _log_lines(logs: Sequence[str] | None, width: int) -> list[Line]:
    return [line for log in logs or () for line in wrapped(log, width, lead=dim(" Log: "))]


def _variant_cells(label: str, measured: Variant | ProbeResult, is_winner: bool) -> list[Cell]:
    if not sums_are_right(measured.sizes):
        remark = ("WRONG SUMS", "bad")
    elif measured.error:
        remark = ("failed", "bad")
    else:
        remark = ("winner" if is_winner else "", "good")
    latency_us = measured.sizes[0].serving_latency_us if measured.sizes else None
    peak_gb_s = max((size.busbw_gb_s for size in measured.sizes), default=None)
    return [label, figure(latency_us), figure(peak_gb_s), remark]


def _variants_table(result: ProbeResult, variants: Sequence[Variant], width: int) -> list[Line]:
    rows = [
        heading("setting", "smallest, us", "peak GB/s", ""),
        _variant_cells("as the server runs", result, is_winner=False),
        *(_variant_cells(variant.label, variant, variant.env == result.winner) for variant in variants),
    ]
    lines = [rule("Variants", width), *table(rows, "<>><", width, shrink=[3])]
    for variant in variants:
        lines += wrapped(variant.error or "", width, "bad", lead=dim(f" {variant.label}: "))
        lines += _log_lines(variant.logs, width)
    return lines


def _pairs_lines(pairs: Sequence[PairSpeed], sentence: str, width: int) -> list[Line]:
    by_speed = sorted(pairs, key=lambda pair: pair.busbw_gb_s)
    shown = by_speed[:SLOWEST_PAIRS]
    if len(by_speed) > SLOWEST_PAIRS:
        shown.append(by_speed[-1])
    return [
        rule("Pairs", width, dim("the slowest, and the fastest")),
        *wrapped(sentence, width, "strong"),
        *bars([(f"{pair.gpus[0]}-{pair.gpus[1]}", pair.busbw_gb_s) for pair in shown], " GB/s", width),
    ]


def _title(result: ProbeResult, width: int) -> Line:
    is_nccl = result.backend == "nccl"
    about = ["NCCL" if is_nccl else "gloo on CPUs, not a GPU result", f"{result.world_size} ranks"]
    if result.gpus and len(result.nodes) == 1:
        about.append(f"GPUs {','.join(map(str, result.gpus))}")
    if result.busy:
        about.append("beside a server")
    if result.simulated:
        about.append("SIMULATED")
    return rule("Allreduce", width, (" · ".join(about), "dim" if is_nccl else "warn"))


def probe_lines(result: ProbeResult, width: int) -> list[Line]:
    rows = [_title(result, width), *wrapped(result.error or "", width, "bad"), *_log_lines(result.logs, width)]
    if result.sizes:
        rows += wrapped(result.interpretation.sentence, width, "strong" if sums_are_right(result.sizes) else "bad")
    if result.variants is not None:
        rows += [*_variants_table(result, result.variants, width), rule("By size", width)]
    if result.sizes:
        rows += _sizes_table(result.sizes, width)
    rows += wrapped(_transports_text(result), width, lead=dim(" NCCL's connections: "))
    for note in result.notes:
        rows += wrapped(note, width, "dim")
    if result.pairs is not None:
        rows += _pairs_lines(result.pairs, result.pairs_sentence or "", width)
    return rows + topology_lines(result.topology, width)
