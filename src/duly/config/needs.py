"""What a job or a step needs of the environment, and which of that is not set."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator

from duly.config.files import VARIABLE

FOR_A_SHELL: dict[str, Any] = {"shell": True}  # marks a field whose ${NAME}s a shell expands


def _need(text: str) -> str:
    if not all(re.fullmatch(r"\w+|\w+\.[\w.-]+", way) for way in text.split(" or ")):
        raise ValueError('name a variable, as "IMAP_URL", or a table in policies/, as "oauth.work"')
    return text


Needs = Annotated[
    tuple[Annotated[str, AfterValidator(_need)], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


def is_set(name: str) -> bool:
    """A blank counts as unset, as in a copy of an example file."""
    return bool(os.environ.get(name, "").strip())


def unset(value: object) -> list[str]:
    """Return each ${NAME} that is not set, in a text or anywhere inside a table."""
    if isinstance(value, str):
        return [name for name in VARIABLE.findall(value) if name and not is_set(name)]
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        value = [x for name, x in value if fields[name].json_schema_extra != FOR_A_SHELL]
    elif isinstance(value, dict):
        value = list(value.values())
    inner = value if isinstance(value, list | tuple) else ()
    return list(dict.fromkeys(name for part in inner for name in unset(part)))


def either(ways: list[list[str]]) -> list[str]:
    """Given what each alternative lacks, describe what is lacking: nothing, if any is complete."""
    return [" or ".join(dict.fromkeys(" and ".join(way) for way in ways))] if all(ways) else []
