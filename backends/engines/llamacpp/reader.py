"""Reads llama-server's log. Buffer sizes appear only from verbosity 4."""

from __future__ import annotations

import re
from typing import NamedTuple

from servedeck.backends.engines.llamacpp.log_patterns import FAILURE_PATTERNS, HINTS, NOTES
from servedeck.backends.engines.reading.entries import LogEntry, captured, on
from servedeck.backends.engines.reading.errors import ErrorCollector
from servedeck.backends.engines.reading.numbers import NUMBER, parse_number
from servedeck.backends.engines.reading.patterns import Patterns
from servedeck.backends.engines.reading.reader import LogReader
from servedeck.backends.protocol.report import Memory, Throughput

_SETTINGS = {"n_ctx": "ctx_size", "n_batch": "batch_size", "n_ubatch": "ubatch_size", "n_seq_max": "parallel"}
_SOURCE = r"(?:\w+ +)?[\w()]+: +"
_FIRST_LINE = r"(?:log_info|cmn .{0,60}): verbosity = "
_SLOT = r"(?:slot +\w+: id +\d+ \| task -?\d+ \|)?"
_ROUTER_CHILD = Patterns(r"(?:^|\| |Z |\]: |\"msg\": ?\")\[[ \d]\d{4}\]( |$)")
_THREADS = re.compile(r"n_threads = (\d{1,6})(?: \(n_threads_batch = (\d{1,6})\))?")
_AS_TYPED = {"enabled": "on", "disabled": "off", "auto": "auto"}
_MAX_BUFFERS = 200
RATE_WINDOW_S = 4
"""Rate lines this close to the newest one are added up."""


class _Buffer(NamedTuple):
    """One allocation that the log names."""

    purpose: str
    device: str
    is_draft: bool
    is_window_cache: bool


