"""Finds where a value and what arrives of it part, so that an error can name the field."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from duly.secrets import redact


class Difference(NamedTuple):
    path: str
    sent: Any
    arrived: Any

    @property
    def is_loss(self) -> bool:
        """Whether JSON has dropped something, as against giving it in a plainer form."""
        if isinstance(self.sent, Mapping) and isinstance(self.arrived, Mapping):
            return len(self.arrived) < len(self.sent)  # as for the keys 1 and "1"
        infinite = isinstance(self.sent, float) and not math.isfinite(self.sent)
        return infinite or isinstance(self.sent, SecretStr | SecretBytes | Secret)

    def words(self, name: str) -> str:
        if isinstance(self.sent, SecretStr | SecretBytes | Secret):
            return (
                f"{name}{self.path} is a secret, which would arrive as asterisks. Read it from "
                "the environment in the step that needs it."
            )
        return (
            f"{name}{self.path} is {_shown(self.sent)}, but would arrive as {_shown(self.arrived)}. "
            "Values travel as JSON: annotate it with a type that JSON can bring back, or pass it "
            "in the form in which it would arrive."
        )


def differences(sent: Any, arrived: Any, path: str = "") -> Iterator[Difference]:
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
    in_turn = ours.keys() != theirs.keys() and len(ours) == len(theirs)
    for key, other in zip(ours, theirs if in_turn else ours, strict=True):
        if other in theirs:
            step = f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"
            yield from differences(ours[key], theirs[other], path + redact(step))


def is_equal(one: Any, other: Any) -> bool:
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


def _members(value: Any) -> Mapping[Any, Any] | None:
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


def _shown(value: Any) -> str:
    text = redact(repr(value))
    return text if len(text) <= 60 else f"{text[:57]}..."
