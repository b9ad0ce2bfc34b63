"""A line for each pattern of the log readers, in a log in which it changes the report.

They are model-written, after the messages' templates, with invented values. Long messages are cut short.
"""

from dataclasses import dataclass

from servedeck.backends.protocol.report import Fix
from tests.support.loglines import (
    AT,
    CORE_FAILED,
    LLAMA,
    LLAMA_READY,
    OOM,
    SIGQUIT,
    V_ERROR,
    V_INFO,
    VLLM,
    VLLM_READY,
    crash,
    launch,
    logged,
    traceback,
)

SGLANG_INIT = launch("init")
SGLANG_LOADING = launch("weights")
SGLANG_READY = launch("serving")
VLLM_INIT = f"{V_INFO}vLLM API server version 0.16.0\n"
LLAMA_SERVING = LLAMA + LLAMA_READY
INVALID = "pydantic_core.ValidationError: 1 validation error for ModelConfig"
NINJA = "RuntimeError: Ninja build failed. Ninja output:"
LONG_OUTPUT = "In file included from a.h\n" * 50
CHAINED = "The above exception was the direct cause of the following exception:\n"
FULL_DISK = "OSError: [Errno 28] No space left on device"


@dataclass(frozen=True)
class Example:
    """A log, and attributes of its report by their dotted names."""

    engine: str
    line: str
    log: str
    expected: dict


def lines_that(expected, engine, before, lines, prefix="", after=""):
    return [Example(engine, line, f"{before}{logged(prefix, line)}{after}", expected) for line in lines]


def exceptions_that(expected, engine, before, errors, after=""):
    return [Example(engine, error, before + traceback(error) + after, expected) for error in errors]


def steps(engine, before, prefix, expected_by_line):
    return [
        Example(engine, line, before + logged(prefix, line), expected) for line, expected in expected_by_line.items()
    ]


FAILED = {"state": "failed"}
FATAL = [
    *lines_that(FAILED, "sglang", SGLANG_READY, [
        "run.sh: line 4:    41 Segmentation fault      (core dumped) python3 -m sglang.launch_server",
        "!!!!!!! Segfault encountered !!!!!!!",
        "Fatal Python error: Aborted",
        "terminate called after throwing an instance of 'c10::Error'",
        "llm-1 exited with code 1",
        "Memory cgroup out of memory: llm.service: A process of this unit has been killed by the OOM killer.",
        "llm.service: Main process exited, code=exited, status=1/FAILURE",
        "/env/bin/python3: No module named sglang.launch_server",
        "python3: error while loading shared libraries: libpython3.12.so.1.0: cannot open shared object file",
        f"{AT}ERROR:    [Errno 98] error while attempting to bind on address ('0.0.0.0', 30000)",
        f"{AT}SIGQUIT received. signum=None, frame=None. It usually means one child failed.",
        f"{AT}Rank 0 scheduler is dead. Please check if there are relevant logs.",
        f"{AT}Scheduler or DataParallelController 41 terminated with 1",
        "RuntimeError: Rank 0 scheduler died during initialization (exit code: 1).",
    ]),
    *lines_that(FAILED, "vllm", VLLM_READY, prefix=V_ERROR, lines=[
        "WorkerProc hit an exception.",
        "Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.",
        "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}",
        "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.",
        "Engine background task failed",
        "MQLLMEngine is already dead, terminating server process",
        "Got fatal signal from worker processes, shutting down. See stack trace above for root cause issue.",
        "A worker died or was killed while executing a task by an unexpected system error.",
        "Worker VllmWorkerProcess pid 41 died, exit code: 1",
        "process failed with error: managed Python headless engine exited unexpectedly with status exit status: 1",
    ]),
    *lines_that(FAILED, "llamacpp", LLAMA, [
        "/src/ggml/src/ggml.c:1921: GGML_ASSERT(ggml_can_repeat(b, a)) failed",
        "common_init_from_params: failed to create context with model '/m.gguf'",
        "main: error: failed to load model '/m.gguf'",
    ]),
]  # fmt: skip

