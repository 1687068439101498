"""How values are stored. To the scripts a value is an opaque string, in one of these forms:

JSON             a small value, in place
@FIELD           a large one, in that field of the run's hash
*COUNT:ADDRESS   the list of a group's or an each's parts; with +, the parts joined end to end
>LENGTH:IDVALUE  a value of the child run ID
(VALUE           the arguments of a call, as [args, kwargs]; a Celery message has more after those
!VALUE           as a part: an item's error
~                as a part: a skipped item

In place of JSON, large or small, there may be `$` and JSON whose secrets are references to them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from duly import limits
from duly.errors import NotFound
from duly.history import Store
from duly.ledger import keys
from duly.ledger.connection import Command, Connection
from duly.secrets import redact, redact_value, references

INLINE_BYTES = 2048
PAGE_ITEMS = 50
_CHUNK = 1000
_REFERENCES = b"@*+>(!~$"

Fields = dict[str, bytes]  # for the run's hash, written just before the script that refers to them


def pack(text: bytes, name: str, fields: Fields, subject: str = "The value") -> str:
    """Return JSON as a value. If it is large it goes into `fields`, under its unique `name`."""
    if len(text) <= INLINE_BYTES:
        return text.decode()
    limits.VALUE_BYTES.check(len(text), subject)
    fields[f"value:{name}"] = text
    return f"@value:{name}"


def pack_arguments(text: bytes, name: str, fields: Fields) -> str:
    return "(" + pack(text, name, fields, "The input")


def pack_items(items: Sequence[bytes], name: str, fields: Fields) -> None:
    for page, first in enumerate(range(0, len(items), PAGE_ITEMS)):
        batch = enumerate(items[first : first + PAGE_ITEMS], first)
        packed = [pack(item, f"{name}:{index}", fields, "An item") for index, item in batch]
        fields[f"page:{name}:{page}"] = to_json(packed)


def store(run: str, fields: Fields) -> Iterator[Command]:
    pairs = list(fields.items())
    for first in range(0, len(pairs), _CHUNK):
        yield ("HSET", keys.RUN + run, *(x for pair in pairs[first : first + _CHUNK] for x in pair))


def is_in_place(value: str) -> bool:
    return value.encode()[0] not in _REFERENCES


def is_arguments(value: str) -> bool:
    return value.startswith("(")


def as_one_value(args: Sequence[object], kwargs: dict[str, object]) -> Any:
    """Return a call's arguments as a person would give them: the only one, or all by name."""
    if args and kwargs:
        return {"args": args, "kwargs": kwargs}
    return kwargs or (args[0] if len(args) == 1 else args or None)


def shown(text: bytes | str) -> Any:
    try:
        return redact_value(from_json(text))
    except ValueError:  # JSON that only its writer can read, such as a number of 5,000 digits
        return redact(text if isinstance(text, str) else text.decode())


class Values:
    redacts = True  # a test asserts on values as they are

    def __init__(self, connection: Connection, store: Store) -> None:
        self._connection, self.store = connection, store
        # Large values that this process has just written: the next step usually wants them.
        self.recent: dict[tuple[str, str], bytes] = {}

    def load(self, run: str, value: str, *, masked: bool = False) -> bytes:
        """Return a value as JSON. With `masked`, a reference to a secret gives only its name."""
        if (tag := value[0]) not in "@*+>(!$":
            return value.encode()
        rest, opened = value[1:], references.mask if masked else references.reveal
        if tag == "@":
            text = self.recent.get((run, rest)) or self._connection.call(
                "HGET", keys.RUN + run, rest
            )
            return opened(text or self._archived(run, [rest])[0])
        if tag == "(":
            return to_json(as_one_value(*self.arguments(run, value)))
        if tag == "!":
            error = from_json(self.load(run, rest))
            return to_json({"error": error["type"], "message": error["message"]})
        if tag == "$":
            return opened(value.encode())
        number, _, rest = rest.partition(":")
        if tag == ">":
            data, length = rest.encode(), int(number)
            return self.load(data[:length].decode(), data[length:].decode(), masked=masked)
        parts = self._parts(run, rest, int(number), masked)
        if tag == "+":
            parts = [part[1:-1] if part[:1] == b"[" else part for part in parts if part != b"[]"]
        return b"[" + b",".join(parts) + b"]"

    def arguments(self, run: str, value: str) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs, *_ = from_json(self.load(run, value[1:]))
        return args, kwargs

    def checkpoint(self, run: str, address: str, input_generation: int, key: str) -> Any:
        """Return a checkpoint that a step is known to have stored."""
        return self.read(
            run, self.load(run, f"@checkpoint:{address}:{input_generation}:{key}").decode()
        )

    def save(self, run: str, fields: Fields) -> None:
        self._connection.store(list(store(run, fields)))

    def read(self, run: str, value: str | None) -> Any:
        return None if value is None else from_json(self.load(run, value))

    def shown(self, run: str, value: str | None) -> Any:
        """Return a value for a page, a report or a message: without its secrets."""
        if value is None:
            return None
        try:
            text = self.load(run, value, masked=True)
        except NotFound:  # it was another run's, which has been erased
            return None
        except ValueError:
            return "(too large or too deeply nested to show)"
        return shown(text) if self.redacts else from_json(text)

    def _archived(self, run: str, names: Sequence[str]) -> list[bytes]:
        fields = archived.fields if (archived := self.store.get(run)) else {}
        if not all(name in fields for name in names):
            raise NotFound(f"A value of run {run} has been forgotten, or is past its retention.")
        return [fields[name].encode() for name in names]

    def _parts(self, run: str, address: str, count: int, masked: bool) -> list[bytes]:
        chunks = [range(first, min(first + _CHUNK, count)) for first in range(0, count, _CHUNK)]
        replies = self._connection.pipeline(
            [("HMGET", keys.RUN + run, *(f"part:{address}:{i}" for i in chunk)) for chunk in chunks]
        )
        if any(None in reply for reply in replies):
            replies = [self._archived(run, [f"part:{address}:{i}" for i in range(count)])]
        return [
            self.load(run, part.decode(), masked=masked) if part[0] in _REFERENCES else part
            for reply in replies
            for part in reply
            if part != b"~"
        ]
