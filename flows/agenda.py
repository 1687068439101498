"""Sources: the coming meetings of an iCalendar feed, with recurring ones worked out."""

import os
import re
from datetime import date, datetime, timedelta
from typing import Any

from pydantic import BaseModel

from duly import slot_time, step
from flows.http import PASSING, request


class Meeting(BaseModel):
    title: str
    start: str  # local time, or a date alone for a whole day
    place: str
    people: list[str]
    notes: str


@step(needs="CALENDAR_URL", autoretry_for=PASSING, retry_backoff=10)
def two_days() -> list[Meeting]:
    return meetings(hours=48)


@step(needs="CALENDAR_URL", autoretry_for=PASSING, retry_backoff=10)
def one_day() -> list[Meeting]:
    return meetings(hours=24)


def meetings(hours: int) -> list[Meeting]:
    import icalendar
    import recurring_ical_events

    url = re.sub(r"^webcal:", "https:", os.environ["CALENDAR_URL"])  # as iCloud writes its links
    calendar = icalendar.Calendar.from_ical(request("GET", url).content)
    now = slot_time()
    events = recurring_ical_events.of(calendar).between(now, now + timedelta(hours=hours))
    found = [_meeting(event, now) for event in events if event.get("STATUS") != "CANCELLED"]
    return sorted(found, key=lambda meeting: meeting.start)


def _meeting(event: Any, now: datetime) -> Meeting:
    start: date = event.start
    if isinstance(start, datetime) and start.tzinfo:
        start = start.astimezone(now.tzinfo)
    return Meeting(
        title=event.get("SUMMARY", ""),
        start=f"{start:%Y-%m-%d %a %H:%M}"
        if isinstance(start, datetime)
        else f"{start:%Y-%m-%d %a}",
        place=event.get("LOCATION", ""),
        people=[person.name or person.email for person in event.attendees],
        notes=event.get("DESCRIPTION", "")[:2000],
    )
