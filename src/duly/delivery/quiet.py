"""Quiet hours: the part of each day in which people get no messages."""

import re
from datetime import datetime, time, timedelta
from typing import Annotated, Self
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, model_validator

from duly.config.base import ConfigModel
from duly.config.schedules import Zone


def _time_of_day(value: object) -> time:
    if isinstance(value, time):
        return value
    if found := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)|24:00", str(value).strip()):
        return time(int(found[1] or 0), int(found[2] or 0))
    raise ValueError('write a time on the 24-hour clock, such as "23:00"')


TimeOfDay = Annotated[time, BeforeValidator(_time_of_day)]


class Quiet(ConfigModel):
    start: TimeOfDay = Field(default=time(23), alias="from")
    end: TimeOfDay = Field(default=time(8), alias="to")
    tz: Zone | None = None  # by default the workspace's

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.start == self.end:
            raise ValueError(
                "`from` and `to` are the same. For no quiet hours, write quiet = false"
            )
        return self

    def ends(self, now: float, tz: str) -> datetime | None:
        """Return when the quiet ends, by the wall clock, or None if it is not quiet now."""
        local = datetime.fromtimestamp(now, zone := ZoneInfo(self.tz or tz))
        begun, unfinished = local.time() >= self.start, local.time() < self.end
        if not ((begun and unfinished) if self.start < self.end else (begun or unfinished)):
            return None
        end = datetime.combine(local.date() + timedelta(days=not unfinished), self.end, zone)
        if end.timestamp() <= now:  # this is the second pass through a repeated hour
            end = end.replace(fold=1)
        return datetime.fromtimestamp(end.timestamp(), zone)
