"""The launch profile."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_serializer

from servedeck.profiles.durations import parse_duration
from servedeck.profiles.launcher import Launcher
from servedeck.profiles.values import TypedFloat, flag_name, flag_value, is_expansion, is_reference, number, split_words

FLAG_NAME = re.compile(r"[A-Za-z0-9][\w.+-]*")
_SHELL_OPERATOR = re.compile(r"\d?>|[|&;<]+$")
VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int) else value


def _not_a_switch(value: Any) -> Any:
    """pydantic would read `true` as GPU 1, and `false` as GPU 0."""
    if isinstance(value, bool):
        raise ValueError("must list GPU numbers, as in [0, 1]; leave it out to allow every GPU")
    return value


def _engine_name(value: Any) -> Any:
    return re.sub(r"[\s._-]", "", value.lower()) if isinstance(value, str) else value


def _flag_key(key: str) -> str:
    if not FLAG_NAME.fullmatch(flag_name(key)):
        raise ValueError("not a flag name; write the name left of = and the value right of it")
    return flag_name(key)


def _variable_key(key: str) -> str:
    if not VARIABLE_NAME.fullmatch(key):
        raise ValueError("not a variable name")
    return key


def _checked_reference(value: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(value.get("env", value.get("file", "")), str):
        raise ValueError('a reference names a variable or a file in quotes, as in { file = "/path" }')
    return value


def _checked_flag(value: Any) -> Any:
    if is_reference(value):
        return _checked_reference(value)
    if isinstance(value, list):
        return [_checked_flag(item) for item in value]
    if not isinstance(value, str | int | float | dict):
        raise ValueError("a date or time needs quotes")
    if isinstance(value, str) and "\0" in value:
        raise ValueError("holds a NUL character")
    return flag_value(value)


def _variable_value(value: Any) -> Any:
    if is_reference(value):
        return _checked_reference(value)
    if is_expansion(value):
        return value
    if isinstance(value, TypedFloat):
        return value.text
    if isinstance(value, bool):
        return "1" if value else "0"
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise ValueError('must be text, a number, a reference such as { file = "/path" }, or { expand = "/x:$PATH" }')
    return str(value)


Version = Annotated[Literal[1], BeforeValidator(flag_value)]
Command = Annotated[list[str], BeforeValidator(split_words)]
Names = Annotated[list[str], BeforeValidator(_split_commas)]
Gpus = Annotated[list[Annotated[int, Field(ge=0), BeforeValidator(_not_a_switch)]], BeforeValidator(_split_commas)]
FlagTable = dict[Annotated[str, AfterValidator(_flag_key)], Annotated[Any, AfterValidator(_checked_flag)]]
EnvTable = dict[Annotated[str, AfterValidator(_variable_key)], Annotated[Any, AfterValidator(_variable_value)]]


def _time_limit(value: Any) -> str:
    if not (isinstance(value, str) and parse_duration(value)):
        raise ValueError('must be a time above 0 with its unit, in quotes, as in "500ms" or "2s"')
    return value


def _percentage(value: Any) -> Any:
    if isinstance(value, str):
        value = number(value.strip().removesuffix("%").strip())
    elif isinstance(value, float) and 0 < value < 1:
        raise ValueError(f'could be a share or a percentage; write {value * 100:g} or "{value:g}%"')
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 100:
        raise ValueError("must be a percentage from 0 to 100")
    return float(value)


def _program_words(value: Any) -> Any:
    """Splits a command into words. Shell operators are refused, since no shell will run it."""
    words = split_words(value)
    if isinstance(value, str) and (operator := next(filter(_SHELL_OPERATOR.match, words), None)):
        raise ValueError(f"is not run by a shell, so {operator} means nothing; write it as sh -c '...'")
    return words


TimeLimit = Annotated[str, BeforeValidator(_time_limit)]
Percentage = Annotated[float, BeforeValidator(_percentage)]


class Slo(BaseModel):
    """The limits on latency and errors that a server's requests should meet."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    ttft: TimeLimit = ""
    tpot: TimeLimit = ""
    e2e: TimeLimit = ""
    target: Percentage = 95.0
    errors: Percentage = 5.0

    @property
    def limits_times(self) -> bool:
        return bool(self.ttft or self.tpot or self.e2e)

    @field_serializer("target", "errors")
    def _serialize_percentage(self, percentage: float) -> float | str:
        """A value below 1 gets its % sign, since a bare 0.5 is refused as ambiguous."""
        return f"{percentage:g}%" if 0 < percentage < 1 else percentage


class Role(BaseModel):
    """The settings of one role in a deployment: prefill, decode or router."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    nodes: Names = []
    command: Command = []
    gpus: Gpus = []
    flags: FlagTable = {}
    env: EnvTable = {}


class Profile(Role):
    """What to launch, and where. Its roles, if it has any, add to its flags and variables."""

    version: Version = 1
    engine: Annotated[Literal["sglang", "vllm", "llamacpp"], BeforeValidator(_engine_name)]
    description: str = ""
    python: str = ""
    cwd: str = ""
    launcher: Launcher | None = None
    stop_command: Command = []
    log_command: Command = []
    on_alert: Annotated[list[str], BeforeValidator(_program_words)] = []
    slo: Slo = Slo()
    addresses: dict[str, str] = {}
    roles: dict[Literal["prefill", "decode", "router"], Role] = {}

    def document(self) -> dict[str, Any]:
        """The keys that are set, as they stand in a file."""
        keys = self.model_dump(exclude_defaults=True)
        return {"engine": self.engine, **keys, "flags": dict(self.flags), "env": dict(self.env)}


LINKING_KEYS = ("extends", "unset")
"""The keys that tie a file to the profile that it extends. They are not part of the `Profile`."""
PROFILE_KEYS = (*Profile.model_fields, *LINKING_KEYS)
"""Every key that is allowed at the top of a file."""
