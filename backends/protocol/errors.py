"""How a request to an agent fails."""

from typing import Literal

ErrorKind = Literal["failed", "input", "refused"]


class AgentError(Exception):
    """A failure to show to the operator. Its kind decides the exit status."""

    def __init__(self, message: str, kind: ErrorKind = "failed") -> None:
        super().__init__(message)
        self.kind = kind
