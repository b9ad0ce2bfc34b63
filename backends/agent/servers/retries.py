"""A server that its owner starts again and again stays one failed run, until one of the tries serves."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace

from servedeck.backends.agent.launchers.kinds.registry import launcher_for
from servedeck.backends.agent.logs import copying, files
from servedeck.backends.agent.processes import ports, procs
from servedeck.backends.agent.processes.discovery import Found
from servedeck.backends.agent.processes.procs import Process
from servedeck.backends.agent.server_api import client, keys, proving
from servedeck.backends.agent.servers.adopting import adopt
from servedeck.backends.agent.servers.run_data import RunData
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.records import RunStatus

ANSWER_S = 2
SURVIVED_S = 1800
"""A try that has run for this long counts as having come up. A follower opens no port that could show it."""


def has_come_up(process: Process, found: Found, engine: EngineTraits) -> bool:
    """Whether an owner's try has begun to serve.

    llama-server listens while it loads, but answers 503. The request needs no key, since any other status will do.
    """
    if time.time() - procs.started_at(process.start) > SURVIVED_S:
        return True
    port = ports.port_of(process.pid, found, engine)
    if not any(listener.port == port for listener in procs.listeners(process.pid)):
        return False
    pids = procs.descendants([process.pid], procs.table())
    status = RunStatus(
        pid=process.pid,
        start=process.start,
        process_ids=[(pid, 0) for pid in pids],
        inner_port=port,
        network=found.network,
    )
    endpoint = proving.own_endpoint(status, found.node_port(port), keys.access(process.pid, engine, {}))
    try:
        return endpoint is None or client.request(endpoint, "/v1/models", timeout=ANSWER_S)[0] != 503
    except AgentError as error:
        return isinstance(error, client.NoAnswerError)


def adopt_first_failure(
    records: Records, found: Found, engine_name: str, engine: EngineTraits, readonly: bool
) -> tuple[RunData, str | None]:
    """Returns the run, and the path of its log where the record cannot hold that."""
    assert found.instance
    instance = replace(found.instance, start="", log_since_ns=0)
    source = launcher_for(records, found.settings).log(instance)
    text = copying.first_failure(copying.last_entries(source), engine) if source else b""
    data = adopt(records, replace(found, instance=instance), None, engine_name, engine, readonly)
    if data.run and data.writable:
        with contextlib.suppress(OSError), open(records.open_log(data.run, os.O_WRONLY), "wb") as log:
            log.write(text)
        return data, None
    with contextlib.suppress(OSError):
        handle, path = files.unnamed_file()
        os.write(handle, text)
        return data, path
    return data, None