# Each comes before the real error, and is passed over for it.
REAL_ERROR = {"failure.quote": FULL_DISK}
CONSEQUENCES = [
    *exceptions_that(REAL_ERROR, "sglang", SGLANG_LOADING, after=crash(FULL_DISK), errors=[
        "EOFError",
        "BrokenPipeError: [Errno 32] Broken pipe",
        "asyncio.exceptions.CancelledError",
        "SystemExit: 1",
        "RuntimeError: Event loop is closed",
        "RuntimeError: [gloo/transport/tcp/pair.cc:544] Connection closed by peer [127.0.0.1]:4000",
        "RuntimeError: NCCL error: remote process exited or there was a network error",
        "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.",
        "zmq.error.ZMQError: Socket operation on non-socket",
        "psutil.NoSuchProcess: process no longer exists (pid=41)",
        "subprocess.CalledProcessError: Command 'py-spy dump --native --pid 41' returned non-zero exit status 1.",
        "RuntimeError: Initialization failed. Please see the error messages above.",
        "ValueError: TP rank 0 could finish the model loading, but there are other ranks that didn't finish loading.",
        "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 480000 ms",
    ]),
    *lines_that(REAL_ERROR, "sglang", SGLANG_LOADING, after=crash(FULL_DISK), lines=[
        "Killed",
        "run.sh: line 4:    41 Killed                  python3 -m sglang.launch_server",
        "srun: error: gpu2: task 1: Exited with exit code 1",
    ]),
    *exceptions_that(REAL_ERROR, "vllm", VLLM + CORE_FAILED, after=traceback(FULL_DISK), errors=[
        "RuntimeError: cancelled",
        "RuntimeError: Executor failed.",
        "RuntimeError: Worker failed with error 'no room', please check the stack trace above for the root cause",
        "ChildProcessError: worker died",
    ]),
    *lines_that({"cause": "bad_flag"}, "llamacpp", LLAMA, after="error: invalid argument: -x\n", lines=[
        "srv    load_model: failed to load model, '/m.gguf'",
    ]),
]  # fmt: skip

KILLED = lines_that({"cause": "host_oom_killed"}, "sglang", SGLANG_READY, prefix=AT, after=SIGQUIT, lines=[
    "Exit code: -9",
    "Scheduler or DataParallelController 41 terminated with -9",
    "Child process unexpectedly failed with exitcode=9. pid=41",
]) + lines_that({"cause": "host_oom_killed"}, "vllm", VLLM, prefix=V_ERROR, lines=[
    "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {'EngineCore': -9}",
    "Worker proc VllmWorker-1 died unexpectedly (exit code: -9), shutting down executor.",
])  # fmt: skip

DIED = lines_that({"cause": "process_killed"}, "sglang", SGLANG_READY, [
    f"{AT}Scheduler or DataParallelController 41 terminated with -11",
    f"{AT}Subprocess scheduler_0 (pid=41) crashed with exit code -6. Triggering SIGQUIT for cleanup...",
    "Killed",
    "llm-1 exited with code 137",
    "llm.service: Main process exited, code=killed, status=9/KILL",
]) + lines_that({"cause": "process_killed"}, "vllm", VLLM, prefix=V_ERROR, lines=[
    "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {'EngineCore': -11}",
    "Worker proc VllmWorker-1 died unexpectedly, shutting down executor.",
])  # fmt: skip

