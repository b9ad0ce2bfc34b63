"""Finds the line that names a fault, among the errors that wrap it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from servedeck.backends.engines.reading import error_lines
from servedeck.backends.engines.reading.errors import Evidence, NumberedLine

_PYDANTIC_TAIL = re.compile(r" \[type=\w+.*")


def naming_line(errors: Sequence[Evidence]) -> NumberedLine:
    """The line to quote. `errors` holds the error that the failure began with, and then those that it led to."""
    for error in errors:
        if not error_lines.WRAPPER.search(error.quote):
            return _with_continuation(error)
        if detail := _detail_of(error):
            return detail
    return _with_continuation(errors[0])


def _with_continuation(error: Evidence) -> NumberedLine:
    if error.quote.rstrip().endswith(":") and error.context:
        return NumberedLine(f"{error.quote} {error.context[0].text}", error.line)
    return NumberedLine(error.quote.strip(), error.line)


def _detail_of(error: Evidence) -> NumberedLine | None:
    previous = ""
    for line in error.context:
        if previous == "Last error:":  # NCCL's
            return line
        if error_lines.DETAIL.search(line.text):
            text = _PYDANTIC_TAIL.sub("", line.text).strip()
            is_of_a_field = text != line.text.strip() and re.fullmatch(r"[\w.]+", previous)
            return NumberedLine(f"{previous}: {text}" if is_of_a_field else text, line.number)
        previous = line.text.strip()
    return None
