"""The reader of a server whose log nobody knows."""

import re

from servedeck.backends.engines.reading.causes import Rules
from servedeck.backends.engines.reading.faults import FailurePatterns
from servedeck.backends.engines.reading.reader import LogReader
from servedeck.backends.protocol.report import Memory, Traffic

NEVER = re.compile("(?!)")


class NoLogReader(LogReader):
    engine = "other"
    failure_patterns = FailurePatterns(Rules(), NEVER, NEVER, NEVER)

    def memory(self) -> Memory:
        return Memory()

    def traffic(self) -> Traffic | None:
        return None