# Each error, with the line that is quoted of it.
QUOTES = [
    Example("sglang", error, SGLANG_READY + crash(error), {"failure.quote": quote})
    for error, quote in {
        "    assert heads == 4\nAssertionError": "assert heads == 4",
        f"{INVALID}\n  Value error, no such model [type=value_error, input_value=1]": "Value error, no such model",
        f"{INVALID}\ndtype\n  Input should be 'auto' [type=literal_error]": "dtype: Input should be 'auto'",
        f"{NINJA}\n{LONG_OUTPUT}a.cu(9): error: no type": "a.cu(9): error: no type",
        f"{NINJA}\nnvcc fatal   : Unknown option": "nvcc fatal   : Unknown option",
        f"{NINJA}\n/bin/sh: 1: nvcc: not found": "/bin/sh: 1: nvcc: not found",
        "RuntimeError: ninja exited with status 1\nld: cannot find -lcuda": "ld: cannot find -lcuda",
        "RuntimeError: Error building extension 'op'\nop.cpp:1: fatal error: a.h": "op.cpp:1: fatal error: a.h",
        "DistBackendError: NCCL error in: a.cpp:77\nLast error:\nNet : no interface": "Net : no interface",
        "BackendCompilerFailed: backend='inductor' raised:\nKeyError: 3": "KeyError: 3",
        f"subprocess.CalledProcessError: Command 'cc'\n{CHAINED}{traceback('OSError: no')}": "OSError: no",
    }.items()
] + lines_that({"failure.quote": "what():  no room"}, "llamacpp", LLAMA, after="  what():  no room\n", lines=[
    "terminate called after throwing an instance of 'std::runtime_error'",
]) + lines_that({"failure.quote": "ROCm error: no"}, "llamacpp", LLAMA, after="ROCm error: no\n", lines=[
    "/src/ggml-cuda.cu:94: ROCm error",
])  # fmt: skip

ADVICE = lines_that({"fixes": (Fix(("disable-it=true",), "The engine's own advice."),)}, "sglang", SGLANG_LOADING, [
    "To work around this error, add --disable-it to your launch command.",
    "Pass --disable-it to avoid this.",
], after=crash("ZeroDivisionError: no"))  # fmt: skip

ABORT = "Fatal Python error: Aborted\n"
PLATFORMS = lines_that({"failure.platform": "rocm"}, "llamacpp", LLAMA, after=ABORT, lines=[
    "ggml_cuda_init: found 1 ROCm devices:",
    "  - ROCm0   : AMD Radeon PRO W7800 (30704 MiB, 30000 MiB free)",
    "Automatically detected platform rocm.",
    "[aiter] import [module_aiter_enum] under /aiter/jit",
    "RCCL version : 2.26.6",
]) + lines_that({"failure.platform": "ascend"}, "sglang", SGLANG_LOADING, after=ABORT, lines=[
    f"{AT}Capture npu graph begin. avail mem=9.50 GB",
    "RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB",
]) + lines_that({"failure.platform": "vulkan"}, "llamacpp", LLAMA, after=ABORT, lines=[
    "ggml_vulkan: Found 1 Vulkan devices:",
    "  - Vulkan0 : Intel Arc B580 (12216 MiB, 11000 MiB free)",
])  # fmt: skip

# A worker that has crashed then looks killed.
CRASHES = lines_that({"cause": "unknown"}, "sglang", SGLANG_READY, after=f"{AT}Exit code: -9\n", lines=[
    "Segmentation fault (core dumped)",
    "!!!!!!! Segfault encountered !!!!!!!",
    "Fatal Python error: Aborted",
    "terminate called without an active exception",
    "Illegal instruction (core dumped)",
])  # fmt: skip

CLUES = [
    *lines_that({"cause": "cuda_fault"}, "sglang", SGLANG_READY, after=SIGQUIT, lines=[
        "  what():  CUDA error: an illegal memory access was encountered",
        "CUDA error (flash_fwd_launch_template.h:200): misaligned address",
        "[PG ID 2 Rank 1] Process group watchdog thread terminated with exception: CUDA error: misaligned address",
    ]),
    *lines_that({"cause": "shm_too_small"}, "sglang", SGLANG_INIT, after=SIGQUIT, lines=[
        "Error while creating shared memory segment /dev/shm/nccl-Xa1 (size 9637888)",
    ]),
]  # fmt: skip

