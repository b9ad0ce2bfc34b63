"""Parses the parts of a workload that are typed as text."""

import re
from typing import Literal

from servedeck.backends.measure.workload import WorkloadOptions
from servedeck.profiles.errors import InputError
from servedeck.profiles.values import number


def parse_streams(text: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise InputError(f"A concurrency of {text}: not numbers.", "Write it as 1,8,32.")
    return tuple(map(int, words))


def parse_spread(text: str) -> float:
    percent = number(text.strip().removeprefix("±").removesuffix("%"))
    if percent is None:
        raise InputError(f"A spread of {text} is not a percentage.", "Write it as 30.")
    if 0 < percent < 1 and not text.endswith("%"):
        raise InputError(
            f"A spread of {text} could be a share or a percentage.", f"Write {percent * 100:g} or {text}%."
        )
    return percent


def parse_shared_prefix(text: str) -> int | Literal["system"]:
    if text == "system":
        return "system"
    if not re.fullmatch("[0-9]{1,9}", text):
        raise InputError(f"A shared prefix of {text} is not a number of tokens.", "Write one, or system.")
    return int(text)


def parse_lengths(text: str) -> WorkloadOptions:
    """Parses text such as `in=1000 out=200 spread=30% shared=500`."""
    advice = "Write it as in=1000 out=200, with spread=30% and shared=500 if you want them."
    given = {}
    for word in re.sub(r"\s*=\s*", "=", text.lower()).replace(", ", " ").split():
        name, _, value = word.partition("=")
        given[name] = value
    if unknown := given.keys() - {"in", "out", "spread", "shared"}:
        raise InputError(f"{min(unknown)} is none of in, out, spread and shared.", advice)
    if not all(re.fullmatch("[1-9][0-9]{0,8}", given.get(name, "")) for name in ("in", "out")):
        raise InputError("in and out each take a number of tokens, in digits alone.", advice)
    return WorkloadOptions(
        input_tokens=int(given["in"]),
        output_tokens=int(given["out"]),
        spread_pct=parse_spread(given.get("spread", "0")),
        shared_prefix=parse_shared_prefix(given.get("shared", "0")),
    )


def parse_rates(text: str) -> tuple[float, ...]:
    rates = [number(word) for word in text.replace(",", " ").split()]
    if not rates or None in rates:
        raise InputError(f"{text!r} is not a list of requests a second.", "Write it as 0.5,2,8.")
    return tuple(rate or 0 for rate in rates)
