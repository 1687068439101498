"""What the commands share: their deployment, and options that mean the same everywhere."""

from __future__ import annotations

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from duly.operations.deployment import Deployment

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def without_gc() -> Iterator[None]:
    """Decorate a command that prints and exits, to turn the garbage collector off for it.

    Collecting while modules are imported, and again at exit, takes a quarter of such a command's time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def deployment() -> Deployment:
    """Return the workspace that the command was run in, or the app that `-A` names.

    What the command changes from here on is recorded as the login user's.
    """
    from duly.operations.audit import acting_as
    from duly.operations.deployment import Deployment

    context = click.get_current_context().find_root()
    context.with_resource(acting_as(None, "cli"))
    return Deployment(context.params["app"])


class Json(click.ParamType[Any]):
    """JSON, or @FILE to read it from a file, with @- for standard input."""

    name = "JSON"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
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
    """An ISO date, or date and time."""

    name = "ISO"

    def __init__(self, time_of_day: str = "00:00") -> None:
        self._time_of_day = time_of_day  # used when only a date is given

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> datetime:
        try:
            return datetime.fromisoformat(value if value[10:] else f"{value}T{self._time_of_day}")
        except ValueError:
            self.fail(f"{value!r} is not a date or a time such as 2027-03-01 or 2027-03-01T09:00.")


class Seconds(click.ParamType[float]):
    """A duration such as 90, 15m or 1h30m."""

    name = "TIME"

    def __init__(self, *, needs_unit: bool = False) -> None:
        self._needs_unit = needs_unit  # for options where a bare number is most likely a mistake

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        from duly.config.durations import seconds

        if self._needs_unit and value.isdecimal() and float(value):
            self.fail(f"{value} needs a unit: write {value}m, {value}h or {value}d.")
        try:
            return seconds(float(value) if value.isdecimal() else value)
        except ValueError as error:
            self.fail(f"{value!r}: {error}.")


class PastTime(click.ParamType[float | datetime]):
    """How long ago, or a date or time. Without an offset it is local, as commands print times."""

    name = "TIME"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> float | datetime:
        if "-" not in value[1:]:
            return Seconds(needs_unit=True).convert(value, param, ctx)
        moment = Moment().convert(value, param, ctx)
        if not 1970 <= moment.year < 3000:
            self.fail(f"{value!r} is not between the years 1970 and 2999.")
        return moment


class Days(click.IntRange):
    """A number of days, with or without its unit."""

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> int:
        return super().convert(click.INT(str(value).removesuffix("d"), param, ctx), param, ctx)