STILL_STARTING = {"state": "starting"}
SURVIVED = [
    *lines_that(STILL_STARTING, "sglang", SGLANG_LOADING, after=traceback("TypeError: no"), lines=[
        "Exception ignored in: <function Pool.__del__ at 0x7f00>",
        "--- Logging error ---",
        "Exception in thread Thread-1 (_report_usage_worker):",
        f"{AT}post-warmup freeze_gc failed",
        f"{AT}Ignore import error when loading sglang.srt.models.glm4: no gcc",
    ]),
    *exceptions_that(STILL_STARTING, "sglang", SGLANG_LOADING, [
        "FileNotFoundError: [Errno 2] No such file or directory: '/m/hf_quant_config.json'",
        "OSError: /m does not appear to have a file named generation_config.json.",
        "requests.exceptions.ConnectionError: Max retries exceeded with url: /freeze_gc",
        "Exception: retry() exceed maximum number of retries.",
    ]),
    Example("vllm", "resource_tracker", VLLM + traceback("KeyError: 1", "/multiprocessing/resource_tracker.py"),
            STILL_STARTING),
    *exceptions_that(STILL_STARTING, "vllm", VLLM, [
        "ValueError: This model's maximum context length is 8192 tokens. However, you requested 9000 tokens",
        "starlette.requests.ClientDisconnect",
    ]),
]  # fmt: skip

STOPPED = lines_that({"state": "stopped"}, "sglang", SGLANG_READY, [
    "KeyboardInterrupt",
    "Terminated",
    "llm-1 exited with code 143",
    "slurmstepd: error: *** STEP 77.0 ON gpu1 CANCELLED AT 2026-03-01T10:00:00 ***",
    "slurmstepd: error: *** JOB 77 ON gpu1 CANCELLED AT 2026-03-01T10:00:00 DUE TO TIME LIMIT ***",
    "llm.service: Deactivated successfully.",
    f"{AT}INFO:     Finished server process [41]",
])  # fmt: skip

# Any other ordinary line would show that the server has outlived the exception.
TEARDOWN = lines_that(FAILED, "vllm", VLLM + traceback(OOM), prefix=V_INFO, lines=[
    "Killing local vLLM worker processes",
    "kill_process_tree called: parent_pid=41, include_parent=False",
    "Worker VllmWorkerProcess pid 41 died, exit code: -15",
    "Parent process exited, terminating worker",
    "Worker is shutting down.",
])  # fmt: skip

QUOTED_REQUESTS = lines_that({"state": "ready"}, "vllm", VLLM_READY, prefix=V_INFO, lines=[
    "Received request cmpl-1: prompt: 'What is OOMKilled?'",
    "Dumping input data for V1 LLM engine (v0.16.0) with config: model='/OOMKilled'",
]) + lines_that({"state": "ready"}, "sglang", SGLANG_READY, prefix=AT, lines=[
    "Receive: obj=GenerateReqInput(text='What is OOMKilled?')",
    "Req(rid=OOMKilled, input_ids=[1, 2], output_ids=[])",
    "self.cur_batch.reqs=[Req(rid=OOMKilled, input_ids=[1, 2], output_ids=[])]",
])  # fmt: skip


def raised_in(file, function, error, expected, engine="sglang", before=SGLANG_INIT):
    return Example(engine, f"{file} in {function}", before + traceback(error, file, function), expected)


LIBRARY_FRAME = '  File "/env/site-packages/lib/ops.py", line 9, in <module>'
NEXT_LAUNCH = SGLANG_READY + 'Traceback (most recent call last):\n  File "<frozen runpy>", line 1, in <module>\n'
FRAMES = [
    raised_in("/sglang/srt/model_executor/cuda_graph_runner.py", "capture", OOM, {"cause": "oom_graph_capture"}),
    raised_in("/torch/cuda/graphs.py", "capture_end", OOM, {"cause": "oom_graph_capture"}),
    raised_in("/sglang/srt/model_runner.py", "init_device_graphs", OOM, {"cause": "oom_graph_capture"}),
    raised_in("/sglang/srt/model_loader/loader.py", "load_model", OOM, {"cause": "oom_weights"}),
    raised_in("/vllm/v1/worker/gpu_worker.py", "profile_run", OOM, {"cause": "oom_runtime"}, "vllm", VLLM),
    raised_in("/sglang/srt/server_args.py", "check_server_args", "AssertionError: Pick one", {"cause": "bad_flag"}),
    raised_in("/env/bin/sglang", "<module>", f"{LIBRARY_FRAME}\nTypeError: no", {"cause": "broken_install"}),
    raised_in("<frozen runpy>", "_run_code", f"{LIBRARY_FRAME}\nTypeError: no", {"cause": "unknown"}),
    *(raised_in("/models/new.py", "load_weights", error, {"cause": "model_unsupported"}) for error in [
        "KeyError: 'layers.2.experts.w13_qzeros'",
        "RuntimeError: size mismatch for head",
        "RuntimeError: The size of tensor a (2048) must match the size of tensor b (4096)",
        "AssertionError: Attempted to load weight (torch.Size([8])) into parameter (torch.Size([4]))",
        "    assert param_data.shape == loaded_weight.shape\nAssertionError",
        "RuntimeError: shape '[8, 2]' is invalid for input of size 12",
        "RuntimeError: start (0) + length (12) exceeds dimension size (10).",
    ]),
    raised_in("/sglang/srt/scheduler.py", "run_scheduler_process", OOM, FAILED, before=SGLANG_READY),
    raised_in("/vllm/v1/engine/core.py", "run_engine_core", OOM, FAILED, "vllm", VLLM_READY),
    *lines_that({"phase": "init"}, "sglang", NEXT_LAUNCH, after="ValueError: no\n", lines=[
        '  File "/sglang/launch_server.py", line 9, in prepare_server_args',
        '  File "/sglang/srt/server_args.py", line 9, in resolve_once',
    ]),
]  # fmt: skip

