"""Reads vLLM's log, 0.11 to 0.35, and older ones as far as their lines are the same."""

from __future__ import annotations

import calendar
import re
import time
from dataclasses import replace

from servedeck.backends.engines.reading.dumps import parse_dump
from servedeck.backends.engines.reading.entries import LogEntry, captured, on
from servedeck.backends.engines.reading.numbers import NUMBER, parse_number
from servedeck.backends.engines.reading.patterns import Patterns
from servedeck.backends.engines.reading.reader import LogReader
from servedeck.backends.engines.vllm.log_patterns import FAILURE_PATTERNS, HINTS, NOTES
from servedeck.backends.protocol.report import Memory, Progress, Throughput

RATE_WINDOW_S = 5
"""Rate lines this close to the newest one are added up."""
_DEFAULT_BLOCK_SIZE = 16
_CONFIG_KEYS = (
    "model",
    "dtype",
    "max_seq_len",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "quantization",
    "enforce_eager",
    "kv_cache_dtype",
    "enable_prefix_caching",
    "chunked_prefill_enabled",
    "enable_chunked_prefill",
    "disable_custom_all_reduce",
    "trust_remote_code",
    "served_model_name",
)
"""What is taken from the engine's config line."""
_FIELD_OF_KEY = {"max_seq_len": "max_model_len", "chunked_prefill_enabled": "enable_chunked_prefill"}
_UVICORN = r"(?:INFO: +)?"
"""Uvicorn's header, which is absent when uvicorn logs through vLLM's logger."""
_BANNERS = (r"vLLM (?:API )?server version ([\w.+]+)", r"[ █▄▀]{8,}version ([\w.+]+)")
_GENERATION_RATE = r"generation (?:throughput|tput): "
_COMPILE_TAG = r"(?:\[\w+\] )?"


def _column(lines: list[str], before: str) -> list[float]:
    return [parse_number(line, before) or 0 for line in lines]


