"""A node whose state comes from a fixed log and a fixed clock."""

from servedeck.backends.agent.servers.judge import Observation, judge
from servedeck.backends.engines.reading.registry import reader_for
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.spec import NodeSpec
from servedeck.backends.protocol.messages import LogGrew, LogPiece, LogPosition
from servedeck.backends.protocol.readings import GpuReading, ProcessInfo, ServerReading
from servedeck.backends.protocol.records import RunRecord, RunStatus
from servedeck.backends.protocol.snapshots import Snapshot
from tests.support.rigs import FIXTURES

NOW = 1_772_000_000
LOGS = {"starting": "starting_mid_capture_deepgemm", "failed": "oom_graph_capture", "ready": "serving_eagle3"}
ARGV = ["python3", "-m", "sglang.launch_server", "--model-path", "/models/big", "--tp-size", "8"]
TOTAL_MIB = 97_249


class StillNode(Node):
    """Never connects, and never ages."""

    def start(self):
        pass

    def spawn(self, work):
        work.close()

    def _age_s(self):
        return 0


def _server(state, log):
    alive = state != "failed"
    record = RunRecord("sglang", 30000, run=42, argv=ARGV, env={}, user="ops", started=NOW - 372, adopted=True)
    status = RunStatus(
        pid=99, launched=NOW - 372, ready_at=NOW - 60 if state == "ready" else None, ended=None if alive else NOW
    )
    reader = reader_for("sglang")()
    reader.feed(log)
    if not alive:
        reader.finish()
    verdict = judge(reader.report(exited=False), Observation(record, status, alive))
    ranks = tuple(ProcessInfo(100 + rank, f"sglang::scheduler_TP{rank}", "ops") for rank in range(8))
    return ServerReading(
        "run-42",
        30000,
        record,
        status,
        verdict.report,
        verdict.note,
        alive=alive,
        argv=tuple(ARGV),
        processes=ranks if alive else (),
        has_log=True,
        log_written=NOW,
        throughput_logged=NOW,
    )


def _gpu(index, is_held):
    used_mib = 89_800 if is_held else 0
    return GpuReading(
        index,
        used_mib=used_mib,
        free_mib=TOTAL_MIB - used_mib,
        total_mib=TOTAL_MIB,
        util=60 + index,
        temp_c=54,
        power_w=402,
        processes=((100 + index, used_mib),) if is_held else (),
    )


def node_in(state):
    log = (FIXTURES / "cases" / f"sglang_{LOGS[state]}.log").read_bytes().decode()
    server = _server(state, log)
    gpus = tuple(_gpu(index, server.alive) for index in range(8))
    node = StillNode(NodeSpec("box1", ssh="box1"), None, False)
    node._on_event(Snapshot(NOW, gpus=gpus, servers={server.id: server}).changes_since(Snapshot()))
    node._on_event(LogGrew(server.id, [LogPiece("text", 0, len(log), log)], LogPosition(len(log))))
    node.watches[server.id].rate.lifetime_s = 10**6
    return node
