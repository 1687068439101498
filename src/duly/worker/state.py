"""`current_run().state`: what a job or flow keeps between runs. lua/lib/state.lua saves it."""

import hashlib
from collections.abc import Iterator, MutableMapping
from typing import Any

from pydantic_core import from_json

from duly.errors import InvalidValue
from duly.graph.contracts import dump_exact
from duly.ledger.records import Outcome

_MAX_KEYS, _MAX_BYTES = 100, 64 * 1024


class State(MutableMapping[str, Any]):
    """One attempt's view. A key gives the same object each time, so a change in place counts."""

    def __init__(self, stored: dict[str, str]) -> None:
        self._stored = {key: text for key, text in stored.items() if text}
        self._values = {key: from_json(text) for key, text in self._stored.items()}
        self._read: set[str] = set()  # before any assignment, whether or not they were there
        self._assigned: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key not in self._assigned:
            self._read.add(key)
        return self._values[key]

    def __setitem__(self, key: str, value: object) -> None:
        if (
            not isinstance(key, str)
            or len(key) > 1000
            or key != key.encode(errors="ignore").decode()
        ):
            raise InvalidValue(
                f"A key of the state is text of up to 1,000 characters, not {key!a:.80}."
            )
        self._text(key, value)
        if len(self._values.keys() | {key}) > _MAX_KEYS:
            raise _too_large(key)
        self._values[key] = value
        self._assigned.add(key)

    def __delitem__(self, key: str) -> None:
        del self._values[key]
        self._assigned.add(key)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._values))

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(self))

    def changes(self) -> Outcome:
        """Return the changes as part of a commit. An empty text deletes its key.

        `read` has a digest of each value that was read first, so the ledger can detect a conflict.
        """
        changes = {}
        for key in self._assigned | (self._read & self._values.keys()):
            text = self._text(key, self._values[key]) if key in self._values else ""
            if text != self._stored.get(key, "") or key not in self._read:
                changes[key] = text
        seen = {key: self._stored.get(key, "").encode() for key in changes.keys() & self._read}
        read = {key: hashlib.sha1(x, usedforsecurity=False).hexdigest() for key, x in seen.items()}
        return {"state": changes, "read": read} if changes else {}

    @staticmethod
    def _text(key: str, value: object) -> str:
        if len(text := dump_exact(value, f"state[{key!r}]")) > _MAX_BYTES:
            raise _too_large(key)
        return text.decode()


def _too_large(key: str) -> InvalidValue:
    return InvalidValue(
        f"The state {key!r} does not fit: a job keeps up to {_MAX_KEYS} keys of "
        f"{_MAX_BYTES // 1024} KiB each. Keep a cursor here, and the data elsewhere."
    )
