"""From a log's text, in pieces of any size, to its lines as the engine wrote them."""

from __future__ import annotations

import json
import re

MAX_LINE = 1 << 20
"""Characters kept of one line. The longest argument dump seen has 28,000."""

_ESCAPE = re.compile(r"(?:\x1b|#033)\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)|\x1b[()][0-9A-Z]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")
_ISO = r"\d{4}-\d\d-\d\dT[\d:.,]+(?:Z|[+-]\d\d:?\d\d)?"
_CRI = re.compile(rf"{_ISO} std(?:out|err) ([PF]) ?")
_WRAPPER = re.compile(
    rf"""(?:{_ISO}|[A-Z][a-z]{{2}}\ [ \d]\d\ [\d:.]{{8,15}}|\[\ *\d+\.\d+\])\ \S+\ [^\s:]+\[\d+\]:(?:\ |$)  # journald
       | {_ISO}(?:\ |$)                                # docker and kubectl timestamps
       | (?:\d{{4}}-\d\d-\d\d|[A-Z][a-z]{{2}}\ [ \d]\d)\ \d\d:\d\d:\d\d(?:\.\d+)?(?:\ \|)?(?:\ |$)  # Docker Desktop, ts
       | [\d-]{{10}}\ [\d:,]{{12}}\ -\ [\w.]+\ -\ INFO\ -(?:\ |$)   # a Python program that relays the output
       | \[(?:pod/[^\]\s]+|[\w.-]+\ [a-z][\w.-]*)\](?:\ |$)   # kubectl --prefix, kubetail
       | [\w.-]{{1,80}}\ +\|(?:\ |$)                   # compose
       | \ {{0,3}}\d{{1,4}}:(?:\ |$)                   # srun --label
       | \^C                                           # a terminal's echo
       | \[(?:rank|default)\d+\]:\ ?                   # torch
       | \((?P<process>[^()\s]*)[^()]{{0,80}}?pid=\d+[^()]{{0,80}}\)(?:\ |$)   # Ray and vLLM
       | \[?[\w./-]{{1,80}}\.py:\d+\](?:\ |$)         # what is left of a header without its level and time
       | \ \ +\|\ (?=\S|\ \ )                          # an exception group
    """,
    re.VERBOSE,
)


def plain(text: str) -> str:
    """Text that is safe on a terminal."""
    return text if text.isprintable() else _CONTROL.sub("", _ESCAPE.sub("", text).replace("\t", "    "))


def unwrap(segment: str) -> tuple[str, str]:
    """A line without what collectors put before it, and the innermost process name among that."""
    process, position = "", 0
    for _ in range(6):
        prefix = _WRAPPER.match(segment, position)
        if not prefix:
            break
        process, position = prefix["process"] or process, prefix.end()
    return segment[position:], process


class Lines:
    def __init__(self) -> None:
        self.pending = ""
        self._carried = ""

    def feed(self, text: str) -> list[str]:
        *lines, rest = text.split("\n")
        if lines:
            lines[0], self.pending = self.pending + lines[0], ""
        self.pending += rest
        if len(self.pending) > MAX_LINE:
            redrawn, _, self.pending = self.pending.rpartition("\r")
            lines += [redrawn] if redrawn else []
            self.pending = self.pending[:MAX_LINE]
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
            line, unfinished = line[cri.end() :], cri[1] == "P"
        else:
            unfinished = False
        line, self._carried = self._carried + line, ""
        if unfinished:
            line, _, carried = line.rstrip("\r").rpartition("\r")
            self._carried = carried[:MAX_LINE]
        return [plain(segment[:MAX_LINE]) for segment in re.split("[\r\n]|#015", line) if segment]
