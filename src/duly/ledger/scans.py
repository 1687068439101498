"""Reading a large hash in pages, none of which holds the server for long."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from pydantic_core import from_json

from duly.archive import Archive
from duly.ledger import keys
from duly.ledger.link import Link


def pages(link: Link, key: str, match: str = "*", size: int = 1000) -> Iterator[dict[str, bytes]]:
    """A page may be empty, and a field may be on two."""
    cursor = None
    while cursor != b"0":
        cursor, page = link.call("HSCAN", key, cursor or 0, "MATCH", match, "COUNT", size)
        yield dict(zip(map(bytes.decode, page[::2]), page[1::2], strict=True))


def fields(link: Link, key: str) -> dict[str, bytes]:
    return {name: value for page in pages(link, key) for name, value in page.items()}


def keys_starting(link: Link, *prefixes: str) -> Iterator[bytes]:
    """A key may come twice."""
    wanted, cursor = tuple(prefix.encode() for prefix in prefixes), b""
    while cursor != b"0":
        cursor, found = link.call("SCAN", cursor or 0, "COUNT", 500)
        yield from (key for key in found if key.startswith(wanted))


def of_run(
    link: Link, archive: Archive, run: str, match: str, most_pages: int | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield a run's matching fields, decoded, from wherever the run is. One may come twice."""
    key = keys.RUN + run
    for page in islice(pages(link, key, match), most_pages):
        yield from ((name, from_json(text)) for name, text in page.items())
    # Asked last, since a run that leaves cuts its scan short.
    if not link.call("HEXISTS", key, "run") and (gone := archive.get(run)):
        yield from ((k, from_json(v)) for k, v in gone.fields.items() if fnmatchcase(k, match))
