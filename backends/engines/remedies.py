"""Fixes that several engines work out in the same way."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.report import Failure, Fix, Report
from servedeck.backends.protocol.states import CauseId
from servedeck.profiles.values import flag_name, same_value, scalar, snake, value_text, whole

TRUST_REMOTE_CODE = Fix(("trust-remote-code=true",), "Runs the model's own code; only if you trust its source.")
_SIGNALS = {
    "4": "SIGILL ended it: a library was built for another CPU.",
    "6": "SIGABRT ended it: native code aborted, usually after a failed check.",
    "11": "SIGSEGV ended it: it crashed in native code.",
    "15": "SIGTERM ended it: something asked that one process to end.",
}
_SIZE = r"(\d{1,6}(?:\.\d+)?) ([MG]iB)"
_FRAGMENTED_MIB = 1024
_REFUSED_WORDS = r"(?:unrecognized arguments:|ambiguous option:|invalid argument:|error:(?= --)|argument) \"?(-[^\n]*)"
_FLAG_WITH_VALUES = r"(?<!\S)(--?[A-Za-z][\w.-]*)(?:/\S+)?((?:[= ](?!-)\S+)*)"


@dataclass(frozen=True)
class FailedLaunch:
    """What a remedy is worked out from."""

    report: Report
    text: str
    """The error that the failure began with."""
    last_good: Report | None

    @property
    def frame(self) -> str:
        return self.report.failure.frame if self.report.failure else ""


@dataclass(frozen=True)
class Remedy:
    """An engine's own fixes for a failure, best first, and the numbers behind it."""

    fixes: Sequence[Fix] = ()
    details: Sequence[str] = ()
    summary: str = ""
    """Replaces the cause's summary, where the launch's figures allow a more exact one."""


@dataclass(frozen=True)
class Workaround:
    """A way around one part of an engine, for any error that names that part or was raised in it."""

    pattern: str
    fix: Fix

    def applies_to(self, failure: Failure) -> bool:
        return bool(re.search(self.pattern, f"{failure.frame}\n{failure.text}"))


NO_CUSTOM_ALLREDUCE = Workaround(
    r"custom_all_?reduce",
    Fix(("disable-custom-all-reduce=true",), "The fault is in the engine's own allreduce; NCCL takes its place."),
)


Remedies = dict[CauseId, Callable[[FailedLaunch], Remedy]]


def refused_flag(text: str, renames: dict[str, str], given: Settings) -> list[Fix]:
    """Fixes for an argparse error. `given` has the values that its message leaves out, where they are known."""
    if found := re.search(r"argument (-\S+?)(?:/\S+)?: invalid choice: .*\(choose from (.*)\)", text):
        return [Fix((f"{flag_name(found[1])}=",), f"Unset it, or choose one of {found[2][:200]}.")]
    if found := re.search(r"argument (-\S+?)(?:/\S+)?: (invalid \w+ value|expected \w+)", text):
        return [Fix((f"{flag_name(found[1])}=",), "Unset it, or correct its value.")]
    found = re.search(_REFUSED_WORDS, text)
    if not found:
        return []
    words = re.split(r" could match| was removed|\"?: ", found[1])[0]
    fixes = []
    for typed, rest in re.findall(_FLAG_WITH_VALUES, words):
        name = flag_name(typed)
        value = _value_of(rest[1:].split(), given.get(snake(name)))
        if name in renames:
            fixes.append(_renamed(name, renames[name], value))
        elif "_" in typed:
            fixes.append(Fix((f"{name}={value_text(value) or 'true'}",), f"Write it with hyphens: --{name}."))
        else:
            fixes.append(Fix((f"{name}=",), f"Remove {typed}: this version does not accept it as written."))
    return fixes


def _value_of(words: list[str], default: Any) -> Any:
    if not words:
        return default
    values = [scalar(word) for word in words]
    return values[0] if len(values) == 1 else values


