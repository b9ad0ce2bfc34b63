"""KV transfers between prefill and decode that fail while the server goes on answering."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from servedeck.backends.protocol.masking import mask_text
from servedeck.backends.protocol.report import Failure


@dataclass(frozen=True)
class FailedTransfer:
    """One log line about a request whose KV cache did not arrive."""

    line: int
    rank: str
    request: str
    text: str


class FailedTransfers:
    """The latest failed transfers."""

    def __init__(self) -> None:
        self.latest: deque[FailedTransfer] = deque(maxlen=32)

    def failure_since(self, line: int, is_numbered: bool) -> Failure | None:
        """A failure if transfers have failed for several requests after this line.

        One alone can be that request's fault.
        """
        transfers = [transfer for transfer in self.latest if transfer.line > line]
        if len({transfer.request for transfer in transfers}) < 2:
            return None
        first = transfers[0]
        text = mask_text(first.text)
        return Failure(
            cause="kv_transfer_failure",
            quote=text,
            text=text,
            line=first.line if is_numbered else None,
            rank=first.rank,
            stage="serving",
            folded=len(transfers) - 1,
        )
