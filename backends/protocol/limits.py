"""Limits that both ends of a link hold to."""

MAX_MESSAGE_BYTES = 32 << 20
"""One line between the operator and an agent."""
MAX_RESPONSE_BYTES = 8 << 20
"""One answer of a server, or the output of one helper program."""
DRAIN_S = 30
"""How long requests in flight get before a stop, unless the operator says otherwise."""
STALL_S = 20
"""How long work may wait while nothing progresses."""
HISTORY_S = 90 * 86400
"""How long recorded traffic and events are kept."""
LAST_WRITE_S = 3600
"""How long a keeper whose work is done stays for a full disk to take its records."""