def _renamed(old: str, new: str, value: Any) -> Fix:
    """The fix for a flag that has a new name. Its value is kept if the new flag takes one."""
    edits = []
    for word in new.split():
        if "=" in word:
            edits.append(word)
        elif word.startswith(("enable-", "disable-", "incremental-")):
            edits.append(f"{word}=true")
        elif value is not None and value is not True:
            edits.append(f"{word}={value_text(value)}")
    lacking = "" if edits else " Add that flag with a value."
    return Fix((f"{old}=", *edits), f"This version calls it --{new}.{lacking}")


def smaller_parallel_size(text: str, flag: str, size: int) -> list[Fix]:
    """Offers the largest tensor-parallel size below `size` that fits the heads, blocks or GPUs in the error."""
    smaller = range(1, size)
    if heads := re.search(r"heads \((\d{1,6})\)|(\d{1,9}) is not divisible by \d", text):
        count = int(heads[1] or heads[2])
        fitting = [n for n in smaller if count % n == 0]
    elif block := re.search(r"= (\d{1,9}) is not divisible by weight quantization block_\w = ([1-9]\d{0,5})", text):
        width = int(block[1]) * size
        fitting = [n for n in smaller if size % n == 0 and width % (n * int(block[2])) == 0]
    elif gpus := re.search(r"available GPUs \((\d{1,4})\)", text):
        world = re.search(r"World size \((\d{1,6})\)", text)
        world_size = int(world[1]) if world else size
        fitting = [n for n in smaller if _is_power_of_two(n) and n * world_size <= int(gpus[1]) * size]
    elif "number of nodes" in text:
        return [Fix((), f"Make {flag} a multiple of the number of nodes.")]
    else:
        fitting = [n for n in smaller if _is_power_of_two(n)]
    if not fitting:
        return []
    return [Fix((f"{flag}={fitting[-1]}",), f"The largest size below {size} that should fit.")]


def _is_power_of_two(n: int) -> bool:
    return n.bit_count() == 1


def twice_the_gpus(report: Report, field: str) -> Fix:
    size = whole(report.flags.get(field), 1) * 2
    return Fix((f"{flag_name(field)}={size}",), f"Halves the weights on each GPU, if there are {size} GPUs.")


def next_port(report: Report, default: int) -> Fix:
    return Fix((f"port={whole(report.flags.get('port'), default) + 1}",), "Serve on the next port instead.")


def as_last_good(failed: FailedLaunch, field: str) -> list[Fix]:
    """Offers to set a field back to its value in the last good run, if that differs."""
    value = failed.last_good.flags.get(field) if failed.last_good else None
    if value is None or same_value(value, failed.report.flags.get(field)):
        return []
    return [Fix((f"{flag_name(field)}={value}",), "As in the last good run.")]


def signal_detail(failed: FailedLaunch) -> Remedy:
    """Explains the signal that ended a process, if the error names one."""
    found = re.search(r"(?:exit ?code:? ?|terminated with |': )-(\d+)\b", failed.text, re.IGNORECASE)
    meaning = _SIGNALS.get(found[1]) if found else None
    return Remedy(details=[meaning] if meaning else [])


def less_fragmentation(text: str) -> list[Fix]:
    """Offers expandable segments, if PyTorch held enough unused memory for the allocation that failed."""
    asked = re.search(rf"Tried to allocate {_SIZE}", text)
    unused = re.search(rf"{_SIZE} is reserved by PyTorch but unallocated", text)
    if not (asked and unused) or _mib(unused) < max(_mib(asked), _FRAGMENTED_MIB):
        return []
    why = f"torch held {unused[1]} {unused[2]} in pieces that it could not use."
    return [Fix(("env.PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",), why)]


def _mib(size: re.Match[str]) -> float:
    return float(size[1]) * (1024 if size[2] == "GiB" else 1)


def torch_oom_detail(text: str) -> list[str]:
    found = re.search(
        r"allocate ([\d.]+ \w+)\. GPU (\d+) has a total capacity of .{1,20} of which ([\d.]+ \w+) is", text
    )
    return [f"GPU {found[2]} had {found[3]} left and was asked for {found[1]}."] if found else []
