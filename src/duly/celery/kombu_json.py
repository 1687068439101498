"""Kombu's JSON, which keeps datetimes, UUIDs, decimals and bytes. Plain Celery tasks expect it."""

from collections.abc import Mapping, Sequence
from typing import Any

from kombu.utils import json
from pydantic_core import from_json, to_json, to_jsonable_python

from duly.errors import InvalidValue
from duly.graph import contracts

MARK = b'"__type__"'  # in any JSON that holds one of those types


class _InputEncoder(json.JSONEncoder):
    """Also writes models and dataclasses, since the input of a flow may be meant for a step."""

    def default(self, o: object) -> Any:
        try:
            return super().default(o)
        except TypeError:
            return to_jsonable_python(o, round_trip=True, bytes_mode="base64")


_ENCODER, _INPUT_ENCODER = json.JSONEncoder(), _InputEncoder()


def dump(value: object, subject: str, encoder: json.JSONEncoder = _ENCODER) -> bytes:
    try:
        return encoder.encode(value).encode()
    except (TypeError, ValueError) as error:
        raise InvalidValue(f"{subject} cannot be stored as JSON: {error}") from None


def dump_input(value: object, subject: str) -> bytes:
    return dump(value, subject, _INPUT_ENCODER)


def load(text: bytes) -> Any:
    return json.loads(text) if MARK in text else from_json(text)


def copy(value: object) -> Any:
    """Return a part of a node as its task is to get it, in objects that the task may change."""
    return load(to_json(value))


def load_arguments(
    args: Sequence[bytes], kwargs: Mapping[str, bytes]
) -> tuple[list[Any], dict[str, Any]]:
    return list(map(load, args)), {name: load(text) for name, text in kwargs.items()}


def to_plain(text: bytes) -> bytes:
    """Return the same value as pydantic would have written it."""
    return contracts.dump(load(text), "The value") if MARK in text else text


class Contract(contracts.Contract):
    """An adopted task's contract: its annotations are not enforced."""

    def load(self, args: Sequence[bytes], kwargs: Mapping[str, bytes]) -> Any:
        return load_arguments(args, kwargs)

    def load_one(self, name: str, text: bytes) -> Any:
        return load(text)

    def dump_output(self, value: object, consumers: contracts.ConsumerCheck | None = None) -> bytes:
        return dump(value, f"The output of {self.name}")

    def dump_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> bytes:
        return dump_input([args, kwargs], f"The input of {self.name}")
