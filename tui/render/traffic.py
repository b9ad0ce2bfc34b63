"""A ready server's health and traffic as lines."""

from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.traffic import Latencies, Period, Traffic
from servedeck.tui.render.text import (
    STATE_STYLES,
    Cell,
    Line,
    Span,
    dim,
    figure,
    heading,
    length,
    rough_duration,
    table,
    wrapped,
)

HEALTH_STYLES = {"ok": "good", "asleep": "dim", "degraded": "warn", "stalled": "bad"}
_BOTTLENECKS = {"slots": "slots", "kv": "KV cache", "prefill": "prefill", "preemption": "preemption"}


def state_word(server: Server) -> Span:
    """Green means that the server is answering."""
    if server.state == "unknown" and server.serving and server.serving.health == "stalled":  # it is suspended
        return "STALLED", HEALTH_STYLES["stalled"]
    if server.health and server.health != "ok":
        return server.health.upper(), HEALTH_STYLES[server.health]
    return server.state.upper(), STATE_STYLES[server.state]


def milliseconds(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= 100_000:
        return f"{value / 1000:,.0f} s"
    return f"{value / 1000:.3g} s" if value >= 999.5 else f"{round(value, 2):.3g} ms"


def percentile(latencies: Latencies | None, name: str) -> str:
    """As the range of its histogram bucket, since no more is known."""
    if latencies is None or name not in latencies.buckets:
        return "-"
    low, high = latencies.buckets[name]
    if high is None:
        return f"over {milliseconds(low)}"
    if not low:
        return f"under {milliseconds(high)}" if high else "0 ms"
    low_number, _, low_unit = milliseconds(low).partition(" ")
    if milliseconds(high).endswith(f" {low_unit}"):
        return f"{low_number}-{milliseconds(high)}"
    return f"{low / 1000:.3g}-{milliseconds(high)}"


def busiest_gpu(period: Period) -> float | None:
    return max((gpu.util for gpu in period.gpus if gpu.util is not None), default=None)


def window_text(traffic: Traffic) -> str:
    window = rough_duration(traffic.window_s or 0)
    if traffic.basis == "since_launch":
        return f"since launch ({window})" if traffic.window_s else "since launch"
    return f"last {window}" if traffic.window_s else "from now on"


def counts_lines(traffic: Traffic, title: str, width: int) -> list[Line]:
    """Lines break between figures, never inside one."""
    aborted = f" ({traffic.aborted:,} aborted)" if traffic.aborted else ""
    facts = [
        (traffic.requests, f"requests {figure(traffic.requests)}"),
        (traffic.errors, f"errors {figure(traffic.errors)}{aborted}"),
        (traffic.prefill_tok_s, f"prefill {figure(traffic.prefill_tok_s)} tok/s"),
        (traffic.decode_tok_s, f"decode {figure(traffic.decode_tok_s)} tok/s"),
        (traffic.cache_hit_pct, f"prefix hits {traffic.cache_hit_pct or 0:.0f}%"),
        (traffic.preemptions, f"preemptions {figure(traffic.preemptions)}"),
        (traffic.accept_length, f"accept length {traffic.accept_length}"),
        (traffic.joules_per_token, f"about {traffic.joules_per_token or 0:.3g} J a token"),
    ]
    known = [text for value, text in facts if value is not None]
    if not known:
        return []
    rows = [[dim(f" {title}:")]]
    for text in known:
        if length(rows[-1]) + len(text) + 2 > width:
            rows.append([(" ", "")])
        rows[-1].append((f"  {text}", ""))
    return rows


def latency_table(traffic: Traffic, width: int) -> list[Line]:
    distributions = {
        "first token": traffic.ttft_ms,
        "between tokens": traffic.itl_ms,
        "queue wait": traffic.queue_ms,
        "end to end": traffic.e2e_ms,
    }
    rows: list[list[Cell]] = []
    for name, found in distributions.items():
        if found and found.samples:
            percentiles = [percentile(found, which) for which in ("p50", "p95", "p99")]
            rows.append([dim(name), (milliseconds(found.mean), "strong"), *percentiles, dim(figure(found.samples))])
    return table([heading("", "mean", "p50", "p95", "p99", "samples"), *rows], "<>>>>>", width) if rows else []


def health_lines(server: Server, width: int) -> list[Line]:
    """Why a server is unhealthy or in doubt, and its bottleneck. Empty where all is well."""
    rows = []
    serving = server.serving
    if serving and (serving.health != "ok" or serving.is_in_doubt or serving.reason.startswith("No token")):
        style = "warn" if serving.health == "ok" else HEALTH_STYLES[serving.health]
        rows += wrapped(serving.reason, width, style, (" ! ", style))
    if limit := server.bottleneck:
        rows += wrapped(f"Limited by {_BOTTLENECKS[limit.kind]}: {limit.evidence}", width, "warn", (" ! ", "warn"))
        edits = f"{' '.join(limit.fix.edits)}  " if limit.fix.edits else ""
        rows += wrapped(limit.fix.why, width, "dim", lead=(f"   {edits}", "key"))
    return rows


def traffic_lines(server: Server, width: int) -> list[Line]:
    traffic = server.traffic
    if traffic is None or server.serving is None:
        return []
    remarks = [window_text(traffic).capitalize()]
    if traffic.basis == "recorded":
        remarks.append("recorded")
    if server.serving.source == "log":
        remarks.append("from its log")
    if traffic.benchmark:
        remarks.append("with a benchmark")
    rows = [*counts_lines(traffic, ", ".join(remarks), width), *latency_table(traffic, width)]
    wait_s = server.serving.slot_wait_s
    if wait_s is not None:
        now = f", which is now about {milliseconds(wait_s * 1000)}" if wait_s else ""
        rows += wrapped(f"These times leave out the wait for a slot{now}.", width, "warn" if wait_s else "dim")
    if not server.serving.has_keeper and server.run:
        advice = (
            f"Nothing records it. `servedeck watch {server.node} --port {server.port}` gives it history and alerts."
        )
        rows += wrapped(advice, width, "dim", dim(" · "))
    return rows
