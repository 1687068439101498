"""Gives the output of a performed canvas its types, by the annotations of the steps that made it.

Where the graph does not say which step that was, as after a `branch`, the output is plain JSON.
worker/downstream.py fails the step if that would change it.
"""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial
from typing import Any
from uuid import UUID

from pydantic import BaseModel, TypeAdapter
from pydantic_core import from_json, to_json

from duly.celery import kombu_json, registry
from duly.celery.registry import RegisteredStep
from duly.graph import Chain, Node
from duly.graph.contracts import dump
from duly.worker.control_flow import ItemError

Loader = Callable[[bytes], Any]


def load(chain: Chain, given: Sequence[object], text: bytes) -> Any:
    """`given` has the canvas's input, if there is one, which a sleep or an approval passes on."""
    return _loader(chain, _Input(given[0]).load if given else from_json)(text)


class _Input:
    def __init__(self, value: object) -> None:
        self._value = value

    @cached_property
    def _text(self) -> bytes:
        return dump(self._value, "The value")

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(_type_of(self._value))

    def load(self, text: bytes) -> Any:
        """A person may have edited it, and an `each` asks for one item at a time."""
        return (
            self._value if text == self._text else self._adapter.validate_json(text, by_name=True)
        )


def _type_of(value: object) -> Any:
    if isinstance(value, list):
        kinds = set(map(_type_of, value))
        return list[kinds.pop() if len(kinds) == 1 else Any]  # type: ignore[misc]
    is_typed = isinstance(value, BaseModel | date | time | timedelta | Decimal | Enum | UUID)
    return type(value) if is_typed or is_dataclass(value) else Any


def _loader(chain: Chain, loader: Loader) -> Loader:
    """Given the loader of a chain's input, return that of its output."""
    for node in chain:
        if not node.through and node.kind not in ("sleep", "approval"):
            loader = partial(_load, node, loader)
    return loader


def _load(node: Node, incoming: Loader, text: bytes) -> object:
    if node.kind in ("step", "child"):
        task = registry.tasks.get(node.step)
        if isinstance(task, RegisteredStep) and task.load_output:
            return task.load_output(node, text)
        if contract := registry.contract_of(node.step):
            return contract.load_output(text)
        return _loader(task.chain, incoming)(text) if task else kombu_json.load(text)
    value = from_json(text)
    if node.kind == "first":
        branch = node.branches[node.cases.index(value[0])]
        return [value[0], _loader(branch, incoming)(to_json(value[1]))]
    if node.kind == "group":
        pairs = zip(node.branches, value, strict=True)
        return [_loader(branch, incoming)(to_json(part)) for branch, part in pairs]
    if node.kind == "each":
        return [_load_item(node, incoming, item) for item in value]
    return value


def _load_item(each: Node, incoming: Loader, item: object) -> object:
    if each.keeps_errors and isinstance(item, dict) and item.keys() == {"error", "message"}:
        return ItemError(**item)
    if each.batch:
        return _loader(each.branches[0], incoming)(to_json([item]))[0]
    return _loader(each.branches[0], partial(_one_of, incoming))(to_json(item))


def _one_of(items: Loader, text: bytes) -> object:
    return next(iter(items(b"[%b]" % text)))
