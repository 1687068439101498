"""Parses, filters and validates an event, by the options of its hook (its contract).

The event comes from a request, or from one item of what a polling job has listed.
"""

import hashlib
import json
import uuid
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from duly import limits
from duly.config.durations import instant
from duly.errors import InvalidValue
from duly.hooks import schemas
from duly.hooks.auth import Headers
from duly.hooks.event_log import Event
from duly.hooks.settings import HEADER, PLACEHOLDER, Hook, Scalar

MAX_NAME = 256  # characters of an id, a type or a key
# Fields that are left out. Slack's is a secret, and Stripe's changes each time an event is sent.
_DROPPED = {"slack": "token", "stripe": "pending_webhooks"}
_Place = str | tuple[str, ...] | None  # of several, the first that an event has
# Where each kind of sender puts the id and the type.
_DEFAULT_PATHS: dict[str, tuple[_Place, _Place]] = {
    "slack": (("event_id", "trigger_id"), ("event.type", "type", "command")),
    "stripe": ("id", "type"),
    "bearer": ("header:Idempotency-Key", None),
    "github": ("header:X-GitHub-Delivery", "header:X-GitHub-Event"),
    "standard": ("header:webhook-id", "type"),
}
_ABSENT = object()
_DATETIME = TypeAdapter(datetime)


def parse(body: bytes) -> Any:
    try:
        return from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidValue(f"The body is not JSON in UTF-8: {error}.") from None


def digest_of(value: object) -> str:
    try:
        text = json.dumps(value, sort_keys=True, allow_nan=False)
    except ValueError:
        raise InvalidValue("The payload has a number too large to keep. Send it as text.") from None
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def checked_name(value: object, what: str) -> str:
    """Return an id, a type or a key as text. 7 and "7" are the same."""
    text = str(value) if isinstance(value, str | int) and not isinstance(value, bool) else ""
    if not 0 < len(text) <= MAX_NAME or not text.isprintable():
        raise InvalidValue(
            f"The event's {what} is {_shown(value)}. It must be a whole number, or "
            f"1 to {MAX_NAME} printable characters."
        )
    return text


class Contract:
    def __init__(self, hook: Hook, root: Path) -> None:
        self._hook = hook
        id_path, type_path = _DEFAULT_PATHS[hook.auth]
        self._id, self._type = hook.id or id_path, hook.type or type_path
        self._schema = schemas.load(hook.payload, root) if hook.payload else None

    def read(self, body: object, headers: Headers | None = None) -> Event:
        """An item of a listing has no headers, so conditions on those do not apply to it."""
        if (dropped := _DROPPED.get(self._hook.auth)) and isinstance(body, dict):
            body = {name: value for name, value in body.items() if name != dropped}
        hook, kind = self._hook, _find(self._type, body, headers)
        kind = None if kind is _ABSENT else checked_name(kind, "type")
        # The filter comes first: a sender's ping has neither the usual shape nor an id.
        if reason := self._filter_reason(kind, body, headers):
            with suppress(InvalidValue):
                return Event(self._identify(body, headers), type=kind, reason=reason)
            return Event(str(uuid.uuid4()), type=kind, reason=reason)
        event = Event(self._identify(body, headers), type=kind)
        if hook.key:
            event.key = _required(hook.key, "key", body, headers)
        if hook.emit:
            event.emits = (
                _required(hook.emit, "name", body, headers) if "{" in hook.emit else hook.emit
            )
        if (moment := _find(hook.time, body, headers)) is not _ABSENT:
            event.time = _milliseconds(moment)
        payload, given = self._schema(body) if self._schema else (body, body)
        if hook.fields:
            payload = given = _selected(hook.fields, body, headers)
        event.digest, text = digest_of(given), to_json(payload)
        (limits.EVENT_BYTES if hook.emit else limits.VALUE_BYTES).check(len(text), "The payload")
        event.payload = text.decode()
        return event

    def _identify(self, body: object, headers: Headers | None) -> str:
        declared = self._hook.id
        if declared and not (headers is None and HEADER in declared):
            return _required(declared, "id", body, headers)
        if (found := _find(self._id, body, headers)) is not _ABSENT:
            return checked_name(found, "id")
        if headers is None or _find("id", body, None) is not _ABSENT:
            return _required("id", "id", body, None)
        return str(uuid.uuid4())  # its sender gives no way to tell a repeat

    def _filter_reason(self, kind: str | None, body: object, headers: Headers | None) -> str | None:
        """Say why the filter drops an event. That is recorded, so a mistake in a filter shows."""
        types = self._hook.types
        # GitHub sends one to every new webhook, whichever events it is for.
        is_ping = self._hook.auth == "github" and (headers or {}).get("x-github-event") == "ping"
        if is_ping and "ping" not in (types or ()):
            return "it is GitHub's ping"
        if types and kind not in types and (kind or headers is not None):
            return f"its type is {_shown(kind)}"
        for path, choices in self._hook.filter.items():
            applies = headers is not None or HEADER not in path
            if applies and not _is_among(value := _find(path, body, headers), choices):
                return f"{path} is {_shown(value)}"
        return None


