"""Reads vLLM's log, 0.11 to 0.35, and older ones as far as their lines are the same."""

from __future__ import annotations

import re
import time
from dataclasses import replace

from servedeck.backends.engines.reading.causes import USAGE_ERROR, Rules
from servedeck.backends.engines.reading.dumps import parse_dump
from servedeck.backends.engines.reading.faults import FailurePatterns
from servedeck.backends.engines.reading.numbers import NUMBER, parse_number
from servedeck.backends.engines.reading.reader import LogEntry, LogReader, on, wall_clock
from servedeck.backends.protocol.report import Memory, Progress, Traffic

FAILURE_PATTERNS = FailurePatterns(
    rules=Rules(
        ("gpu_occupied", r"on startup is less than desired GPU memory|Error in memory profiling"),
        (
            "context_exceeds_kv",
            r"KV cache is needed, which is larger|larger than the maximum number of tokens that can be stored",
        ),
        ("kv_budget_too_small", r"No available memory for the cache blocks|exceeds available Mamba cache blocks"),
        ("context_exceeds_model", r"max_model_len \(\d+\) is greater than the derived"),
        ("oom_weights", r"^Failed to load model - not enough GPU memory"),
        ("oom_runtime", r"out of memory occurred when warming up"),
        (
            "bad_flag",
            rf"^{USAGE_ERROR}|Quantization method specified in the model config|is not valid for this configuration"
            r"|No valid attention backend|max_num_batched_tokens \(\d+\) (is smaller|must be)|Input should be"
            r"|\n +Unexpected keyword argument|GPU memory utilization must be"
            r"|Value error, `\w+` (is only|is not|must|cannot|can only|requires)\b|VLLM_\w+=\S+ is not supported",
        ),
        ("watchdog_timeout", r"RPC call to \w+ timed out|Engine iteration timed out|No heartbeat received"),
        ("watchdog_timeout", r"RayChannelTimeoutError"),
        ("broken_install", r"model_executor\.models\.registry'\]' returned non-zero"),
        ("rendezvous_timeout", r"Timed out waiting for engine|Did not receive response from front-end"),
        ("kv_transfer_failure", r"handshake failed"),
    ),
    fatal=re.compile(
        r"EngineCore (failed to start|encountered a fatal error|hit an exception)|WorkerProc (failed|hit an exception)"
        r"|died unexpectedly|Engine (core initialization failed|process failed to start)|EngineDeadError"
        r"|Engine background task failed|MQLLMEngine is already dead|[Gg]ot fatal signal from worker"
        r"|A worker died or was killed while|Worker \w+ pid \d+ died, exit code: (?!-15\b|0\b)"
    ),
    consequence=re.compile(
        r"EngineCore (failed to|encountered|hit an)|WorkerProc |Engine (core initialization"
        r"|process failed|background task)"
        r"|EngineDeadError|died unexpectedly|RuntimeError: cancelled|Executor failed"
        r"|MQLLMEngine|Worker failed with error|fatal signal from worker|A worker died or was|pid \d+ died, exit"
        r"|ChildProcessError: worker died"
    ),
    harmless=re.compile(r"maximum context length is|ClientDisconnect|Error retrieving safetensors"),
    vital=re.compile(r", in run_engine_core\s*$"),
)

HINTS = Rules(
    ("Custom allreduce is off, so NCCL does the small allreduces.", r"Custom allreduce is disabled"),
    ("No tuned MoE kernel config for this GPU and shape: the default is slower.", r"Using default MoE config"),
    ("FlashInfer is missing, so sampling uses the slower PyTorch path.", r"FlashInfer is not available"),
    ("A kernel was compiled while serving, which causes a latency spike.", r"JIT compilation during inference"),
    ("Requests were preempted; the KV cache is small for this load.", r"is preempted by"),
    ("enforce-eager is on: no compilation and no CUDA graphs.", r"Enforce eager set"),
    ("Ray is waiting for GPUs; check the cluster and VLLM_HOST_IP.", r"Waiting for creating a placement group"),
)

