"""Reads what a person typed into a form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from duly.errors import InvalidValue
from duly.operations.history.parameters import WHOLE, Parameter


def as_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(
            f'{subject} is not JSON: {error}. Put text in quotes, as in "hello".'
        ) from None


def lines(text: str) -> str:
    """Browsers send every line break as CRLF."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def given(parameters: Sequence[Parameter], form: Mapping[str, str]) -> Any:
    """Return a run's input. A field that is left blank keeps its default."""
    values = {}
    for parameter in parameters:
        if text := lines(form.get(f"input.{parameter.name}", "")):
            typed = parameter.kind not in ("string", "date")
            values[parameter.name] = as_json(text, parameter.name or "The input") if typed else text
    return values.get(WHOLE, values or None)
