"""The parts of a GPU's row: its memory bar, who holds it, and its faults."""

from servedeck.backends.nodes.state import Gpu, NodeState
from servedeck.tui.render.text import Line, Span, dim, fit, gib, length, line, rough_duration, stacked_bar, wrapped

UNATTRIBUTED_MIB = 1024
MOST_OTHER_PROCESSES = 4
PURPOSES = {
    "weights": "weights",
    "kv": "KV cache",
    "graphs": "graphs",
    "server": "other server memory",
    "other": "other processes",
    "free": "free",
}


def memory_parts(node: NodeState, gpu: Gpu) -> list[tuple[str, float]]:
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
    used = stacked_bar(memory_parts(node, gpu), gpu.total_mib, width)
    return [*used, ("▇" * (width - length(used)), "free")]


def holder_text(node: NodeState, gpu: Gpu) -> Span:
    """With several servers on the node, each has its port."""
    has_several = sum(server.alive for server in node.servers) > 1
    ports = {server.id: f":{server.port}" if has_several else "" for server in node.servers}
    names = [f"{holder.rank} {ports[holder.server]}".strip() or "server" for holder in gpu.holders if holder.server]
    others = [f"{holder.owner}: {holder.title}" for holder in gpu.holders if holder.title and not holder.server]
    if gpu.unattributed_mib > UNATTRIBUTED_MIB and not gpu.unified:
        others.append(f"unattributed {gib(gpu.unattributed_mib)} GiB")
    return ", ".join(dict.fromkeys([*names, *others])), "warn" if others else "dim"


def trouble_lines(nodes: list[NodeState]) -> list[Line]:
    """A GPU that does not answer says so in its own row."""
    troubles: dict[str, list[str]] = {}
    for node in nodes:
        for gpu in node.gpus:
            if gpu.trouble and not (gpu.problem or gpu.age_s):
                name = f"{node.name}/{gpu.index}" if len(nodes) > 1 else str(gpu.index)
                troubles.setdefault(gpu.trouble, []).append(name)
    return [line((f" GPU {', '.join(which)}: {trouble}", "bad")) for trouble, which in troubles.items()]


def _brief(command: str) -> str:
    """Without the program's folder."""
    program, space, arguments = command.partition(" ")
    return f"{program.rpartition('/')[2]}{space}{arguments}"


def other_process_lines(node: NodeState, width: int, is_whole: bool = False) -> list[Line]:
    """The processes on its GPUs that belong to no server. Unless `is_whole`, only a few, cut to a line each."""
    rows = []
    others = {holder.pid: holder for gpu in node.gpus for holder in gpu.holders if holder.command}
    for pid, holder in others.items():
        indexes = ", ".join(str(gpu.index) for gpu in node.gpus if any(other.pid == pid for other in gpu.holders))
        age = f", running for {rough_duration(max(0, node.now - holder.started))}" if holder.started else ""
        who = f"GPU {indexes}: pid {pid} of {holder.owner}{age}:"
        if is_whole:
            rows += wrapped(f"{who} {holder.command}", width, "dim")
        else:
            rows.append(line((f" {who}", "warn"), dim(f" {_brief(holder.command or '')}")))
    if is_whole or len(rows) <= MOST_OTHER_PROCESSES:
        return rows
    return [
        *rows[: MOST_OTHER_PROCESSES - 1],
        [dim(f" and {len(rows) - MOST_OTHER_PROCESSES + 1} more processes; z on Live shows all")],
    ]
