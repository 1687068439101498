"""Times as the viewer reads them."""

import re
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

from markupsafe import Markup

from duly.operations.formatting import length_text

Moment = datetime | float
_DAYS = {-1: "Yesterday", 0: "Today", 1: "Tomorrow"}
_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


class Clock:
    def __init__(self, zone: ZoneInfo, now: float) -> None:
        self.zone, self.now = zone, now
        self.today = self.local(now).date()

    def local(self, moment: Moment) -> datetime:
        if isinstance(moment, datetime):
            return moment.astimezone(self.zone)
        return datetime.fromtimestamp(moment, self.zone)

    def text(self, moment: Moment, seconds: bool = False) -> str:
        at = self.local(moment)
        days = (at.date() - self.today).days
        day = _DAYS.get(days) or (
            f"{at:%a} {at.day} {at:%b}" if abs(days) < 180 else f"{at.day} {at:%b %Y}"
        )
        return f"{day} {at.hour:02}:{at.minute:02}" + (f":{at.second:02}" if seconds else "")

    def at(self, moment: Moment | None, seconds: bool = False) -> Markup:
        return self._tag(moment, self.text(moment, seconds)) if moment else Markup()

    def relative(self, moment: Moment | None) -> Markup:
        if not moment:
            return Markup()
        ahead = self.local(moment).timestamp() - self.now
        unit, size = next(((x, n) for x, n in _UNITS if abs(ahead) >= 1.5 * n), _UNITS[-1])
        length = f"{abs(ahead) / size:.0f}{unit}"
        return self._tag(moment, f"in {length}" if ahead > 0 else f"{length} ago")

    def took(self, start: datetime | None, end: datetime | None) -> str:
        if not start:
            return ""
        return length_text((end.timestamp() if end else self.now) - start.timestamp())

    def localize(self, reason: str) -> str:
        """Rewrite each "until ... UTC" in a run's reason into the viewer's zone."""

        def local(found: re.Match[str]) -> str:
            with suppress(ValueError, OverflowError):  # a step's own text may only look like a time
                return self.text(datetime.fromisoformat(f"{found[1]}Z"), seconds=True)
            return found[0]

        return re.sub(r"(?<=until )(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC", local, reason)

    def _tag(self, moment: Moment, text: str) -> Markup:
        exact = self.local(moment).isoformat(" ", "seconds")
        return Markup(f'<time datetime="{exact}" title="{exact}">{text}</time>')
