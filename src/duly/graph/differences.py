"""Compares a value with what JSON makes of it, so that an error can name the field that changed."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from duly.secrets import redact

_MAX_SEARCHED, _ITEMS_SEARCHED = 100, 3  # for a zone: values in all, and items of each list


class Difference(NamedTuple):
    path: str
    sent: Any
    arrived: Any

    @property
    def is_loss(self) -> bool:
        """Whether JSON has dropped something, and not merely given it in a plainer form."""
        if isinstance(self.sent, Mapping) and isinstance(self.arrived, Mapping):
            return len(self.arrived) < len(self.sent)  # as for the keys 1 and "1"
        infinite = isinstance(self.sent, float) and not math.isfinite(self.sent)
        return infinite or isinstance(self.sent, SecretStr | SecretBytes | Secret)

    def describe(self, name: str) -> str:
        if isinstance(self.sent, SecretStr | SecretBytes | Secret):
            return (
                f"{name}{self.path} is a secret, which would arrive as asterisks. Read it from "
                "the environment in the step that needs it."
            )
        advice = (
            "Bytes travel as Base64: return bytes, and not text, and annotate their parameter `bytes`."
            if bytes in (type(self.sent), type(self.arrived))
            else "Values travel as JSON: annotate it with a type that JSON can bring back, or pass "
            "it in the form in which it would arrive."
        )
        sent, arrived = _shown(self.sent), _shown(self.arrived)
        return f"{name}{self.path} is {sent}, but would arrive as {arrived}. {advice}"


def differences(sent: object, arrived: object, path: str = "") -> Iterator[Difference]:
    """Yield the outermost first.

    NaN is equal to itself here, a tuple to the list of its items, and an iterator to anything.
    """
    if is_equal(sent, arrived) or isinstance(sent, Iterator):
        return
    ours, theirs = _members(sent), _members(arrived)
    if ours is None or theirs is None:
        yield Difference(path, sent, arrived)
        return
    kinds: list[Any] = [type(sent), dict, list | tuple]
    alike = any(isinstance(sent, kind) and isinstance(arrived, kind) for kind in kinds)
    if not alike or ours.keys() != theirs.keys():
        yield Difference(path, sent, arrived)
    # Keys that JSON has changed, as from 1 to "1", are paired by their position.
    by_position = ours.keys() != theirs.keys() and len(ours) == len(theirs)
    for key, other in zip(ours, theirs if by_position else ours, strict=True):
        if other in theirs:
            yield from differences(ours[key], theirs[other], path + _accessor(key))


def lost_zone(value: object) -> str | None:
    """Describe a datetime in `value` whose zone changes its clocks, since JSON keeps only an offset.

    This is for a warning, so a large value is only searched near its start.
    """
    found: list[tuple[tuple[object, ...], object]] = [((), value)]
    for keys, x in found:
        if isinstance(x, datetime) and x.tzinfo:
            if len({x.replace(month=month, day=1).utcoffset() for month in (1, 7)}) > 1:
                return (
                    f"{''.join(map(_accessor, keys))} is in {x.tzinfo}, but arrives with a fixed "
                    "UTC offset. Call .astimezone() on it before adding days or hours."
                )
        elif len(found) < _MAX_SEARCHED and not isinstance(x, str | int | float | None):
            members = _members(x[:_ITEMS_SEARCHED] if isinstance(x, list | tuple) else x) or {}
            found += [((*keys, k), v) for k, v in islice(members.items(), _MAX_SEARCHED)]
    return None


def _accessor(key: object) -> str:
    return redact(f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]")


def is_equal(one: object, other: object) -> bool:
    try:
        if one == other:
            return True
    except Exception:  # an array, or another type that has no plain answer
        return repr(one) == repr(other)
    if isinstance(one, datetime) and isinstance(other, datetime) and one.tzinfo and other.tzinfo:
        return one.timestamp() == other.timestamp()  # == is false in an hour that clocks repeat
    if _members(one) is not None or type(one) is not type(other):
        return False
    # NaN, and types that compare by identity.
    return bool(one != one and other != other) or not any(
        "__eq__" in vars(x) for x in type(one).__mro__[:-1]
    )


def _members(value: object) -> Mapping[Any, object] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, BaseModel):
        fields = {name: getattr(value, name, None) for name in type(value).model_fields}
        return fields | (value.model_extra or {}) | (value.__pydantic_private__ or {})
    if dataclasses.is_dataclass(value):
        return {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
    return None


def _shown(value: object) -> str:
    text = redact(repr(value))
    return text if len(text) <= 60 else f"{text[:57]}..."