class VllmReader(LogReader):
    """Follows a launch, most of whose steps one process logs for all ranks."""

    engine = "vllm"
    failure_patterns = FAILURE_PATTERNS
    header = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) (\d\d-\d\d \d\d:\d\d:\d\d)[.\d]* \[?[\w./-]+:\d+\] ?")
    launch = Patterns(*_BANNERS, r"Launching vLLM \(v", r"starting managed Python headless engine")
    names_processes = True
    hint_patterns = HINTS
    note_patterns = NOTES

    def reset(self) -> None:
        super().reset()
        self.logged_memory = Memory()

    @classmethod
    def entry(cls, header: re.Match[str], text: str, process: str) -> LogEntry:
        return LogEntry(text, process, header[2], is_ordinary=header[1] not in ("ERROR", "CRITICAL"))

    @staticmethod
    def is_rate_line(text: str) -> bool:
        return ("throughput: " in text and " tokens/s" in text) or "Avg generation tput: " in text

    @staticmethod
    def clock_of(time: str) -> str:
        return LogReader.clock_of(time).partition("-")[2]

    def age(self, at: float, local_now: float, uptime: float) -> float:
        """Its lines name no year, so a line is taken to be from this year, or from last year if that is nearer."""
        month_to_second = time.gmtime(at)[1:6]
        this_year = time.gmtime(local_now).tm_year
        ages = [local_now - calendar.timegm((year, *month_to_second)) for year in (this_year, this_year - 1)]
        return min(ages, key=abs)

    @on(*_BANNERS)
    def _banner(self, match: re.Match[str], rank: str) -> None:
        self.version = captured(match)
        self.enter("init")

    @on(r"non-default args: \{(.*)", r"args: Namespace\((.*)")
    def _requested(self, match: re.Match[str], rank: str) -> None:
        if self.given and self.phase != "init":  # a launch whose banner was left out
            self.reset()
        flags = parse_dump(captured(match))
        if positional := flags.pop("model_tag", None):
            flags["model"] = positional
        self.set_flags(flags)
        self.given = self.flags
        self.enter("init")

    @on(r"Initializing an? (?:V\d )?LLM engine \(v([\w.+]+)\) with config: (.*)")
    def _effective(self, match: re.Match[str], rank: str) -> None:
        config = parse_dump(match[2] + ",")
        flags = {_FIELD_OF_KEY.get(key, key): config[key] for key in _CONFIG_KEYS if key in config}
        if isinstance(flags.get("dtype"), str):
            flags["dtype"] = re.sub(r"^torch\.", "", flags["dtype"])
        self.set_flags(flags)
        self.version = match[1]
        self.enter("init")

    @on(r"Using max model len (\d{1,12})")
    def _length(self, match: re.Match[str], rank: str) -> None:
        if "max_model_len" not in self.derived:  # a draft model logs its own later
            self._set_length(int(match[1]))

    @on(r"Auto-fit max_model_len: reduced from \d+ to (\d{1,12})")
    def _length_reduced(self, match: re.Match[str], rank: str) -> None:
        self._set_length(int(match[1]))
        self.note(match.string)

    def _set_length(self, length: int) -> None:
        self.derived["max_model_len"] = length
        self.set_flags({"max_model_len": length})

    @on(r"Chunked prefill is enabled with max_num_batched_tokens=(\d{1,12})")
    def _chunk(self, match: re.Match[str], rank: str) -> None:
        self.set_flags({"max_num_batched_tokens": int(match[1])})

    @on(r"Starting to load model", r"Loading model from scratch", r"Loading drafter model")
    def _loading(self, match: re.Match[str], rank: str) -> None:
        self.enter("weights")

    @on(rf"Model loading took {NUMBER} ?Gi?B", rf"Loading model weights took {NUMBER} ?Gi?B")
    def _loaded(self, match: re.Match[str], rank: str) -> None:
        self.logged_memory = replace(self.logged_memory, weights=float(captured(match)))
        self.stages[rank] = "loaded"

    @on(
        _COMPILE_TAG + r"Starting torch\.compile",
        _COMPILE_TAG + r"Using cache directory",
        _COMPILE_TAG + r"Dynamo bytecode",
        _COMPILE_TAG + r"Directly load",
    )
    def _compiling(self, match: re.Match[str], rank: str) -> None:
        self.stages.clear()
        if self.phase in (None, "init", "weights"):
            self.enter("compile")

    @on(rf"Available KV cache memory: {NUMBER}", rf"Extended KV cache to \d+ blocks \({NUMBER}")
    def _budget(self, match: re.Match[str], rank: str) -> None:
        self.logged_memory = replace(self.logged_memory, kv=float(captured(match)))
        self.stages.clear()
        self.enter("kv_cache")

    @on(r"GPU KV cache size: (\d[\d,]{0,15}) tokens")
    def _sized(self, match: re.Match[str], rank: str) -> None:
        self._set_kv_tokens(int(match[1].replace(",", "")))

    @on(r"# (?:GPU|cuda) blocks: (\d{1,12})")
    def _sized_in_blocks(self, match: re.Match[str], rank: str) -> None:
        block_size = self.flags.get("block_size")
        if not isinstance(block_size, int):
            block_size = _DEFAULT_BLOCK_SIZE
        self._set_kv_tokens(int(match[1]) * block_size)

    def _set_kv_tokens(self, tokens: int) -> None:
        self.kv_tokens = tokens
        self.stages.clear()
        self.enter("kv_cache")

    @on(rf"Free memory on device (?:\S+ )?\({NUMBER}/{NUMBER} GiB\) on startup\. Desired")
    def _breakdown(self, match: re.Match[str], rank: str) -> None:
        self.logged_memory = replace(self.logged_memory, free_before=float(match[1]), total=float(match[2]))

    @on(r"Capturing cudagraphs for decoding", r"Capturing the model for CUDA graphs")
    def _capturing(self, match: re.Match[str], rank: str) -> None:
        self.enter("graph_capture")

    @on(r"Graph capturing finished")
    def _captured(self, match: re.Match[str], rank: str) -> None:
        self.logged_memory = replace(self.logged_memory, graphs=parse_number(match.string, "took "))
        self.stages[rank] = "captured"

    @on(r"init engine \(profile", r"Starting vLLM (?:API )?server(?: \d+)? on")
    def _engine_up(self, match: re.Match[str], rank: str) -> None:
        self.stages.clear()
        self.enter("warmup")

    @on(_UVICORN + r"Application startup complete", r"OpenAI server is ready to accept requests")
    def _ready(self, match: re.Match[str], rank: str) -> None:
        self.become_ready()

    @on(
        r"Shutting down FastAPI",
        _UVICORN + r"Shutting down$",
        r"\[shutdown\]",
        r"received shutdown signal",
        shows_progress=False,
    )
    def _leaving(self, match: re.Match[str], rank: str) -> None:
        if self.state == "ready" or (self.state == "starting" and not self.errors.ends_in_exception):
            self.state = "stopping"

    @on(_UVICORN + r"Application shutdown complete", shows_progress=False)
    def _left(self, match: re.Match[str], rank: str) -> None:
        self.state = "stopped"

    @on(r"OpenAI server shut down gracefully", shows_progress=False)
    def _front_end_left(self, match: re.Match[str], rank: str) -> None:
        if self.state == "stopping":  # it says the same after its engine has died
            self.state = "stopped"

    @on(r"starting managed Python headless engine")
    def _front_end_started(self, match: re.Match[str], rank: str) -> None:
        self.enter("init")

    @on(
        r"(?:Mooncake|NIXL) transfer fail",
        r"Failed to transfer KV cache",
        r"Failing \d+ request.{0,20}KV load failure",
        shows_progress=False,
    )
    def _transfer_failed(self, match: re.Match[str], rank: str) -> None:
        self.transfer_failed(match.string, rank, r"cmpl-[\w-]+")

    @staticmethod
    def shows_tokens(text: str) -> bool:
        return bool(parse_number(text, _GENERATION_RATE))

    def on_frame(self, label: str, bar: Progress) -> None:
        capture = re.search(r"Capturing (.{0,30}?) ?CUDA graph\w*(?: shapes)?(?: \((.*)\))?", label)
        if "shards" in label:
            self.update_shards(bar)
        elif capture:
            kind = " ".join(words.lower() for words in capture.groups() if words)
            self.bars.update_capture(replace(bar, kind=kind or "graphs"))
            self.enter("graph_capture")

    def memory(self) -> Memory:
        return self.logged_memory

    def throughput(self) -> Throughput | None:
        """The last line of each engine, added up."""
        by_engine: dict[str, LogEntry] = {}
        accept_length = None
        newest = None
        for _, entry in self.rate_lines.newest_first():
            moment = self.seconds(entry.clock) or 0
            if newest is None:
                newest = moment
            name = entry.text.partition(": Avg")[0] if entry.text.startswith("Engine") else ""
            if newest - moment > RATE_WINDOW_S or name in by_engine:
                break
            if "Avg generation" in entry.text:
                by_engine[name] = entry
            accept_length = accept_length or parse_number(entry.text, "Mean acceptance length: ")
        lines = [entry.text for entry in by_engine.values()]
        if not lines:
            return None
        total = sum(_column(lines, _GENERATION_RATE))
        return Throughput(
            total_tok_s=round(total, 2),
            running=int(sum(_column(lines, "Running: "))),
            queued=int(sum(_column(lines, "(?:Waiting|Pending): "))),
            kv_usage=max(_column(lines, "KV cache (?:usage|used): ")) / 100,
            accept_length=accept_length,
            at=newest,
            per_request_tok_s=self.rate_lines.rate_per_request(total, list(by_engine.values()), "Running: "),
        )
