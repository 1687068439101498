"""A run's tags: a few short names and values, to find it by and to add up its costs by."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator

from duly.errors import InvalidValue
from duly.secrets import redact

MAX_TAGS, MAX_VALUE_LENGTH = 20, 200
_NAME = re.compile(r"\w[\w.:/-]{0,63}")


def check_tags(tags: object, owner: str) -> dict[str, str]:
    try:
        return _checked(tags)
    except ValueError as error:
        raise InvalidValue(f"Bad tags for {owner}: {error}.") from None


def _checked(tags: object) -> dict[str, str]:
    if not isinstance(tags, Mapping):
        raise ValueError('give names and values, such as {"customer": "c-12"}')
    if len(tags) > MAX_TAGS:
        raise ValueError(f"there are {len(tags):,}, and the limit is {MAX_TAGS}")
    for name, value in tags.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                f"{name!a:.80} cannot be a tag's name. Use up to 64 letters, digits and . : / _ -"
            )
        if not (isinstance(value, str) and 0 < len(value) <= MAX_VALUE_LENGTH):
            raise ValueError(
                f"{name} is {redact(ascii(value)):.80}. Give it a string of 1 to "
                f"{MAX_VALUE_LENGTH} characters"
            )
        if not value.isprintable():
            raise ValueError(f"{name} has a line break, or another character that is not printable")
    return {name: redact(value) for name, value in tags.items()}  # they are shown and indexed


Tags = Annotated[dict[str, str], BeforeValidator(_checked)]
