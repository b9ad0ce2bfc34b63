"""What the agent in memory answers. An operation that has no handler here fails the test that asks for it."""

import json
from dataclasses import replace

from servedeck.backends.engines.catalog import MARK
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.facts import CodeFacts, ModelFacts
from servedeck.backends.protocol.operations import launching, measuring, models, runs, serving, sharing, watching
from servedeck.backends.protocol.probe_results import ProbeResult
from servedeck.backends.protocol.readings import run_of
from servedeck.backends.protocol.results import AbResult, BenchResult
from servedeck.backends.protocol.sharing import Hold
from tests.support.memory.keeper import MemoryKeeper

HANDLERS = {}
FREE_BYTES = 1 << 40
ROUTER_FLAGS = ("pd-disaggregation", "prefill", "decode", "prometheus-host")
FLAG_TYPES = {
    "model-path": "str",
    "host": "str",
    "port": "int",
    "tp-size": "int",
    "nnodes": "int",
    "node-rank": "int",
    "dist-init-addr": "str",
    "disaggregation-mode": "str",
    "disaggregation-bootstrap-port": "int",
    "max-running-requests": "int",
    "mem-fraction-static": "float",
}
"""The flags of the engine that is installed on the node."""


def handles(*operations):
    def register(function):
        HANDLERS.update(dict.fromkeys(operations, function))
        return function

    return register


def _run(agent, number):
    if number not in agent.node.runs:
        raise AgentError(f"There is no run {number}.", "input")
    return agent.node.runs[number]


@handles(watching.Refresh, watching.Recall, runs.ForgetInherited, runs.MarkImported)
async def do_nothing(agent, request, send_progress):
    """This node lists its stopped servers all the time, and keeps no secrets."""


@handles(watching.FollowRuns)
async def follow_runs(agent, request, send_progress):
    agent.followed = set(request.runs)


@handles(watching.WatchServer)
async def watch_server(agent, request, send_progress):
    agent.watch(_run(agent, run_of(request.target.server)), request.metering, request.resume)


@handles(watching.LookAtServing)
async def look_at_serving(agent, request, send_progress):
    agent.send_polls()


def _matches(run, where):
    record = run.record
    return (
        where.name in (None, record.name)
        and where.role in (None, record.role)
        and where.engine in (None, record.engine)
        and where.deployment in (None, record.deployment_id)
        and where.port in (None, record.port)
        and where.argument in (None, *record.argv)
        and (where.command is None or record.argv[: len(where.command)] == where.command)
        and (not where.came_up or run.status.ready_at is not None)
        and where.has is None  # no run here has facts or a process record
    )


@handles(runs.FindRuns)
async def find_runs(agent, request, send_progress):
    server = request.where.of
    listed = [run for run in agent.node.newest_first() if not server or server.includes(run.record, run.record.port)]
    earlier = [run for run in listed if request.before is None or run.number < request.before]
    found = [run.stored() for run in earlier if _matches(run, request.where)]
    return runs.RunPage(found[: request.limit], len(listed), baseline=None)


@handles(runs.ReadRun)
async def read_run(agent, request, send_progress):
    return _run(agent, request.run).stored()


@handles(runs.JudgeRun)
async def judge_run(agent, request, send_progress):
    run = _run(agent, request.run)
    return runs.JudgedRun(run.verdict().report, [run.log_from(0)])


@handles(runs.StoreSummary)
async def store_summary(agent, request, send_progress):
    _run(agent, request.run).summary = request.summary


@handles(runs.StoreEffective)
async def store_effective(agent, request, send_progress):
    _run(agent, request.run).effective = request.effective


@handles(runs.SkippedFiles)
async def skipped_files(agent, request, send_progress):
    return {}


def _results(agent, kind, of):
    found = [result for result in agent.node.results if isinstance(result, kind)]
    if of is None:
        return tuple(found)
    records = {number: run.record for number, run in agent.node.runs.items()}
    return tuple(result for result in found if of.includes(records[result.run], records[result.run].port))


@handles(measuring.FindBenchmarks)
async def find_benchmarks(agent, request, send_progress):
    found = _results(agent, BenchResult, request.of)
    return tuple(result for result in found if request.runs is None or result.run in request.runs)