PREFIXES = [
    Example("sglang", prefix, SGLANG_READY + f"{prefix}Terminated\n", {"state": "stopped"})
    for prefix in [
        "Mar 01 10:00:00 gpu1 python3[41]: ",
        "2026-03-01T10:00:00.123456789Z ",
        "2026-03-01 10:00:00 ",
        "2026-03-01 10:00:00,123 - launcher - INFO - ",
        "[2026-03-01 10:00:00] [harness.servers] [INFO] [node_1] ",
        "[pod/llm-0/server] ",
        "llm-1  | ",
        " 3: ",
        "^C",
        "[rank1]: ",
        "(Worker_TP1 pid=41) ",
        "worker.py:55] ",
        "    | ",
    ]
]

STOPPING = {"state": "stopping"}
READY = {"state": "ready"}
LAUNCHED_AGAIN = {"state": "starting", "phase": "init"}
SGLANG_STEPS = [
    *steps("sglang", SGLANG_READY, AT, {
        "server_args={'model_path': '/n', 'tp_size': 4}": {"flags": {"model_path": "/n", "tp_size": 4}},
        "SIGTERM received. signum=None frame=None. Draining requests and shutting down...": STOPPING,
        "INFO:     Shutting down": STOPPING,
        f"SIGTERM received.\n{AT}kill_process_tree called: parent_pid=41, include_parent=True": {"state": "stopped"},
        "Scheduler 41 terminated with 0": {"state": "stopped"},
        "Gracefully exiting... Remaining number of requests 0. Remaining requests remaining_rids=[].": {
            "state": "stopped"
        },
    }),
    *steps("sglang", SGLANG_INIT, AT, {
        "Init parallel ends. elapsed=1.20 s": {"ranks": {"TP1": "joined"}},
        "Load weight begin. avail mem=78.50 GB": {"memory.free_before": 78.5},
        "Load weight end. type=Llama, avail mem=63.50 GB, mem usage=15.00 GB.": {"memory.weights": 15},
        "Using KV cache dtype: torch.bfloat16": {"phase": "kv_cache"},
        "KV Cache is allocated. #tokens: 9000, K size: 1.00 GB, V size: 1.00 GB": {"kv_tokens": 9000, "memory.kv": 2},
        "Full KV Cache is allocated. dtype: torch.bfloat16, #tokens: 9000, KV size: 2.00 GB": {"kv_tokens": 9000},
        "Post-capture KV sizing: KV cache allocated. dtype: bf16, #tokens: 9000, KV size: 2.00 GB": {"kv_tokens": 9000},
        "KV Cache VA upper bound. dtype: torch.bfloat16, #tokens: 9000, KV size: 2.00 GB": {
            "derived": {"post_capture_kv_sizing": True}
        },
        "SWA KV Cache VA upper bound. dtype: torch.bfloat16, #tokens: 9000, KV size: 2.00 GB": {
            "derived": {"post_capture_kv_sizing": True},
            "kv_tokens": None,
        },
        "Use sliding window memory pool. full_layer_tokens=9000, swa_layer_tokens=7200": {"kv_tokens": 9000},
        "SWAKVPool mem usage: 2.00 GB, swa size: 7200, full size: 9000": {"kv_tokens": 9000},
        "DSV4 pool sizes: full=9000, swa=900": {"kv_tokens": 9000},
        "Memory pool end. avail mem=9.50 GB": {"memory.free_at_capture": 9.5},
        "Capture target decode CUDA graph begin. backend=full, avail mem=9.50 GB": {"phase": "graph_capture"},
        "Capture cuda graph end. Time elapsed: 9.1 s. mem usage=1.50 GB. avail mem=8.00 GB.": {"memory.graphs": 1.5},
        "max_total_num_tokens=9000, chunked_prefill_size=8192, max_prefill_tokens=16384": {"kv_tokens": 9000},
        "INFO:     Started server process [41]": {"phase": "warmup"},
        "INFO:     Uvicorn running on http://127.0.0.1:30000 (Press CTRL+C to quit)": {"phase": "warmup"},
        "The server is fired up and ready to roll!": READY,
        "Dummy health check server started in background thread at 127.0.0.1:30000": READY,
        "Dummy health check server scheduled on existing loop at 127.0.0.1:30000": READY,
        "Starting dummy health check server at 127.0.0.1:30000": READY,
    }),
]  # fmt: skip

