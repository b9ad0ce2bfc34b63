"""Dataclasses to JSON and back, checked against their annotations.

A field's JSON name is its own, unless its metadata has `json`. A field named `unknown` collects the keys that the
class does not know, so that rewriting a newer release's file loses nothing.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import sys
import typing
from typing import Any, Callable, Literal, TypeVar, Union

T = TypeVar("T")
Decoder = Callable[[Any], Any]
UNKNOWN = "unknown"
_SCALARS = (str, int, float, bool, type(None))
_BUILTIN_GENERICS = {"list": typing.List, "dict": typing.Dict, "tuple": typing.Tuple}


class DecodeError(ValueError):
    """JSON that does not fit its type."""


def unknown_keys() -> Any:
    """Declares a record's `unknown` field."""
    return dataclasses.field(default_factory=dict, compare=False, repr=False)


def only_with(name: str) -> Any:
    """Declares an optional field. Its JSON key is left out whenever the field called `name` is None."""
    return dataclasses.field(default=None, metadata={"only_with": name})


def json_name(field: dataclasses.Field[Any]) -> str:
    return str(field.metadata.get("json", field.name))


@functools.lru_cache(maxsize=None)
def fields_of(kind: type) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind)


def encode(value: Any, compact: bool = False) -> Any:
    """With `compact`, a field that is None by default is left out while it is None."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, (list, tuple)):
        return [encode(item, compact) for item in value]
    if isinstance(value, dict):
        return {key: encode(item, compact) for key, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    document = dict(getattr(value, UNKNOWN, {}))
    kind: type = type(value)
    for field in fields_of(kind):
        if "only_with" in field.metadata and getattr(value, field.metadata["only_with"]) is None:
            continue
        item = getattr(value, field.name)
        is_left_out = compact and item is None and field.default is None
        if field.name != UNKNOWN and not is_left_out:
            document[json_name(field)] = encode(item, compact)
    return document


def decode(kind: type[T], document: Any) -> T:
    declared: type = kind
    decoded: T = decoder_of(declared)(document)
    return decoded


class _ForPython38(ast.NodeTransformer):
    """Rewrites `A | B` as `Union[A, B]`, since Python 3.8 can parse the former but not evaluate it."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return ast.Call(ast.Name("_union", ast.Load()), [node.left, node.right], [])


@functools.lru_cache(maxsize=None)
def resolve(annotation: str, module: str) -> Any:
    """The type that an annotation in one of our modules stands for."""
    tree = ast.fix_missing_locations(_ForPython38().visit(ast.parse(annotation, mode="eval")))
    helpers = {**_BUILTIN_GENERICS, "_union": lambda left, right: Union[left, right]}
    return eval(compile(tree, "<annotation>", "eval"), vars(sys.modules[module]), helpers)


def _annotated_in(kind: type, name: str) -> str:
    """The module of the class that declares a field, which may be a base class."""
    return next(base.__module__ for base in kind.__mro__ if name in vars(base).get("__annotations__", ()))


@functools.lru_cache(maxsize=None)
def field_decoder(kind: type, field: dataclasses.Field[Any]) -> Decoder:
    if isinstance(field.type, str):
        return decoder_of(resolve(field.type, _annotated_in(kind, field.name)))
    declared: Any = field.type
    return decoder_of(declared)


@functools.lru_cache(maxsize=None)
def decoder_of(kind: Any) -> Decoder:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin is Literal:
        return functools.partial(_decode_literal, arguments)
    if origin is Union:
        return functools.partial(_decode_union, arguments)
    if origin is list:
        return functools.partial(_decode_list, arguments[0])
    if origin is tuple:
        return functools.partial(_decode_tuple, arguments)
    if origin is dict:
        return functools.partial(_decode_dict, arguments[1])
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return functools.partial(_decode_dataclass, kind)
    if kind is float:
        return functools.partial(_require, (int, float))
    return functools.partial(_require, type(None) if kind is None else kind)


def _require(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise DecodeError(f"{type(value).__name__} is the wrong type")
    return value


def _decode_literal(choices: tuple[Any, ...], value: Any) -> Any:
    if value not in choices:
        raise DecodeError("it is none of the known values")
    return value


def _decode_union(kinds: tuple[Any, ...], value: Any) -> Any:
    if value is None and type(None) in kinds:
        return None
    errors = []
    for kind in kinds:
        try:
            return decoder_of(kind)(value)
        except DecodeError as error:
            errors.append(error)
    raise errors[0]


def _decode_list(kind: Any, value: Any) -> list[Any]:
    decode_item = decoder_of(kind)
    return [decode_item(item) for item in _require(list, value)]


def _decode_tuple(kinds: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
    if kinds[-1] is Ellipsis:
        return tuple(_decode_list(kinds[0], value))
    if len(_require(list, value)) != len(kinds):
        raise DecodeError(f"it should have {len(kinds)} items")
    return tuple(decoder_of(kind)(item) for kind, item in zip(kinds, value))


def _decode_dict(kind: Any, value: Any) -> dict[str, Any]:
    decode_item = decoder_of(kind)
    return {key: decode_item(item) for key, item in _require(dict, value).items()}


def _has_default(field: dataclasses.Field[Any]) -> bool:
    return field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING


def _decode_dataclass(kind: type, value: Any) -> Any:
    """A null is taken for a missing key wherever the field has a default."""
    remaining = dict(_require(dict, value))
    arguments: dict[str, Any] = {}
    for field in fields_of(kind):
        if field.name == UNKNOWN:
            arguments[UNKNOWN] = remaining
            continue
        item = remaining.pop(json_name(field), None)
        if item is None and _has_default(field):
            continue
        try:
            arguments[field.name] = field_decoder(kind, field)(item)
        except DecodeError as error:
            raise DecodeError(f"{json_name(field)}: {error}") from None
    return kind(**arguments)
