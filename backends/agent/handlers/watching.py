"""Answers the operations on the node's present servers."""

from __future__ import annotations

import json
import re

from servedeck.backends.agent.background import run_command
from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.context import Context
from servedeck.backends.agent.handlers.table import handles
from servedeck.backends.agent.installs.programs import find_py_spy
from servedeck.backends.agent.logs import files
from servedeck.backends.agent.server_api import client
from servedeck.backends.agent.servers.watching import watch_for
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.messages import LogPiece
from servedeck.backends.protocol.operations.watching import (
    CompletePath,
    DumpStacks,
    FollowRuns,
    HttpAnswer,
    HttpGet,
    LookAtServing,
    ReadLog,
    Recall,
    Refresh,
    SearchLog,
    Stack,
    Verify,
    WatchServer,
)

STACK_S = 15


@handles(Refresh)
def refresh(context: Context, request: Refresh, call: Call[None]) -> None:
    """The sample that comes before the reply is all that it asks for."""


@handles(Recall)
def recall(context: Context, request: Recall, call: Call[None]) -> None:
    with context.servers.lock:
        context.servers.listing.recall(request.name, request.port)


@handles(FollowRuns)
def follow_runs(context: Context, request: FollowRuns, call: Call[None]) -> None:
    context.servers.followed = set(request.runs)


@handles(WatchServer)
def watch_server(context: Context, request: WatchServer, call: Call[None]) -> None:
    watch = watch_for(context.servers, request, context.send, context.sample_now)
    previous = context.watches.get(watch.server_id)
    context.watches[watch.server_id] = watch
    if previous:
        previous.stop()
    watch.start()


@handles(HttpGet)
def http_get(context: Context, request: HttpGet, call: Call[None]) -> HttpAnswer:
    status, content = client.request(context.endpoint(request.target), request.path, timeout=request.timeout)
    text = content.decode(errors="replace")
    masks = context.masks(request.target)
    try:
        return HttpAnswer(status, json.dumps(masking.mask_json(json.loads(text), masks)))
    except (ValueError, RecursionError):
        return HttpAnswer(status, masking.mask_text(text, masks))


@handles(Verify)
def verify(context: Context, request: Verify, call: Call[None]) -> str | None:
    try:
        client.verify(context.endpoint(request.target), request.check, request.timeout)
    except client.NoAnswerError as error:
        return str(error)
    return None


@handles(LookAtServing)
def look_at_serving(context: Context, request: LookAtServing, call: Call[None]) -> None:
    watch = context.watches.get(request.server)
    if watch and watch.is_serving:
        watch.look("look_now")


@handles(ReadLog)
def read_log(context: Context, request: ReadLog, call: Call[None]) -> LogPiece:
    log = context.log_of(request.source)
    piece = files.read_range(log.path, request.start, request.end, request.backwards, log.finished)
    return files.masked([piece], log.masks)[0]


@handles(SearchLog)
def search_log(context: Context, request: SearchLog, call: Call[None]) -> list[LogPiece]:
    """What matches only inside a secret is left out, or a search could spell the secret out."""
    log = context.log_of(request.source)
    found = files.masked(files.search(log.path, request.text, request.start, request.end), log.masks)
    return [piece for piece in found if request.text.lower() in piece.text.lower()]


@handles(DumpStacks)
def dump_stacks(context: Context, request: DumpStacks, call: Call[None]) -> list[Stack]:
    server = context.servers.get(request.server)
    py_spy = find_py_spy([request.python])
    if not py_spy:
        raise AgentError("py-spy is not on this node. Install it beside the server's Python: pip install py-spy.")
    processes = server.describe_processes()
    pattern = server.engine.worker
    workers = [process for process in processes if pattern and re.match(pattern, process.title)]
    stacks = []
    for process in workers or processes[:1]:
        dump = run_command([py_spy, "dump", "--nonblocking", "--pid", str(process.pid)], STACK_S)[1]
        stacks.append(Stack(process, masking.mask_text(dump, server.masks)))
    return stacks


@handles(CompletePath)
def complete_path(context: Context, request: CompletePath, call: Call[None]) -> list[str]:
    from servedeck.backends.agent.installs import paths

    return paths.complete(request.typed)
