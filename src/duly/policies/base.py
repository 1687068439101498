"""The base of every policy model, and how its faults are put into words."""

from collections.abc import Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from duly.errors import DefinitionError, suggest
from duly.secrets import redact

# What other schedulers call duly's options.
_ELSEWHERE = {"enabled": "paused", "disabled": "paused", "timezone": "tz", "schedule": "cron"}
_ELSEWHERE |= {"interval": "every", "task": "prompt", "retries": "on_failure"}


class Policy(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(cls, options: Mapping[str, Any], where: str = "") -> Self:
        """Validate `options`. `where` opens the message if they are wrong."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            faults = error.errors()
            unknown = [fault["loc"] for fault in faults if fault["type"] == "extra_forbidden"]
            path = [str(part) for part in (unknown[0] if unknown else faults[0]["loc"])]
            word = _ELSEWHERE.get(path[-1], path[-1]) if unknown else ""
            hint = suggest(word, _options_at(cls, path[:-1])) if unknown else ""
            message = f"unknown option {'.'.join(path)!r}.{hint}" if unknown else explain(error)
            if not unknown and faults[0]["type"] == "model_type":
                keys = ", ".join(_options_at(cls, path))
                message = f"{'.'.join(path)} must be a table, {{ KEY = ... }}, of: {keys}."
            refusal = DefinitionError(f"{where}: {message}" if where else message)
            refusal.option, refusal.path = path[0] if path else None, path
            raise refusal from None


def _options_at(model: type[BaseModel], path: list[str]) -> list[str]:
    """Return the options of the model that a path leads to, through any tables of models."""
    for part in path:
        hints = [model.model_fields[part].annotation] if part in model.model_fields else []
        while hints:
            if isinstance(hint := hints.pop(), type) and issubclass(hint, BaseModel):
                model = hint
                break
            hints += get_args(hint)
    return [field.alias or name for name, field in model.model_fields.items()]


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
