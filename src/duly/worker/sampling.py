"""A sample run takes only the first few of its items.

How many it left out is stored, so that the cost of a whole run can be estimated.
"""

from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from duly.worker.attempt import Attempt

T = TypeVar("T")
NOTE = "duly.sampled"  # the checkpoint that holds how many items were taken, and of how many
# A step that a real run would defer notes its model here, and the share of the price that it would pay.
DEFERRED = "duly.sampled deferred"


def first_items(attempt: Attempt, items: list[T]) -> list[T]:
    size = _size(attempt)
    return _cut(attempt, items, size) if size else items


def first_of_text(attempt: Attempt, text: str) -> str:
    """The items of a text are those of the JSON array that it is, or else its lines."""
    if not (size := _size(attempt)):
        return text
    try:
        items = from_json(text.removeprefix("\ufeff"))
    except ValueError:
        items = None
    if isinstance(items, list):
        return to_json(_cut(attempt, items, size)).decode()
    if isinstance(items, dict):  # part of one would be no JSON at all
        return text
    return "".join(_cut(attempt, [x for x in text.splitlines(keepends=True) if x.strip()], size))


def first_of_lists(attempt: Attempt, values: list[Any]) -> list[Any]:
    """Cut each of these values that is a list."""
    if not (size := _size(attempt)):
        return values
    lists = [x for x in values if isinstance(x, list)]
    counts = [sum(len(x[:size]) for x in lists), sum(map(len, lists))]
    attempt.context.client.checkpoint(attempt.claim, NOTE, to_json(counts))
    return [x[:size] if isinstance(x, list) else x for x in values]


def _size(attempt: Attempt) -> int:
    return int(attempt.context.ledger.runs.get(attempt.claim.run).get("sample", 0))


def _cut(attempt: Attempt, items: list[T], size: int) -> list[T]:
    taken = items[:size]
    attempt.context.client.checkpoint(attempt.claim, NOTE, to_json([len(taken), len(items)]))
    return taken
