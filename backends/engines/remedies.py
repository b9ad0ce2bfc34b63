"""Fixes and reasons that several engines work out in the same way."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from servedeck.backends.engines.findings import Problem, Reason
from servedeck.backends.protocol.report import Fix, Report
from servedeck.profiles.values import flag_name, number, same_value, scalar, snake, value_text, whole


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


def out_of_range(settings: dict[str, Any], least: dict[str, int], share: str = "") -> list[Problem]:
    """Values of the right type that no launch can have."""
    messages = [
        f"{flag_name(field)} must be a number, {lowest} or more."
        for field, lowest in least.items()
        if settings.get(field) is not None and whole(settings[field], -1) < lowest
    ]
    if settings.get(share) is not None and not 0 < (number(settings[share]) or 0) <= 1:
        messages.append(f"{flag_name(share)} is a share between 0 and 1.")
    return [Problem("error", "bad_flag", message) for message in messages]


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


class Override(NamedTuple):
    """One row of an engine's table of settings that it chooses or changes."""

    fields: str
    logged: str = ""
    inferred: str | Callable[[dict[str, Any], dict[str, Any] | None], str | None] = ""
    override: str = ""


def find_reason(table: list[Override], field: str, report: Report, model: dict[str, Any] | None) -> Reason | None:
    for row in table:
        if re.fullmatch(row.fields, field):
            note = next(
                (n for n in reversed(report.notes) if row.logged and re.search(row.logged, n, re.IGNORECASE)), None
            )
            text = note or (row.inferred if isinstance(row.inferred, str) else row.inferred(report.effective, model))
            if text:
                return Reason(text, bool(note), row.override)
    return None


def text_config(config: dict[str, Any] | None) -> dict[str, Any]:
    """A model's language settings, which multimodal models nest."""
    nested = (config or {}).get("text_config") or (config or {}).get("llm_config")
    return {**(config or {}), **(nested if isinstance(nested, dict) else {})}


def context_limit(config: dict[str, Any] | None) -> int | None:
    """The longest context that a model's config allows, RoPE scaling included."""
    config = text_config(config)
    keys = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")
    length = next((whole(config[key]) for key in keys if config.get(key)), None)
    rope = config.get("rope_scaling")
    scaled = (
        isinstance(rope, dict) and "original_max_position_embeddings" not in rope and rope.get("rope_type") != "llama3"
    )
    return length * whole(config["rope_scaling"].get("factor"), 1) if length and scaled else length
