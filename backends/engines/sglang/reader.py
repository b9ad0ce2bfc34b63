"""Reads SGLang's log, 0.4 to 1.0. Versions are told by the shape of their lines."""

from __future__ import annotations

import re
from dataclasses import replace

from servedeck.backends.engines.reading.causes import USAGE_ERROR, Rules
from servedeck.backends.engines.reading.dumps import parse_dump
from servedeck.backends.engines.reading.faults import FailurePatterns
from servedeck.backends.engines.reading.numbers import NUMBER, finite_number, parse_number
from servedeck.backends.engines.reading.reader import LogEntry, LogReader, on, pairs
from servedeck.backends.engines.sglang.graphs import graph_settings
from servedeck.backends.protocol.report import Memory, Progress, Traffic

LOW_HEADROOM_GIB = 1.5
SAME_MOMENT_S = 10
"""A data-parallel rank whose last line is older than this, against the newest, has gone idle."""

FAILURE_PATTERNS = FailurePatterns(
    rules=Rules(
        (
            "kv_budget_too_small",
            r"Not enough memory\. Please try to increase|leave no GPU memory for the KV cache"
            r"|Memory pool size is too small"
            r"|state cache is too small|Not enough GPU memory for hybrid|max_running_request is zero",
        ),
        ("gpu_occupied", r"memory capacity is unbalanced"),
        ("context_exceeds_model", r"context_length \(\d+\) is greater than the derived"),
        ("port_in_use", r"is not available in \d+ seconds|is used by a process already"),
        ("parallelism_mismatch", r"tp_size must be divisible|must be divisible by number of nodes"),
        (
            "bad_flag",
            rf"^{USAGE_ERROR}|must be divisible by page_size|Quantization method specified in the model config"
            r"|requires at least one encoder|Invalid attention backend|assert self\.speculative_\w+ is None"
            r"|^(Value|Assertion)Error: .{0,200}(?<![\w-])--[a-z]+-[a-z-]+ (is|must|requires|cannot|only|and|should)\b",
        ),
        ("watchdog_timeout", r"watchdog timeout \(self"),
        ("oom_runtime", r"(Prefill |Decode |^|: )out of memory\. Try to lower your batch size"),
        ("kv_transfer_failure", r"KVTransferError|(Page size|KV cache dtype|KV layout) mismatch|Transfer Engine init"),
        (
            "warmup_unreachable",
            r"warmup error|res=<Response \[\d+\]>|ProxyError|url: /((get_)?model_info|generate|encode)\b",
        ),
    ),
    fatal=re.compile(
        r"hit an exception|Received sigquit|SIGQUIT received|^Initialization failed|scheduler is dead"
        r"|scheduler died during|crashed with exit code|DataParallelController \d+ terminated"
        r"|[Ww]atchdog timeout \(self(?!.*soft=True)"
    ),
    consequence=re.compile(
        r"(?<!\d)SIGQUIT received|Initialization failed\. Please see|could finish the model loading"
        r"|monitoredBarrier|terminated with|scheduler is dead|scheduler died during"
    ),
    harmless=re.compile(r"hf_quant_config\.json|generation_config\.json|freeze_gc|retry\(\) exceed"),
    survived=re.compile(r"freeze_gc failed|^Ignore import error"),
    vital=re.compile(r", in (run_scheduler_process|_wait_and_warmup)\s*$"),
)

HINTS = Rules(
    ("Custom allreduce is off, so NCCL does the small allreduces.", r"custom ?all_?reduce\w* (is disabled|failed)"),
    ("A faster allreduce is off on this GPU.", r"TorchSymmMemCommunicator: Device cap|allreduce fusion disabled"),
    ("No tuned MoE kernel config for this GPU and shape: the default is slower.", r"Using default MoE"),
    ("No tuned FP8 kernel config for this GPU and shape: the default is slower.", r"Using default W8A8"),
    ("The KV pool filled up and requests were retracted; it is small for this load.", r"Retract requests"),
    ("The model runs on the slower Transformers fallback.", r"falling back to Transformers"),
    ("DeepGEMM is compiling kernels, which can take 10-20 minutes when cold.", r"Entering DeepGEMM JIT"),
    ("The draft model runs beyond its own context length, which can lower acceptance.", r"Overriding the draft model"),
    ("A health check timed out. One can be a long prefill; repeats mean a hang.", r"^Health check failed"),
    ("Its port was taken at the start, so the launch will fail after loading.", r"^Could not reserve"),
)


