"""Seeded properties of the codec, the deltas and the snapshots. The values are made from the types' annotations."""

import dataclasses
import functools
import json
import random
import types
import typing

import pytest

from servedeck.backends.protocol import wire
from servedeck.backends.protocol.codec import UNKNOWN, DecodeError, decode, encode
from servedeck.backends.protocol.deltas import difference, patched
from servedeck.backends.protocol.facts import Facts
from servedeck.backends.protocol.messages import EVENTS, Sample
from servedeck.backends.protocol.operations.runs import StoredRun
from servedeck.backends.protocol.readings import GpuReading, ServerReading
from servedeck.backends.protocol.records import Notes, ProcessRecord, RunRecord, RunStatus, StopRecord
from servedeck.backends.protocol.snapshots import Snapshot
from servedeck.backends.protocol.summary import Summary
from tests.support.operations import OPERATIONS

SEEDS = range(20)
STORED = [RunRecord, RunStatus, StopRecord, ProcessRecord, Notes, Facts, Summary]
TEXTS = ["", "a", "b", 'two\nlines "quoted"', "модель 🚀", "\udc80", "\u2028"]
SCALARS = {
    str: TEXTS,
    int: [0, 1, -9, 1 << 60],
    float: [0.0, 0.1, -2.5, 1.772e9],
    bool: [False, True],
    type(None): [None],
    typing.Any: [None, 3, 0.5, "text", [1, "a"], {"nested": {"null": None}}],
}
annotations_of = functools.cache(typing.get_type_hints)


def some(kind, chance):
    """A value of that type."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    count = range(chance.randrange(3))
    if dataclasses.is_dataclass(kind):
        return some_record(kind, chance)
    if origin is typing.Literal:
        return chance.choice(arguments)
    if origin in (typing.Union, types.UnionType):
        return some(chance.choice(arguments), chance)
    if origin is dict:
        return {chance.choice(TEXTS): some(arguments[1], chance) for _ in count}
    if origin is list or Ellipsis in arguments:
        return origin(some(arguments[0], chance) for _ in count)
    if origin is tuple:
        return tuple(some(argument, chance) for argument in arguments)
    return chance.choice(SCALARS[kind])


def some_record(kind, chance):
    values = {}
    for field in dataclasses.fields(kind):
        if field.name == UNKNOWN:
            values[UNKNOWN] = {"from_a_newer_release": some(typing.Any, chance)}
        elif "only_with" not in field.metadata:
            values[field.name] = some(annotations_of(kind)[field.name], chance)
    return kind(**values)


def changed(record, chance):
    """Some of its fields differ, at any depth, as from one sample to the next."""
    changes = {}
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if field.name != UNKNOWN and chance.random() < 0.2:
            changes[field.name] = some(annotations_of(type(record))[field.name], chance)
        elif dataclasses.is_dataclass(value):
            changes[field.name] = changed(value, chance)
    return dataclasses.replace(record, **changes)


def as_json(document):
    return json.loads(json.dumps(document))


@pytest.mark.parametrize(
    "kinds", [OPERATIONS.values(), EVENTS.values(), [ServerReading, StoredRun]], ids=["operations", "events", "answers"]
)
def test_a_message_arrives_as_it_was_sent_in_one_line(kinds):
    for kind in kinds:
        for seed in SEEDS:
            message = some(kind, random.Random(seed))
            line = wire.to_line(message)
            assert len(line.splitlines()) == 1
            assert wire.from_line(kind, line) == message, seed


@pytest.mark.parametrize("kind", STORED)
def test_rewriting_a_stored_file_keeps_its_unknown_keys_at_every_depth(kind):
    for seed in SEEDS:
        record = some(kind, random.Random(seed))
        document = as_json(encode(record))
        assert "from_a_newer_release" in document
        assert decode(kind, document) == record, seed
        assert encode(decode(kind, document)) == document, seed


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        ({"pid": "7"}, "pid: str is the wrong type"),
        ({"keeper": [1]}, "keeper: it should have 2 items"),
        ({"cause": "gremlins"}, "cause: it is none of the known values"),
        ({"restart": {"stage": "done"}}, "restart: runs: NoneType is the wrong type"),
        ([], "list is the wrong type"),
    ],
)
def test_a_document_of_the_wrong_shape_names_the_field(document, reason):
    with pytest.raises(DecodeError, match=reason):
        decode(RunStatus, document)


@pytest.mark.parametrize("kind", [GpuReading, ServerReading])
def test_a_delta_turns_the_old_value_into_the_new_one_whatever_unknown_keys_it_has(kind):
    for seed in SEEDS:
        chance = random.Random(seed)
        new = some(kind, chance)
        assert difference(new, new) == {}
        for old in (None, some(kind, chance), changed(new, chance)):
            delta = as_json(difference(old, new))
            assert patched(kind, old, delta) == new, seed
            assert patched(kind, old, {**delta, "from_a_newer_release": 1}) == new, seed


def test_a_delta_holds_only_what_changed():
    old = some(ServerReading, random.Random(0))
    new = dataclasses.replace(old, status=dataclasses.replace(old.status, pid=4321))
    assert difference(old, new) == {"status": {"pid": 4321}}


def test_the_console_keeps_up_with_the_node_through_samples_alone():
    for seed in SEEDS:
        chance = random.Random(seed)
        sent = Snapshot()
        received = Snapshot()
        for _ in range(6):
            snapshot = changed(sent, chance) if chance.random() < 0.5 else some(Snapshot, chance)
            received = received.after(wire.from_line(Sample, wire.to_line(snapshot.changes_since(sent))))
            sent = snapshot
            assert received == sent, seed
