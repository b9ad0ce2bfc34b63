"""Takes off what a terminal, a chat or a web page put around a launch. Every line keeps its number."""

import re
import textwrap

from servedeck.profiles.errors import InputError
from servedeck.profiles.importing import unknowns

MOST_BLOCKS = 100
_FENCE = re.compile(r"^[ \t]*(?:```+|~~~+)[ \t]*[\w+-]*[ \t]*$", re.MULTILINE)
_INLINE_CODE = re.compile(r"(\s*)(`+)([^`\n]+)\2\s*")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PROMPT = re.compile(
    r"^[ \t]*(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[\w.-]+[: ][^\n$#]{0,200}[$#]|[$%❯]) +(?=\S)", re.MULTILINE
)


def code_blocks(text: str) -> list[str]:
    """What stands between Markdown's fences, or else all of the text."""
    text = unknowns.MARK_CHARACTERS.sub("", text.lstrip("\ufeff\u200b")).replace("\r\n", "\n").replace("\r", "\n")
    text = _COLOUR.sub("", text)
    if "\0" in text:
        raise InputError("It is not text: it holds a NUL character.")
    if inline := _INLINE_CODE.fullmatch(text):
        return [inline[1] + inline[3]]
    pieces = _FENCE.split(text)
    if len(pieces) == 1 or text.startswith("#!"):
        return [text]
    if len(pieces) == 2:  # only one of the fences was copied
        return ["".join(pieces)]
    blocks = []
    lines_above = 0
    for position, piece in enumerate(pieces[: 2 * MOST_BLOCKS]):
        if position % 2:
            blocks.append("\n" * lines_above + textwrap.dedent(piece))
        lines_above += piece.count("\n")
    return blocks


def without_prompts(text: str) -> str:
    return _PROMPT.sub("", text).replace("\\\n> ", "\\\n ")