VLLM_STEPS = [
    *steps("vllm", VLLM_READY, V_INFO, {
        "vLLM server version 0.35.0, serving model /m": {"version": "0.35.0", **LAUNCHED_AGAIN},
        " ▄▄ ▄█ █     █     █ ▀▄▀ █  version 0.35.0": {"version": "0.35.0", **LAUNCHED_AGAIN},
        "Launching vLLM (v0.35.0) headless multiproc executor, with head node address 192.0.2.1": {"phase": None},
        "Shutting down FastAPI HTTP server.": STOPPING,
        "starting managed Python headless engine handshake_address=tcp://127.0.0.1:44905": LAUNCHED_AGAIN,
        "received shutdown signal (SIGTERM), shutting down...": STOPPING,
        f"received shutdown signal (Ctrl-C)\n{V_INFO}OpenAI server shut down gracefully": {"state": "stopped"},
        "[shutdown] API server: shutdown triggered": STOPPING,
    }),
    *steps("vllm", VLLM_READY, "INFO:     ", {
        "Shutting down": STOPPING,
        "Application shutdown complete.": {"state": "stopped"},
    }),
    *steps("vllm", VLLM_INIT, V_INFO, {
        "non-default args: {'model_tag': '/m'}": {"given": {"model": "/m"}},
        "args: Namespace(model='/m')": {"given": {"model": "/m"}},
        "Initializing a V1 LLM engine (v0.16.0) with config: dtype=torch.bfloat16, max_seq_len=8192": {
            "flags": {"dtype": "bfloat16", "max_model_len": 8192}
        },
        "Using max model len 8192": {"derived": {"max_model_len": 8192}},
        "Auto-fit max_model_len: reduced from 131072 to 9000 to fit": {"derived": {"max_model_len": 9000}},
        "Chunked prefill is enabled with max_num_batched_tokens=2048.": {"flags": {"max_num_batched_tokens": 2048}},
        "Starting to load model /m...": {"phase": "weights"},
        "Loading model from scratch...": {"phase": "weights"},
        "Loading drafter model...": {"phase": "weights"},
        "Model loading took 15.0 GiB memory and 9.1 seconds": {"memory.weights": 15},
        "Loading model weights took 15.0000 GB": {"memory.weights": 15},
        "[backbone] Starting torch.compile": {"phase": "compile"},
        "Using cache directory: /cache/rank_0_0 for vLLM's torch.compile": {"phase": "compile"},
        "Dynamo bytecode transform time: 4.10 s": {"phase": "compile"},
        "Directly load AOT compilation from path /cache/model": {"phase": "compile"},
        "Available KV cache memory: -1.50 GiB": {"memory.kv": -1.5},
        "Extended KV cache to 900 blocks (7.50 GiB).": {"memory.kv": 7.5},
        "GPU KV cache size: 9,000 tokens": {"kv_tokens": 9000},
        "# GPU blocks: 100, # CPU blocks: 2048": {"kv_tokens": 1600},
        "Free memory on device (78.5/79.0 GiB) on startup. Desired GPU memory utilization is": {"memory.total": 79},
        "Capturing cudagraphs for decoding. This may lead to unexpected consequences": {"phase": "graph_capture"},
        "Capturing the model for CUDA graphs. This may lead to unexpected consequences": {"phase": "graph_capture"},
        "Graph capturing finished in 9 secs, took 0.50 GiB": {"memory.graphs": 0.5},
        "init engine (profile, create kv cache, warmup model) took 31.00 seconds": {"phase": "warmup"},
        "OpenAI server is ready to accept requests": READY,
        "Starting vLLM API server 0 on http://127.0.0.1:8000": {"phase": "warmup"},
    }),
]  # fmt: skip

