"""Asks an engine to print its flags. That is slow, so the output is cached until the install changes."""

from __future__ import annotations

import contextlib

from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.launchers.resolving import Resolver
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.operations.launching import CatalogOutput, ReadCatalog

CATALOG_S = 180


def catalog_output(records: Records, request: ReadCatalog) -> CatalogOutput:
    resolved = Resolver(records, request.command)
    program = resolved.argv[0]
    env = {**resolved.env, **request.extra_env}
    code = facts.code(program, program, request.package, env, resolved.cwd, resolved.site)
    if code is None or code.installed is False:
        return CatalogOutput(code, None)
    path = records.cache_path("catalog", [resolved.argv, encode(code)])
    cached = records.read_as(path, CatalogOutput)
    if cached:
        return cached
    status, output = resolved.site.run(resolved.argv, CATALOG_S, env, resolved.cwd)
    if status != 0:
        lines = output.strip().splitlines() or ["no output"]
        raise AgentError(masking.mask_text(lines[-1][:300], resolved.used.values()))
    catalog = CatalogOutput(code, output)
    with contextlib.suppress(OSError):
        records.save(path, encode(catalog))
    return catalog
