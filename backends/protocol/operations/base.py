"""The kinds of operation. Each operation is one of them, so it cannot fail to say whether it changes anything."""

from __future__ import annotations

import functools
import typing
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from servedeck.backends.protocol.codec import Decoder, decoder_of, resolve
from servedeck.backends.protocol.messages import AgentSettings

Result = TypeVar("Result")
Progress = TypeVar("Progress")


class Operation(Generic[Result, Progress]):
    """A request to an agent. Its name on the wire is that of its class."""

    changes: ClassVar[bool]
    """A read-only console may not ask for it."""
    needs_shell: ClassVar[bool] = True
    """True if it acts on the node itself. A URL has no node, so such an operation is refused for one."""
    samples_first: ClassVar[bool] = False
    """The caller gets the node's new state before it gets the reply."""


class Query(Operation[Result, None]):
    """An operation that only reads."""

    changes = False


class Change(Operation[Result, None]):
    """Changes something on the node."""

    changes = True


class LongChange(Operation[Result, Progress]):
    """Changes something, or loads the node, and reports its progress meanwhile."""

    changes = True


def why_refused(operation: type[Operation[Any, Any]], settings: AgentSettings) -> str | None:
    if settings.readonly and operation.changes:
        return "This console is read-only."
    if settings.url_only and operation.needs_shell:
        return "A URL can only be shown, asked and benchmarked."
    return None


def _type_argument(kind: type, position: int) -> Any:
    arguments = typing.get_args(vars(kind)["__orig_bases__"][0])
    argument = arguments[position] if position < len(arguments) else None
    if isinstance(argument, typing.ForwardRef):
        return resolve(argument.__forward_arg__, kind.__module__)
    return argument


@functools.lru_cache(maxsize=None)
def result_decoder(kind: type) -> Decoder:
    return decoder_of(_type_argument(kind, 0))


@functools.lru_cache(maxsize=None)
def progress_decoder(kind: type) -> Decoder:
    return decoder_of(_type_argument(kind, 1))


@dataclass(frozen=True)
class UrlEndpoint:
    """A server that the operator named by its URL."""

    host: str
    port: int
    key: str = field(repr=False)
    tls: bool
    prefix: str


@dataclass(frozen=True)
class Target:
    """Where a request goes: one of the node's servers by its id, or else a URL."""

    server: str = ""
    url: UrlEndpoint | None = None