@handles(measuring.FindComparisons)
async def find_comparisons(agent, request, send_progress):
    return _results(agent, AbResult, request.of)


@handles(measuring.FindProbes)
async def find_probes(agent, request, send_progress):
    return _results(agent, ProbeResult, None)


@handles(runs.DiskUse)
async def disk_use(agent, request, send_progress):
    return sum(len(run.log) for run in agent.node.runs.values())


@handles(serving.FindApi)
async def find_api(agent, request, send_progress):
    port = _run(agent, run_of(request.target.server)).record.port
    return serving.ApiAddress("127.0.0.1", port, True, False, tls=False, prefix="", needs_key=False, models=["small"])


@handles(serving.ReadHistory)
async def read_history(agent, request, send_progress):
    """Whichever server is asked for."""
    periods = [period for period in agent.node.periods if period.end > request.since and period.start < request.until]
    return serving.RecordedSpan(
        periods, [event for event in agent.node.events if request.since <= event.time < request.until]
    )


@handles(watching.CompletePath)
async def complete_path(agent, request, send_progress):
    return [path for path in agent.node.paths if path.startswith(request.typed)]


@handles(models.ReadModel)
async def read_model(agent, request, send_progress):
    return agent.node.models.get(request.name) or models.ModelFiles(request.name, problem="It has no weights here.")


@handles(sharing.HoldServers)
async def hold_servers(agent, request, send_progress):
    node = agent.node
    user = agent.settings.user
    for other in node.holds_in_force():
        if other.port in request.ports and other.user != user:
            raise AgentError(f"The server is {other.describe(node.now, 0)}. Release that hold first.", "refused")
    for port in request.ports:
        node.holds[port] = Hold(user, request.reason, node.now, node.now + request.seconds, port)
    node.log_activity(user, f"put a hold on {request.name}: {request.reason}")
    node.changed()
    return node.holds[request.ports[0]]


@handles(sharing.ReleaseHold)
async def release_hold(agent, request, send_progress):
    node = agent.node
    ended = [hold for hold in node.holds_in_force() if hold.port in request.ports and hold.user == request.holder]
    for hold in ended:
        del node.holds[hold.port]
    if ended:
        node.log_activity(agent.settings.user, f"released {request.holder}'s hold on {request.name}")
    node.changed()
    return next(iter(ended), None)


@handles(sharing.Announce)
async def announce(agent, request, send_progress):
    agent.presences = tuple(replace(presence, user=agent.settings.user) for presence in request.presences)
    agent.node.changed()


@handles(launching.OwnAddress)
async def own_address(agent, request, send_progress):
    return f"{agent.node.name}.invalid"


@handles(launching.Inspect)
async def inspect(agent, request, send_progress):
    """Every program and model is there."""
    holders = [run.process for run in agent.node.running() if run.record.port == request.port]
    return launching.Inspection(
        program="/usr/bin/python3",
        python="/usr/bin/python3",
        cwd_exists=True,
        env=request.command.env,
        models={role: ModelFacts({"hidden_size": 576}, 1 << 28, name) for role, name in request.models.items()},
        space=launching.Space("/state", True, FREE_BYTES, FREE_BYTES),
        port_holder=launching.PortHolder(holders[0].pid, holders[0].title, holders[0].owner) if holders else None,
    )


def _argparse_action(name, kind):
    return {
        "spellings": [f"--{name}"],
        "dest": name.replace("-", "_"),
        "type": kind,
        "choices": [],
        "help": "",
        "action": "_StoreAction",
        "removed": "",
    }


@handles(launching.ReadCatalog)
async def read_catalog(agent, request, send_progress):
    actions = [_argparse_action(name, kind) for name, kind in FLAG_TYPES.items()]
    if request.package == "sglang_router":
        actions += [{**_argparse_action(name, "str"), "nargs": "*"} for name in ROUTER_FLAGS]
    return launching.CatalogOutput(CodeFacts({"sglang": "0.5.9"}, installed=True), MARK + json.dumps(actions))


@handles(launching.ChangeServers)
async def change_servers(agent, request, send_progress):
    assert not request.pause, "a pause needs the real keeper"
    keeper = MemoryKeeper(agent.node, agent.settings.user, request)
    return keeper.start(send_progress)
