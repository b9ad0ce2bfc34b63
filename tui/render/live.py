"""The Live pane's smaller panels."""

import os
from collections.abc import Sequence

from servedeck.backends.engines.base import Engine
from servedeck.backends.nodes.log_rows import Row
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.facts import CodeFacts
from servedeck.backends.protocol.readings import Activity, HostReading
from servedeck.backends.runs.run import Run
from servedeck.profiles.values import counted, show_value
from servedeck.tui.render import launch
from servedeck.tui.render.events import event_lines
from servedeck.tui.render.logs import log_line
from servedeck.tui.render.runs import changes_text, outcome
from servedeck.tui.render.text import (
    Cell,
    Line,
    clock,
    dim,
    fit,
    joined,
    left_and_right,
    length,
    line,
    meter,
    table,
    wrapped,
)

MOST_VERSIONS = 4
SHORTEST_VALUE = 10
FULL_RAM_SHARE = 0.9


def short_name(value: str) -> str:
    """The last part of a path. A hub's `owner/name` stays whole."""
    is_path = value.count("/") > 1 or value.startswith(("/", "~", "."))
    return os.path.basename(value.rstrip("/")) if is_path else value


def model_of(server: Server) -> str:
    settings = server.settings
    served = settings.get("served_model_name") or settings.get("alias")
    name = served if isinstance(served, str) else server.engine.flags.models(settings).get("model", "")
    return short_name(name)


def _ram_text(host: HostReading) -> str:
    if host.ram_used_mib is None or not host.ram_total_mib:
        return "-"
    return f"{host.ram_used_mib / 1024:,.0f}/{host.ram_total_mib / 1024:,.0f} GiB"


def _cpu_text(host: HostReading) -> str:
    return "-" if host.cpu_pct is None else f"{host.cpu_pct}%"


def address_line(node: NodeState, server: Server | None, local_port: int | None) -> Line:
    """The model, where it is served, and by which engine."""
    if server is None:
        return []
    address = node.name if node.link == "url" else f"{node.name}:{server.port}"
    version = (server.report.version or "").partition("+")[0]
    model = model_of(server)
    spans = line(" ", (model, "strong"), dim(" · " if model else ""), address)
    if local_port:
        spans += line(dim(" · "), (f"forwarded to local port {local_port}", "good" if server.alive else "dim"))
    spans.append(dim(f" · {server.engine.title} {version}".rstrip()))
    if server.record.launcher:
        spans.append(dim(f" · {server.owner_text}"))
    return spans


def with_host_load(spans: Line, node: NodeState, width: int) -> Line:
    if node.host is None or node.stale:
        return spans
    load = [dim(f"CPU {_cpu_text(node.host)} · RAM {_ram_text(node.host)}")]
    return left_and_right(spans, load, width) if length(spans) + length(load) < width else spans


def host_lines(host: HostReading | None, width: int) -> list[Line]:
    if host is None:
        return [[dim(" No current figures.")]]
    bar = max(1, width - 20)
    cpu = f"{_cpu_text(host)} of {host.cpu_count}" if host.cpu_count else _cpu_text(host)
    ram_share = (host.ram_used_mib or 0) / host.ram_total_mib if host.ram_total_mib else 0
    ram_style = "warn" if ram_share >= FULL_RAM_SHARE else "accent"
    return [
        line(dim(" CPU "), *meter((host.cpu_pct or 0) / 100, bar), f"{cpu:>15}"),
        line(dim(" RAM "), *meter(ram_share, bar, ram_style), f"{_ram_text(host):>15}"),
    ]


def _flag_line(name: str, value: str, was_asked: bool, width: int) -> Line:
    """A long value gives way before the name does."""
    room = min(len(value), max(SHORTEST_VALUE, width - len(name) - 4))
    return left_and_right(
        [dim(f" {name}")], line(" ", *fit(line(value), room), dim("  " if was_asked else " *")), width + 1
    )


def flag_lines(engine: Engine, argv: tuple[str, ...], effective: Settings, width: int) -> list[Line]:
    """The flags that were given, then the engine's key flags that it chose for itself."""
    asked = engine.flags.settings(engine.requested(list(argv)))
    rows = []
    for field in dict.fromkeys([*asked, *engine.flags.key_flags]):
        value = effective.get(field, asked.get(field))
        if value is not None:
            rows.append(_flag_line(field.replace("_", "-"), short_name(show_value(value)), field in asked, width))
    return rows or [[dim(" None are known.")]]


def key_flags_line(server: Server, width: int) -> Line:
    """The engine's key flags in one line, for a narrow screen."""
    settings = server.settings
    spans: Line = []
    for field in server.engine.flags.key_flags:
        pair = line(dim(f" {field.replace('_', '-')} "), f"{show_value(settings.get(field))} ")
        if settings.get(field) is not None and length(spans + pair) <= width:
            spans += pair
    return spans


def since_lines(run: Run, earlier: Run, width: int) -> list[Line]:
    changes = [row for change in run.changes_since(earlier) for row in wrapped(changes_text([change]), width)]
    return [line(dim(" That run: "), outcome(earlier)), *(changes or [[dim(" The same flags and variables.")]])]


def since_line(run: Run, earlier: Run) -> Line:
    changes = changes_text(run.changes_since(earlier))
    return line(dim(f" since run {earlier.number}: "), changes) if changes else []


def _local_edits(code: CodeFacts) -> str:
    if code.edited is None:
        return "unknown"
    return counted(len(code.edited), "file") if code.edited else "none"


def build_lines(run: Run, width: int) -> list[Line]:
    rows: list[list[Cell]] = [[dim(name), version] for name, version in list(run.versions.items())[:MOST_VERSIONS]]
    code = run.facts.code
    if code and code.revision:
        rows.append([dim("revision"), code.revision])
    if code and code.python:
        rows.append([dim("local edits"), _local_edits(code)])
    return table(rows, "<<", width, shrink=[1])


def activity_line(entry: Activity, utc_offset: int) -> Line:
    return line(dim(f" {clock(entry.time, utc_offset)} "), f"{entry.user} {entry.text}")


def activity_lines(entries: Sequence[Activity], utc_offset: int, width: int) -> list[Line]:
    rows = []
    for entry in entries:
        rows += wrapped(f"{entry.user} {entry.text}", width, lead=dim(f" {clock(entry.time, utc_offset)} "))[:2]
    return rows or [[dim(" Nobody has changed anything here yet.")]]


def warning_lines(
    hints: tuple[str, ...], alerts: tuple[ServerEvent, ...], logged: tuple[Row, ...], utc_offset: int, width: int
) -> list[Line]:
    """The newest come last, where they stay in sight."""
    rows = launch.hint_lines(hints, width)
    for event in alerts:
        rows += event_lines(event, clock(event.time, utc_offset), width)
    rows += [log_line(row) for row in logged]
    return rows or [[dim(" None since it became ready. Press 3 for the whole log.")]]


def decoding_facts(server: Server) -> Line:
    throughput = server.report.throughput
    if throughput is None:
        return []
    accepted = f"accept length {throughput.accept_length:.2f}" if throughput.accept_length else ""
    graphs = {True: "decode graphs on", False: "decode graphs OFF", None: ""}[throughput.graphs]
    text = joined("" if launch.is_idle(server) else accepted, graphs)
    return [(f" {text}", "warn" if throughput.graphs is False else "dim")] if text else []
