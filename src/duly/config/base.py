"""The base class of every table of options, and the wording of its validation errors."""

from collections.abc import Mapping
from typing import ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from duly.errors import DefinitionError, suggest
from duly.secrets import redact


class ConfigModel(BaseModel):
    """A table of options. It is frozen, and refuses unknown keys with the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    # What other tools call its keys, for "Did you mean". A subclass's add to its bases'.
    synonyms: ClassVar[Mapping[str, str]] = {"timezone": "tz"}

    @classmethod
    def parse(cls, options: Mapping[str, object], where: str = "") -> Self:
        """Validate `options`. `where` opens the message if they are wrong."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            path = [str(part) for part in fault["loc"]]
            if fault["type"] == "extra_forbidden":
                hint = _suggest_key(_model_at(cls, path[:-1]), path[-1])
                message = f"unknown option {'.'.join(path)!r}.{hint}"
            elif fault["type"] == "model_type":
                keys = ", ".join(_keys(_model_at(cls, path)))
                message = f"{'.'.join(path)} must be a table, {{ KEY = ... }}, of: {keys}."
            else:
                message = explain(error)
            refusal = DefinitionError(f"{where}: {message}" if where else message)
            refusal.option, refusal.path = path[0] if path else None, path
            refusal.field = ".".join(path) or None
            raise refusal from None


def _model_at(model: type[BaseModel], path: list[str]) -> type[BaseModel]:
    """Return the nested model that a path of keys leads to."""
    for part in path:
        hints = [model.model_fields[part].annotation] if part in model.model_fields else []
        while hints:
            if isinstance(hint := hints.pop(), type) and issubclass(hint, BaseModel):
                model = hint
                break
            hints += get_args(hint)
    return model


def _keys(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _suggest_key(model: type[BaseModel], key: str) -> str:
    synonyms = (getattr(base, "synonyms", {}).get(key) for base in model.__mro__)
    return suggest(next(filter(None, synonyms), key), _keys(model))


def explain(error: ValidationError, *path: str) -> str:
    """Say on one line which fields are wrong, with their values."""
    faults = []
    for fault in error.errors(include_url=False)[:3]:
        field = ".".join(map(str, (*path, *fault["loc"])))
        message = fault["msg"].removeprefix("Value error, ")
        value = redact(repr(fault["input"]))
        if fault["type"] == "missing":
            faults.append(f"{field} is missing")
        elif field:
            faults.append(f"{field} = {value[:77] + '...' if value[80:] else value}: {message}")
        else:
            faults.append(message)
    more = error.error_count() - len(faults)
    return "; ".join(faults) + (f"; and {more:,} more" if more else "")
