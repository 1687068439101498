"""Cutting a long list into pieces, as for requests that must not hold a server for long."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Yield slices of up to `size` items. From Python 3.12, `itertools.batched` does this."""
    return (items[first : first + size] for first in range(0, len(items), size))