SLOT_RATE = "slot print_timing: id  3 | task 0 | n_decoded =    100, tg =  25.00 t/s\n"
HALF_GIB_OF_KV = "llama_kv_cache:      CUDA0 KV buffer size =   512.00 MiB\n"
LLAMA_STEPS = [
    *steps("llamacpp", HALF_GIB_OF_KV, "", {
        "llama_kv_cache_iswa: creating     SWA KV cache, size = 1536 cells\n" + HALF_GIB_OF_KV: {"memory.kv": 1},
        "srv    load_model: loading draft model '/d.gguf'\nllama_context: flash_attn = disabled": {"derived": {}},
        "srv    load_model: loading draft model '/d.gguf'\n" + HALF_GIB_OF_KV: {"memory.kv": 1},
    }),
    *steps("llamacpp", "", "0.00.012.371 I ", {
        "ggml_cuda_init: found 1 CUDA devices:": {"phase": "init"},
        "system_info: n_threads = 8 (n_threads_batch = 8) / 16 | CPU : SSE3 = 1 |": {"phase": "init"},
        "  - CUDA0   : NVIDIA L4 (23034 MiB, 20480 MiB free)": {"memory.free_before": 20},
        "llama_model_load_from_file_impl: using device CUDA0 (NVIDIA L4) (0000:01:00.0) - 20480 MiB free": {
            "memory.free_before": 20
        },
        "srv    load_model: loading model '/m.gguf'": {"flags": {"model": "/m.gguf"}},
        "llama_kv_cache:      CUDA0 KV buffer size =   512.00 MiB": {"memory.kv": 0.5},
        "llama_context: n_ctx         = 4096": {"kv_tokens": 4096},
        "llama_context: n_ctx is not divisible by n_seq_max - rounding down to 20480": {"kv_tokens": 20480},
        "load_tensors: offloaded 20/33 layers to GPU": {"flags": {"gpu_layers": 20}},
        "cmn  common_param: system_info: n_threads = 8 / 16 |": {"derived": {"threads": 8, "threads_batch": 8}},
        "llama_context: flash_attn    = disabled": {"derived": {"flash_attn": "off"}, "flags": {}},
        "sched_reserve: Flash Attention was auto, set to enabled": {"derived": {"flash_attn": "on"}},
        "resolve_fused_ops: Flash Attention enabled": {"derived": {"flash_attn": "on"}},
        "resolve_fused_ops: Flash Attention not supported, set to disabled": {"derived": {"flash_attn": "off"}},
        "resolve_fused_ops: Flash Attention over K/V rows not supported, set to disabled": {"derived": {}},
        "llama_context: kv_unified    = false": {"derived": {"kv_unified": False}},
        "llama_context: freq_base     = 100000.0": {"derived": {"rope_freq_base": 100000}},
        "llama_kv_cache: size = 68.91 MiB (4096 cells, 30 layers), K (q8_0): 23.91 MiB, V (f16): 45.00 MiB": {
            "derived": {"cache_type_k": "q8_0", "cache_type_v": "f16"}
        },
        "srv    load_model: prompt cache is enabled, size limit: 8192 MiB": {"derived": {"cache_ram": 8192}},
        "llama_context: n_ctx_seq (4096) < n_ctx_train (8192)": {"derived": {"slot_context": 4096}},
        "common_init_from_params: warming up the model with an empty run - please wait ...": {"phase": "warmup"},
        "srv    load_model: initializing slots, n_slots = 4": {"flags": {"parallel": 4}},
        "srv    load_model: initializing, n_slots = 2, n_ctx_slot = 4096, kv_unified = 'false'": {"kv_tokens": 8192},
        "slot   load_model: id  0 | task -1 | new slot, n_ctx = 4096": {"kv_tokens": 4096},
        "srv          main: server is listening on http://127.0.0.1:8080": READY,
    }),
    *steps("llamacpp", LLAMA_SERVING, "", {
        "log_info: verbosity = 3 (adjust with the `-lv N` CLI arg)": LAUNCHED_AGAIN,
        "cmn  common_param: common_params_print_info: verbosity = 3 (adjust with": LAUNCHED_AGAIN,
        "build: 7000 (0a1b2c3) with cc 13.3.0 for x86_64-linux-gnu": LAUNCHED_AGAIN,
        "warning: no usable GPU found, --gpu-layers option will be ignored": {"phase": None},
        "       eval time =     640.00 ms /    16 tokens (   40.00 ms per token,    25.00 tokens per second)": {
            "throughput.total_tok_s": 25
        },
        "srv    operator(): operator(): cleaning up before exit...": {"state": "stopped"},
        "Received second interrupt, terminating immediately.": {"state": "stopped"},
        "[41234] main: exiting due to model loading error": READY,
    }),
    *steps("llamacpp", LLAMA_SERVING + SLOT_RATE, "", {
        "slot      release: id  3 | task 0 | stop processing: n_tokens = 119, truncated = 0": {"throughput": None},
    }),
    *steps("llamacpp", LLAMA + "llama_context: failed to allocate compute buffers\n", "", {
        "sched_reserve: compute buffer allocation failed, retrying without pipeline parallelism": STILL_STARTING,
    }),
]  # fmt: skip


