"""Recognises what JSON is sure to bring back equal, which spares reading it again to compare."""

import typing
from itertools import chain
from types import NoneType, UnionType
from typing import Any

_SCALARS = frozenset({str, int, float, bool, NoneType})
_KINDS = _SCALARS | {dict, list, tuple}
_LEVELS = 100  # what is deeper is left to the parser, which has the real limit
_WORTH_A_WALK = 500  # bytes; less is quicker to parse


def is_plain_value(value: Any, text: bytes) -> bool:
    """Say whether `text`, its JSON, stands for just this value. False only means "not sure"."""
    if len(text) < _WORTH_A_WALK:
        return value is None or type(value) in (str, int, bool)
    level = [value]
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


def is_plain_annotation(hint: Any) -> bool:
    """Say whether pydantic leaves a valid plain value of this type as it is, going out and coming in."""
    origin = typing.get_origin(hint) or hint
    if origin in (dict, list, typing.Union, UnionType):
        return all(map(is_plain_annotation, typing.get_args(hint)))
    return origin in (*_SCALARS, Any)
