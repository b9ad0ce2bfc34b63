"""Turns a draft into the orders that its nodes are given."""

import asyncio
import os
from dataclasses import dataclass, replace

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.operations import install, unusable_values
from servedeck.backends.operations.alerting import alerting_of
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.import_config import read_yaml
from servedeck.backends.operations.install import Install
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.operations.server_specs import ServerSpec, nodes_of, server_specs, with_references
from servedeck.backends.protocol.codec import decode
from servedeck.backends.protocol.launchers import takes_flags
from servedeck.backends.protocol.masking import mask_options
from servedeck.backends.protocol.operations.launching import (
    LaunchOrder,
    OwnAddress,
    ReadConfig,
    ReadSurroundings,
    SecretSources,
)
from servedeck.backends.protocol.records import Deployment, DeploymentServer, RunRecord, StoredProfile
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile, Slo


@dataclass(frozen=True)
class InspectedOrder:
    """One server's order, with what its node has for it."""

    spec: ServerSpec
    order: LaunchOrder
    install: Install


def require_shell(node: Node) -> Node:
    if node.spec.url:
        raise node.spec.no_shell()
    if not node.hello.has_proc:
        raise InputError(f"{node.name} is not Linux, so servers cannot be run there.", "Name a Linux node.")
    return node


async def address_of(node: Node, profile: Profile | None = None) -> str:
    in_profile = profile.addresses.get(node.name) if profile else None
    return in_profile or node.spec.address or await node.ask(OwnAddress())


async def resolve_specs(fleet: Fleet, draft: Draft) -> list[ServerSpec]:
    nodes = [require_shell(node) for node in await fleet.connect_all(nodes_of(draft.profile, draft.on))]
    if len(nodes) == 1:
        addresses = {nodes[0].name: "127.0.0.1"}
    else:
        addresses = {node.name: await address_of(node, draft.profile) for node in nodes}
    specs = server_specs(draft.profile, draft.on, addresses, draft.name)
    unusable_values.refuse_unusable(draft.profile, specs)
    specs = [await _with_surroundings(fleet.node(spec.node), spec) for spec in specs]
    return [await _with_config_file(fleet.node(spec.node), spec, draft.profile.cwd) for spec in specs]


async def _with_surroundings(node: Node, spec: ServerSpec) -> ServerSpec:
    """Adds what the node says of the launcher. Without a `command`, the image's entry point becomes the command."""
    launcher = spec.launcher
    if launcher is None:
        return spec
    found = await node.ask(ReadSurroundings(launcher))
    launcher = replace(launcher, project=found.project)
    if launcher.entry_words and takes_flags(found.entry_point):
        spec = replace(spec, command=found.entry_point)
        launcher = replace(launcher, entry_words=len(found.entry_point))
    return replace(spec, launcher=launcher, surroundings=found)


async def _with_config_file(node: Node, spec: ServerSpec, cwd: str) -> ServerSpec:
    path = spec.settings.get(spec.engine.flags.config_flag)
    if not isinstance(path, str):
        return spec
    file = await node.ask(ReadConfig(path, cwd, spec.launcher))
    if file.error:
        return replace(spec, file_problem=f"The config file {path} cannot be read: {file.error}.")
    try:
        flags = read_yaml(file.text, path)
    except InputError as error:
        return replace(spec, file_problem=error.problem)
    return replace(spec, config_file_flags={name: value for name, value in flags.items() if value is not None})


async def launch_orders(
    fleet: Fleet, draft: Draft, specs: list[ServerSpec], replaced_runs: list[int | None] | None = None
) -> list[InspectedOrder]:
    """`replaced_runs` has, for each server, the run whose secrets its own are compared with."""
    # Limits and alerts are the server's, and no part of one launch.
    profile = without_secrets(draft.profile).model_copy(update={"slo": Slo(), "on_alert": []})
    servers = [DeploymentServer(spec.node, spec.port, spec.role) for spec in specs]
    record = RunRecord(
        profile.engine,
        specs[0].port,
        draft.name,
        path=str(draft.file.path) if draft.file else None,
        profile=decode(StoredProfile, profile.document()),
        edits=[str(edit) for edit, _ in draft.staged] if draft.file else [],
        stop_command=profile.stop_command,
        deployment=Deployment(servers, os.urandom(6).hex()),
    )
    orders = [
        _launch_order(fleet.node(spec.node), draft, spec, record, replaced_run)
        for spec, replaced_run in zip(specs, replaced_runs or [None] * len(specs), strict=True)
    ]
    return list(await asyncio.gather(*orders))


async def _launch_order(
    node: Node, draft: Draft, spec: ServerSpec, record: RunRecord, replaced_run: int | None
) -> InspectedOrder:
    earlier = draft.relaunches.get((spec.node, spec.role))
    sources = SecretSources(
        draft.secrets_from if len(record.deployment_servers) == 1 else [],
        draft.name,
        spec.role,
        spec.port,
        relaunch=earlier.number if earlier else None,
    )
    found = await install.inspect(node, spec, draft.profile, sources, replaced_run)
    command = install.command_of(spec, draft.profile, sources, found.catalog)
    if earlier and earlier.record.adopted:  # reading its words as flags and writing them again could lose one
        command = replace(command, argv=with_references(earlier.record.launched_argv))
    launcher = replace(spec.launcher, options=mask_options(spec.launcher.options)) if spec.launcher else None
    order = LaunchOrder(
        command,
        replace(record, role=spec.role, port=spec.port, launcher=launcher),
        spec.engine.api.ready_check(found.settings),
        needs_port=spec.rank == 0,
        metering=spec.engine.api.metering(found.settings),
        alerting=alerting_of(draft.file) if draft.file else None,
        unnamed_port=spec.engine.program.port_of(spec.command),
        has_node_port=spec.has_node_port,
    )
    return InspectedOrder(spec, order, found)
