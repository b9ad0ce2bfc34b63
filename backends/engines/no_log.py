"""The reader of a server whose log nobody knows."""

from servedeck.backends.engines.reading.reader import LogReader


class NoLogReader(LogReader):
    """Is never fed, and reports that nothing is known."""

    engine = "other"
