"""What a container or a unit would do to a launch that its flags do not show."""

import re
from collections.abc import Iterator

from servedeck.backends.engines.checks import Problem
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.operations import exposure
from servedeck.backends.operations.checks import error, warning
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.install import Install
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.run_options import values_of

_CANNOT_START = re.compile(
    r"unresolvable CDI|could not select device driver|unknown (flag|or invalid runtime)"
    r"|nvidia-container-cli|invalid (argument|mount|volume)"
)
ON_EVERY_ADDRESS = Fix(("host=0.0.0.0",), "The published port then reaches it.")


def problems(
    spec: ServerSpec, install: Install, draft: Draft, node: NodeState, old: Server | None
) -> Iterator[Problem]:
    inspection = install.inspection
    for text in inspection.preview.warnings:
        yield warning(None, text)
    if _CANNOT_START.search(inspection.why_unseen):
        yield error(None, f"Its container cannot start: {inspection.why_unseen.rstrip('.')}.")
    elif inspection.why_unseen:
        yield warning(None, f"Its program, flags and model could not be checked: {inspection.why_unseen.rstrip('.')}.")
    if spec.launcher:
        yield from _variables(spec, install, draft)
        yield from _gpus(spec, install, node)
    yield from _network(spec, install, old)
    yield from _shared_memory(spec, install)


def skipped_wrappers(spec: ServerSpec, replaced: list[Server]) -> Iterator[Problem]:
    for server in replaced:
        found = server.record.found_launch
        if found and found.skipped_wrapper and spec.masked_command == found.command:
            message = (
                f"The running server was started by {found.skipped_wrapper}, which takes no flags and is left out."
            )
            yield warning(None, f"{message} Whatever else that starts or sets up, the new server will lack.")


def _variables(spec: ServerSpec, install: Install, draft: Draft) -> Iterator[Problem]:
    """Refuses to unset a variable that the image or unit sets anyway.

    A comparison would measure the same server twice.
    """
    assert spec.launcher
    source = "its image" if spec.launcher.image else f"the {spec.launcher.target}"
    for edit, _ in draft.staged:
        is_unset = edit.table == "env" and edit.value is None and edit.role in ("", spec.role)
        if is_unset and edit.name not in spec.env and edit.name in install.inspection.env:
            yield error(None, f"{edit.name} cannot be unset here, since {source} sets it. Give it another value.")


def _gpus(spec: ServerSpec, install: Install, node: NodeState) -> Iterator[Problem]:
    """Only a warning, since a node can give every container its GPUs. llama.cpp is exempt: it often runs on the CPU."""
    assert spec.launcher
    needs_gpus = node.gpus and spec.engine.program.package and not (install.has_cpu_build or spec.is_router)
    options = spec.container_options
    asks_for_some = values_of(options, "gpus") or values_of(options, "device") or values_of(options, "runtime")
    if spec.launcher.is_container and needs_gpus and not (asks_for_some or "--privileged" in options):
        yield warning(None, "Its container asks for no GPU. Name some with `gpus` in the profile.")


def _network(spec: ServerSpec, install: Install, old: Server | None) -> Iterator[Problem]:
    """Catches a container that nobody could reach.

    Its log would still say that it is ready, so no rollback would follow.
    """
    was_reachable = old and old.alive and not (old.status.has_no_node_port or old.status.unproved)
    report = error if was_reachable else warning
    network = spec.network
    if not network.is_own:
        return
    published = network.publishing(spec.inner_port)
    if published is None and "--publish-all" not in spec.container_options:
        others = ", ".join(str(port.inner) for port in network.published[:5])
        only = f", only {others}" if others else ""
        yield report(None, f"The container does not publish port {spec.inner_port}{only}.")
    if published and install.knows_all_flags and exposure.of_engine(spec, install).is_local:
        message = "It would listen on its container's own loopback address, which the published port does not reach."
        yield report(None, message, ON_EVERY_ADDRESS)


def _shared_memory(spec: ServerSpec, install: Install) -> Iterator[Problem]:
    if spec.launcher is None or spec.launcher.is_guest or not spec.launcher.is_container:
        return
    options = spec.container_options
    has_its_own = any(":/dev/shm" in volume for volume in values_of(options, "volume"))
    has_room = values_of(options, "shm-size") or "host" in values_of(options, "ipc") or has_its_own
    if spec.engine.topology.parallelism(install.settings).tensor_parallel > 1 and not has_room:
        message = "A container has 64 MB of /dev/shm, and NCCL wants about 1 GiB. Give it --ipc=host or --shm-size."
        yield warning("shm_too_small", message)