class LlamaCppReader(LogReader):
    """Follows one process, whose clock starts with it and whose slots each log their own rate."""

    engine = "llamacpp"
    failure_patterns = FAILURE_PATTERNS
    header = re.compile(r"(\d{1,9}\.\d\d\.\d{3})\.\d{3} ([IWED]) ")
    launch = Patterns(
        _FIRST_LINE,
        r"build: \d+ \(\w+\)",
        r"error: invalid argument",
        r"error while handling argument",
        r"warning: no usable GPU",
    )
    noise_marks = ("all slots are idle", "log_server_r")
    hint_patterns = HINTS
    note_patterns = NOTES

    def reset(self) -> None:
        super().reset()
        self.buffers: dict[_Buffer, float] = {}
        """The size of each, in GiB."""
        self.is_loading_draft = False
        self.is_creating_window_cache = False
        self.free_gib: float | None = None
        self.offloaded_layers = 0
        self.layers = 0
        self.last_request_tok_s: float | None = None
        self.last_request_line = 0
        self.release_lines: dict[float | None, int] = {}
        """For each slot, the number of the line on which its last request ended."""

    def _take(self, entry: LogEntry, segment: str) -> None:
        """A router's children come and go, and their lines say nothing of the router's own state."""
        if not _ROUTER_CHILD.search(segment[:200]):
            super()._take(entry, segment)

    @classmethod
    def entry(cls, header: re.Match[str], text: str, process: str) -> LogEntry:
        return LogEntry(text, "", header[1], is_ordinary=header[2] != "E")

    @staticmethod
    def is_rate_line(text: str) -> bool:
        return " tg = " in text and " t/s" in text

    @staticmethod
    def clock_of(time: str) -> str:
        """Converts microseconds since the start to the header's `minutes.seconds`."""
        if not re.fullmatch(r"[0-9]{1,16}", time):
            return ""
        minutes, milliseconds = divmod(int(time) // 1000, 60_000)
        return f"{minutes}.{milliseconds / 1000:06.3f}"

    def seconds(self, clock: str) -> float | None:
        minutes, _, rest = clock.partition(".")
        return int(minutes) * 60 + float(rest) if clock else None

    def age(self, at: float, local_now: float, uptime: float) -> float:
        return uptime - at

    @on(_FIRST_LINE, r"build: \d+ \(", r"ggml_cuda_init", r"(?:cmn +\w+: )?system_info")
    def _starting(self, match: re.Match[str], rank: str) -> None:
        if self.phase is None:
            self.enter("init")
        threads = _THREADS.search(match.string)
        if threads:
            self._set_derived(threads=int(threads[1]), threads_batch=int(threads[2] or threads[1]))

    @on(r" *- (?!CPU|BLAS)\w+ *: .*\(\d+ MiB, (\d{1,9}) MiB free\)", r".*using device .* - (\d{1,9}) MiB free")
    def _device(self, match: re.Match[str], rank: str) -> None:
        free_gib = int(captured(match)) / 1024
        self.free_gib = min(free_gib, self.free_gib) if self.free_gib else free_gib

    @on(_SOURCE + r"loading model '(.*)'")
    def _loading(self, match: re.Match[str], rank: str) -> None:
        if "model" not in self.flags:
            self.set_flags({"model": match[1]})
        self.is_loading_draft = False
        self.enter("weights")

    @on(_SOURCE + r"loading draft model '")
    def _loading_draft(self, match: re.Match[str], rank: str) -> None:
        self.is_loading_draft = True

    @on(_SOURCE + r"creating +(non-)?SWA KV cache")
    def _creating_cache(self, match: re.Match[str], rank: str) -> None:
        self.is_creating_window_cache = not match[1]

    @on(_SOURCE + rf"(\S+) +(model|KV|compute) buffer size = +{NUMBER} MiB")
    def _buffer(self, match: re.Match[str], rank: str) -> None:
        # The fit step logs a dry run first, so the last size of each buffer counts.
        device, purpose, mib = match.groups()
        if len(self.buffers) < _MAX_BUFFERS:
            buffer = _Buffer(purpose, device, self.is_loading_draft, self.is_creating_window_cache and purpose == "KV")
            self.buffers[buffer] = float(mib) / 1024
        if purpose == "KV" and float(mib):
            self.enter("kv_cache")

    @on(r"llama_(?:context|new_context_with_model|init_from_model): (n_ctx|n_batch|n_ubatch|n_seq_max) += (\d{1,12})$")
    def _setting(self, match: re.Match[str], rank: str) -> None:
        if self.is_loading_draft:
            return
        self.set_flags({_SETTINGS[match[1]]: int(match[2])})
        if match[1] == "n_ctx":
            self.kv_tokens = int(match[2])

    def _set_derived(self, **settings: object) -> None:
        """Records effective values. They stay out of `flags`, which an import would write into a profile."""
        if not self.is_loading_draft:
            self.derived.update(settings)

    @on(
        r"llama_context: flash_attn += (enabled|disabled|auto)$",
        _SOURCE + r"Flash Attention (?:was auto, set to |not supported, set to )?(enabled|disabled)$",
    )
    def _flash_attention(self, match: re.Match[str], rank: str) -> None:
        self._set_derived(flash_attn=_AS_TYPED[captured(match)])
        self.note(match.string)

    @on(r"llama_context: kv_unified += (true|false)$")
    def _shared_pool(self, match: re.Match[str], rank: str) -> None:
        self._set_derived(kv_unified=match[1] == "true")

    @on(rf"llama_context: (freq_base|freq_scale) += {NUMBER}$")
    def _rope(self, match: re.Match[str], rank: str) -> None:
        self._set_derived(**{f"rope_{match[1]}": float(match[2])})

    @on(_SOURCE + r"size = .* K \((\w{1,12})\): .* V \((\w{1,12})\): ")
    def _cache_types(self, match: re.Match[str], rank: str) -> None:
        self._set_derived(cache_type_k=match[1], cache_type_v=match[2])

    @on(_SOURCE + r"prompt cache is enabled, size limit: (\d{1,12}) MiB")
    def _prompt_cache(self, match: re.Match[str], rank: str) -> None:
        self.derived["cache_ram"] = int(match[1])

    @on(_SOURCE + r"n_ctx is not divisible .* to (\d{1,12})")
    def _rounded(self, match: re.Match[str], rank: str) -> None:
        self.kv_tokens = int(match[1])
        self.set_flags({"ctx_size": self.kv_tokens})
        self.note(match.string)

    @on(_SOURCE + r"offloaded (\d{1,4})/(\d{1,4}) layers")
    def _offloaded(self, match: re.Match[str], rank: str) -> None:
        if self.is_loading_draft:
            return
        self.set_flags({"gpu_layers": int(match[1])})
        self.offloaded_layers = int(match[1])
        self.layers = int(match[2])

    @on(r"llama_\w+: n_ctx_(?:per_)?seq \((\d{1,12})\)")
    def _slot_context(self, match: re.Match[str], rank: str) -> None:
        self.derived["slot_context"] = int(match[1])

    @on(r"slot +release: id +(\d{1,4})")
    def _released(self, match: re.Match[str], rank: str) -> None:
        self.release_lines[float(match[1])] = self.line_number

    @on(_SOURCE + r"compute buffer allocation failed, retrying")
    def _retrying(self, match: re.Match[str], rank: str) -> None:
        self.errors = ErrorCollector(self.failure_patterns)

    @on(_SOURCE + r"warming up the model", _SOURCE + r"initializing slots, n_slots = (\d{1,6})")
    def _warming(self, match: re.Match[str], rank: str) -> None:
        if match[1]:
            self.set_flags({"parallel": int(match[1])})
        self.enter("warmup")

    @on(r"slot .*new slot,? n_ctx(?:_slot)? = (\d{1,12})")
    def _slot(self, match: re.Match[str], rank: str) -> None:
        self._set_slot_context(int(match[1]), any("kv_unified = true" in note for note in self.notes))

    @on(_SOURCE + r"initializing, n_slots = (\d{1,6}), n_ctx_slot = (\d{1,12})")
    def _slots(self, match: re.Match[str], rank: str) -> None:
        self.set_flags({"parallel": int(match[1])})
        self._set_slot_context(int(match[2]), "kv_unified = 'true'" in match.string)
        self.enter("warmup")

    def _set_slot_context(self, tokens: int, is_pool_shared: bool) -> None:
        self.derived["slot_context"] = tokens
        if "ctx_size" in self.flags:
            return
        pools = 1 if is_pool_shared else self.flags.get("parallel", 1)
        self.kv_tokens = tokens * pools
        self.set_flags({"ctx_size": self.kv_tokens})

    @on(_SOURCE + r"(?:(?:router )?server is )?listening on \w+://(.+):(\d{1,5})")
    def _ready(self, match: re.Match[str], rank: str) -> None:
        self.set_flags({"host": match[1], "port": int(match[2])})
        # Earlier errors came from attempts that it recovered from, such as those of --fit.
        self.errors = ErrorCollector(self.failure_patterns)
        self.become_ready()

    @on(rf"{_SLOT} +eval time = .*/ +(?!1 )\d+ tokens .* {NUMBER} tokens per second")  # one token has no rate
    def _request_done(self, match: re.Match[str], rank: str) -> None:
        self.last_request_tok_s = float(match[1])
        self.last_request_line = self.line_number
        if self.phase is None:
            self.become_ready()

    @on(r".*cleaning up before exit", r"Received second interrupt", shows_progress=False)
    def _leaving(self, match: re.Match[str], rank: str) -> None:
        if self.phase == "serving":  # a load that has failed cleans up too
            self.state = "stopped"

    @on(_SOURCE + r"instance name=(.+) exited with status ([1-9]\d*)", shows_progress=False)
    def _model_failed(self, match: re.Match[str], rank: str) -> None:
        self.hints[f"The router's model {match[1][:200]} ended with status {match[2]}; the log says why."] = None

    def memory(self) -> Memory:
        return Memory(
            free_before=self.free_gib,
            weights=self._largest_buffer("model"),
            kv=self._largest_buffer("KV"),
            graphs=self._largest_buffer("compute"),
        )

    def _largest_buffer(self, purpose: str) -> float | None:
        """The most that one GPU holds for a purpose. With no GPU, the most in host memory."""
        sizes: dict[str, float] = {}
        for buffer, gib in self.buffers.items():
            if buffer.purpose == purpose:
                sizes[buffer.device] = sizes.get(buffer.device, 0) + gib
        on_gpus = [gib for device, gib in sizes.items() if not re.match(r"CPU|\w+_Host", device)]
        return max(on_gpus or sizes.values(), default=None)

    def computed_hints(self, throughput: Throughput | None) -> list[str]:
        if self.offloaded_layers >= self.layers:
            return []
        return [f"Only {self.offloaded_layers} of {self.layers} layers are on the GPU; the rest run on the CPU."]

    def throughput(self) -> Throughput | None:
        """Each slot reports its own rate about every three seconds, from its hundredth token on."""
        rates: dict[float | None, float] = {}
        newest = None
        for line, entry in self.rate_lines.newest_first():
            moment = self.seconds(entry.clock) or 0
            if newest is None:
                newest = moment
            if newest - moment > RATE_WINDOW_S:
                break
            slot = parse_number(entry.text, "id +")
            if line > self.release_lines.get(slot, 0):
                rates.setdefault(slot, parse_number(entry.text, "tg = +") or 0)
        if rates and not self._has_later_request(newest or 0):
            total = sum(rates.values())
            return Throughput(round(total, 2), len(rates), per_request_tok_s=total / len(rates), at=newest)
        if self.last_request_tok_s is None:
            return None
        return Throughput(total_tok_s=self.last_request_tok_s)

    def _has_later_request(self, rate_time: float) -> bool:
        """Whether a request has ended since the last rate line, which is old by now."""
        last_rate_line, _ = self.rate_lines.lines[-1]
        now = self.seconds(self.clock) or 0
        return self.last_request_line > last_rate_line and now - rate_time > RATE_WINDOW_S
