"""GPUs: a row each, or a cell each where there are many nodes."""

from servedeck.backends.nodes.state import Gpu, NodeState
from servedeck.backends.operations.choosing import worst_server
from servedeck.tui.render.text import (
    Cell,
    Line,
    Span,
    dim,
    duration,
    figure,
    fit,
    gib,
    line,
    rule,
    wrapped,
)
from servedeck.tui.render.traffic import state_word

PURPOSES = {"weights": "weights", "kv": "KV", "graphs": "graphs", "server": "rest", "other": "other", "free": "free"}


def _memory_parts(node: NodeState, gpu: Gpu) -> list[tuple[str, float]]:
    """The style of each purpose, with its MiB."""
    use = node.memory_by_purpose(gpu)
    return [
        ("weights", use.weights),
        ("kv", use.kv),
        ("graphs", use.graphs),
        ("server", use.other_server_memory),
        ("other", use.other_processes),
    ]


def memory_bar(node: NodeState, gpu: Gpu, width: int) -> Line:
    if not gpu.total_mib or gpu.used_mib is None:
        return fit([dim("MIG: no memory figures" if gpu.mig else "no memory figures")], width)
    spans, used, drawn = [], 0.0, 0
    for purpose, mib in _memory_parts(node, gpu):
        used += mib
        end = min(width, round(used / gpu.total_mib * width))
        spans.append(("▇" * (end - drawn), purpose))
        drawn = end
    return [*spans, ("▇" * (width - drawn), "free")]


def holder_text(node: NodeState, gpu: Gpu, brief: bool) -> Span:
    several = sum(server.alive for server in node.servers) > 1
    ports = {server.id: f":{server.port}" for server in node.servers}
    names = [
        (f"{holder.rank} {ports[holder.server] * several}".strip() or "server")
        if holder.server
        else f"{holder.owner}: {holder.title}" + f" {holder.pid}" * (not brief)
        for holder in sorted(gpu.holders, key=lambda holder: not holder.server)
        if holder.title
    ]
    unknown = gpu.unattributed_mib > 1024 and not gpu.unified
    strangers = unknown or any(not holder.server for holder in gpu.holders)
    return ", ".join(
        [*dict.fromkeys(names), *[f"unattributed {gib(gpu.unattributed_mib)}"] * unknown]
    ), "warn" if strangers else ""


def _row(node: NodeState, gpu: Gpu, prefix: str, bar: int, holder: Span, power: bool) -> Line:
    faded = "dim" if node.stale or gpu.age_s else ""
    tight = gpu.free_mib is not None and gpu.free_mib < 1024
    cells: list[Cell] = [
        (f" {gib(gpu.used_mib) + '/' + gib(gpu.total_mib):>11}", faded),
        (f" {gib(gpu.free_mib):>5}", faded or "warn" * tight),
        (f" {figure(gpu.util, '%'):>4}", faded),
        (f" {figure(gpu.temp_c, 'C'):>4}", faded or "bad" * bool(gpu.throttled)),
        (f" {figure(gpu.power_w, 'W'):>5}" * power, faded),
    ]
    drawn = fit([(gpu.trouble, "bad")], bar) if gpu.problem or gpu.age_s else memory_bar(node, gpu, bar)
    return line(dim(f" {prefix}{gpu.index:<2}"), *drawn, *cells, "  ", holder, dim(" unified" * bool(gpu.unified)))


