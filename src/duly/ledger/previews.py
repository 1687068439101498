"""The start of a value, read without fetching more than a page can show."""

from typing import Any, NamedTuple

from duly.history import Store
from duly.ledger import keys
from duly.ledger.connection import Connection
from duly.ledger.values import as_one_value, shown
from duly.secrets.references import mask

_PARTS, _BYTES = 20, 256 * 1024


class Preview(NamedTuple):
    value: Any
    whole: bool


class Previews:
    """Reads values of one run, up to 256 KiB in all. values.py has their forms."""

    def __init__(self, connection: Connection, store: Store) -> None:
        self._connection, self._store = connection, store
        self._left, self._whole = _BYTES, True

    def read(self, run: str, value: str | None) -> Preview:
        self._whole = True
        return Preview(None if value is None else self._read(run, value), self._whole)

    def _cut(self, what: str) -> str:
        self._whole = False
        return f"… {what}"

    def _fields(self, run: str, names: list[str]) -> list[str | None]:
        found = self._connection.call("HMGET", keys.RUN + run, *names)
        if not any(found) and (archived := self._store.get(run)):
            return list(map(archived.fields.get, names))
        return [text and text.decode() for text in found]

    def _read(self, run: str, value: str) -> Any:
        tag, rest = value[0], value[1:]
        if tag == "@":
            size = self._connection.call("HSTRLEN", keys.RUN + run, rest)
            text = self._fields(run, [rest])[0] if size <= self._left else None
            if not text or len(text) > self._left:
                return self._cut(f"{size or len(text or ''):,} bytes")
            self._left -= len(text)
            return shown(mask(text.encode()))
        if tag in "(!":
            if isinstance(inner := self._read(run, rest), str):
                return inner
            if tag == "(":
                return as_one_value(*inner[:2])
            return {"error": inner["type"], "message": inner["message"]}
        if tag not in "*+>":
            self._left -= len(value) + 100
            return shown(mask(value.encode()))
        number, _, rest = rest.partition(":")
        if tag == ">":
            data, length = rest.encode(), int(number)
            return self._read(data[:length].decode(), data[length:].decode())
        return self._join(run, rest, int(number), flat=tag == "+")

    def _join(self, run: str, address: str, count: int, *, flat: bool) -> list[object]:
        self._left -= 4096  # a round trip, so that deep nesting ends too
        shown = min(count, _PARTS if self._left > 0 else 0)
        fields = [f"part:{address}:{n}" for n in range(shown)]
        parts = self._fields(run, fields) if fields else []
        items: list[Any] = []
        for part in (self._read(run, x) for x in parts if x and x != "~"):
            items += part if flat and isinstance(part, list) else [part]
        return items + ([self._cut(f"{count - shown:,} more")] if count > shown else [])
