"""Schedules: which instants are a job's slots. Slots are whole seconds since the epoch."""

from collections.abc import Iterator
from datetime import datetime
from itertools import count, takewhile
from typing import Annotated, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BeforeValidator, model_validator

from duly.config import cron as expressions
from duly.config.base import ConfigModel
from duly.config.durations import Duration, in_words
from duly.errors import suggest


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        zones, city = available_timezones(), name.lower().replace(" ", "_")
        alike = [
            zone for zone in sorted(zones) if city in (zone.lower(), zone.lower().split("/")[-1])
        ]
        hint = f" Did you mean {alike[0]!r}?" if alike else suggest(name, zones)
        hint = hint if "mean" in hint else ""
        raise ValueError(f'not an IANA time zone such as "Europe/Paris".{hint}') from None
    return name


def _whole(total: float) -> float:
    if total < 1 or total % 1:
        raise ValueError("it must be a whole number of seconds, one or more")
    return total


def _moment(value: object) -> datetime:
    try:
        return value if isinstance(value, datetime) else datetime.fromisoformat(str(value).strip())
    except ValueError:
        raise ValueError('write a date and a time such as "2027-03-01T09:00"') from None


Zone = Annotated[str, AfterValidator(_zone)]
Moment = Annotated[datetime, BeforeValidator(_moment)]


class Schedule(ConfigModel):
    """A cron expression, an interval or one instant. With none of them there are no slots."""

    synonyms = {"schedule": "cron", "interval": "every"}

    cron: Annotated[str, AfterValidator(expressions.check)] | None = None
    """A cron expression of five fields, or of six with seconds first.

    It is Vixie cron's, with names, 0 or 7 for Sunday, and macros such as `@daily`. If both day
    fields are restricted, either is enough.
    """
    every: Annotated[Duration, AfterValidator(_whole)] | None = None
    """An interval, counted from `anchor`. It never drifts, and ignores clock changes."""
    at: Moment | None = None
    """One time, such as `"2027-03-01T09:00"`."""
    tz: Zone | None = None
    """An IANA time zone, by default the workspace's."""
    anchor: Moment | None = None
    """One of the slots of `every`, by default the epoch."""
    offset: Duration = 0
    """A duration added to every slot."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(given := [name for name in ("cron", "every", "at") if getattr(self, name)]) > 1:
            raise ValueError(f"it has both `{given[0]}` and `{given[1]}`. Keep one")
        if self.anchor and not self.every:
            raise ValueError("`anchor` places the slots of `every`, so give that too")
        return self

    @property
    def is_scheduled(self) -> bool:
        return bool(self.cron or self.every or self.at)

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.tz or "UTC")

    def timing(self) -> dict[str, object]:
        """Return just the keys that decide the slots, as JSON values."""
        return self.model_dump(
            mode="json", include=set(Schedule.model_fields), exclude_defaults=True
        )

    def instant(self, moment: datetime) -> float:
        """Return seconds since the epoch. A time without an offset is in this schedule's zone."""
        return moment.replace(tzinfo=moment.tzinfo or self.zone).timestamp()

    def slots(self, after: float) -> Iterator[int]:
        """Yield the slots later than `after`, in order."""
        offset = int(self.offset)
        for slot in self._unshifted(after - offset):
            if slot + offset > after:
                yield (after := slot + offset)

    def last_slot(self, until: float) -> int | None:
        """Return the latest slot that is not after `until`."""
        for window in (60 * 8**power for power in range(9)):
            if found := list(takewhile(until.__ge__, self.slots(until - window))):
                return found[-1]
        return None

    def _unshifted(self, after: float) -> Iterator[int]:
        if self.every:
            # Multiples of the interval: every scheduler agrees on them, and nothing can drift.
            interval, anchor = int(self.every), int(self.instant(self.anchor)) if self.anchor else 0
            yield from count(anchor + (int(after - anchor) // interval + 1) * interval, interval)
        elif self.at:
            yield int(self.instant(self.at))
        elif self.cron:
            yield from expressions.instants(self.cron, self.zone, after)

    def in_words(self) -> str:
        later = f", plus {in_words(self.offset)}" if self.offset else ""
        if self.cron:
            return f"{expressions.in_words(self.cron)}{later} ({self.zone})"
        if self.at:
            local = datetime.fromtimestamp(self.instant(self.at), self.zone)
            return f"Once, at {local:%Y-%m-%d %H:%M}{later} ({self.zone})"
        return f"Every {in_words(self.every)}{later}" if self.every else "On demand"