def gpu_section(nodes: list[NodeState], width: int) -> list[Line]:
    """Grouped by the server that holds them."""
    if not any(node.gpus for node in nodes):
        note = nodes[0].gpu_note or ("Connecting…" if nodes[0].age_s is None else "")
        return [rule("GPU", width), *wrapped(note, width, "dim")]
    name_width = max(len(node.name) + 1 for node in nodes) if len(nodes) > 1 else 0
    holders = {(node.name, gpu.index): holder_text(node, gpu, width < 110) for node in nodes for gpu in node.gpus}
    power = width >= 64
    room = width - name_width - 33 - 6 * power
    bar = max(0, min(64, room - min(max(6, *(len(text) for text, _ in holders.values())), max(6, room - 18))))
    legend = [span for style, label in PURPOSES.items() for span in line(("▇", style), dim(f" {label}  "))]
    titles = (
        f" {'#':<{name_width + 2}}{'memory'[:bar]:<{bar}} {'used GiB':>11} "
        f"{'free':>5} util temp{' power' * power}  holder"
    )
    rows = [rule("GPU", width, *legend[:-1], dim(" free")), [dim(titles)]]
    troubles: dict[str, list[str]] = {}
    for node in nodes:
        for gpu in sorted(node.gpus, key=lambda g: next((h.server for h in g.holders if h.server), "~")):
            rows.append(
                _row(
                    node,
                    gpu,
                    node.name.ljust(name_width) if name_width else "",
                    bar,
                    holders[node.name, gpu.index],
                    power,
                )
            )
            if gpu.trouble and not (gpu.problem or gpu.age_s):
                troubles.setdefault(gpu.trouble, []).append(f"{node.name + '/' if name_width else ''}{gpu.index}")
    return rows + [line((f" GPU {', '.join(which)}: {trouble}", "bad")) for trouble, which in troubles.items()]


def gpu_details(node: NodeState, width: int) -> list[Line]:
    rows = [rule("Memory by purpose, GiB", width)]
    for gpu in node.gpus:
        parts = [f"{PURPOSES[purpose]} {gib(mib)}" for purpose, mib in _memory_parts(node, gpu) if mib >= 52]
        holders = [f"{holder} {gib(holder.mib)}" for holder in gpu.holders if not holder.server]
        rows += wrapped("  ".join([gpu.name or "", *parts, *holders]), width, lead=dim(f" {gpu.index:<2}"))
    return rows


def node_status(node: NodeState) -> Span:
    if node.stale:
        return f"STALE {duration(node.age_s)}", "warn"
    if node.age_s is None:
        return ("UNREACHABLE", "bad") if node.error else ("connecting", "dim")
    worst = worst_server(node.servers)
    return state_word(worst) if worst else dim("no server")


def has_trouble(node: NodeState) -> bool:
    return node_status(node)[1] in ("bad", "warn") or any(gpu.trouble for gpu in node.gpus)


def node_row(node: NodeState, name_width: int) -> Line:
    """One cell for each GPU, as full as its memory."""

    def cell(gpu: Gpu) -> Span:
        if gpu.trouble or gpu.used_mib is None or not gpu.total_mib:
            return ("!" if gpu.trouble else "?"), "bad"
        ours = any(holder.server for holder in gpu.holders)
        return "▁▂▃▄▅▆▇"[
            min(6, gpu.used_mib * 7 // gpu.total_mib)
        ], "dim" if node.stale else "accent" if ours else "warn" if gpu.holders else "rule"

    server = worst_server(node.servers)
    rate = (
        sum(s.report.throughput.total_tok_s or 0 for s in node.servers if s.report.throughput) if not node.stale else 0
    )
    detail = (
        (server.report.cause or server.report.phase or "").replace("_", " ")
        if server and server.state in ("failed", "starting")
        else ""
    )
    role = f" {server.record.role}" if server and server.record.role and server.state != "ready" else ""
    about = (
        f"{server.name or server.engine.title}{role}  {detail or figure(rate, ' tok/s') * bool(rate)}" if server else ""
    )
    about = node.error.split("\n")[0].partition(": ")[2] if node.error else about
    return [
        *fit(line(f" {node.name}"), name_width + 2),
        *fit([node_status(node)], 12),
        *fit([*map(cell, node.gpus)], max(8, len(node.gpus))),
        dim(f"  {about}"),
    ]
