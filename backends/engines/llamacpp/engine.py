"""llama.cpp, put together from its parts."""

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.catalog import CatalogSource
from servedeck.backends.engines.llamacpp.advisor import LlamaAdvisor
from servedeck.backends.engines.llamacpp.api import LlamaApi
from servedeck.backends.engines.llamacpp.checks import LlamaChecks
from servedeck.backends.engines.llamacpp.flags import DEFAULT_PORT, LlamaFlags
from servedeck.backends.engines.llamacpp.help_text import read_help
from servedeck.backends.engines.llamacpp.memory import predict
from servedeck.backends.engines.llamacpp.topology import LlamaTopology
from servedeck.backends.engines.log_format import LogFormat
from servedeck.backends.engines.program import FOLDER, CommandVariant, Program, serving_pattern
from servedeck.backends.engines.reading.patterns import Patterns

_TITLE = "llama.cpp"
_FLAGS = LlamaFlags()
_LLAMA_SERVE = rf"{FOLDER}llama\x00server?\x00"
"""llama.cpp 1.0 has a single program, `llama`, with subcommands."""

LLAMACPP = Engine(
    name="llamacpp",
    title=_TITLE,
    program=Program(
        command=("llama-server",),
        entry=serving_pattern(
            rf"{FOLDER}llama-server\x00",
            _LLAMA_SERVE,
            prints_and_exits="--usage|--list-devices|-cl|--cache-list|--completion-bash",
        ),
        variants=(CommandVariant(_LLAMA_SERVE, default_port=9931),),
        default_port=DEFAULT_PORT,
        port_variable="LLAMA_ARG_PORT",
        host_variable="LLAMA_ARG_HOST",
        key_variable="LLAMA_API_KEY",
        key_separator=",",
    ),
    log=LogFormat(
        signature=Patterns(
            r"llama_(model|context|kv|init)",
            r"(ggml|GGML)_",
            r"gguf_init",
            r"common_init",
            r"update_slots",
            r"print_timing",
            r"srv +\w+: ",
            r"llama(-server|\.cpp)",
            r"\d\.\d\d\.\d{3}\.\d{3}\S* \S*[IWE] ",
            r"slot +\w+: id ",
            r"load_tensors: ",
            r"exiting due to (model loading|HTTP server) error",
            r"couldn't bind HTTP server socket",
            r"error loading model( architecture)?: ",
            r"failed to (allocate buffer for kv cache|open GGUF)",
        ),
        launch_markers=(
            "log_info: verbosity",
            "print_info: verbosity",
            "error: invalid argument: -",
            "error while handling argument",
        ),
        landmarks={
            "init": ("system_info",),
            "weights": ("loading model '",),
            "warmup": ("warming up the model", "initializing slots", "initializing, n_slots"),
            "serving": ("listening on http",),
        },
        traffic_markers=("processing task", "n_decoded", "n_gen = "),
        routine_warnings=(
            "prompt_save:",
            "prompt cache",
            "cache state:",
            " - prompt 0x",
            "better prompt",
            "context checkpoint",
        ),
        rate_lifetime_s=5,
        dumps_flags=False,
    ),
    flags=_FLAGS,
    catalog=CatalogSource(read=read_help),
    api=LlamaApi(),
    topology=LlamaTopology(_TITLE),
    checks=LlamaChecks(),
    advisor=LlamaAdvisor(_FLAGS),
    predict=predict,
)
