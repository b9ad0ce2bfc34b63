"""What is known of an engine's log without its reader."""

from dataclasses import dataclass

from servedeck.backends.engines.reading.patterns import Patterns
from servedeck.backends.protocol.states import Phase


@dataclass(frozen=True)
class LogFormat:
    """The text by which an engine's log, its launches and their phases are recognised."""

    signature: Patterns
    """Text that only this engine's log has."""
    launch_markers: tuple[str, ...]
    """Text in the first line of a launch."""
    landmarks: dict[Phase, tuple[str, ...]]
    """The phases of its launch, in order, each with text from the line that begins it."""
    traffic_markers: tuple[str, ...]
    """Text in the lines that show requests."""
    rate_lifetime_s: float
    """How long a logged rate stays true when no further line follows."""
    dumps_flags: bool = True
    """Whether the log lists every setting that was given."""
    routine_warnings: tuple[str, ...] = ()
    """Text in lines that it logs as warnings although all is well."""
