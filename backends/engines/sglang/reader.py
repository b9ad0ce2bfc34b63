"""Reads SGLang's log, 0.4 to 1.0. Versions are told by the shape of their lines."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from servedeck.backends.engines.reading.dumps import parse_dump
from servedeck.backends.engines.reading.entries import LogEntry, captured, on
from servedeck.backends.engines.reading.launch_tracker import MAX_RANKS
from servedeck.backends.engines.reading.numbers import NUMBER, finite_number, parse_number
from servedeck.backends.engines.reading.patterns import Patterns
from servedeck.backends.engines.reading.reader import LogReader
from servedeck.backends.engines.sglang.graphs import graph_settings
from servedeck.backends.engines.sglang.log_patterns import FAILURE_PATTERNS, FOLLOWER_READY, HINTS, NOTES
from servedeck.backends.protocol.report import Memory, Progress, Throughput

LOW_HEADROOM_GIB = 1.5
RATE_WINDOW_S = 10
"""A data-parallel rank whose last line is older than this, against the newest, has gone idle."""
_CAPTURE_KINDS = {"": "decode", "draft decode": "draft"}
_RUST_HEADER = r"^ ?(?:DEBUG|INFO|WARN|ERROR) \w+(?:::\w+)*: "
"""The header of the Rust front end, without its time, which `unwrap` has already removed as a collector's prefix."""
_DEVICE = r"(?:cuda|musa|mlu|[a-z]pu)"
_POOL_LABEL = r".{0,40}"
"""A model with several pools names each, as in `SWA KV Cache`."""


@dataclass
class _LowestFree:
    """The least GiB that any rank had free, at each point of a launch."""

    before_weights: float | None = None
    after_pool: float | None = None
    at_capture: float | None = None
    at_ready: float | None = None


def _lower(known: float | None, logged: float | None) -> float | None:
    return min((gib for gib in (known, logged) if gib is not None), default=None)


def _add(by_rank: dict[str, float], rank: str, gib: float | None) -> None:
    if gib is not None and len(by_rank) < MAX_RANKS:
        by_rank[rank] = by_rank.get(rank, 0) + gib


def _free_gib(match: re.Match[str]) -> float | None:
    return parse_number(match.string, "avail mem=")


def _batch_fields(text: str) -> dict[str, str]:
    """The `name: value` pairs of a batch line."""
    fields = {}
    for part in re.sub(r"^.*?batch\S*( \[\d+\],)? ", "", text).split(", "):
        name, _, value = part.rpartition(": ")
        fields[name.strip()] = value
    return fields


def _column(batches: list[dict[str, str]], name: str) -> list[float]:
    values = [finite_number(batch.get(name, "")) for batch in batches]
    return [value for value in values if value is not None]


