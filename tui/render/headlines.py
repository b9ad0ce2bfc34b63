"""The few figures that matter most while a server starts, and while it serves."""

from dataclasses import dataclass

from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import Gpu
from servedeck.backends.protocol.report import Throughput
from servedeck.backends.protocol.traffic import Latencies, Traffic
from servedeck.backends.runs.time_left import TimeLeft
from servedeck.profiles.values import counted
from servedeck.tui.render.launch import LOW_GIB, is_idle
from servedeck.tui.render.text import Line, Span, dim, figure, gib, joined, length, line
from servedeck.tui.render.traffic import milliseconds, percentile, window_text

UNKNOWN = "-"
FULL_KV_SHARE = 0.9


@dataclass(frozen=True)
class Headline:
    """One figure: a tile on a large screen, and a line on a small one."""

    title: str
    number: str = UNKNOWN
    unit: str = ""
    captions: tuple[Span, ...] = ()
    style: str = ""
    brief: str | None = None
    """For a small screen, where the first caption is too long."""


def _unknown(title: str, why: str) -> Headline:
    return Headline(title, captions=(dim(why),), style="dim")


def mean_rate_text(server: Server) -> str:
    """The headline rate is of the last seconds, and swings as requests come and go."""
    traffic = server.traffic
    if traffic is None or not (traffic.window_s and traffic.decode_tok_s):
        return ""
    return f"{window_text(traffic)}: {figure(traffic.decode_tok_s)}"


def _decode(server: Server, throughput: Throughput | None) -> Headline:
    title = "Decode"
    if throughput is None:
        return _unknown(title, "cannot be read")
    if is_idle(server):
        return Headline(title, "0", "tok/s", (dim("idle"),), "dim")
    if throughput.total_tok_s is None:
        return _unknown(title, "measuring")
    each = throughput.per_request_tok_s
    caption = f"{figure(each)} tok/s a request" if each else ""
    brief = f"{figure(each)} a request" if each else ""
    captions = ((caption, ""), dim(mean_rate_text(server) or f"from {throughput.source}"))
    return Headline(title, figure(throughput.total_tok_s), "tok/s now", captions, brief=brief)


def _latency(title: str, traffic: Traffic | None, times: Latencies | None, limit_s: float | None) -> Headline:
    if traffic is None or times is None:
        return _unknown(title, "not reported")
    if times.mean is None:
        return _unknown(title, "none timed yet" if traffic.running else "no requests")
    number, _, unit = milliseconds(times.mean).partition(" ")
    is_over = limit_s is not None and max(times.mean, times.buckets["p95"][0]) >= limit_s * 1000
    limit = f"limit {milliseconds(limit_s * 1000)}" if limit_s else ""
    captions = ((f"p95 {percentile(times, 'p95')}", ""), dim(joined(limit, window_text(traffic))))
    return Headline(title, number, f"{unit} mean", captions, "warn" if is_over else "")


def _requests(server: Server, throughput: Throughput | None, traffic: Traffic | None) -> Headline:
    title = "Requests"
    if throughput is None or throughput.running is None:
        return _unknown(title, "not reported")
    slots = server.report.effective.get("max_running_requests")
    waiting = "" if throughput.queued is None else f"{figure(throughput.queued)} waiting"
    captions = [(joined(waiting, f"{slots} slots" if slots else ""), "warn" if throughput.queued else "")]
    if traffic and traffic.requests is not None:
        errors = "" if traffic.errors is None else counted(traffic.errors, "error")
        captions.append((joined(f"{figure(traffic.requests)} ended", errors), "warn" if traffic.errors else "dim"))
    return Headline(title, figure(throughput.running), "running", tuple(captions), brief=waiting)


def _kv_cache(server: Server, throughput: Throughput | None, traffic: Traffic | None) -> Headline:
    tokens = server.report.kv_tokens
    hits = traffic.cache_hit_pct if traffic else None
    hits_caption = dim("" if hits is None else f"{hits:.0f}% prefix hits")
    if throughput is None or throughput.kv_usage is None:
        if tokens:
            return Headline("KV cache", f"{tokens:,}", "tokens", (dim("use unknown"), hits_caption), "dim")
        return _unknown("KV cache", "not reported")
    pool = f"of {tokens:,} tokens" if tokens else ""
    style = "warn" if throughput.kv_usage >= FULL_KV_SHARE else ""
    percent = f"{throughput.kv_usage * 100:.0f}"
    return Headline("KV cache", percent, "% used", ((pool, ""), hits_caption), style, pool.removesuffix(" tokens"))


def serving_headlines(server: Server, is_stale: bool) -> list[Headline]:
    throughput = server.report.throughput
    traffic = server.traffic
    limits = server.serving.limits if server.serving else None
    headlines = [
        _decode(server, throughput),
        _latency("First token", traffic, traffic.ttft_ms if traffic else None, limits.ttft_s if limits else None),
        _latency("Between tokens", traffic, traffic.itl_ms if traffic else None, limits.tpot_s if limits else None),
        _requests(server, throughput, traffic),
        _kv_cache(server, throughput, traffic),
    ]
    if is_stale:
        return [_unknown(headline.title, "node is stale") for headline in headlines]
    if server.state == "unknown":
        return [_unknown(headline.title, "not answering") for headline in headlines]
    return headlines


def _minutes(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02d}"


def _ready_in(left: TimeLeft | None) -> Headline:
    title = "Ready in about"
    if left and left.is_overdue:
        return Headline(title, captions=(("this phase is overdue", "warn"), dim(f"against {left.basis}")), style="dim")
    if left is None or left.launch_s is None:
        return _unknown(title, "no earlier run to go by")
    return Headline(title, _minutes(left.launch_s), "min", (dim(f"based on {left.basis}"),))


def starting_headlines(server: Server, gpus: list[Gpu], left: TimeLeft | None) -> list[Headline]:
    """`gpus` are the server's own."""
    report = server.report
    weights = _unknown("Weights", "not loaded yet")
    if report.memory.weights is not None:
        weights = Headline("Weights", f"{report.memory.weights:.1f}", "GiB", (dim("on each GPU"),))
    pool = _unknown("KV cache", "not sized yet")
    if report.kv_tokens:
        size = f"{report.memory.kv:.1f} GiB on each GPU" if report.memory.kv else ""
        pool = Headline("KV cache", f"{report.kv_tokens:,}", "tokens", (dim(size),))
    free = _unknown("Free GPU memory", "it holds no GPU")
    least_mib = min((gpu.free_mib for gpu in gpus if gpu.free_mib is not None), default=None)
    if least_mib is not None:
        style = "warn" if least_mib < LOW_GIB * 1024 else ""
        free = Headline("Free GPU memory", gib(least_mib), "GiB", (dim("on its fullest GPU"),), style)
    return [Headline("Starting for", _minutes(server.elapsed_s or 0), "min"), _ready_in(left), weights, pool, free]


def headline_lines(headlines: list[Headline], width: int) -> list[Line]:
    """For a small screen: a line each, with its first caption behind it."""
    rows = []
    for headline in headlines:
        unit = headline.unit.removesuffix(" mean").removesuffix(" now")
        value = f"{headline.number}{'' if unit.startswith('%') else ' '}{unit}"
        caption, style = headline.captions[0] if headline.captions else dim("")
        brief = (caption if headline.brief is None else headline.brief, style or "dim")
        row = line(dim(f" {headline.title:<15}"), (f"{value:<11} ", headline.style or "strong"))
        rows.append([*row, brief] if length([*row, brief]) <= width + 1 else row)
    return rows
