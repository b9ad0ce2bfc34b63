import re
from typing import Any

from servedeck.backends.engines import remedies
from servedeck.backends.engines.base import SLEEPING, Condition, Counters, Engine, Json, Shape, series, total
from servedeck.backends.engines.catalog import Catalog, Flag
from servedeck.backends.engines.findings import Prediction, Problem, Reason
from servedeck.backends.engines.remedies import Override
from servedeck.backends.engines.syntax import Syntax
from servedeck.backends.protocol.report import Fix, Report, Traffic
from servedeck.profiles.values import same_value, whole

_SHORT = {
    "m": "model",
    "c": "ctx-size",
    "n": "predict",
    "b": "batch-size",
    "ub": "ubatch-size",
    "t": "threads",
    "tb": "threads-batch",
    "fa": "flash-attn",
    "ngl": "gpu-layers",
    "np": "parallel",
    "ctk": "cache-type-k",
    "ctv": "cache-type-v",
    "dev": "device",
    "sm": "split-mode",
    "ts": "tensor-split",
    "mg": "main-gpu",
    "ot": "override-tensor",
    "cmoe": "cpu-moe",
    "ncmoe": "n-cpu-moe",
    "fitt": "fit-target",
    "fitc": "fit-ctx",
    "hf": "hf-repo",
    "hfr": "hf-repo",
    "hff": "hf-file",
    "hft": "hf-token",
    "lv": "verbosity",
    "v": "verbose",
    "s": "seed",
    "a": "alias",
    "cb": "cont-batching",
    "kvu": "kv-unified",
    "kvo": "kv-offload",
    "cram": "cache-ram",
    "mm": "mmproj",
    "md": "model-draft",
    "ngld": "gpu-layers-draft",
    "to": "timeout",
    "mu": "model-url",
    "nkvo": "no-kv-offload",
    "nocb": "no-cont-batching",
    "rea": "reasoning",
    "sps": "slot-prompt-similarity",
    "dio": "direct-io",
    "C": "cpu-mask",
    "Cr": "cpu-range",
}
_NEGATABLE = (
    "cache-idle-slots|cache-prompt|cont-batching|context-shift|direct-io|escape|jinja|kv-offload|kv-unified|log-prefix"
    "|log-timestamps|mmap|mmproj-offload|op-offload|perf|prefill-assistant|repack|slots|ui|webui|warmup"
)
_HELP_COLUMN = 40
_ROUTER = {
    "path": "/v1/models",
    "pattern": r'"status": ?\{',
    "keys": ["data", "id", "status", "value"],
    "lasting": True,
}
_ASLEEP = {"path": "/props", "pattern": SLEEPING, "keys": ["is_sleeping"]}
_RESHAPING = re.compile(r"model|hf_repo|cache_type_[kv]|gpu_layers|split_mode|tensor_split|device|n_cpu_moe|gpus")
OVERRIDES = [
    Override("ctx_size", "rounding down|capping|context size reduced", "From the model, cut to fit the GPU."),
    Override("parallel", "n_parallel is set to auto", "Four slots that share one pool, when unset."),
    Override("flash_attn", "was auto, set to"),
    Override("gpu_layers", "", "As many as the model has and the GPU holds.", "fit=off"),
]


def _entry(row: str, more: str) -> Flag:
    """One flag of --help: its spellings, its value's name if it has one, then its description."""
    spellings = re.match(r"(?:-[\w.-]+,? *)+", row)
    assert spellings
    names = re.findall(r"-[\w.-]+", spellings[0])
    described = row[_HELP_COLUMN - 2 : _HELP_COLUMN] == "  " and len(spellings[0].rstrip()) < _HELP_COLUMN
    value = (row[:_HELP_COLUMN] if described else row)[len(spellings[0].rstrip()) :].strip()
    text = " ".join(((row[_HELP_COLUMN:] if described else "") + more).split())
    name = next((name for name in names if name.startswith("--")), names[0]).lstrip("-")
    choices = re.fullmatch(r"\{(\w+(?:,\w+)+)\}", value)
    numeric = value in ("N", "PORT") and "'" not in text  # quoted words are further values
    return Flag(
        name,
        tuple(names),
        name.replace("-", "_"),
        switch=not value,
        many=" " in value,
        type="bool" if "on|off" in value else "float" if numeric else "",
        choices=tuple(choices[1].split(",")) if choices else (),
        help=text,
        removed=text.partition(" (env:")[0] if "has been removed" in text else "",
    )


