"""Limits that the operator's side and the node both use."""

MAX_MESSAGE_BYTES = 32 << 20
"""The longest line between the operator and an agent."""
MAX_RESPONSE_BYTES = 8 << 20
"""The largest HTTP answer of a server, or output of a helper program."""
DRAIN_S = 30
"""How long requests in flight get before a stop, unless the operator says otherwise."""
STALL_S = 20
"""How long requests may wait with no progress before the server counts as stalled."""
HISTORY_S = 90 * 86400
"""How long recorded traffic and events are kept."""
LAST_WRITE_S = 3600
"""How long a finished keeper goes on trying to write its records to a full disk."""
