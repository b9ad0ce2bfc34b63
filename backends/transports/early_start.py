"""Starts this machine's agent before the operator's side has loaded, since each takes about as long as the other."""

import sys
from dataclasses import replace

from servedeck.backends.transports.payload import payload
from servedeck.backends.transports.pipe import Pipe, open_command


async def start_local_agent() -> Pipe:
    """It loads its modules, and then looks at nothing until it is sent its settings."""
    pipe = await open_command([], sys.executable)
    pipe.write(payload((), True))
    return replace(pipe, has_program=True)