def _may_sleep(settings: Json) -> bool:
    return whole(settings.get("sleep_idle_seconds"), -1) > 0


class LlamaCpp(Engine):
    name = "llamacpp"
    title = "llama.cpp"
    command = ("llama-server",)
    entry = re.compile(r"(?:[^\x00]*/)?llama-server\x00(?!--help|--version)")
    port = 8080
    signature = re.compile(
        r"llama_(model|context|kv|init)|ggml_|gguf_init|common_init|update_slots|print_timing|srv +\w+: |llama-server"
        r"|error: invalid argument: -|error while handling argument|couldn't bind HTTP server socket"
    )
    launch_markers = ("log_info: verbosity", "error: invalid argument: -", "error while handling argument")
    landmarks = {
        "init": ("system_info",),
        "weights": ("loading model '",),
        "warmup": ("warming up the model", "initializing slots"),
        "serving": ("listening on http",),
    }
    traffic_markers = ("processing task", "n_decoded", "sleeping state", "instance name=", "child_to_router")
    port_variable = "LLAMA_ARG_PORT"
    host_variable = "LLAMA_ARG_HOST"
    key_variable = "LLAMA_API_KEY"
    key_separator = ","
    prefix_flag = "api-prefix"
    dumps_flags = False
    model_flags = {"model": ("model",), "draft": ("model-draft",)}
    syntax = Syntax(
        aliases={**_SHORT, "n-gpu-layers": "gpu-layers", "n-predict": "predict", "log-verbosity": "verbosity"},
        short=frozenset(_SHORT),
        negatable=re.compile(_NEGATABLE),
        repeatable=frozenset({"override-tensor", "lora", "override-kv"}),
        worded=frozenset({"flash-attn", "fit", "reasoning", "log-colors"}),
        equals=False,
    )
    renames = {**dict.fromkeys(("draft-max", "draft", "draft-n"), "spec-draft-n-max"), "draft-min": "spec-draft-n-min"}
    key_flags = ("ctx_size", "gpu_layers", "parallel", "batch_size", "ubatch_size")
    defaults = {
        "model": None,
        "ctx_size": 0,
        "parallel": None,
        "gpu_layers": None,
        "host": "127.0.0.1",
        "port": 8080,
    } | {
        "batch_size": 2048,
        "ubatch_size": 512,
    }
    info_routes = ("/props",)
    owner = "llamacpp"
    rate_lifetime_s = 5
    request_fields = {"stream_options": {"include_usage": True}}

    def read_catalog(self, output: str) -> Catalog:
        entries = re.findall(r"^(-{1,2}[A-Za-z].*)((?:\n(?: .*)?(?=\n|$))*)", output, re.MULTILINE)
        return Catalog([_entry(row, more) for row, more in entries], prefixes=False)

    def ready_check(self, settings: Json) -> Json:
        resting = {"path": "/props", "pattern": rf'{SLEEPING}|"role": ?"router"'}
        return {**super().ready_check(settings), "resting": [resting]}

    def watch_check(self, settings: Json) -> Json:
        return {"requests": [{"path": "/health"}]} if _may_sleep(settings) else self.ready_check(settings)

    def read_condition(self, path: str, data: Any) -> Condition:
        if path == _ASLEEP["path"]:
            return Condition(asleep=True)
        return Condition(models=tuple((str(model["id"]), str(model["status"]["value"])) for model in data["data"]))

    def read_info(self, route: str, document: Any) -> Json:
        if document.get("role") == "router":
            return {"version": document.get("build_info")}
        flags = {"model": document.get("model_path"), "parallel": document.get("total_slots")}
        return {"flags": flags, "version": document.get("build_info")}

    def check(self, settings: Json, env: dict[str, str], models: Json) -> list[Problem]:
        return remedies.out_of_range(settings, {"ctx_size": 0})

    def suggestions(self, settings: Json) -> list[str]:
        quiet = whole(settings.get("verbosity")) < 4 and not settings.get("verbose")
        return ["verbosity=4 would log the buffer sizes that the memory bars need."] if quiet else []

    def is_derived(self, field: str, report: Report) -> bool:
        return field != "ctx_size" and super().is_derived(field, report)

    def remedies(self, report: Report, good: Report | None) -> tuple[list[str], list[Fix]]:
        assert report.failure
        text, context = report.failure.text, whole(report.flags.get("ctx_size") or report.derived.get("slot_context"))
        match report.failure.cause:
            case "context_exceeds_kv":
                shorter = min(32768, context // 2 or 8192)
                quantized = Fix(("cache-type-k=q8_0", "cache-type-v=q8_0", "flash-attn=on"), "About halves the cache.")
                return [], [Fix((f"ctx-size={shorter}",), "The cache grows in step with the context."), quantized]
            case "oom_weights":
                return [], [Fix(("gpu-layers=",), "Lets --fit choose how many layers the GPU holds.")]
            case "oom_runtime":
                return [], [
                    Fix(("ubatch-size=128",), "Shrinks the compute buffers."),
                    Fix(("fit-target=2048",), "Keeps more free."),
                ]
            case "port_in_use":
                taken = re.search(r"port: (\d{1,5})", text)
                return [], [remedies.next_port(report, int(taken[1]) if taken else self.port)]
            case "bad_flag" if "MTP" in text:
                return [], [Fix(("spec-type=",), "This model has no MTP layers to draft with.")]
            case "model_unsupported" | "model_unavailable" if re.search("CLIP|clip_init|multimodal", text):
                return [], [
                    Fix(("mmproj=",), "Serves text only. Else give this model's own projector, or a newer build.")
                ]
            case "bad_flag" if "flash_attn" in text:
                return [], [Fix(("flash-attn=on",), "A quantized V cache needs it.")]
            case "bad_flag" if glued := re.search(r"invalid argument: --?([\w-]+)=(\S+)", text):
                return [], [Fix((f"{glued[1]}={glued[2]}",), "llama-server takes the value as a separate word.")]
            case "bad_flag":
                return [], remedies.refused_flag(text, self.renames, report.given)
            case "model_unavailable":
                return [], remedies.as_last_good(report, good, "model")
        return [], []

    def predict(self, report: Report, changed: Json) -> Prediction:
        changed = {field: value for field, value in changed.items() if not same_value(value, report.flags.get(field))}
        reshaped, memory = [field for field in changed if _RESHAPING.fullmatch(field)], report.memory
        context = whole(changed.get("ctx_size", report.kv_tokens))
        if reshaped:
            return Prediction(why=f"The earlier launch does not carry over to another {reshaped[0].replace('_', '-')}.")
        if not (context and report.kv_tokens and memory.kv):
            return Prediction(why="It takes a context size, and a launch logged with verbosity=4.")
        cache = memory.kv * context / report.kv_tokens
        why = f"The KV cache would take {cache:.2f} GiB."
        if memory.free_before is None:
            return Prediction("fits" if context <= report.kv_tokens else "unknown", why, context)
        free = memory.free_before - (memory.weights or 0) - (memory.graphs or 0) - cache
        return Prediction("fits" if free > 0 else "context_exceeds_kv", why, context, free)

    def reason(self, field: str, report: Report, model: Json | None) -> Reason | None:
        return remedies.find_reason(OVERRIDES, field, report, model)

    def shape(self, settings: Json) -> Shape:
        return Shape(
            gpus=None, context=whole(settings.get("ctx_size")) or None, batch=whole(settings.get("parallel"), 4)
        )

    def routes(self, settings: Json, has_log: bool) -> list[Json]:
        if _may_sleep(settings):  # each poll of its slots or metrics would start its idle time again
            return [_ROUTER, _ASLEEP]
        names = ["llamacpp:requests_processing", "llamacpp:requests_deferred"]
        return [
            _ROUTER,
            _ASLEEP,
            {
                "path": "/slots",
                "keys": ["is_processing", "id_task", "next_token", "n_decoded"],
                "busy": ["is_processing"],
            },
            {"path": "/metrics", "series": names, "labels": [], "busy": names},
        ]

    def read_poll(self, path: str, data: Any) -> Counters:
        """Its token counter moves only when a request ends, so the rate comes from the slots."""
        if path == "/metrics":
            running, queued = (total(series(data, f"llamacpp:requests_{name}")) for name in ("processing", "deferred"))
            return Counters(Traffic(None, running, queued))
        tokens: dict[Any, float] = {}
        for slot in data:
            state = slot.get("next_token") or {}
            tokens[slot.get("id_task")] = whole((state[0] if isinstance(state, list) else state).get("n_decoded"))
        return Counters(Traffic(running=sum(bool(slot.get("is_processing")) for slot in data)), tokens)
