"""The base of every policy model, and how its faults are put into words."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from duly.errors import DefinitionError, suggest


class Policy(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(cls, options: Mapping[str, Any], where: str) -> Self:
        """Validate `options`. `where` opens the message if they are wrong."""
        for name in options:
            if name not in cls.model_fields:
                hint = suggest(name, cls.model_fields)
                raise DefinitionError(f"{where}: unknown option {name!r}.{hint}")
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise DefinitionError(f"{where}: {explain(error)}") from None


def explain(error: ValidationError, *path: str) -> str:
    """Say on one line which fields are wrong, with their values."""
    faults = []
    for fault in error.errors(include_url=False)[:3]:
        field = ".".join(map(str, (*path, *fault["loc"])))
        message = fault["msg"].removeprefix("Value error, ")
        value = repr(fault["input"])
        if fault["type"] == "missing":
            faults.append(f"{field} is missing")
        elif field:
            faults.append(f"{field} = {value[:77] + '...' if value[80:] else value}: {message}")
        else:
            faults.append(message)
    more = error.error_count() - len(faults)
    return "; ".join(faults) + (f"; and {more:,} more" if more else "")
