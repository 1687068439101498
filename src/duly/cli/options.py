"""What the commands share: their deployment, and options that mean the same everywhere."""

from __future__ import annotations

import json
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from duly.operations.deployment import Deployment

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def deployment() -> Deployment:
    from duly.operations.deployment import Deployment

    return Deployment(click.get_current_context().find_root().params["app"])


class Json(click.ParamType[Any]):
    """JSON, or @FILE to read it from a file, with @- for standard input."""

    name = "JSON"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            if value.startswith("@"):
                with click.open_file(value[1:], "rb") as file:
                    return json.load(file)
            return json.loads(value)
        except OSError as error:
            self.fail(f"{error.filename} cannot be read: {error.strerror}.")
        except (ValueError, RecursionError) as error:
            self.fail(
                f"""{value[:60]} is not JSON: {error}. Write it as in '{{"name": "text"}}'."""
            )


class Moment(click.ParamType[datetime]):
    name = "ISO"

    def __init__(self, time_of_day: str = "00:00") -> None:
        self._time_of_day = time_of_day  # for a date alone

    def convert(self, value: Any, param: Any, ctx: Any) -> datetime:
        try:
            return datetime.fromisoformat(value if value[10:] else f"{value}T{self._time_of_day}")
        except ValueError:
            self.fail(f"{value!r} is not a date or a time such as 2027-03-01 or 2027-03-01T09:00.")


class Seconds(click.ParamType[float]):
    name = "TIME"

    def __init__(self, *, needs_unit: bool = False) -> None:
        self._needs_unit = needs_unit  # where nobody means seconds

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        from duly.policies.durations import seconds

        if self._needs_unit and value.isdecimal() and float(value):
            self.fail(f"{value} needs a unit: write {value}m, {value}h or {value}d.")
        try:
            return seconds(float(value) if value.isdecimal() else value)
        except ValueError as error:
            self.fail(f"{value!r}: {error}.")


class Days(click.IntRange):
    """A number of days, with or without its unit."""

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        number: Any = str(value).removesuffix("d")
        return super().convert(number, param, ctx)
