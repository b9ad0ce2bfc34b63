"""Reads llama-server's log. Buffer sizes appear only from verbosity 4."""

from __future__ import annotations

import re

from servedeck.backends.engines.reading.causes import Rules
from servedeck.backends.engines.reading.faults import FailurePatterns, Faults
from servedeck.backends.engines.reading.numbers import NUMBER, parse_number
from servedeck.backends.engines.reading.reader import LogEntry, LogReader, on
from servedeck.backends.protocol.report import Memory, Traffic

FAILURE_PATTERNS = FailurePatterns(
    rules=Rules(
        ("port_in_use", r"couldn't bind HTTP server socket"),
        ("bad_flag", r"error: invalid argument|error while handling argument|requires flash_attn|create MTP context"),
        ("model_unsupported", r"unknown (model architecture|pre-tokenizer)|wrong number of tensors|missing tensor"),
        ("model_unsupported", r"key not found in model|has wrong shape|has invalid ggml type|unknown projector type"),
        (
            "model_unavailable",
            r"failed to open GGUF|invalid magic|not within the file bounds|failed to download|--model is required"
            r"|llama_model_loader: failed to load model|error loading model: failed to open|error from HF API",
        ),
        ("model_unsupported", r"[Ff]ailed to load (CLIP|multimodal) model"),
        ("context_exceeds_kv", r"failed to allocate buffer for kv cache|kv_cache_init\(\) failed"),
        ("oom_weights", r"unable to allocate \S+ buffer"),
        ("oom_runtime", r"failed to allocate compute|CUDA error: out of memory"),
    ),
    fatal=re.compile(
        r"couldn't bind HTTP|^error: |^error while handling argument|failed to open GGUF|invalid magic characters"
        r"|error loading model|(quantization|cache) requires flash_attn|exiting due to"
        r"|failed to initialize the context(?!.*normal during memory fitting)"
        r"|cudaMalloc failed|CUDA error|GGML_ASSERT|failed to create context|llama_\w+: failed to allocate compute"
        r"|ErrorOutOfDeviceMemory|(: error|load_model): failed to load model|failed to allocate buffer for kv cache"
        r"|clip_init: failed|Failed to load CLIP|load_model: failed to "
    ),
    consequence=re.compile(r"exiting due to|(?<!clip_init: )failed to (load model|create context)"),
    harmless=re.compile(r"(?!)"),
)
HINTS = Rules(
    ("NO GPU IS IN USE: this build found none and serves from the CPU.", r"no usable GPU found"),
    (
        "The shared KV pool filled up, which ends every running request; raise ctx-size.",
        r"Context size has been exceeded",
    ),
)
_SETTINGS = {"n_ctx": "ctx_size", "n_batch": "batch_size", "n_ubatch": "ubatch_size", "n_seq_max": "parallel"}
_SOURCE = r"(?:\w+ +)?[\w()]+: +"
_CHILD = re.compile(r"(?:^|\| |Z |\]: )\[[ \d]\d{4}\]( |$)")
SAME_MOMENT_S = 4


