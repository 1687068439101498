"""For users' tests: the `duly_kit` fixture. Pytest loads this module, so it imports little."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from duly.testing.kit import Kit


@pytest.fixture
def duly_kit() -> Iterator[Kit]:
    """Run flows on the real engine, in this process, with no server and a clock that skips ahead."""
    from duly.testing.kit import Kit

    with Kit() as kit:
        yield kit
