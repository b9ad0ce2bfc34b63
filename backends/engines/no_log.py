"""The reader for a server whose log format is not known."""

from servedeck.backends.engines.reading.reader import LogReader


class NoLogReader(LogReader):
    """Is never fed, and reports that nothing is known."""

    engine = "other"
