"""Reads what a person typed into a form."""

import json
import math
from contextlib import suppress
from typing import Any

from duly.errors import InvalidValue


def as_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        advice = 'Put text in quotes, as in "hello".'
        if text.lstrip().startswith("{"):
            advice = 'Write an object as {"name": "Ada", "age": 36}, with double quotes.'
        elif text.lstrip().startswith("[") or "," in text:
            advice = 'Write a list as ["a", "b"] or [1, 2], with double quotes around text.'
        raise InvalidValue(f"{subject} is not JSON: {error}. {advice}") from None


def as_number(text: str, subject: str) -> int | float:
    """Read what a browser's field for numbers allows, which is more than JSON does: .25, or 007."""
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise InvalidValue(f"{subject} is {text[:40]!r}. Give a number, such as 12 or 0.25.")


def generation(text: str | None) -> int | None:
    """Read the generation at which a form has shown a run."""
    return None if text is None else int(as_number(text, "The run's generation"))


def lines(text: str) -> str:
    """Undo the CRLF that browsers send for every line break."""
    return text.replace("\r\n", "\n").replace("\r", "\n")
