"""The schedules of Hermes Agent and nanobot, whose cron expressions are croniter's."""

import re
import time
from datetime import UTC, datetime

from duly.config.durations import in_words
from duly.importers.entry import Entry, Unsupported

_DAYS = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"]
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
# Of minute, hour, day, month and weekday: the first value, the last, and their names.
_FIELDS = [(0, 59, []), (0, 23, []), (1, 31, []), (1, 12, _MONTHS), (0, 6, _DAYS)]


def iso(moment: datetime) -> str:
    return moment.replace(tzinfo=moment.tzinfo or UTC).isoformat(timespec="seconds")


def once(moment: datetime, entry: Entry) -> dict[str, object]:
    if datetime.fromisoformat(at := iso(moment)).timestamp() > time.time():
        return {"at": at}
    entry.notes.append("Its time has passed, so it will not fire. `duly run` can start it.")
    return {"at": at, "catch_up": "none"}


def every(seconds: float, anchor: datetime | None, entry: Entry) -> dict[str, object]:
    if seconds % 1:
        entry.notes.append(f"Its interval of {seconds * 1000:.0f} ms is rounded to whole seconds.")
    return {"every": in_words(max(1, round(seconds))), "anchor": anchor and iso(anchor)}


def after_last_run(seconds: float, due: datetime | None, entry: Entry) -> dict[str, object]:
    entry.notes.append(
        "Its interval counted from the end of its last run, and so drifted. It now keeps time."
    )
    entry.incidental.add("anchor")
    return every(seconds, due, entry)


def croniter(text: str, entry: Entry) -> dict[str, object]:
    """Return an expression with the meaning that croniter gives it."""
    fields, offset = text.split(), None
    if len(fields) == 7 and (year := fields.pop()) != "*":
        raise Unsupported(f"its schedule {text!r} is only for the year {year}")
    if len(fields) not in (5, 6):
        return {"cron": text}  # a macro, or else a fault that the job's check reports
    seconds = fields.pop() if len(fields) == 6 else None
    fields = [_field(x, *bounds) for x, bounds in zip(fields, _FIELDS, strict=True)]
    if "*" not in (fields[2], fields[4]):  # either may match, even if one starts with a star
        fields[2], fields[4] = fields[2].replace("*", "1-31"), fields[4].replace("*", "0-6")
    if seconds and seconds.isdecimal() and int(seconds) < 60:
        offset = in_words(int(seconds)) if int(seconds) else None
    elif seconds:
        fields.insert(0, seconds)
    if seconds:
        entry.notes.append(
            f"The last of the six fields of {text!r} was read as seconds, as before."
        )
    return {"cron": " ".join(fields), "offset": offset}


def _field(text: str, first: int, last: int, names: list[str]) -> str:
    def number(word: str) -> int:
        return int(word) if word.isdecimal() else names.index(word.lower()) + first

    def term(part: str) -> str:
        part = re.sub(r"(?i)^l(\d)$", r"\1L", part)  # the month's last such weekday
        if not (span := re.fullmatch(r"(\w+)-(\w+)(/\d+)?", part)):
            return part
        try:
            start, end = number(span[1]), number(span[2])
        except ValueError:
            return part
        if start < end:
            return part
        if span[3] or start == end:
            raise Unsupported(f"versions of croniter disagree on the range {part}. Write a list")
        return ",".join(map(str, [*range(start, last + 1), *range(first, end + 1)]))

    return ",".join(map(term, text.replace("?", "*").split(",")))
