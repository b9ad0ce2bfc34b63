"""The memory of a profile that is being edited, worked out again for each edit without asking the node."""

from dataclasses import replace

from servedeck.backends.engines.sizing.estimate import Estimate
from servedeck.backends.engines.sizing.inputs import LaunchInputs
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations import install
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.orders import resolve_specs
from servedeck.backends.operations.predictions import Predictor, make_predictor
from servedeck.backends.operations.server_specs import ServerSpec, server_specs
from servedeck.profiles.errors import InputError
from servedeck.profiles.model import Profile

ESTIMATES_KEPT = 4


class DraftMemory:
    """Estimates the memory of a draft's first server, from what was last read of the node."""

    def __init__(self, fleet: Fleet, draft: Draft) -> None:
        self._fleet = fleet
        self._draft = draft
        self._predictor: Predictor | None = None
        self._read_for: object = None
        self._readings = 0
        self._estimates: list[tuple[LaunchInputs, Estimate]] = []

    def _replaced(self, spec: ServerSpec) -> list[Server]:
        draft = self._draft
        servers = self._fleet.node(spec.node).state.servers
        addresses = (draft.replaces, spec.address)
        return [one for one in servers if one.address in addresses or (draft.name and one.name == draft.name)]

    def has_become_outdated(self) -> bool:
        """Whether the node must be read again, as after an edit of the model or a finished launch.

        True once per change.
        """
        draft = self._draft
        flags = draft.engine.flags
        settings = flags.settings(draft.profile.flags)
        ended = [server.launch_id for server in self._fleet.servers() if server.state in ("ready", "failed")]
        inputs = (flags.models(settings), settings.get("revision"), settings.get(flags.config_flag), ended)
        is_outdated = inputs != self._read_for
        self._read_for = inputs
        return is_outdated

    async def read_node(self) -> install.Install:
        """Reads the install, the model and the earlier runs from the node. Of two overlapping calls, the later wins."""
        self._readings += 1
        number = self._readings
        profile = self._draft.profile
        spec = (await resolve_specs(self._fleet, self._draft))[0]
        node = self._fleet.node(spec.node)
        found = await install.inspect(node, spec, profile)
        predictor = await make_predictor(node, spec, profile, found, replaced=[])
        if number == self._readings:
            self._predictor = predictor
            self._estimates = []
        return found

    def estimate(self, profile: Profile) -> Estimate | None:
        """None until the node has been read, and for a profile that cannot be launched."""
        if self._predictor is None:
            return None
        try:
            spec = server_specs(profile, self._draft.on, profile.addresses)[0]
        except InputError:
            return None
        spec = replace(spec, config_file_flags=self._predictor.spec.config_file_flags)
        predictor = replace(self._predictor.for_edited(spec), replaced=self._replaced(spec))
        inputs = predictor.inputs()
        for known_inputs, known in self._estimates:
            if known_inputs == inputs:
                return known
        result = predictor.estimate(inputs)
        self._estimates = [(inputs, result), *self._estimates][:ESTIMATES_KEPT]
        return result
