"""SGLang, put together from its parts."""

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.catalog import DESCRIBE_PARSER, CatalogSource
from servedeck.backends.engines.log_format import LogFormat
from servedeck.backends.engines.program import PYTHON, SCRIPT, Program, serving_pattern
from servedeck.backends.engines.reading.patterns import Patterns
from servedeck.backends.engines.sglang import router
from servedeck.backends.engines.sglang.advisor import SGLangAdvisor
from servedeck.backends.engines.sglang.api import SGLangApi
from servedeck.backends.engines.sglang.checks import SGLangChecks
from servedeck.backends.engines.sglang.flags import DEFAULT_PORT, SGLangFlags
from servedeck.backends.engines.sglang.log_patterns import FOLLOWER_READY
from servedeck.backends.engines.sglang.memory import predict
from servedeck.backends.engines.sglang.topology import SGLangTopology

_TITLE = "SGLang"
_FLAGS = SGLangFlags()

SGLANG = Engine(
    name="sglang",
    title=_TITLE,
    program=Program(
        command=("python3", "-m", "sglang.launch_server"),
        entry=serving_pattern(
            rf"{PYTHON}-m\x00sglang\.(?:launch_server|cli\.main\x00serve|srt\.disaggregation\.launch_lb)\x00",
            rf"{SCRIPT}sglang\x00serve\x00",
            rf"{PYTHON}[^\x00]*sglang/launch_server\.py\x00",
            router.ALONE,
            router.WITH_WORKERS,
            prints_and_exits="--dry-run",
        ),
        variants=router.VARIANTS,
        title=router.TITLE,
        default_port=DEFAULT_PORT,
        package="sglang",
        worker=r"sglang::(sched|detok)",
        drains_on_term=True,
    ),
    log=LogFormat(
        signature=Patterns(
            r"\bsglang(\b|_)",
            r"launch_server",
            r"#running-req",
            r"Load weight (begin|end)",
            r"Init (torch distributed|parallel)",
            r"fired up and ready",
            r"Capture .{0,20}cuda graph",
            r"Capturing batches",
            r"Scheduler hit an",
            r"Received sigquit",
            r"max_total_num_tokens=",
            r"\d\d:\d\d:\d\d( (DP|PP|TP|EP)\d+)+\] ",
            r"mem.fraction.static",
            r"max.running.request",
            r"derived context_length",
            r"memory capacity is unbalanced",
            r"alloc_req_slots",
            r"Try to lower your batch size",
            r"the full KV pool",
            r"KVTransferError",
            r"\bSGLANG_[A-Z]",
            r"Rank \d+ scheduler ",
        ),
        launch_markers=("server_args=ServerArgs(", "server_args={"),
        landmarks={
            "init": ("server_args=",),
            "weights": ("Load weight begin",),
            "kv_cache": ("Using KV cache dtype", "Cache is allocated", "Cache VA upper bound", "Memory pool end"),
            "graph_capture": ("graph begin",),
            "warmup": ("Started server process", "Uvicorn running"),
            "serving": ("fired up and ready to roll", *FOLLOWER_READY),
        },
        traffic_markers=("Prefill batch", "Decode batch"),
        rate_lifetime_s=6,
    ),
    flags=_FLAGS,
    catalog=CatalogSource(
        script=(
            "import argparse\nfrom sglang.srt.server_args import ServerArgs\n"
            "try:\n from sglang.srt.plugins import load_plugins\n"  # they add to the choices
            "except ImportError:\n pass\nelse:\n load_plugins()\n"
            "parser = argparse.ArgumentParser()\nServerArgs.add_cli_args(parser)\n" + DESCRIBE_PARSER
        ),
    ),
    api=SGLangApi(),
    topology=SGLangTopology(_TITLE),
    checks=SGLangChecks(),
    advisor=SGLangAdvisor(_FLAGS),
    predict=predict,
)
