"""Checks what the scripts store and reply against the types in `ledger/records.py`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints, is_typeddict

from duly import plugins
from duly.ledger import records

KINDS = {"run": records.RunRecord, "step": records.StepRecord}
KINDS |= {"attempt": records.AttemptRecord, "frame": records.FrameRecord}


@cache
def fields(kind):
    """Return a record's fields, with those that plug-ins add in their subclasses."""
    found = get_type_hints(kind)
    for module in plugins.load("records"):
        for other in vars(module).values():
            if is_typeddict(other) and kind.__annotations__.keys() <= other.__annotations__.keys():
                found |= get_type_hints(other)
    return found


def faults(value, kind, path):
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if is_typeddict(kind) and isinstance(value, dict):
        for name in kind.__required_keys__ - value.keys() - {"id"}:
            yield f"{path} lacks {name}"
        for name, part in value.items():
            if name in fields(kind):
                yield from faults(part, fields(kind)[name], f"{path}.{name}")
            else:
                yield f"{path}.{name} is not declared"
    elif origin in (list, Sequence, tuple) and (isinstance(value, list) or value == {}):
        for part, each in zip(value, inner if origin is tuple else inner * len(value), strict=True):
            yield from faults(part, each, f"{path}[]")
    elif origin is dict and isinstance(value, dict):
        for part in value.values():
            yield from faults(part, inner[1], f"{path}[]")
    elif kind is not Any and not (
        value in inner if origin is Literal else type(value) is kind or _is_same_number(value, kind)
    ):
        yield f"{path} is {value!r}, and not {kind}"


def _is_same_number(value, kind):
    """Lua has one type of number, and writes a large whole one with an exponent."""
    return kind in (int, float) and type(value) in (int, float) and kind(value) == value


def stored_faults(client):
    yield from (text for _, text in client.hscan_iter("duly:notices", "callback:*"))
    for key in client.scan_iter("duly:run:*", count=1000):
        for name, text in client.hscan_iter(key, "[rsaf]*", count=1000):
            if kind := KINDS.get(name.decode().partition(":")[0]):
                with suppress(json.JSONDecodeError):  # some tests damage a record
                    yield from faults(json.loads(text), kind, name.decode())
    for key in client.scan_iter("duly:graph:*", count=1000):
        for _, text in client.hscan_iter(key, "[0-9]*", count=1000):
            with suppress(json.JSONDecodeError):
                yield from faults(json.loads(text), records.NodeRecord, "node")
