"""Reading text files as people save them, and writing without losing anything."""

import itertools
import os
import re
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from servedeck.profiles.errors import ExistsError, InputError
from servedeck.profiles.text import invalid_text_at
from servedeck.profiles.values import MAX_DEPTH, TypedFloat, is_too_deep

MAX_FILE_BYTES = 16 << 20
# Code pages are left out, or one stray byte would make a whole UTF-8 file be read in one. ASCII is left out because
# only the start of a log is examined, and UTF-8 may follow.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
SAVE_AS_UTF8 = "Save the file as UTF-8."
_TOML_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)")


def expand_home(path: str) -> Path:
    """Expands a leading `~`. That of an unknown user stays, as in a shell, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))


def encoding_of(data: bytes) -> str:
    import chardet  # takes longer than a local `status`

    detected = chardet.detect(data, include_encodings=ENCODINGS, no_match_encoding="utf-8", compat_names=False)
    return detected["encoding"] or "utf-8"  # it names none for binary data


def read_text(path: Path) -> str:
    """Bytes that are not UTF-8 are kept as surrogates: they do no harm in a comment, and `write_text` restores them."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.", "Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    try:
        text = data.decode(encoding_of(data), "surrogateescape")
    except UnicodeError as error:
        raise InputError(f"{path}: damaged text: {error}.", SAVE_AS_UTF8) from None
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text: it holds a NUL byte.", SAVE_AS_UTF8)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def nesting_error(source: Path | str) -> InputError:
    return InputError(f"{source}: nested too deeply.", f"Lists and tables can be nested {MAX_DEPTH} deep.")


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(text, parse_float=TypedFloat)
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error(str(error), text, path) from None
    except ValueError:
        raise InputError(f"{path}: a number has too many digits.", "Put it in quotes.") from None
    except RecursionError:
        raise nesting_error(path) from None
    if is_too_deep(document):
        raise nesting_error(path)
    if key := invalid_text_at(document):
        raise InputError(f"{path}:{line_of(text, tuple(key.split('.')))}: {key}: not UTF-8 text.", SAVE_AS_UTF8)
    return document


def _syntax_error(message: str, text: str, path: Path) -> InputError:
    """tomllib gives the position only within its message."""
    lines = text.split("\n")
    position = _TOML_POSITION.search(message)
    number = int(position[1]) if position and position[1] else len(lines)
    reason = _TOML_POSITION.sub("", message)
    return InputError(f"{path}:{number}: {reason}.", _toml_advice(lines[number - 1], reason))


def pasting_advice(line: str) -> str:
    """What is wrong with a line that was copied from a web page or a chat, if anything."""
    if line.lstrip().startswith("```"):
        return "The line is a Markdown fence; remove it."
    if re.search("[“”‘’]", line):
        return 'The line has typographic quotes; use plain ones (").'
    if re.search("[\u00a0\u200b\u202f\ufeff]", line):
        return "The line has a non-breaking or invisible space; type it again."
    return ""


def _toml_advice(line: str, reason: str) -> str:
    if invalid_text_at(line) is not None:
        return f"The line is not UTF-8 text. {SAVE_AS_UTF8}"
    if advice := pasting_advice(line):
        return advice
    if "overwrite" in reason or "twice" in reason:
        return "A key or table appears twice; keep one."
    return 'Write key = value, with text in quotes ("text") and true or false in lower case.'


def line_of(text: str, keys: tuple[str, ...]) -> int:
    """The line of a nested key in TOML text, or of the nearest enclosing key that is there."""
    lines = text.split("\n")
    index = 0
    for key in keys:
        name = "[-_]".join(map(re.escape, re.split("[-_]", key)))
        pattern = re.compile(rf"""^\s*(\[+[^\]]*?)?["']?-*(?<![\w]){name}["']?\s*[=.\]]""")
        for later in range(index, len(lines)):
            if pattern.match(lines[later]):
                index = later
                break
    return index + 1


def _write_and_close(handle: int, text: str) -> None:
    with os.fdopen(handle, "wb") as file:
        file.write(text.encode(errors="surrogateescape"))
        file.flush()
        os.fsync(handle)


def _write_error(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot write: {error.strerror}.", "Nothing was changed.")


def create_text(path: Path, text: str) -> None:
    """Makes a new file. It never replaces anything of that name, not even a broken link."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _write_error(path, error) from None
    try:
        handle = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise ExistsError(f"{path} exists already.", "Choose another name.") from None
    except OSError as error:
        raise _write_error(path, error) from None
    try:
        _write_and_close(handle, text)
    except OSError as error:
        path.unlink(missing_ok=True)
        raise _write_error(path, error) from None


def create_numbered(path: Path, text: str) -> Path:
    """Make a new file under this name, or else under the first free one of NAME-2, NAME-3 and so on."""
    candidate = path
    numbers = itertools.count(2)
    while True:
        try:
            create_text(candidate, text)
        except ExistsError:
            candidate = path.with_stem(f"{path.stem}-{next(numbers)}")
        else:
            return candidate


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step, keeping its permissions and any link that points to it."""
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        handle, scratch = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        try:
            _write_and_close(handle, text)
            if target.exists():
                os.chmod(scratch, target.stat().st_mode)
            os.replace(scratch, target)
        finally:
            Path(scratch).unlink(missing_ok=True)
    except OSError as error:
        raise _write_error(path, error) from None
