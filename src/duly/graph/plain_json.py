"""Recognises values and annotations that JSON leaves unchanged, which need no round-trip check."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, datetime
from itertools import chain
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints
from uuid import UUID

from pydantic import BaseModel

_SCALARS = frozenset({str, int, float, bool, NoneType})
_KINDS = _SCALARS | {dict, list, tuple}
_WHOLE = frozenset({str, int, bool, NoneType, datetime, date, UUID})
_PLAIN_HINTS = (*_SCALARS, Any, dict, list, Union, UnionType)
_LEVELS = 100  # what is deeper is left to the parser, which has the real limit
_MIN_BYTES_TO_WALK = 500  # less is quicker to parse


def is_plain_value(value: object, text: bytes) -> bool:
    """Whether parsing `text`, its JSON, would give this value back. False only means "not sure"."""
    if len(text) < _MIN_BYTES_TO_WALK:
        return value is None or type(value) in (str, int, bool)
    level: list[Any] = [value]
    for _ in range(_LEVELS):  # a level at a time, which keeps the loops in C
        kinds = set(map(type, level))
        if not kinds <= _KINDS:
            return False
        if int in kinds and max(abs(x) for x in level if type(x) is int) >= 2**64:
            return False
        if kinds <= _SCALARS:
            return True
        dicts = [x for x in level if type(x) is dict]
        if not set(map(type, chain.from_iterable(dicts))) <= {str}:
            return False
        lists = [x for x in level if type(x) in (list, tuple)]
        level = list(chain.from_iterable([*map(dict.values, dicts), *lists]))
    return False


def may_lose(value: object) -> bool:
    """Whether it may hold a secret, an infinity, or keys that JSON would merge. It is quick to say no."""
    level: list[object] = [value]
    for _ in range(_LEVELS):
        below: list[Any] = []
        for kind in set(map(type, level)) - _WHOLE:
            found: list[Any] = [x for x in level if type(x) is kind]
            if kind in (list, tuple):
                below += chain.from_iterable(found)
            elif kind is dict and set(map(type, chain.from_iterable(found))) <= {str}:
                below += chain.from_iterable(map(dict.values, found))
            elif issubclass(kind, BaseModel) and not kind.__private_attributes__:
                below += chain.from_iterable(vars(x).values() for x in found)
                below += filter(None, (x.__pydantic_extra__ for x in found))
            elif kind is not float or not all(map(math.isfinite, found)):
                return True
        if not (level := below):
            return False
    return True


def is_plain_annotation(hint: object) -> bool:
    """Whether pydantic leaves a valid plain value of this type as it is, in both directions."""
    return all(kind in _PLAIN_HINTS for kind in _types_in(hint))


def suits_any_consumer(hint: object) -> bool:
    """Whether a value of this type may go to a step with no annotation. A model goes as its fields."""
    allowed = (*_PLAIN_HINTS, tuple, ..., Annotated, Literal)
    return all(
        kind in allowed or is_dataclass(kind) or hasattr(kind, "model_fields")
        for kind in _types_in(hint)
    )


def has_bytes(hint: object) -> bool:
    """Whether it has `bytes` anywhere outside a pydantic model, which decodes its own fields."""
    kinds = list(_types_in(hint))
    for kind in kinds:
        inner = [getattr(kind, "__supertype__", None), getattr(kind, "__value__", None)]  # aliases
        if isinstance(kind, type) and not hasattr(kind, "model_fields"):
            with suppress(Exception):  # such as a forward reference to a local class
                inner += get_type_hints(kind).values()
        kinds += [x for part in inner for x in _types_in(part) if x not in kinds]
    return bytes in kinds or bytearray in kinds


def _types_in(hint: object) -> Iterator[object]:
    """Yield an annotation's types, outermost first. A dict whose keys are not text is a Mapping."""
    origin, inner = get_origin(hint) or hint, get_args(hint)
    yield Mapping if origin is dict and inner and inner[0] not in (str, Any) else origin
    if origin is not Literal and not is_dataclass(origin):
        for part in inner[:1] if origin is Annotated else inner:
            yield from _types_in(part)
