"""Limits that both ends of a link hold to."""

MAX_MESSAGE_BYTES = 32 << 20
"""One line between the operator and an agent."""
MAX_RESPONSE_BYTES = 8 << 20
"""One answer of a server, or the output of one helper program."""
DRAIN_S = 30
"""How long requests in flight get before a stop, unless the operator says otherwise."""
