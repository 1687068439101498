"""Reads what a person typed into a form."""

import json
from typing import Any

from duly.errors import InvalidValue


def as_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(
            f'{subject} is not JSON: {error}. Put text in quotes, as in "hello".'
        ) from None


def lines(text: str) -> str:
    """Undo the CRLF that browsers send for every line break."""
    return text.replace("\r\n", "\n").replace("\r", "\n")
