"""Sizes that both ends of a link hold to."""

MAX_MESSAGE_BYTES = 32 << 20
"""One line between the operator and an agent."""
MAX_RESPONSE_BYTES = 8 << 20
"""One answer of a server, or the output of one helper program."""