def _shown(value: object) -> str:
    return "missing" if value is None or value is _ABSENT else to_json(value).decode()[:60]


def _is_among(value: object, choices: list[Scalar]) -> bool:
    return any(x == value and isinstance(x, bool) == isinstance(value, bool) for x in choices)


def _find(path: _Place, body: object, headers: Headers | None, *, null: object = _ABSENT) -> object:
    """Return the value at a dotted path, a `header:NAME` or a template of those, or _ABSENT."""
    if path is None:
        return _ABSENT
    if isinstance(path, tuple):
        found = (_find(each, body, headers) for each in path)
        return next((value for value in found if value is not _ABSENT), _ABSENT)
    if "{" in path:
        parts = {x: _find(x, body, headers) for x in PLACEHOLDER.findall(path)}
        if any(part is _ABSENT for part in parts.values()):
            return _ABSENT
        return PLACEHOLDER.sub(lambda found: checked_name(parts[found[1]], found[1]), path)
    if path.startswith(HEADER):
        return (headers or {}).get(path.removeprefix(HEADER).lower(), _ABSENT)
    for name in path.split("."):
        if isinstance(body, list) and name.isdecimal() and int(name) < len(body):
            body = body[int(name)]
        elif not isinstance(body, dict) or (body := body.get(name, _ABSENT)) is _ABSENT:
            return _ABSENT
    return null if body is None else body


def _required(path: str, what: str, body: object, headers: Headers | None) -> str:
    if (value := _find(path, body, headers)) is _ABSENT:
        raise InvalidValue(f"The event has no {what}: the hook looks for it at {path!r}.")
    return checked_name(value, what)


def _milliseconds(value: object) -> int:
    try:
        return round(instant(_DATETIME.validate_python(value)) * 1000)
    except (ValueError, OverflowError):
        raise InvalidValue(
            f"The event's time is {_shown(value)}. Send it as 2027-03-01T09:00:00Z, "
            "or as seconds or milliseconds since 1970."
        ) from None


def _selected(
    fields: list[str] | dict[str, str], body: object, headers: Headers | None
) -> dict[str, Any]:
    """A list keeps the fields where they stand, and a table gives them new names."""
    kept: dict[str, Any] = {}
    for name in fields:
        path, keys = (fields[name], [name]) if isinstance(fields, dict) else (name, name.split("."))
        within = isinstance(fields, list) and any(name.startswith(f"{x}.") for x in fields)
        if not within and (value := _find(path, body, headers, null=None)) is not _ABSENT:
            table = kept
            for part in keys[:-1]:
                table = table.setdefault(part, {})
            table[keys[-1]] = value
    return kept
