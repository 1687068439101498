"""Reads what a polling or reconciling job has listed: events, or only their ids."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json, to_json

from duly.errors import InvalidValue
from duly.hooks.contract import Contract, checked_name
from duly.hooks.event_log import Event


def read(listing: object, contract: Contract) -> tuple[list[Event], list[str]]:
    """Return the events that pass the filter, each once, and what is wrong with any other items."""
    events: dict[str, Event] = {}
    faults = []
    for number, item in enumerate(_items(listing), 1):
        try:
            event = contract.read(item) if isinstance(item, dict) else _id_only(item)
        except InvalidValue as error:
            faults.append(f"Item {number}: {error}")
        else:
            if event.payload:
                events.setdefault(event.id, event)
    return list(events.values()), faults


def _id_only(item: object) -> Event:
    return Event(checked_name(item, "id"), to_json({"id": item}).decode(), bare=True)


def _items(listing: object) -> list[object]:
    if isinstance(listing, str):
        text = listing.removeprefix("\ufeff")
        with suppress(ValueError):
            listing = from_json(text, allow_inf_nan=False)
        if not isinstance(listing, list | dict):
            return list(_lines(text))
    return listing if isinstance(listing, list) else [] if listing is None else [listing]


def _lines(text: str) -> Iterator[object]:
    """Refuse a line that is neither JSON nor one word: it may be an error page, or truncated."""
    for number, line in enumerate((line.strip() for line in text.split("\n")), 1):
        try:
            if line[:1] in ("{", "[", '"'):
                value = from_json(line, allow_inf_nan=False)
                yield from value if isinstance(value, list) else [value]
            elif len(line.split()) > 1 or line[:1] == "<":
                raise ValueError("it is not one word")
            elif line:
                yield line
        except ValueError as error:
            raise InvalidValue(
                f"Line {number} of the listing, {line[:60]!r}, is no event: {error}. Print a JSON "
                "array, or one JSON object or one id a line."
            ) from None
