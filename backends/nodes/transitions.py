"""Notices when a server becomes ready or fails."""

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server, ServerId
from servedeck.backends.protocol.states import State

JUST_STARTED_S = 5


class Transitions:
    """Remembers each server's state, so that a change is reported once."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._states: dict[ServerId, State | None] = {}

    def newly_ready_or_failed(self) -> list[Server]:
        """The servers that have become ready or failed since the last call."""
        earlier = self._states
        self._states = {}
        changed = []
        for node in self._fleet.nodes.values():
            state = node.state
            # A keeper's rollback can replace a failed launch before it has been seen to fail.
            for server in (*state.replaced_servers, *state.servers):
                known = earlier.get(server.full_id, _state_before_first_seen(server, node.now()))
                is_definite = server.settled and server.state not in ("unknown", "stopping")
                current = server.state if is_definite else known
                self._states[server.full_id] = current
                if known and current != known and current in ("ready", "failed"):
                    changed.append(server)
        return changed


def _state_before_first_seen(server: Server, now: float) -> State | None:
    """A new launch counts as having been `starting`, so that an instant failure is reported. An old one is not."""
    is_new = not server.record.adopted and server.record.started > now - JUST_STARTED_S
    return "starting" if is_new else None
