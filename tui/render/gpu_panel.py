"""A node's GPUs: a row each, or two to a row on a small screen.

The figures that change every second come first in a row, since a row is sent up to its last change.
"""

from dataclasses import dataclass, replace

from servedeck.backends.nodes.recent import GPU_STEPS, STEP_S
from servedeck.backends.nodes.state import Gpu, NodeState
from servedeck.tui.render.gpus import (
    PURPOSES,
    holder_text,
    memory_bar,
    memory_parts,
    other_process_lines,
    trouble_lines,
)
from servedeck.tui.render.text import Line, dim, figure, fit, gib, length, line, rule, sparkline, table, wrapped

TIGHT_MIB = 1024
LONGEST_BAR = 64
SHORTEST_BAR = 12
STEPS_A_MINUTE = round(60 / STEP_S)


@dataclass(frozen=True)
class GpuView:
    """The nodes whose GPUs are shown, and the launch in view, whose memory is shown by purpose."""

    nodes: tuple[NodeState, ...]
    launch_id: str | None
    """With None, the memory of every server is shown by purpose."""
    has_whole_commands: bool = False

    def without_other_servers(self, node: NodeState) -> NodeState:
        if self.launch_id is None:
            return node
        return replace(node, servers=tuple(server for server in node.servers if server.launch_id == self.launch_id))


def memory_legend(is_brief: bool) -> Line:
    brief = {"kv": "KV", "other": "others"}
    spans = []
    for style, label in PURPOSES.items():
        spans += [("▇", style), dim(f" {brief.get(style, label) if is_brief else label}"), ("  ", "")]
    return spans[:-1]


def _figures(node: NodeState, gpu: Gpu, text: str) -> Line:
    if node.stale or gpu.age_s:
        return [dim(text)]
    return [(text, "bad" if gpu.throttled else "")]


def _bar(node: NodeState, gpu: Gpu, width: int) -> Line:
    return fit([(gpu.trouble, "bad")], width) if gpu.problem or gpu.age_s else memory_bar(node, gpu, width)


def _used_text(gpu: Gpu) -> str:
    return f"{gib(gpu.used_mib)}/{gib(gpu.total_mib)}"


def _row_figures(node: NodeState, gpu: Gpu, name: str) -> Line:
    load = f"{figure(gpu.util, '%'):>5}{figure(gpu.temp_c, '°C'):>6}{figure(gpu.power_w, ' W'):>7}"
    free = f"{gib(gpu.free_mib):>6} "
    is_tight = gpu.free_mib is not None and gpu.free_mib < TIGHT_MIB and not node.stale
    memory = [(free, "warn")] if is_tight else _figures(node, gpu, free)
    return [*_figures(node, gpu, f" {name}{gpu.index:>2}{load}{_used_text(gpu):>13}"), *memory]


def _notes(view: GpuView, width: int) -> list[Line]:
    return [
        *trouble_lines(list(view.nodes)),
        *(row for node in view.nodes for row in other_process_lines(node, width, view.has_whole_commands)),
    ]


def _why_no_gpus(node: NodeState, width: int) -> list[Line]:
    return wrapped(node.gpu_note or ("Connecting…" if node.age_s is None else "It has no GPU."), width, "dim")


def gpu_rows(view: GpuView, width: int) -> list[Line]:
    """A heading, then a row for each GPU: its figures, its recent use, its memory bar and who holds it."""
    cards = [(node, gpu) for node in view.nodes for gpu in node.gpus]
    if not cards:
        return _why_no_gpus(view.nodes[0], width)
    name_width = max(len(node.name) + 1 for node in view.nodes) if len(view.nodes) > 1 else 0
    holders = [holder_text(node, gpu) for node, gpu in cards]
    titles = f" {'':{name_width}} #{'use':>5}{'temp':>6}{'power':>7}{'used GiB':>13}{'free':>6} "
    holders_width = min(24, max(len("held by"), *(len(text) for text, _ in holders)))
    room = width - len(titles) - holders_width - 2
    steps = 0
    if room >= 3 * SHORTEST_BAR and not view.has_whole_commands:
        steps = min(GPU_STEPS, room // 3 // STEPS_A_MINUTE * STEPS_A_MINUTE)  # a third of the room, in whole minutes
    bar = max(SHORTEST_BAR // 2, min(LONGEST_BAR, room - steps - 2))
    use_name = f"use, {steps / STEPS_A_MINUTE:.2g} min"
    use_title = f" {use_name:>{steps}} " if steps else ""
    rows = [[dim(f"{titles}{use_title} {'memory':<{bar}}  held by")]]
    own = {node.name: view.without_other_servers(node) for node in view.nodes}
    for (node, gpu), holder in zip(cards, holders, strict=True):
        recent = (f" {sparkline(gpu.recent_util, 100, steps)} ", "area") if steps else ""
        figures = _row_figures(node, gpu, node.name.ljust(name_width) if name_width else "")
        unified = dim(", unified memory") if gpu.unified else ""
        rows.append(line(*figures, recent, " ", *_bar(own[node.name], gpu, bar), "  ", holder, unified))
    return rows + _notes(view, width)


def gpu_pairs(view: GpuView, width: int) -> list[Line]:
    """Two GPUs to a row, for a short screen."""
    node = view.nodes[0]
    own = view.without_other_servers(node)
    half = width // 2

    def cell(gpu: Gpu) -> Line:
        load = f"{figure(gpu.util, '%'):>5}{figure(gpu.temp_c, '°'):>4}"
        figures = _figures(node, gpu, f" {gpu.index}{load}{_used_text(gpu):>11} ")
        return fit([*figures, *_bar(own, gpu, max(1, half - length(figures)))], half)

    count = (len(node.gpus) + 1) // 2
    left = [cell(gpu) for gpu in node.gpus[:count]]
    right = [cell(gpu) for gpu in node.gpus[count:]]
    rows = [[*first, (" ", ""), *second] for first, second in zip(left, [*right, []], strict=False)]
    return rows + _notes(view, width)


def gpu_strip(view: GpuView, width: int) -> list[Line]:
    """Only each GPU's used memory, for a short screen on which a failure needs the room."""
    node = view.nodes[0]
    cells = [
        line(dim(f" {gpu.index}:"), (f" {gib(gpu.used_mib):<5}", "strong" if gpu.holders else "")) for gpu in node.gpus
    ]
    count = max(1, width // max(map(length, cells)))
    rows = [[span for cell in cells[first : first + count] for span in cell] for first in range(0, len(cells), count)]
    return rows + _notes(view, width)


def gpu_details(view: GpuView, width: int) -> list[Line]:
    """The rows, with each purpose in figures."""
    rows = [[dim(name) for name in ("#", *list(PURPOSES.values())[:-1], "model")]]
    for node in view.nodes:
        own = view.without_other_servers(node)
        rows += [
            line(str(gpu.index), *(gib(mib) for _, mib in memory_parts(own, gpu)), gpu.name or "-") for gpu in node.gpus
        ]
    if len(rows) == 1:
        return gpu_rows(view, width)
    return [*gpu_rows(view, width), [], rule("Memory by purpose, GiB", width), *table(rows, ">>>>>><", width, [6])]