def twice(engine, before, prefix, line):
    """The second time is a second later, and so stands for another request."""
    log = before + logged(prefix, line) + logged(prefix.replace("10:00:00", "10:00:01"), line)
    return Example(engine, line, log, {"state": "ready", "cause": "kv_transfer_failure"})


TRANSFERS = [
    twice("sglang", SGLANG_READY, AT, "Decode transfer failed for request rank=0 decode_req.req.bootstrap_room=7"),
    twice("sglang", SGLANG_READY, AT, "Lost connection with prefill instance (bootstrap_addr: 192.0.2.1:8998)"),
    twice("sglang", SGLANG_READY, AT, "Some requests timed out when bootstrapping, which means prefill instances"),
    twice("sglang", SGLANG_READY, AT, "Some requests fail to receive KV Cache transfer done signal"),
    twice("sglang", SGLANG_READY, AT, "Error fetching prefill server info from bootstrap: timed out"),
    twice("vllm", VLLM_READY, V_ERROR, "NIXL transfer failure: transfer_failed | Context: {}"),
    twice("vllm", VLLM_READY, V_ERROR, "Failed to transfer KV cache for request 7: timed out"),
    twice("vllm", VLLM_READY, V_ERROR, "Failing 1 request(s) due to KV load failure (failure_policy=fail"),
]

EXAMPLES = [
    *FATAL,
    *CONSEQUENCES,
    *KILLED,
    *DIED,
    *QUOTES,
    *ADVICE,
    *PLATFORMS,
    *CRASHES,
    *CLUES,
    *SURVIVED,
    *STOPPED,
    *TEARDOWN,
    *QUOTED_REQUESTS,
    *FRAMES,
    *PREFIXES,
    *SGLANG_STEPS,
    *VLLM_STEPS,
    *LLAMA_STEPS,
    *TRANSFERS,
]