class SGLangReader(LogReader):
    """Follows each rank through the launch, and adds up the memory that it logs."""

    engine = "sglang"
    failure_patterns = FAILURE_PATTERNS
    header = re.compile(rf"\[((?:\d{{4}}-\d\d-\d\d )?\d\d:\d\d:\d\d)(?:[.,]\d+)?((?: [A-Z_]+\d+)*)\] ?|{_RUST_HEADER}")
    launch = Patterns(r"server_args=(?:ServerArgs\(|\{)")
    logs_rates_in_warmup = True
    hint_patterns = HINTS
    note_patterns = NOTES

    def reset(self) -> None:
        super().reset()
        self.free = _LowestFree()
        self.free_after_weights: dict[str, float] = {}
        self.weights_gib: dict[str, float] = {}
        self.kv_gib: dict[str, float] = {}
        self.graphs_gib: dict[str, float] = {}
        self.capturing_ranks: set[str] = set()

    @classmethod
    def entry(cls, header: re.Match[str], text: str, process: str) -> LogEntry:
        rank = " ".join(tag for tag in (header[2] or "").split() if not tag.startswith("PID"))
        return LogEntry(text, rank, header[1] or "", is_ordinary=True)

    @staticmethod
    def is_rate_line(text: str) -> bool:
        return "#queue-req" in text and " batch" in text

    @on(r"server_args=(?:ServerArgs\(|\{)(.*)")
    def _dump(self, match: re.Match[str], rank: str) -> None:
        self.set_flags(parse_dump(match[1]))
        self.derived = graph_settings(self.flags)
        self.enter("init")

    @on(r"Init (?:torch distributed|parallel) (begin|ends)")
    def _distributed(self, match: re.Match[str], rank: str) -> None:
        if self.phase in (None, "init"):  # a draft model repeats these lines
            self.enter("init", rank, "init" if match[1] == "begin" else "joined")

    @on(r"Load weight begin")
    def _loading(self, match: re.Match[str], rank: str) -> None:
        if rank not in self.free_after_weights and not self.kv_gib:
            self.free.before_weights = _lower(self.free.before_weights, _free_gib(match))
        self.enter("weights", rank)

    @on(r"Load weight end")
    def _loaded(self, match: re.Match[str], rank: str) -> None:
        free = _free_gib(match)
        # Up to 0.5.11 a draft loads after the pool is sized, later before it. Only the latter counts here.
        if free is not None and rank not in self.kv_gib and len(self.free_after_weights) < MAX_RANKS:
            self.free_after_weights[rank] = free
        _add(self.weights_gib, rank, parse_number(match.string, "mem usage="))
        self.stages[rank] = "loaded"

    @on(r"Using KV cache dtype")
    def _sizing(self, match: re.Match[str], rank: str) -> None:
        self.enter("kv_cache", rank)

    @on(_POOL_LABEL + r"Cache is allocated", r"Post-capture KV sizing: .{0,20}KV cache allocated")
    def _allocated(self, match: re.Match[str], rank: str) -> None:
        is_final_size = match.string.startswith("Post-capture")
        if is_final_size:
            self.derived["post_capture_kv_sizing"] = True
        tokens = parse_number(match.string, "#tokens: ")
        if tokens and (self.kv_tokens is None or is_final_size):
            self.kv_tokens = int(tokens)
        sizes = re.findall(rf"size: {NUMBER} ?GB", match.string)
        _add(self.kv_gib, rank, sum(float(size) for size in sizes))
        self.enter("kv_cache", rank)

    @on(_POOL_LABEL + r"KV Cache VA upper bound")
    def _reserved(self, match: re.Match[str], rank: str) -> None:
        self.derived["post_capture_kv_sizing"] = True
        self.enter("kv_cache", rank)

    @on(
        r"Use [Ss]liding window .*full_layer_tokens=(\d{1,12})",
        r"SWAKVPool .*full size: (\d{1,12})",
        r"DSV4 pool sizes: full=(\d{1,12})",
    )
    def _windowed(self, match: re.Match[str], rank: str) -> None:
        self.kv_tokens = int(captured(match))

    @on(r"Memory pool end")
    def _pooled(self, match: re.Match[str], rank: str) -> None:
        if rank not in self.capturing_ranks:
            self.free.after_pool = _lower(self.free.after_pool, _free_gib(match))
        self.enter("kv_cache", rank)

    @on(rf"Capture ([\w ]{{0,30}}?) ?{_DEVICE} graph begin", ignore_case=True)
    def _capturing(self, match: re.Match[str], rank: str) -> None:
        words = match[1].lower().replace("target", "").replace("piecewise", "prefill").strip()
        kind = _CAPTURE_KINDS.get(words, words)
        free = _free_gib(match)
        if rank not in self.capturing_ranks and len(self.capturing_ranks) < MAX_RANKS:
            self.capturing_ranks.add(rank)
            self.free.at_capture = _lower(self.free.at_capture, free)
        if not self.errors.has_fatal and kind not in [bar.kind for bar in self.bars.captures]:
            self.bars.update_capture(Progress(kind, free_gib=free, first_free_gib=free))
        self.enter("graph_capture", rank)

    @on(rf"Capture [\w ]{{0,30}}?{_DEVICE} graph end", ignore_case=True)
    def _captured(self, match: re.Match[str], rank: str) -> None:
        _add(self.graphs_gib, rank, parse_number(match.string, "mem usage="))
        self.free.at_ready = _lower(self.free.at_ready, _free_gib(match))
        self.stages[rank] = "captured"

    @on(r"max_total_num_tokens=(\d{1,12})")
    def _summary(self, match: re.Match[str], rank: str) -> None:
        self.kv_tokens = int(match[1])
        self.free.at_ready = _lower(self.free.at_ready, parse_number(match.string, "available_[gc]pu_mem="))
        if requests := parse_number(match.string, " max_running_requests="):
            self.derived["max_running_requests"] = int(requests)
        if context := parse_number(match.string, " context_len="):
            self.derived["context_length"] = int(context)

    @on(r"INFO: +Started server process", r"INFO: +Uvicorn running")
    def _listening(self, match: re.Match[str], rank: str) -> None:
        self.stages.clear()
        self.enter("warmup")

    @on(r"(?:INFO: +)?The server is fired up", *FOLLOWER_READY)
    def _ready(self, match: re.Match[str], rank: str) -> None:
        self.become_ready()

    @on(r"SIGTERM received", r"INFO: +Shutting down", shows_progress=False)
    def _draining(self, match: re.Match[str], rank: str) -> None:
        if self.state != "stopped":
            self.state = "stopping"

    @on(r"Gracefully exiting\.\.\. [Rr]emaining number of requests (\d+)", shows_progress=False)
    def _drained(self, match: re.Match[str], rank: str) -> None:
        self.state = "stopped" if match[1] == "0" else "stopping"

    @on(r"Scheduler \d+ terminated with 0$", shows_progress=False)
    def _left(self, match: re.Match[str], rank: str) -> None:
        self.state = "stopped"

    @on(r"kill_process_tree called: .{0,40}include_parent=True", shows_progress=False)
    def _killing_itself(self, match: re.Match[str], rank: str) -> None:
        if self.state == "stopping":
            self.state = "stopped"

    @on(
        r"(?:Prefill|Decode) (?:bootstrap|transfer|handshake) failed for request(?!.*Abort)",
        r"Lost connection with prefill",
        r"Some requests timed out when",
        r"Some requests fail to receive",
        r"Error fetching prefill",
        shows_progress=False,
    )
    def _transfer_failed(self, match: re.Match[str], rank: str) -> None:
        self.transfer_failed(match.string, rank, r"rid='\w+'")

    def on_frame(self, label: str, bar: Progress) -> None:
        if "shards" in label:
            self.update_shards(bar)
        elif self._is_capture_frame(label, bar):
            kind = self.bars.captures[-1].kind if self.bars.captures else "decode"
            size = re.search(r"(bs|num_tokens)=\d+", label)
            free = parse_number(label, "avail_mem=")
            self.bars.update_capture(replace(bar, kind=kind, size=size[0] if size else "", free_gib=free))
            if self.phase is None or (self.phase == "weights" and not self.stages):  # a log that has only its bars
                self.enter("graph_capture")

    def _is_capture_frame(self, label: str, bar: Progress) -> bool:
        if label:
            return "Capturing" in label or "Compiling num" in label
        # The first frame of any bar has no label. One of another length in mid-capture is DeepGEMM's or the like.
        is_other_bar = bool(
            self.bars.captures and self.bars.captures[-1].size and self.bars.captures[-1].total != bar.total
        )
        return self.phase == "graph_capture" and not is_other_bar

    def memory(self) -> Memory:
        before = self.free.before_weights
        after = min(self.free_after_weights.values(), default=None)
        weights = max(self.weights_gib.values(), default=0) or None
        if weights is None and before and after:
            weights = before - after
        return Memory(
            free_before=before,
            free_after_weights=after,
            free_at_capture=self.free.after_pool if self.free.at_capture is None else self.free.at_capture,
            free_at_ready=self.free.at_ready if self.phase in ("warmup", "serving") else None,
            weights=weights,
            kv=max(self.kv_gib.values(), default=None),
            graphs=max(self.graphs_gib.values(), default=None),
        )

    def throughput(self) -> Throughput | None:
        entries = self._latest_decode_entries()
        if not entries:
            return None
        batches = [_batch_fields(entry.text) for entry in entries]
        rates = _column(batches, "gen throughput (token/s)")
        accepted = _column(batches, "accept len")
        usage = _column(batches, "token usage") or _column(batches, "full token usage")
        graphs = [batch[name].startswith("True") for batch in batches for name in batch if name.endswith(" graph")]
        return Throughput(
            total_tok_s=round(sum(rates), 2) if rates else None,
            running=int(sum(_column(batches, "#running-req"))),
            queued=int(sum(_column(batches, "#queue-req"))),
            kv_usage=max(usage, default=None),
            accept_length=sum(accepted) / len(accepted) if accepted else None,
            graphs=all(graphs) if graphs else None,
            at=self.seconds(entries[0].clock) or 0,
            per_request_tok_s=self.rate_lines.rate_per_request(sum(rates), entries, "#running-req: "),
        )

    def _latest_decode_entries(self) -> list[LogEntry]:
        """The last decode line of each data-parallel rank, newest first. Other ranks only repeat it."""
        latest: dict[str, LogEntry] = {}
        newest = 0.0
        for _, entry in self.rate_lines.with_tokens():
            moment = self.seconds(entry.clock) or 0
            group = re.search(r"\bDP\d+", entry.rank)
            if not latest:
                newest = moment
            elif not group or newest - moment > RATE_WINDOW_S:
                break
            latest.setdefault(group[0] if group else "", entry)
        return list(latest.values())

    @staticmethod
    def shows_tokens(text: str) -> bool:
        return "gen throughput" in text

    def has_worked_since(self, line: int) -> bool:
        """A prefill server generates no tokens, so any batch lines count as work."""
        return sum(later > line for later, _ in self.rate_lines.newest_first()) > 2

    def computed_hints(self, throughput: Throughput | None) -> list[str]:
        hints = []
        context = self.derived.get("context_length")
        if context and self.kv_tokens and self.kv_tokens < context:
            hints.append(f"The KV pool ({self.kv_tokens:,} tokens) is smaller than the context length ({context:,}).")
        if throughput and throughput.graphs is False and any(bar.kind != "prefill" for bar in self.bars.captures):
            hints.append(f"A batch of {throughput.running} ran outside the captured sizes, without a graph.")
        headroom = self.free.at_capture
        is_capturing = self.phase == "graph_capture" and not self.errors.has_fatal
        if is_capturing and headroom is not None and headroom < LOW_HEADROOM_GIB:
            hints.append(f"Capture began with only {headroom:.2f} GiB free and may run out of memory.")
        return hints
