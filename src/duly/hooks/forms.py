"""Reads a body that is a form, as Slack's commands and many older senders post."""

from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs

from duly.errors import InvalidValue
from duly.hooks import contract
from duly.hooks.auth import Headers

_MAX_FIELDS = 1000


def parse(body: bytes, headers: Headers) -> Any:
    """Return a form's fields, or else the body as JSON. A name that is repeated gives a list."""
    kind = headers.get("content-type", "").partition(";")[0].strip().lower()
    # `curl --data` calls everything a form, JSON included.
    is_json = b"=" not in body or body.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in b'{["'
    if kind != "application/x-www-form-urlencoded" or is_json:
        return contract.parse(body)
    try:
        fields = parse_qs(body.decode(), True, errors="strict", max_num_fields=_MAX_FIELDS)
    except ValueError:
        raise InvalidValue(
            f"The body is not a form in UTF-8 with at most {_MAX_FIELDS:,} fields."
        ) from None
    form = {name: values if values[1:] else values[0] for name, values in fields.items()}
    # Slack and GitHub put their JSON in this one field.
    if len(form) == 1 and isinstance(payload := form.get("payload"), str):
        with suppress(InvalidValue):
            return contract.parse(payload.encode())
    return form