class LlamaCppReader(LogReader):
    engine = "llamacpp"
    failure_patterns = FAILURE_PATTERNS
    header = re.compile(r"(\d{1,9}\.\d\d\.\d{3})\.\d{3} ([IWED]) ")
    launch = re.compile(
        r"log_info: verbosity|build: \d+ \(\w+\)|error: invalid argument|error while handling argument"
        r"|warning: no usable GPU"
    )
    rate_marks = ("n_decoded = ", " tg = ")
    noise_marks = ("all slots are idle", "log_server_r")
    hint_rules = HINTS
    note_pattern = re.compile(r"rounding down|- capping|is set to auto|context size reduced|was auto, set to")

    def reset(self) -> None:
        super().reset()
        self.buffers: dict[tuple[str, str], float] = {}
        self.free: float | None = None
        self.layers = (0, 0)
        self.last_request: float | None = None
        self.last_request_line = 0
        self.released: dict[float | None, int] = {}

    def _take(self, record: LogEntry, segment: str) -> None:
        """A router's children come and go, and their lines say nothing of the router's own state."""
        if not _CHILD.search(segment, 0, 200):
            super()._take(record, segment)

    @classmethod
    def record(cls, header: re.Match[str], text: str, process: str) -> LogEntry:
        return LogEntry(text, "", header[1], ordinary=header[2] != "E")

    def seconds(self, clock: str) -> float | None:
        minutes, _, rest = clock.partition(".")
        return int(minutes) * 60 + float(rest) if clock else None

    def age(self, at: float, local_now: float, uptime: float) -> float:
        return uptime - at

    @on(r"log_info: verbosity|build: \d+ \(|ggml_cuda_init|system_info")
    def _starting(self, match: re.Match[str], rank: str) -> None:
        if self.phase is None:
            self.enter("init")

    @on(r" *- (?!CPU|BLAS)\w+ *: .*\(\d+ MiB, (\d{1,9}) MiB free\)|.*using device .* - (\d{1,9}) MiB free")
    def _device(self, match: re.Match[str], rank: str) -> None:
        self.free = min(int(match[1] or match[2]) / 1024, self.free or 1e9)

    @on(_SOURCE + r"loading model '(.*)'")
    def _loading(self, match: re.Match[str], rank: str) -> None:
        if "model" not in self.flags:
            self.set_flags({"model": match[1]})
        self.enter("weights")

    @on(_SOURCE + rf"(\S+) +(model|KV|compute) buffer size = +{NUMBER} MiB")
    def _buffer(self, match: re.Match[str], rank: str) -> None:
        # The fit step logs a dry run first, so the last figure of each buffer counts.
        if len(self.buffers) < 200:
            self.buffers[match[2], match[1]] = float(match[3]) / 1024
        if match[2] == "KV" and float(match[3]):
            self.enter("kv_cache")

    @on(r"llama_(?:context|new_context_with_model|init_from_model): (n_ctx|n_batch|n_ubatch|n_seq_max) += (\d{1,12})$")
    def _setting(self, match: re.Match[str], rank: str) -> None:
        self.set_flags({_SETTINGS[match[1]]: int(match[2])})
        self.kv_tokens = int(match[2]) if match[1] == "n_ctx" else self.kv_tokens

    @on(_SOURCE + r"n_ctx is not divisible .* to (\d{1,12})")
    def _rounded(self, match: re.Match[str], rank: str) -> None:
        self.kv_tokens = int(match[1])
        self.set_flags({"ctx_size": self.kv_tokens})
        self.note(match.string)

    @on(_SOURCE + r"offloaded (\d{1,4})/(\d{1,4}) layers")
    def _offloaded(self, match: re.Match[str], rank: str) -> None:
        self.set_flags({"gpu_layers": int(match[1])})
        self.layers = int(match[1]), int(match[2])

    @on(r"llama_\w+: n_ctx_(?:per_)?seq \((\d{1,12})\)")
    def _slot_context(self, match: re.Match[str], rank: str) -> None:
        self.derived["slot_context"] = int(match[1])

    @on(r"slot +release: id +(\d{1,4})")
    def _released(self, match: re.Match[str], rank: str) -> None:
        self.released[float(match[1])] = self.count

    @on(_SOURCE + r"compute buffer allocation failed, retrying")
    def _retrying(self, match: re.Match[str], rank: str) -> None:
        self.faults = Faults(self.failure_patterns)

    @on(_SOURCE + r"(?:warming up the model|initializing slots, n_slots = (\d{1,6}))")
    def _warming(self, match: re.Match[str], rank: str) -> None:
        if match[1]:
            self.set_flags({"parallel": int(match[1])})
        self.enter("warmup")

    @on(r"slot .*new slot,? n_ctx(?:_slot)? = (\d{1,12})")
    def _slot(self, match: re.Match[str], rank: str) -> None:
        shared = any("kv_unified = true" in note for note in self.notes)
        if "ctx_size" not in self.flags:
            self.kv_tokens = int(match[1]) * (1 if shared else self.flags.get("parallel", 1))
            self.set_flags({"ctx_size": self.kv_tokens})

    @on(_SOURCE + r"(?:(?:router )?server is )?listening on \w+://(.+):(\d{1,5})")
    def _ready(self, match: re.Match[str], rank: str) -> None:
        self.set_flags({"host": match[1], "port": int(match[2])})
        self.faults = Faults(self.failure_patterns)  # whatever failed before was a trial, such as the fit step's
        self.become_ready()

    @on(rf" +eval time = .*/ +(?!1 )\d+ tokens .* {NUMBER} tokens per second")  # one token has no rate
    def _request_done(self, match: re.Match[str], rank: str) -> None:
        self.last_request, self.last_request_line = float(match[1]), self.count
        if self.phase is None:
            self.become_ready()

    @on(r".*cleaning up before exit|Received second interrupt", progress=False)
    def _leaving(self, match: re.Match[str], rank: str) -> None:
        if self.phase == "serving":  # a load that has failed cleans up too
            self.state = "stopped"

    @on(_SOURCE + r"instance name=(.+) exited with status ([1-9]\d*)", progress=False)
    def _model_failed(self, match: re.Match[str], rank: str) -> None:
        self.hints[f"The router's model {match[1][:200]} ended with status {match[2]}; the log says why."] = None

    def memory(self) -> Memory:
        def largest(purpose: str) -> float | None:
            sizes = {device: gib for (kind, device), gib in self.buffers.items() if kind == purpose}
            on_gpus = [gib for device, gib in sizes.items() if not re.match(r"CPU|\w+_Host", device)]
            return max(on_gpus or sizes.values(), default=None)

        return Memory(free_before=self.free, weights=largest("model"), kv=largest("KV"), graphs=largest("compute"))

    def computed_hints(self, traffic: Traffic | None) -> list[str]:
        on_gpu, layers = self.layers
        return [f"Only {on_gpu} of {layers} layers are on the GPU; the rest run on the CPU."] * (on_gpu < layers)

    def traffic(self) -> Traffic | None:
        """Each slot reports its own rate about every three seconds, from its hundredth token on."""
        rates: dict[float | None, float] = {}
        newest = None
        for line, record in self.recent():
            moment = self.seconds(record.clock) or 0
            newest = moment if newest is None else newest
            if newest - moment > SAME_MOMENT_S:
                break
            slot = parse_number(record.text, "id +")
            if line > self.released.get(slot, 0):
                rates.setdefault(slot, parse_number(record.text, "tg = +") or 0)
        ended_since = self.rate_lines and self.last_request_line > self.rate_lines[-1][0]
        if rates and not (ended_since and (self.seconds(self.clock) or 0) - (newest or 0) > SAME_MOMENT_S):
            return Traffic(round(sum(rates.values()), 2), len(rates), at=newest)
        return None if self.last_request is None else Traffic(self.last_request)
