"""Fixes that several engines work out in the same way."""

import re
from typing import Any

from servedeck.backends.protocol.report import Fix, Report
from servedeck.profiles.values import flag_name, same_value, scalar, snake, value_text, whole


def refused_flag(text: str, renames: dict[str, str], given: dict[str, Any]) -> list[Fix]:
    """Fixes for an argparse error. `given` has the values that its message leaves out, where they are known."""
    if found := re.search(r"argument (-\S+?)(?:/\S+)?: invalid choice: .*\(choose from (.*)\)", text):
        return [Fix((f"{flag_name(found[1])}=",), f"Unset it, or choose one of {found[2][:200]}.")]
    if found := re.search(r"argument (-\S+?)(?:/\S+)?: (invalid \w+ value|expected \w+)", text):
        return [Fix((f"{flag_name(found[1])}=",), "Unset it, or correct its value.")]
    found = re.search(
        r"(?:unrecognized arguments:|ambiguous option:|invalid argument:|error:(?= --)|argument) \"?(-[^\n]*)", text
    )
    fixes = []
    words = re.split(r" could match| was removed|\"?: ", found[1])[0] if found else ""
    for typed, rest in re.findall(r"(?<!\S)(--?[A-Za-z][\w.-]*)(?:/\S+)?((?:[= ](?!-)\S+)*)", words):
        name, values = flag_name(typed), [scalar(word) for word in rest[1:].split()]
        value = (values if values[1:] else values[0]) if values else given.get(snake(name))
        if name in renames:
            fixes.append(_renamed(name, renames[name], value))
        elif "_" in typed:
            fixes.append(Fix((f"{name}={value_text(value) or 'true'}",), f"Write it with hyphens: --{name}."))
        else:
            fixes.append(Fix((f"{name}=",), f"Remove {typed}; this version does not take it as given."))
    return fixes


def _renamed(old: str, new: str, value: Any) -> Fix:
    """A value is carried over only between two switches, or two flags that take one."""
    edits = []
    for word in new.split():
        is_switch = bool(re.match("enable-|disable-|incremental-", word))
        if "=" in word or is_switch:
            edits.append(word if "=" in word else f"{word}=true")
        elif value is not None and value is not True:
            edits.append(f"{word}={value_text(value)}")
    lacking = "" if edits else " Add that with its value."
    return Fix((f"{old}=", *edits), f"This version calls it --{new}.{lacking}")


def smaller_parallel_size(text: str, flag: str, size: int) -> list[Fix]:
    """A tensor-parallel size that divides what the error says must be divided."""
    fitting = list(range(1, size))
    if heads := re.search(r"heads \((\d{1,6})\)|(\d{1,9}) is not divisible by \d", text):
        fitting = [n for n in fitting if int(heads[1] or heads[2]) % n == 0]
    elif block := re.search(r"= (\d{1,9}) is not divisible by weight quantization block_\w = ([1-9]\d{0,5})", text):
        fitting = [n for n in fitting if int(block[1]) * size % (n * int(block[2])) == 0 == size % n]
    elif gpus := re.search(r"available GPUs \((\d{1,4})\)", text):
        world = re.search(r"World size \((\d{1,6})\)", text)
        fitting = [
            n for n in fitting if n * (int(world[1]) if world else size) <= int(gpus[1]) * size and not n & (n - 1)
        ]
    elif "number of nodes" in text:
        return [Fix((), f"Make {flag} a multiple of the number of nodes.")]
    else:
        fitting = [n for n in fitting if not n & (n - 1)]
    return [Fix((f"{flag}={fitting[-1]}",), f"The largest size below {size} that should fit.")] if fitting else []


def next_port(report: Report, default: int) -> Fix:
    return Fix((f"port={whole(report.flags.get('port'), default) + 1}",), "Serve on the next port instead.")


def as_last_good(report: Report, good: Report | None, field: str) -> list[Fix]:
    value = good.flags.get(field) if good else None
    if value is None or same_value(value, report.flags.get(field)):
        return []
    return [Fix((f"{flag_name(field)}={value}",), "As in the last good run.")]


def torch_oom_detail(text: str) -> list[str]:
    found = re.search(
        r"allocate ([\d.]+ \w+)\. GPU (\d+) has a total capacity of .{1,20} of which ([\d.]+ \w+) is", text
    )
    return [f"GPU {found[2]} had {found[3]} left and was asked for {found[1]}."] if found else []
