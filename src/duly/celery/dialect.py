"""Kombu's JSON, which keeps datetimes, UUIDs, decimals and bytes. Adopted tasks expect it."""

from collections.abc import Mapping, Sequence
from typing import Any

from kombu.utils import json
from pydantic_core import from_json

from duly.errors import InvalidValue
from duly.graph import contracts

MARK = b'"__type__"'


def dump(value: Any, subject: str) -> bytes:
    try:
        return json.dumps(value).encode()
    except (TypeError, ValueError) as error:
        raise InvalidValue(f"{subject} cannot be stored as JSON: {error}") from None


def load(text: bytes) -> Any:
    return json.loads(text) if MARK in text else from_json(text)


def to_plain(text: bytes) -> bytes:
    """Return the same value as pydantic would have written it."""
    return contracts.dump(load(text), "The value") if MARK in text else text


class Contract(contracts.Contract):
    """An adopted task's contract: its annotations are not enforced."""

    def load(self, args: Sequence[bytes], kwargs: Mapping[str, bytes]) -> Any:
        return list(map(load, args)), {name: load(text) for name, text in kwargs.items()}

    def load_one(self, name: str, text: bytes) -> Any:
        return load(text)

    def dump_output(self, value: Any) -> bytes:
        return dump(value, f"The output of {self.name}")

    def dump_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        return dump([args, kwargs], f"The input of {self.name}")
