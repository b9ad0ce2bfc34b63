"""Flag names and values, in the one spelling that everything else compares."""

import json
import math
import re
import shlex
import tomllib
from typing import Any, Literal

from servedeck.profiles.text import DecimalText, visible

Flags = dict[str, Any]
"""An engine's own flags, by name."""
TableName = Literal["flags", "env"]

KEEP = {"keep": True}
"""A secret that stays on the node: the next launch gets the value that the last one had."""

MAX_DEPTH = 64
"""Far more than any flag or tool schema needs, and far less than the libraries' recursion takes."""


class TypedFloat(float):
    """A TOML float that remembers its text, since `3.10` may be a version."""

    def __init__(self, text: str) -> None:
        self.text = text


def is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        # YAML's aliases can put one list in many places, and inside itself.
        containers = {id(value): value for value in level if isinstance(value, list | tuple | dict)}
        if not containers:
            return False
        level = []
        for container in containers.values():
            level.extend(container.values() if isinstance(container, dict) else container)
    return True


def flag_name(typed: str) -> str:
    """`--mem_fraction_static` as `mem-fraction-static`. After a dot comes a JSON key, which is left alone."""
    name, dot, key = typed.strip().lstrip("-–—").partition(".")
    return name.replace("_", "-") + dot + key


def split_words(value: Any) -> Any:
    """A list of words can be typed as one line."""
    return shlex.split(value) if isinstance(value, str) else value


def snake(name: str) -> str:
    """A flag's name as a setting's: `tp-size` becomes `tp_size`."""
    return name.replace("-", "_")


def scalar(text: str) -> Any:
    """Converts text to a number or a bool only if nothing is lost, so that `3.10` and `007` stay text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?\d{1,18}", text) and str(int(text)) == text:
        return int(text)
    if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", text) and str(float(text)) == text:
        return float(text)
    return text


def flag_value(value: Any) -> Any:
    """A flag's value from a file or an edit.

    Text that is a number or a switch becomes one; `0.90` keeps its spelling.
    """
    if isinstance(value, TypedFloat):
        typed = scalar(value.text.replace("_", ""))  # llama.cpp would stop reading at an underscore
        return DecimalText(typed) if isinstance(typed, str) else typed
    if isinstance(value, str):
        return scalar(value)
    if isinstance(value, list):
        return [flag_value(item) for item in value]
    return value


def is_reference(value: Any) -> bool:
    """Whether a value names a secret on the node instead of holding one."""
    return isinstance(value, dict) and len(value) == 1 and next(iter(value)) in ("env", "file", "keep")


def is_expansion(value: Any) -> bool:
    """Whether a variable's value is `{ expand = "/x:$PATH" }`, whose variables the node fills in."""
    return isinstance(value, dict) and list(value) == ["expand"] and isinstance(value["expand"], str)


def value_text(value: Any, table: TableName = "flags") -> str:
    """A value as it is typed after the `=`."""
    if value is None:
        return ""
    if isinstance(value, str) and value and read_value(value, table) == value:
        return value
    if is_reference(value) or (table == "env" and is_expansion(value)):
        kind, source = next(iter(value.items()))
        return f"{{ {kind} = {json.dumps(source)} }}"
    return json.dumps(value, ensure_ascii=False)


def read_value(text: str, table: TableName) -> Any:
    """What was typed after the `=`: a TOML value where it is one that the table can hold, and else text."""
    try:
        document = tomllib.loads(f"value = {text}", parse_float=TypedFloat)
    except (ValueError, RecursionError):
        return text
    value = document["value"]
    if is_too_deep(value):
        return text
    if table == "env":
        return value if isinstance(value, str) or is_reference(value) or is_expansion(value) else text
    if len(document) == 1 and isinstance(value, str | int | float | list | dict):
        return flag_value(value)
    return text


def number(value: Any) -> float | None:
    """A flag's value as a finite number, if it is one."""
    if isinstance(value, bool):
        return None
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def whole(value: Any, default: int = 0) -> int:
    """A flag's value as a whole number, or `default` if it is not a number."""
    result = number(value)
    return default if result is None else int(result)


def same_value(a: Any, b: Any) -> bool:
    """Equality across spellings: 8 and "8", a one-item list and its item, JSON text and its table."""
    if number(a) is not None and number(b) is not None:
        return number(a) == number(b)
    has_table = isinstance(a, dict) or isinstance(b, dict)
    if not has_table and (isinstance(a, list) or isinstance(b, list)):
        a_items = _as_list(a)
        b_items = _as_list(b)
        return len(a_items) == len(b_items) and all(map(same_value, a_items, b_items))
    return bool(_from_json(a) == _from_json(b))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _from_json(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def counted(count: int, noun: str) -> str:
    """As in `1 run` and `2 launches`."""
    if count == 1:
        return f"{count} {noun}"
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def change_text(name: str, old: Any, new: Any) -> str:
    before = "unset" if old is None else show_value(old)
    after = "unset" if new is None else show_value(new)
    return f"{name} {before} → {after}"


def show_value(value: Any) -> str:
    """A value as it is shown on screen. For a secret, that is where it comes from."""
    if value is None:
        return "-"
    if isinstance(value, str):
        return visible(value)
    if is_expansion(value):
        return visible(value["expand"])
    if not is_reference(value):
        return visible(json.dumps(value, ensure_ascii=False, default=str))
    if "env" in value:
        return f"<from ${value['env']}>"
    if "file" in value:
        return f"<from {value['file']}>"
    return "<secret>"
