"""Keeps secrets out of what code prints outside any step."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from duly.secrets import redact


def redacting(stream: TextIO) -> TextIO:
    """Change the stream itself, since modules keep references to it."""
    write = stream.write

    def redacted(text: str) -> int:
        write(redact(text))
        return len(text)

    vars(stream)["write"] = redacted
    return stream


@contextmanager
def redacting_output() -> Iterator[None]:
    changed = []
    for stream in (sys.stdout, sys.stderr):
        with suppress(TypeError):  # there is none
            changed += [] if "write" in vars(stream) else [redacting(stream)]
    try:
        yield
    finally:
        for stream in changed:
            del vars(stream)["write"]