class SGLangReader(LogReader):
    engine = "sglang"
    failure_patterns = FAILURE_PATTERNS
    header = re.compile(r"\[((?:\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d)(?:[.,]\d+)?((?: [A-Z_]+\d+)*)\] ?")
    launch = re.compile(r"server_args=(?:ServerArgs\(|\{)")
    rate_marks = ("#queue-req", " batch")
    hint_rules = HINTS
    note_pattern = re.compile(
        r"is adjusted|reset to|[Dd]isabl|by default|page.size|Setting KV cache|turn off|Raising max_|incompatible"
        r"|is capped|was reduced|larger than the profiled|forced as|Spec v1|spec v2|^Ignore import error"
    )

    def reset(self) -> None:
        super().reset()
        self.lowest: dict[str, float] = {}
        self.used: dict[str, dict[str, float]] = {"weights": {}, "kv": {}, "graphs": {}}
        self.after_weights: dict[str, float] = {}
        self.captured: set[str] = set()

    @classmethod
    def record(cls, header: re.Match[str], text: str, process: str) -> LogEntry:
        rank = " ".join(tag for tag in header[2].split() if not tag.startswith("PID"))
        return LogEntry(text, rank, header[1], ordinary=True)

    def _lower(self, name: str, value: float | None) -> None:
        if value is not None:
            self.lowest[name] = min(value, self.lowest.get(name, value))

    def _add(self, purpose: str, rank: str, gib: float | None) -> None:
        if gib is not None and len(self.used[purpose]) < 4096:
            self.used[purpose][rank] = self.used[purpose].get(rank, 0) + gib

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
        if rank not in self.after_weights and not self.used["kv"]:
            self._lower("before", parse_number(match.string, "avail mem="))
        self.enter("weights", rank)

    @on(r"Load weight end")
    def _loaded(self, match: re.Match[str], rank: str) -> None:
        free = parse_number(match.string, "avail mem=")
        # Up to 0.5.11 a draft loads after the pool is sized, later before it. Only what came before counts.
        if free is not None and rank not in self.used["kv"] and len(self.after_weights) < 4096:
            self.after_weights[rank] = free
        self._add("weights", rank, parse_number(match.string, "mem usage="))
        self.stages[rank] = "loaded"

    @on(r"Using KV cache dtype")
    def _sizing(self, match: re.Match[str], rank: str) -> None:
        self.enter("kv_cache", rank)

    @on(r".{0,40}(?:Cache is allocated|KV cache allocated)")
    def _allocated(self, match: re.Match[str], rank: str) -> None:
        tokens = parse_number(match.string, "#tokens: ")
        if tokens and (self.kv_tokens is None or match.string.startswith("Post-capture")):
            self.kv_tokens = int(tokens)
        self._add("kv", rank, sum(map(float, re.findall(rf"size: {NUMBER} ?GB", match.string))))
        if match.string.startswith("Post-capture"):
            self.derived["post_capture_kv_sizing"] = True
        self.enter("kv_cache", rank)

    @on(r"KV Cache VA upper bound")
    def _reserved(self, match: re.Match[str], rank: str) -> None:
        self.derived["post_capture_kv_sizing"] = True
        self.enter("kv_cache", rank)

    @on(r"(?:Use [Ss]liding window .*full_layer_tokens=|SWAKVPool .*full size: |DSV4 pool sizes: full=)(\d{1,12})")
    def _windowed(self, match: re.Match[str], rank: str) -> None:
        self.kv_tokens = int(match[1])

    @on(r"Memory pool end")
    def _pooled(self, match: re.Match[str], rank: str) -> None:
        if rank not in self.captured:
            self._lower("pool", parse_number(match.string, "avail mem="))
        self.enter("kv_cache", rank)

    @on(r"(?i)Capture ([\w ]{0,30}?) ?(?:cuda|cpu) graph begin")
    def _capturing(self, match: re.Match[str], rank: str) -> None:
        words = match[1].lower().replace("target", "").replace("piecewise", "prefill").strip()
        kind, free = {"": "decode", "draft decode": "draft"}.get(words, words), parse_number(match.string, "avail mem=")
        if rank not in self.captured and len(self.captured) < 4096:
            self.captured.add(rank)
            self._lower("capture", free)
        if not self.faults.fatal and kind not in [bar.kind for bar in self.captures]:
            self.show_capture(Progress(kind, free_gib=free, first_free_gib=free))
        self.enter("graph_capture", rank)

    @on(r"(?i)Capture [\w ]{0,30}?(?:cuda|cpu) graph end")
    def _captured(self, match: re.Match[str], rank: str) -> None:
        self._add("graphs", rank, parse_number(match.string, "mem usage="))
        self._lower("ready", parse_number(match.string, "avail mem="))
        self.stages[rank] = "captured"

    @on(r"max_total_num_tokens=(\d{1,12})")
    def _summary(self, match: re.Match[str], rank: str) -> None:
        self.kv_tokens = int(match[1])
        self._lower("ready", parse_number(match.string, "available_[gc]pu_mem="))
        for field, logged in (("max_running_requests", "max_running_requests"), ("context_length", "context_len")):
            if value := parse_number(match.string, f" {logged}="):
                self.derived[field] = int(value)

    @on(r"INFO: +(?:Started server process|Uvicorn running)")
    def _listening(self, match: re.Match[str], rank: str) -> None:
        self.stages.clear()
        self.enter("warmup")

    @on(r"The server is fired up|(?:Starting d|D)ummy health check server")
    def _ready(self, match: re.Match[str], rank: str) -> None:
        self.become_ready()

    @on(r"SIGTERM received|INFO: +Shutting down", progress=False)
    def _draining(self, match: re.Match[str], rank: str) -> None:
        self.state = "stopping" if self.state != "stopped" else self.state

    @on(r"Gracefully exiting\.\.\. [Rr]emaining number of requests (\d+)", progress=False)
    def _drained(self, match: re.Match[str], rank: str) -> None:
        self.state = "stopped" if match[1] == "0" else "stopping"

    @on(
        r"(?:Prefill|Decode) (?:bootstrap|transfer|handshake) failed for request(?!.*Abort)"
        r"|Lost connection with prefill"
        r"|Some requests (?:timed out when|fail to receive)|Error fetching prefill",
        progress=False,
    )
    def _transfer_failed(self, match: re.Match[str], rank: str) -> None:
        self.transfer_failed(match.string, rank, r"rid='\w+'")

    def on_frame(self, label: str, bar: Progress) -> None:
        if "shards" in label:
            self.show_shards(bar)
        elif "Capturing" in label or "Compiling num" in label or (not label and self.phase == "graph_capture"):
            if not label and self.captures and self.captures[-1].size and self.captures[-1].total != bar.total:
                return  # the first frame of some other bar, such as DeepGEMM's
            size = re.search(r"(bs|num_tokens)=\d+", label)
            kind = self.captures[-1].kind if self.captures else "decode"
            self.show_capture(
                replace(bar, kind=kind, size=size[0] if size else "", free_gib=parse_number(label, "avail_mem="))
            )
            if self.phase is None:
                self.enter("graph_capture")

    def memory(self) -> Memory:
        used = {purpose: max(ranks.values(), default=None) for purpose, ranks in self.used.items()}
        before, after = self.lowest.get("before"), min(self.after_weights.values(), default=None)
        return Memory(
            free_before=before,
            free_after_weights=after,
            free_at_capture=self.lowest.get("capture", self.lowest.get("pool")),
            free_at_ready=self.lowest.get("ready") if self.phase in ("warmup", "serving") else None,
            weights=used["weights"] or (before - after if before and after else None),
            kv=used["kv"],
            graphs=used["graphs"],
        )

    def traffic(self) -> Traffic | None:
        """The last decode line of each data-parallel rank, added up. Other ranks only repeat it."""
        latest: dict[str, dict[str, str]] = {}
        newest = None
        for _, record in self.recent():
            if "gen throughput" not in record.text:
                continue
            moment = self.seconds(record.clock) or 0
            newest = moment if newest is None else newest
            group = re.search(r"\bDP\d+", record.rank)
            if newest - moment > SAME_MOMENT_S or (latest and not group):
                break
            latest.setdefault(group[0] if group else "", pairs(re.sub(r"^.*?batch\S*( \[\d+\],)? ", "", record.text)))
        if not latest:
            return None

        def column(*names: str) -> list[float]:
            values = (finite_number(next((row[name] for name in names if name in row), "")) for row in latest.values())
            return [value for value in values if value is not None]

        rates, accepted = column("gen throughput (token/s)"), column("accept len")
        graphs = [row[key].startswith("True") for row in latest.values() for key in row if key.endswith(" graph")]
        return Traffic(
            total_tok_s=round(sum(rates), 2) if rates else None,
            running=int(sum(column("#running-req"))),
            queued=int(sum(column("#queue-req"))),
            kv_usage=max(column("token usage", "full token usage"), default=None),
            accept_length=sum(accepted) / len(accepted) if accepted else None,
            graphs=all(graphs) if graphs else None,
            at=newest,
        )

    def generated(self, text: str) -> bool:
        return "gen throughput" in text

    def moved_on(self, line: int) -> bool:
        """A prefill server generates nothing, so its batches have to do."""
        return sum(later > line for later, _ in self.recent()) > 2

    def computed_hints(self, traffic: Traffic | None) -> list[str]:
        hints = []
        context, headroom = self.derived.get("context_length"), self.lowest.get("capture")
        if context and self.kv_tokens and self.kv_tokens < context:
            hints.append(f"The KV pool ({self.kv_tokens:,} tokens) is smaller than the context length ({context:,}).")
        if traffic and traffic.graphs is False and any(bar.kind != "prefill" for bar in self.captures):
            hints.append(f"A batch of {traffic.running} ran outside the captured sizes, without a graph.")
        if (
            headroom is not None
            and headroom < LOW_HEADROOM_GIB
            and self.phase == "graph_capture"
            and not self.faults.fatal
        ):
            hints.append(f"Capture began with only {headroom:.2f} GiB free and may run out of memory.")
        return hints
