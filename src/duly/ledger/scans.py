"""Reading a large hash in pages, none of which holds the server for long."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from pydantic_core import from_json

from duly.chunks import chunks
from duly.history import Store
from duly.ledger import keys
from duly.ledger.connection import Connection


def pages(
    connection: Connection, key: str, match: str = "*", size: int = 1000, command: str = "HSCAN"
) -> Iterator[dict[str, bytes]]:
    """Yield a hash's matching fields. A page may be empty, and a field may be on two pages."""
    cursor = None
    while cursor != b"0":
        cursor, page = connection.call(command, key, cursor or 0, "MATCH", match, "COUNT", size)
        yield dict(zip(map(bytes.decode, page[::2]), page[1::2], strict=True))


def fields(connection: Connection, key: str, only: Iterable[str] | None = None) -> dict[str, bytes]:
    """Return all of a hash's fields, or those of some that it has."""
    if only is None:
        return {name: value for page in pages(connection, key) for name, value in page.items()}
    names = list(only)
    found = values(connection, key, names)
    return {name: value for name, value in zip(names, found, strict=True) if value is not None}


def values(connection: Connection, key: str, names: Sequence[str]) -> list[bytes | None]:
    """Return what HMGET would, for any number of fields."""
    replies = connection.pipeline([("HMGET", key, *page) for page in chunks(names, 1000)])
    return [value for reply in replies for value in reply]


def members(connection: Connection, key: str, match: str) -> Iterator[tuple[str, bytes]]:
    """Yield the matching members of a sorted set, with their scores. One may come twice."""
    for page in pages(connection, key, match, command="ZSCAN"):
        yield from page.items()


def keys_starting(connection: Connection, *prefixes: str) -> Iterator[bytes]:
    """Yield the keys that start with any of the prefixes. A key may come twice."""
    wanted, cursor = tuple(prefix.encode() for prefix in prefixes), b""
    while cursor != b"0":
        cursor, found = connection.call("SCAN", cursor or 0, "COUNT", 500)
        yield from (key for key in found if key.startswith(wanted))


def of_run(
    connection: Connection, store: Store, run: str, match: str, most_pages: int | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield a run's matching fields, decoded, from wherever the run is. One may come twice."""
    key = keys.RUN + run
    for page in islice(pages(connection, key, match), most_pages):
        yield from ((name, from_json(text)) for name, text in page.items())
    # Asked last, since a run that leaves cuts its scan short.
    if not connection.call("HEXISTS", key, "run") and (archived := store.get(run)):
        yield from ((k, from_json(v)) for k, v in archived.fields.items() if fnmatchcase(k, match))
