"""vLLM, put together from its parts."""

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.catalog import DESCRIBE_PARSER, CatalogSource
from servedeck.backends.engines.log_format import LogFormat
from servedeck.backends.engines.program import FOLDER, PYTHON, SCRIPT, CommandVariant, Program, serving_pattern
from servedeck.backends.engines.reading.patterns import Patterns
from servedeck.backends.engines.vllm.advisor import VllmAdvisor
from servedeck.backends.engines.vllm.api import VllmApi
from servedeck.backends.engines.vllm.checks import VllmChecks
from servedeck.backends.engines.vllm.flags import DEFAULT_PORT, VllmFlags
from servedeck.backends.engines.vllm.memory import predict
from servedeck.backends.engines.vllm.topology import VllmTopology

_TITLE = "vLLM"
_FLAGS = VllmFlags()
_API_SERVER = r"-m\x00vllm\.entrypoints\.(?:openai\.api_server|launchers\.api_server\.entry)\x00"
_RUST_FRONT_END = rf"{FOLDER}vllm-rs\x00serve\x00"

VLLM = Engine(
    name="vllm",
    title=_TITLE,
    program=Program(
        command=("vllm", "serve"),
        entry=serving_pattern(
            rf"{SCRIPT}vllm\x00serve\x00",
            rf"{PYTHON}-m\x00vllm\.entrypoints\.cli\.main\x00serve\x00",
            PYTHON + _API_SERVER,
            _RUST_FRONT_END,
        ),
        variants=(
            CommandVariant(_API_SERVER, takes_positional=False),
            CommandVariant(
                _RUST_FRONT_END,
                default_host="127.0.0.1",
                why_no_catalog="vllm-rs lists only its own, and passes any other on to the engine",
            ),
        ),
        default_port=DEFAULT_PORT,
        default_host="0.0.0.0",
        package="vllm",
        worker=r"VLLM::(Engine|Worker)",
        key_variable="VLLM_API_KEY",
    ),
    log=LogFormat(
        signature=Patterns(
            r"\bvllm(\b|_)",
            r"vLLM",
            r"EngineCore",
            r"APIServer",
            r"VllmWorker",
            r"Avg generation throughput",
            r"Capturing CUDA graph",
            r"GPU KV cache",
            r"api_server\.py",
            r"(INFO|WARNING|ERROR)\S* \S*\d\d-\d\d \d\d:\d\d:\d\d\S* \S*\.(py|rs):\d+\]",
            r"\(Worker\w* pid=",
            r"WorkerProc ",
            r"Engine core ",
            r"(gpu|GPU).memory.utilization",
            r"(memory for the|Mamba) cache blocks",
            r"KV cache is needed",
            r"Error in memory profiling",
            r"Timed out waiting for engine",
            r"max_(model_len|num_seqs|num_batched_tokens)\b",
            r"\bVLLM_[A-Z]",
        ),
        launch_markers=("non-default args: {", "vLLM API server version", "vLLM server version"),
        landmarks={
            "init": ("non-default args",),
            "weights": ("Starting to load model", "Loading model from scratch"),
            "compile": ("Starting torch.compile", "Using cache directory"),
            "kv_cache": ("Available KV cache memory", "GPU KV cache size"),
            "graph_capture": ("CUDA graphs (",),
            "warmup": ("init engine (profile",),
            "serving": ("Application startup complete", "OpenAI server is ready to accept requests"),
        },
        traffic_markers=('"POST /', "Avg generation throughput", "Avg generation tput"),
        rate_lifetime_s=15,
    ),
    flags=_FLAGS,
    catalog=CatalogSource(
        script=(
            "try:\n from vllm.entrypoints.common.cli_args import make_arg_parser\n"
            "except ImportError:\n from vllm.entrypoints.openai.cli_args import make_arg_parser\n"
            "try:\n from vllm.utils.argparse_utils import FlexibleArgumentParser\n"
            "except ImportError:\n from vllm.utils import FlexibleArgumentParser\n"
            "parser = make_arg_parser(FlexibleArgumentParser())\n" + DESCRIBE_PARSER
        ),
        env={"VLLM_NO_USAGE_STATS": "1"},
    ),
    api=VllmApi(),
    topology=VllmTopology(_TITLE),
    checks=VllmChecks(),
    advisor=VllmAdvisor(_FLAGS),
    predict=predict,
)