_EFFECTIVE = {
    "max_seq_len": "max_model_len",
    "chunked_prefill_enabled": "enable_chunked_prefill",
    **{
        name: name
        for name in [
            "model",
            "dtype",
            "tensor_parallel_size",
            "pipeline_parallel_size",
            "data_parallel_size",
            "quantization",
            "enforce_eager",
            "kv_cache_dtype",
            "enable_prefix_caching",
            "enable_chunked_prefill",
            "disable_custom_all_reduce",
            "trust_remote_code",
            "served_model_name",
        ]
    },
}
_BANNER = r"vLLM (?:API )?server version ([\w.+]+)|[ █▄▀]{8,}version ([\w.+]+)"


class VllmReader(LogReader):
    engine = "vllm"
    failure_patterns = FAILURE_PATTERNS
    header = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) (\d\d-\d\d \d\d:\d\d:\d\d)[.\d]* \[?[\w./-]+:\d+\] ?")
    launch = re.compile(_BANNER + r"|Launching vLLM \(v")
    rate_marks = ("throughput: ", " tokens/s")
    names_processes = True
    hint_rules = HINTS
    note_pattern = re.compile(
        r"Auto-fit|[Cc]asting|Falling back to|block size to|not supported with|Overriding|[Dd]isabling|Truncating"
        r"|will be disabled|is disabled"
    )

    def reset(self) -> None:
        super().reset()
        self.figures = Memory()

    @classmethod
    def record(cls, header: re.Match[str], text: str, process: str) -> LogEntry:
        return LogEntry(text, process, header[2], ordinary=header[1] not in ("ERROR", "CRITICAL"))

    def age(self, at: float, local_now: float, uptime: float) -> float:
        """Its lines carry no year."""
        return (wall_clock(time.strftime("%m-%d %H:%M:%S", time.gmtime(local_now))) or at) - at

    @on(_BANNER)
    def _banner(self, match: re.Match[str], rank: str) -> None:
        self.version = match[1] or match[2]
        self.enter("init")

    @on(r"(?:non-default args: \{|args: Namespace\()(.*)")
    def _requested(self, match: re.Match[str], rank: str) -> None:
        if self.given and self.phase != "init":  # a launch whose banner was left out
            self.reset()
        flags = parse_dump(match[1])
        positional = flags.pop("model_tag", None)
        self.set_flags({**flags, **({"model": positional} if positional else {})})
        self.given = self.flags
        self.enter("init")

    @on(r"Initializing an? (?:V\d )?LLM engine \(v([\w.+]+)\) with config: (.*)")
    def _effective(self, match: re.Match[str], rank: str) -> None:
        config = parse_dump(match[2] + ",")
        found = {name: config[key] for key, name in _EFFECTIVE.items() if key in config}
        if isinstance(found.get("dtype"), str):
            found["dtype"] = re.sub(r"^torch\.", "", found["dtype"])
        self.set_flags(found)
        self.version = match[1]
        self.enter("init")

    @on(r"Using max model len (\d{1,12})|Auto-fit max_model_len: reduced from \d+ to (\d{1,12})")
    def _length(self, match: re.Match[str], rank: str) -> None:
        if match[2] or not isinstance(self.derived.get("max_model_len"), int):  # a draft model logs its own later
            self.derived["max_model_len"] = int(match[1] or match[2])
            self.set_flags({"max_model_len": self.derived["max_model_len"]})
        self.note(match.string)

    @on(r"Chunked prefill is enabled with max_num_batched_tokens=(\d{1,12})")
    def _chunk(self, match: re.Match[str], rank: str) -> None:
        self.set_flags({"max_num_batched_tokens": int(match[1])})

    @on(r"Starting to load model|Loading model from scratch|Loading drafter model")
    def _loading(self, match: re.Match[str], rank: str) -> None:
        self.enter("weights")

    @on(rf"(?:Model loading|Loading model weights) took {NUMBER} ?Gi?B")
    def _loaded(self, match: re.Match[str], rank: str) -> None:
        self.figures = replace(self.figures, weights=float(match[1]))
        self.stages[rank] = "loaded"

    @on(r"(?:\[\w+\] )?(?:Starting torch\.compile|Using cache directory|Dynamo bytecode|Directly load)")
    def _compiling(self, match: re.Match[str], rank: str) -> None:
        self.stages.clear()
        if self.phase in (None, "init", "weights"):
            self.enter("compile")

    @on(rf"Available KV cache memory: {NUMBER}|Extended KV cache to \d+ blocks \({NUMBER}")
    def _budget(self, match: re.Match[str], rank: str) -> None:
        self.figures = replace(self.figures, kv=float(match[1] or match[2]))
        self.stages.clear()
        self.enter("kv_cache")

    @on(r"GPU KV cache size: (\d[\d,]{0,15}) tokens|# (?:GPU|cuda) blocks: (\d{1,12})")
    def _sized(self, match: re.Match[str], rank: str) -> None:
        block = self.flags.get("block_size")
        self.kv_tokens = (
            int(match[1].replace(",", "")) if match[1] else int(match[2]) * (block if isinstance(block, int) else 16)
        )
        self.stages.clear()
        self.enter("kv_cache")

    @on(rf"Free memory on device (?:\S+ )?\({NUMBER}/{NUMBER} GiB\) on startup\. Desired")
    def _breakdown(self, match: re.Match[str], rank: str) -> None:
        self.figures = replace(self.figures, free_before=float(match[1]), total=float(match[2]))

    @on(r"Capturing (?:cudagraphs for decoding|the model for CUDA graphs)")
    def _capturing(self, match: re.Match[str], rank: str) -> None:
        self.enter("graph_capture")

    @on(r"Graph capturing finished")
    def _captured(self, match: re.Match[str], rank: str) -> None:
        self.figures = replace(self.figures, graphs=parse_number(match.string, "took "))
        self.stages[rank] = "captured"

    @on(r"init engine \(profile|Starting vLLM (?:API )?server(?: \d+)? on")
    def _engine_up(self, match: re.Match[str], rank: str) -> None:
        self.stages.clear()
        self.enter("warmup")

    @on(r"INFO: +Application startup complete")
    def _ready(self, match: re.Match[str], rank: str) -> None:
        self.become_ready()

    @on(r"Shutting down FastAPI|INFO: +Shutting down|\[shutdown\]", progress=False)
    def _leaving(self, match: re.Match[str], rank: str) -> None:
        if self.state == "ready" or (self.state == "starting" and not self.faults.suspect):
            self.state = "stopping"

    @on(r"INFO: +Application shutdown complete", progress=False)
    def _left(self, match: re.Match[str], rank: str) -> None:
        self.state = "stopped"

    @on(
        r"(?:Mooncake|NIXL) transfer fail|Failed to transfer KV cache|Failing \d+ request.{0,20}KV load failure",
        progress=False,
    )
    def _transfer_failed(self, match: re.Match[str], rank: str) -> None:
        self.transfer_failed(match.string, rank, r"cmpl-[\w-]+")

    def generated(self, text: str) -> bool:
        return bool(parse_number(text, "generation throughput: "))

    def on_frame(self, label: str, bar: Progress) -> None:
        kind = re.search(r"Capturing (.{0,30}?) ?CUDA graph\w*(?: shapes)?(?: \((.*)\))?", label)
        if "shards" in label:
            self.show_shards(bar)
        elif kind:
            self.show_capture(replace(bar, kind=" ".join(filter(None, kind.groups())).lower() or "graphs"))
            self.enter("graph_capture")

    def memory(self) -> Memory:
        return self.figures

    def traffic(self) -> Traffic | None:
        """The last line of each engine, added up."""
        lines: dict[str, str] = {}
        accepted, newest = None, None
        for _, record in self.recent():
            moment = self.seconds(record.clock) or 0
            newest = moment if newest is None else newest
            name = record.text.partition(": Avg")[0] if record.text.startswith("Engine") else ""
            if newest - moment > 5 or name in lines:
                break
            if "Avg generation" in record.text:
                lines[name] = record.text
            accepted = accepted or parse_number(record.text, "Mean acceptance length: ")

        def column(before: str) -> list[float]:
            return [parse_number(line, before) or 0 for line in lines.values()]

        if not lines:
            return None
        rate, usage = round(sum(column("generation throughput: ")), 2), max(column("GPU KV cache usage: ")) / 100
        return Traffic(
            rate, int(sum(column("Running: "))), int(sum(column("(?:Waiting|Pending): "))), usage, accepted, at=newest
        )
