"""Makes a model's first profile: the smallest layout that fits, on a free port of the loopback."""

import contextlib
from dataclasses import dataclass, replace

from servedeck.backends.engines.sizing.estimate import Estimate
from servedeck.backends.engines.sizing.suggestions import Suggestion
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.fitting import Fit
from servedeck.backends.operations.launch_env import VISIBLE_DEVICES
from servedeck.backends.operations.server_specs import nodes_of, port_of
from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.operations.launching import FindPortHolder
from servedeck.profiles.edits import Edit, apply_edits, parse_edit
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile
from servedeck.profiles.values import flag_name

WANTED_CONTEXT = 32768
"""A larger layout is preferred if it is needed to reach this context, and the model supports that."""
PORTS_TRIED = 100


@dataclass(frozen=True)
class FirstProfile:
    profile: Profile
    estimate: Estimate


def _ports_of_profiles(fleet: Fleet, node: str) -> set[int]:
    ports = set()
    for name in fleet.profiles.names():
        with contextlib.suppress(InputError):
            profile = fleet.profiles.load(name).profile
            if node in nodes_of(profile):
                ports.add(port_of(profile))
    return ports


async def _free_port(fleet: Fleet, fit: Fit) -> int:
    node = fit.predictor.node
    first = fit.predictor.spec.engine.program.port_of(fit.predictor.spec.command)
    taken = _ports_of_profiles(fleet, node.name) | {server.port for server in node.state.servers if server.present}
    for port in range(first, first + PORTS_TRIED):
        if port not in taken and await node.ask(FindPortHolder(port)) is None:
            return port
    raise InputError(f"No port from {first} to {first + PORTS_TRIED - 1} is free.", "Choose one with --set port=N.")


def _best(fit: Fit, usual: Settings) -> Suggestion:
    """The smallest fitting layout that keeps the operator's own flags. If none fits, the launch as it was given."""
    rule = fit.predictor.rule
    given = fit.inputs.settings
    inputs = replace(fit.inputs, settings={**usual, **given})
    search = fit.predictor.search(inputs, fixed=given.keys())
    has_own_layout = any(field in given for field in rule.settings_for_gpus(inputs, 1)[0])
    has_own_gpus = VISIBLE_DEVICES in fit.profile.env
    as_given = search.made_to_fit({}, inputs.devices) if has_own_layout or has_own_gpus else None
    fitting = [as_given] if as_given else []
    if not (has_own_layout or fitting):
        fitting = search.smallest_layouts(fit.predictor.usable_devices() if has_own_gpus else fit.devices)
    wanted = min(WANTED_CONTEXT, inputs.model.longest_context or WANTED_CONTEXT)
    roomy = [one for one in fitting if (one.estimate.context or wanted) >= wanted]
    if roomy or fitting:
        return (roomy or fitting)[0]
    return Suggestion({}, fit.estimate if fit.estimate.is_refused else fit.predictor.estimate(inputs))


async def first_profile(fleet: Fleet, fit: Fit) -> FirstProfile:
    node = fit.predictor.node
    engine = fit.predictor.spec.engine
    given = fit.inputs.settings
    usual = {**fit.predictor.rule.first_settings(fit.inputs.model), "host": "127.0.0.1"}
    if "port" not in given:
        usual["port"] = await _free_port(fleet, fit)
    best = _best(fit, usual)
    settings = {field: value for field, value in usual.items() if field not in given} | best.changes
    edits = [Edit("flags", flag_name(field), value) for field, value in settings.items()]
    if not (best.estimate.fails or VISIBLE_DEVICES in fit.profile.env):
        edits += map(parse_edit, fit.predictor.pinning_edits(best.estimate.devices))
    profile = apply_edits(fit.profile, edits, engine.flags.syntax.canonical)
    nodes = [] if node.name == "local" else [node.name]
    return FirstProfile(profile.model_copy(update={"nodes": nodes}), best.estimate)
