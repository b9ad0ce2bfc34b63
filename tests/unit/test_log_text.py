"""Plain UTF-8 is never taken for another encoding."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from servedeck.backends.engines.log_text import LogText
from tests.support.rigs import FIXTURES


def text_of(data):
    return "".join(LogText(io.BytesIO(data)))


@pytest.mark.parametrize("log", sorted(FIXTURES.rglob("*.log")), ids=lambda path: str(path.relative_to(FIXTURES)))
def test_no_fixture_log_is_misread(log):
    data = log.read_bytes()
    middle = len(data) // 2
    for changed in (data, data[:middle] + b"\xe9\xff" + data[middle:], data + "█".encode()[:2] + b"\n"):
        assert text_of(changed) == changed.decode(errors="replace")
    text = data.decode(errors="replace")
    assert text_of(text.encode("utf-16-le")) == text


PIECES = [
    "\x1b[31m",
    "\x1b[0m",
    "\r 50%|█▌  | 1/2",
    "\n",
    "a = 1",
    "é",
    "Привет, мир",
    "模型",
    "😀",
    "# coding: latin-1\n",
]
UTF_8 = st.sampled_from(PIECES) | st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff"))
STRAY_BYTES = st.sampled_from([b"", b"", b"", b"\xe9", b"\x96", b"\xff", b"\xe2\x96"])


@settings(max_examples=500)
@given(st.lists(st.tuples(UTF_8, STRAY_BYTES), max_size=8), st.integers(0, 3))
def test_utf_8_is_never_misread(pieces, cut):
    whole = b"".join(text.encode() + stray for text, stray in pieces)
    data = whole[: len(whole) - cut]
    assert text_of(data).rstrip("\ufffd") == data.decode(errors="replace").rstrip("\ufffd")
