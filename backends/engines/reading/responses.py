"""Counts the answers on generation routes, from an engine's metrics or from uvicorn's access lines."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from servedeck.backends.protocol.counts import Counts

GENERATION_ROUTE = re.compile(
    r"/(?:generate|completions|chat|responses|messages|invocations|embeddings|embed|encode|pooling|classify|score|rerank"
    r"|transcriptions|translations)$"
)
"""Health checks, polls and administration are no traffic."""
_POST = re.compile(r' - "POST ([^\s?]+)\S* HTTP/[\d.]+" (\d{3})[A-Za-z -]*\r?$', re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class Responses:
    """Answers on generation routes."""

    answered: int = 0
    refused: int = 0
    """With a status of 400 or more."""
    unauthorized: int = 0

    def add(self, route: str, status: str, times: float = 1) -> None:
        """`status` may be a class of them, as `4xx`."""
        if not GENERATION_ROUTE.search(route):
            return
        self.answered += round(times)
        if status >= "4":
            self.refused += round(times)
        if status == "401":
            self.unauthorized += round(times)

    def with_unauthorized_from(self, log: Responses) -> Responses:
        """Adds the 401 answers that only the log shows, since a server may check the key before it counts a request."""
        missing = max(0, log.unauthorized - self.unauthorized)
        return Responses(self.answered + missing, self.refused + missing, self.unauthorized + missing)


class AccessLog:
    """Follows the access lines of a log."""

    def __init__(self) -> None:
        self.responses = Responses()
        self.is_on = False
        """Whether the log has shown an access line."""

    @property
    def accepted(self) -> int:
        return self.responses.answered - self.responses.refused

    def added_to(self, counts: Counts) -> Counts:
        """`counts` with the requests and errors of the access lines, if the log has any."""
        if not self.is_on:
            return counts
        return replace(counts, requests=self.responses.answered, errors=self.responses.refused)

    def read(self, text: str) -> list[tuple[str, str]]:
        """Returns the route and the status of each POST."""
        if " HTTP/1." not in text:
            return []
        self.is_on = True
        posts: list[tuple[str, str]] = _POST.findall(_COLOUR.sub("", text) if "\x1b" in text else text)
        for route, status in posts:
            self.responses.add(route, status)
        return posts
