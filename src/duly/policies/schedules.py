"""Schedules: which instants are a job's slots."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count
from typing import Annotated, Self
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, model_validator

from duly.errors import suggest
from duly.policies.base import Policy
from duly.policies.durations import Duration, in_words

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


def _cron(text: str) -> str:
    expression = _MACROS.get(text.strip().lower(), " ".join(text.split()))
    try:
        next(CronSim(expression, datetime.now(UTC)))
    except CronSimError as error:
        raise ValueError(
            f"{str(error).lower()}; write minute, hour, day of month, month and day of week, "
            'such as "30 6 * * 1-5"'
        ) from None
    except StopIteration:
        raise ValueError("no date matches it, so it would never fire") from None
    return expression


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        zones = {zone.lower(): zone for zone in available_timezones()}
        city = name.lower().replace(" ", "_")
        alike = [zone for key, zone in zones.items() if city in (key, key.rpartition("/")[2])]
        hint = f" Did you mean {alike[0]!r}?" if alike else suggest(name, zones.values())
        hint = hint if "mean" in hint else ""
        raise ValueError(f'not an IANA time zone such as "Europe/Paris".{hint}') from None
    return name


def _interval(total: float) -> float:
    if total < 1 or total % 1:
        raise ValueError("it must be a whole number of seconds, one or more")
    return total


Zone = Annotated[str, AfterValidator(_zone)]


class Schedule(Policy):
    """A cron expression in a zone, or a fixed interval. With neither there are no slots."""

    cron: Annotated[str, AfterValidator(_cron)] | None = None
    every: Annotated[Duration, AfterValidator(_interval)] | None = None
    tz: Zone | None = None

    @model_validator(mode="after")
    def _one_clock(self) -> Self:
        if self.cron and self.every:
            raise ValueError("it has both `cron` and `every`. Keep one")
        return self

    @property
    def is_scheduled(self) -> bool:
        return bool(self.cron or self.every)

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.tz or "UTC")

    def slots(self, after: float) -> Iterator[int]:
        """Yield the slots later than `after`, in order. All are seconds since the epoch."""
        if self.every:
            # Multiples of the interval: every scheduler agrees on them, and nothing can drift.
            interval = int(self.every)
            yield from count((int(after) // interval + 1) * interval, interval)
        elif self.cron:
            for moment in CronSim(self.cron, datetime.fromtimestamp(after, self.zone)):
                # Started inside a repeated hour, cronsim can step back in time.
                if moment.timestamp() > after:
                    yield int(moment.timestamp())

    def in_words(self) -> str:
        if self.cron:
            return f"{CronSim(self.cron, datetime.now(UTC)).explain()} ({self.zone})"
        return f"Every {in_words(self.every)}" if self.every else "On demand"
