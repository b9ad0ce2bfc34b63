"""Ports, ranks and links."""

from __future__ import annotations

from servedeck.backends.engines.reading.causes.row import Cause, Variant
from servedeck.backends.engines.reading.patterns import any_case
from servedeck.backends.protocol.report import Fix

PORT_IN_USE = Cause(
    "port_in_use",
    "A port that the server needs is taken.",
    patterns=any_case(
        r"address already in use",
        r"EADDRINUSE",
        r"Errno 98\b",
        r"port is already in use",
    ),
    engine_patterns={
        "sglang": any_case(r"is not available in \d+ seconds"),
        "llamacpp": any_case(r"couldn't bind HTTP server socket"),
    },
    fixes=(Fix((), "Stop whatever holds the port; `servedeck check` names it."),),
)

KV_TRANSFER_FAILURE = Cause(
    "kv_transfer_failure",
    "KV transfers between prefill and decode keep failing, although the server answers.",
    patterns=any_case(r"nixl\w*Error", r"NIXL_ERR"),
    engine_patterns={
        "sglang": any_case(
            r"KVTransferError", r"(Page size|KV cache dtype|KV layout) mismatch", r"Transfer Engine init"
        ),
        "vllm": any_case(r"handshake failed"),
    },
    fixes=(
        Fix(
            (),
            "Compare both sides with `servedeck diff`, and check the bootstrap port and RDMA devices between them.",
        ),
    ),
)

RENDEZVOUS_TIMEOUT = Cause(
    "rendezvous_timeout",
    "The ranks did not find each other.",
    patterns=any_case(
        r"DistStoreError",
        r"DistNetworkError",
        r"client socket has (timed out|failed to connect)",
        r"clients joined",
        r"wait timeout after",
        r"store.based barrier",
        r"Socket Timeout",
        r"connectFullMesh",
        r"Unable to find address for",
        r"RendezvousTimeout",
        r"provide a placement group",
        r"gloo.{0,200}(Connection refused|No route to host|Network is unreachable|Connect timeout)",
        r"should have a unique IP",
        r"any running Ray instance",
        r"waitForInput: .{0,200}timed out",
    ),
    engine_patterns={"vllm": any_case(r"Timed out waiting for engine", r"Did not receive response from front-end")},
    fixes=(
        Fix((), "Check that every node was started, and that each can reach the first node's address and port."),
        Fix((), "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that joins the nodes."),
    ),
)

NCCL_FAILURE = Cause(
    "nccl_failure",
    "The GPUs could not communicate through NCCL.",
    patterns=any_case(
        r"NCCL error",
        r"nccl(System|UnhandledCuda|Internal|Remote|InvalidUsage)",
        r"DistBackendError",
        r"NCCL WARN",
        r"collective operation timeout",
        r"NCCL communicator was aborted",
        r"NCCL operations have failed",
    ),
    fixes=(
        Fix(("env.NCCL_DEBUG=INFO",), "Makes NCCL name the link or interface that fails."),
        Fix(("env.NCCL_P2P_DISABLE=1",), "Rules out broken PCIe P2P. `servedeck probe` tests it without a launch."),
    ),
)

WARMUP_UNREACHABLE = Cause(
    "warmup_unreachable",
    "The server could not send its warm-up request to itself.",
    engine_patterns={
        "sglang": any_case(
            r"res=<Response \[(403|407|50[234])\]>",
            r"^AssertionError: .{0,60}<(!DOCTYPE|html)",
            r"HTTPConnectionPool\(.{0,100}Read timed out",
            r"ProxyError",
            r"url: /((get_)?model_info|generate|encode)\b",
        )
    },
    fixes=(
        Fix(
            ("env.no_proxy=localhost,127.0.0.1,0.0.0.0", "env.NO_PROXY=localhost,127.0.0.1,0.0.0.0"),
            "Keeps the server's request to itself away from an HTTP proxy.",
        ),
    ),
    variants=(
        Variant(
            any_case(r"read timeout=\d{3}"),
            "The warm-up request was sent, and its answer took too long.",
            (Fix(("env.SGLANG_WARMUP_TIMEOUT=1800",), "Gives a cold JIT build in the first request more time."),),
        ),
    ),
)
