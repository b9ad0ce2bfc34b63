"""From a log's text, in pieces of any size, to its lines as the engine wrote them."""

from __future__ import annotations

import json
import re

from servedeck.backends.engines.reading.patterns import Patterns

MAX_LINE = 1 << 20
"""Characters kept of one line. The longest argument dump seen has 28,000."""

_ESCAPE = re.compile(r"(?:\x1b|#033)\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)|\x1b[()][0-9A-Z]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")
_ISO = r"\d{4}-\d\d-\d\dT[\d:.,]+(?:Z|[+-]\d\d:?\d\d)?"
_CRI = re.compile(rf"{_ISO} std(?:out|err) ([PF]) ?")
_SYSLOG_DATE = r"[A-Z][a-z]{2} [ \d]\d"
_END = r"(?: |$)"
_TAGS = r"(?:\[[A-Za-z_][\w.-]{0,80}\] ){0,3}"
_MAX_PREFIXES = 6
_PREFIXES = Patterns(
    rf"(?:{_ISO}|{_SYSLOG_DATE} [\d:.]{{8,15}}|\[ *\d+\.\d+\]) \S+ [^\s:]+\[\d+\]:{_END}",  # journald
    rf"{_ISO}{_END}",  # docker and kubectl timestamps
    rf"(?:\d{{4}}-\d\d-\d\d|{_SYSLOG_DATE}) \d\d:\d\d:\d\d(?:\.\d+)?(?: \|)?{_END}",  # Docker Desktop, ts
    r"[\d-]{10} [\d:,]{12} - [\w.]+ - INFO -" + _END,  # a Python program that relays the output
    rf"\[[\d-]{{10}} [\d:.,]{{8,15}}\] {_TAGS}\[(?:INFO|DEBUG)\] {_TAGS}",  # the same, in brackets
    r"\[(?:pod/[^\]\s]+|[\w.-]+ [a-z][\w.-]*)\]" + _END,  # kubectl --prefix, kubetail
    r"[\w.-]{1,80} +\|" + _END,  # compose
    r" {0,3}\d{1,4}:" + _END,  # srun --label
    r"\^C",  # a terminal's echo
    r"\[(?:rank|default)\d+\]: ?",  # torch
    r"\((?P<process>[^()\s]*)[^()]{0,80}?pid=\d+[^()]{0,80}\)" + _END,  # Ray and vLLM
    r"\[?[\w./-]{1,80}\.py:\d+\]" + _END,  # what is left of a header without its level and time
    r"  +\| (?=\S|  )",  # an exception group
)
"""What collectors put before a line."""


def plain(text: str) -> str:
    """Text that is safe on a terminal."""
    return text if text.isprintable() else _CONTROL.sub("", _ESCAPE.sub("", text).replace("\t", "    "))


def unwrap(segment: str) -> tuple[str, str]:
    """Removes the prefixes that log collectors add. Returns the line, and the last process name in those prefixes."""
    process = ""
    for _ in range(_MAX_PREFIXES):
        prefix = _PREFIXES.match(segment)
        if not prefix:
            break
        process = prefix["process"] or process
        segment = segment[prefix.end() :]
    return segment, process


class Lines:
    """Cuts text into lines, and holds back the unfinished last one."""

    def __init__(self) -> None:
        self.pending = ""
        self._carried = ""

    @property
    def is_mid_line(self) -> bool:
        """Whether a container runtime has split the last line, and its other part is still to come."""
        return bool(self._carried)

    def feed(self, text: str) -> list[str]:
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = self.pending + lines[0]
            self.pending = ""
        self.pending += rest
        if len(self.pending) > MAX_LINE:
            redrawn, _, last_frame = self.pending.rpartition("\r")
            if redrawn:
                lines.append(redrawn)
            self.pending = last_frame[:MAX_LINE]
        return lines

    def segments(self, line: str) -> list[str]:
        """What a line holds between its carriage returns. Container runtimes cut long lines up; they are rejoined."""
        if line.startswith('{"log":'):
            try:
                line = str(json.loads(line)["log"])
            except (ValueError, RecursionError):
                return []
            unfinished = not line.endswith("\n")
        elif cri := _CRI.match(line):
            line = line[cri.end() :]
            unfinished = cri[1] == "P"
        else:
            unfinished = False
        line = self._carried + line
        self._carried = ""
        if unfinished:
            line, _, carried = line.rstrip("\r").rpartition("\r")
            self._carried = carried[:MAX_LINE]
        return [plain(segment[:MAX_LINE]) for segment in re.split("[\r\n]|#015", line) if segment]
