"""`seen`: the work gets only those items of its data that no successful run has had.

The ids are kept in the job's state, as digests, so they count only once the run has succeeded.
"""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, MutableMapping
from typing import Any, Literal

from duly.celery.steps import step
from duly.errors import Final, Skip
from duly.worker import sampling
from duly.worker.context import current_attempt, current_run

MAX_IDS = 20_000
_WIDTH = 11  # characters of a digest, which hold 66 bits
_PER_KEY = 5000 * _WIDTH  # a value of the state has at most 64 KiB
_KEYS = [f"duly.seen.{n}" for n in range(MAX_IDS * _WIDTH // _PER_KEY)]
_GAP = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder()

Field = str | Literal[True]  # the path to an item's id, or True if the item is its own id
Item = tuple[Any, Any]  # its value, and the form in which it is passed on


@step(name="duly.seen")
def seen(field: Field, named: bool = False) -> Any:
    """With `named`, the data is a table of sources. Those that are not lists pass unchanged."""
    attempt, run = current_attempt(), current_run()
    attempt.hides_secrets = True
    data, ids = run.value, _Ids(run.state, field)
    if named:
        lists = {name: x for name, x in data.items() if isinstance(x, list)}
        if not lists and any(data.values()):
            raise Final("`seen` is for lists, and none of the `hydrate` sources gave one.")
        new = [ids.new(((x, x) for x in items), name) for name, items in lists.items()]
        result = data | dict(zip(lists, sampling.first_of_lists(attempt, new), strict=True))
    elif isinstance(data, list):
        result = sampling.first_items(attempt, ids.new((x, x) for x in data))
    elif not isinstance(data, str):
        raise Final(f"`seen` is for a list, and the job was given {data!a:.60}.")
    elif field is True and not _is_json_list(data):
        lines = ((line.strip("\ufeff\r"), line) for line in data.split("\n") if line.strip())
        result = "".join(f"{line}\n" for line in sampling.first_items(attempt, ids.new(lines)))
    else:
        result = f"[{','.join(sampling.first_items(attempt, ids.new(_json_items(data))))}]\n"
    if not ids.added:
        raise Skip("it has seen every item before")
    ids.save()
    return result


class _Ids:
    def __init__(self, state: MutableMapping[str, Any], field: Field) -> None:
        self._state, self._field = state, field
        stored = "".join(state.get(key, "") for key in _KEYS)
        self._known = dict.fromkeys(stored[n : n + _WIDTH] for n in range(0, len(stored), _WIDTH))
        self._listed: set[str] = set()  # the ids in this run's data
        self.added = 0

    def new(self, items: Iterator[Item], source: str = "") -> list[Any]:
        """Return the items that are new. Of two with one id, only the first is."""
        found = []
        for number, (value, form) in enumerate(items, 1):
            text = json.dumps([source, self._id(value, number)], sort_keys=True)
            digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()[:_WIDTH]
            self._listed.add(digest)
            if len(self._listed) > MAX_IDS:
                raise Final(
                    f"`seen` keeps {MAX_IDS:,} ids, and the data has more items than that. "
                    "Have `hydrate` list only the recent ones."
                )
            if digest not in self._known:
                self._known[digest] = None
                found.append(form)
        self.added += len(found)
        return found

    def _id(self, item: object, number: int) -> object:
        value = item
        if self._field is not True:
            whole = isinstance(item, dict) and self._field in item
            for key in [self._field] if whole else self._field.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if value in (None, ""):
                has = f" It has: {', '.join(item)[:200]}." if isinstance(item, dict) else ""
                raise Final(f"seen = {self._field!r}, and item {number:,} has no such id.{has}")
        return str(value) if type(value) is int else value  # APIs write an id either way

    def save(self) -> None:
        """Forget the oldest ids, but none that is still listed: it would come back as new."""
        gone = [x for x in self._known if x not in self._listed]
        forgotten = set(gone[: max(0, len(self._known) - MAX_IDS)])
        text = "".join(x for x in self._known if x not in forgotten)
        for key, start in zip(_KEYS, range(0, len(text), _PER_KEY), strict=False):
            self._state[key] = text[start : start + _PER_KEY]


def _is_json_list(text: str) -> bool:
    """A line of a log may start with a bracket too, as in "[12] started"."""
    try:
        value, end = _DECODER.raw_decode(text, _skip_gap(text, 0))
    except (ValueError, RecursionError):
        return False
    return isinstance(value, list) and text[_skip_gap(text, end) :][:1] in ("", "[")


def _json_items(text: str) -> Iterator[Item]:
    """Yield each item with its exact text: of an array, of an API's pages, or of JSON Lines."""
    position, in_array = 0, False
    while (position := _skip_gap(text, position)) < len(text):
        if text[position] == "[]"[in_array]:
            position, in_array = position + 1, not in_array
            continue
        try:
            value, end = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise Final(f"`seen` is for a JSON list, and the data is not one: {error}.") from None
        yield value, text[position:end]
        position = end
    if in_array:
        raise Final("`seen` is for a JSON list, and the data stops before its closing bracket.")


def _skip_gap(text: str, position: int) -> int:
    return gap.end() if (gap := _GAP.match(text, position)) else position
