"""Finds the edits that an engine's error text asks for, as in "try --foo=1", even where the cause is unknown."""

import math
import re
from collections.abc import Collection, Iterator

from servedeck.backends.protocol.engines import Settings
from servedeck.backends.protocol.masking import is_secret_flag
from servedeck.backends.protocol.report import Failure, Fix
from servedeck.profiles.values import flag_name, snake, whole

_WHY = "The engine's own advice."
_FILLER = r"(?: (?:to|the|an?|environment|env|variable|var|flag|option|argument|server|it)\b)*:? [`'\"]?"
_FLAG = r"(?P<flag>--[a-z][\w.-]*\w)"
_SETTING = r"(?P<flag>--[a-z][\w-]*\w|[a-z]+(?:_[a-z0-9]+)+)"
_VALUE = r"(?P<value>[\w./-]*\w)(?![\w./-]*(?:\w|:\S|<))"
_SET = r"\b(?:add(?:ing)?|pass(?:ing)?|set(?:ting)?|specify(?:ing)?|us(?:e|ing)|try|export|(?:run|launch) with)"
_UNSET = r"\b(?:remov(?:e|ing)|drop(?:ping)?|unset(?:ting)?|omit|(?:run|launch) without)"
_SET_FLAG = re.compile(rf"(?i:{_SET}){_FILLER}{_FLAG}(?:[= ][`'\"]?{_VALUE})?")
_SET_SETTING = re.compile(rf"(?i:{_SET}){_FILLER}{_SETTING}[`'\"]?(?:=| to )[`'\"]?{_VALUE}")
_SET_VARIABLE = re.compile(rf"(?i:{_SET}){_FILLER}(?P<name>[A-Z]+(?:_[A-Z0-9]+)+)[`'\"]?(?:=| to )[`'\"]?{_VALUE}")
_UNSET_FLAG = re.compile(rf"(?i:{_UNSET}){_FILLER}{_FLAG}")
_UNSET_VARIABLE = re.compile(rf"(?i:{_UNSET}){_FILLER}(?P<name>[A-Z]+(?:_[A-Z0-9]+)+)")
_RAISE_OR_LOWER = re.compile(
    rf"\b(?i:(?P<up>increas|rais)|decreas|reduc|lower)(?:e|ing)?{_FILLER}{_SETTING}[`'\"]?"
    r"(?: to (?:at (?:most|least) )?(?P<value>\d{1,12})\b)?"
)
_COMPARISON = re.compile(
    r"(\w{1,60}) \((\d{1,12})\) (?:must|should|is) (?:be )?(?:[<>]=|at (?:least|most)|larger than|smaller than"
    r"|(?:greater|less) than(?: or equal to)?) (\w{1,60}) \((\d{1,12})\)"
)
_NEGATION = re.compile(r"(\bnot|n't|cannot|never|\bwhen|\bif you|\bwhile)( \w+)? $", re.IGNORECASE)
_NOT_A_VALUE = re.compile(
    r"to|in|on|or|and|but|if|for|from|by|when|while|with|without|as|at|so|is|the|an?|that|which|unless|during|before"
    r"|after|instead|flag|option|argument|together|too|here|\w+ly|-.*"
)
"""Words that can follow a flag in a sentence without being its value."""
_ONLY_DEBUGS = re.compile(r"DEBUG|VERBOSE|LOG|_DSA|LAUNCH_BLOCKING|SERIALIZE_KERNEL|STACKTRACE|BACKTRACE|ALLOC_CONF")
_SWITCH = re.compile(r"(no|enable|disable|enforce|trust|skip|allow|use)-|.*-only$")
_MEMORY_ADVICE = re.compile(r"Possible solutions:.*", re.DOTALL)
"""SGLang adds this advice to every error in graph capture, whatever the cause."""
_ALIGNMENT = 256


def named_fixes(failure: Failure, settings: Settings, known_fields: Collection[str]) -> list[Fix]:
    """One fix for each piece of advice.

    A name without dashes could be any variable in the engine's code, so it counts only if it is in `known_fields`.
    """
    text = "\n".join([*failure.notices, _MEMORY_ADVICE.sub("", failure.text)])
    edits = [
        *_flags_set(text, known_fields),
        *(f"{flag_name(found['flag'])}=" for found in _advice(_UNSET_FLAG, text)),
        *_variables(text),
        *(_edits_from_comparisons(text, known_fields) or _edits_from_directions(text, settings, known_fields)),
    ]
    return [Fix((edit,), _WHY) for edit in edits if not is_secret_flag(edit.partition("=")[0].removeprefix("env."))]


def _advice(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """The pattern's matches, except those that are no advice, such as "cannot use --x" or "when using --x"."""
    for found in pattern.finditer(text):
        if not _NEGATION.search(text[max(0, found.start() - 30) : found.start()]):
            yield found


def _is_flag(name: str, known_fields: Collection[str]) -> bool:
    return name.startswith("--") or name in known_fields


def _flags_set(text: str, known_fields: Collection[str]) -> Iterator[str]:
    for found in _advice(_SET_FLAG, text):
        name = flag_name(found["flag"])
        value = found["value"]
        if _SWITCH.match(name):
            yield f"{name}={'false' if value in ('false', 'False') else 'true'}"
        elif value and not _NOT_A_VALUE.fullmatch(value) and not value.isupper():  # capitals are a placeholder
            yield f"{name}={value}"
    for found in _advice(_SET_SETTING, text):
        value = found["value"]
        is_literal = re.fullmatch(r"[\d.]+|[Tt]rue|[Ff]alse", value)
        if is_literal and _is_flag(found["flag"], known_fields):
            yield f"{flag_name(found['flag'])}={value.lower()}"


def _variables(text: str) -> Iterator[str]:
    for found in _advice(_SET_VARIABLE, text):
        is_value = found["value"].isdigit() or f"={found['value']}" in found[0]
        if is_value and not _ONLY_DEBUGS.search(found["name"]):
            yield f"env.{found['name']}={found['value']}"
    for found in _advice(_UNSET_VARIABLE, text):
        yield f"env.{found['name']}="


def _edits_from_comparisons(text: str, known_fields: Collection[str]) -> list[str]:
    """For "a (1) must be at least b (2)", offers to set either to the other's value."""
    edits = []
    for first, first_value, second, second_value in _COMPARISON.findall(text):
        for field, old, new in ((second, second_value, first_value), (first, first_value, second_value)):
            if field in known_fields and old != new:
                value = _rounded_up(int(new)) if int(new) > int(old) else new
                edits.append(f"{flag_name(field)}={value}")
    return edits


def _rounded_up(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT if size > _ALIGNMENT else size


def _edits_from_directions(text: str, settings: Settings, known_fields: Collection[str]) -> list[str]:
    """For "increase x" or "lower x". If the advice gives no number, the current one is doubled or halved."""
    edits = []
    for found in _advice(_RAISE_OR_LOWER, text):
        current = whole(settings.get(snake(flag_name(found["flag"]))))
        value = whole(found["value"]) or (current * 2 if found["up"] else current // 2)
        is_share = found["flag"].endswith(("utilization", "static"))
        if value > 0 and not is_share and _is_flag(found["flag"], known_fields):
            edits.append(f"{flag_name(found['flag'])}={value}")
    return edits
