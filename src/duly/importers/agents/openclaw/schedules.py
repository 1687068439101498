"""OpenClaw's schedules as duly's. Its cron expressions are croner's, which are not Vixie's."""

import hashlib
import re

from duly.config.durations import in_words
from duly.importers.agents import timing as shared
from duly.importers.agents.openclaw.models import Automation, Timing
from duly.importers.entry import Entry, Unsupported
from duly.importers.zones import meets_clock_change

_WEEKS = ["1-7", "8-14", "15-21", "22-28"]
_TOP_OF_THE_HOUR = re.compile(r"(0 )?0 (\S*,)?[*?]\S*( \S+){3}")
_DEFAULT_STAGGER_MS = 300_000


def schedule(job: Automation, id: str | None, tz: str, entry: Entry) -> dict[str, object]:
    """Return the options that give a job its times. `tz` is the zone of OpenClaw's host."""
    timing = job.schedule
    if timing.kind in ("on-exit", "stream"):
        raise Unsupported(f"it is started by a watched process ({timing.kind}), and not by a clock")
    if timing.kind in ("cron", "") and timing.expr:
        entry.next_run = None if timing.tz else job.next_run_at_ms
        return _cron(timing, timing.expr, id, tz, entry.notes)
    zone = {"tz": timing.tz or tz}
    if timing.kind in ("every", "") and timing.every_ms:
        anchor = timing.anchor_ms or job.created_at_ms
        return shared.every(timing.every_ms / 1000, anchor, entry) | zone
    if timing.kind in ("at", "") and timing.at:
        return shared.once(timing.at, entry) | zone
    raise Unsupported(
        f"its schedule of kind {timing.kind!r} is not cron with `expr`, every with `everyMs`, "
        "or at with `at`"
    )


def _cron(
    timing: Timing, text: str, id: str | None, tz: str, notes: list[str]
) -> dict[str, object]:
    fields, offset = text.split(), 0
    if len(fields) == 7 and (year := fields.pop()) != "*":
        raise Unsupported(
            f"its schedule {text!r} is only for the year {year}, and duly's have no years"
        )
    if len(fields) == 6 and re.fullmatch(r"[0-5]?\d", fields[0]):
        offset = int(fields.pop(0))  # five fields fire once on the night of a clock change
    if len(fields) >= 5:
        if "?" in fields[-3::2] and "*" not in fields[-3::2] and not fields[-1].startswith("+"):
            notes.append(f"OpenClaw fires {text!r} every day, because of the ?. So does this.")
        fields[-3], fields[-1] = _days(fields[-3], fields[-1])
    cron, zone = " ".join(fields).replace("?", "*"), timing.tz or tz
    window = timing.stagger_ms
    if window is None and _TOP_OF_THE_HOUR.fullmatch(" ".join(text.split())):
        window = _DEFAULT_STAGGER_MS
    if id and window and window > 1:
        offset += int.from_bytes(hashlib.sha256(id.encode()).digest()[:4]) % int(window) // 1000
        notes.append("`offset` is the delay by which OpenClaw staggered it.")
    if not timing.tz:
        notes.append(f"It followed the zone of OpenClaw's host, which is taken to be {tz}.")
    if meets_clock_change(cron, zone):
        notes.append(
            "When clocks change, OpenClaw drops a time that is skipped and runs a repeated one "
            "once. duly runs a fixed time once that day, and a wildcard by real time."
        )
    later = in_words(offset) if offset else None
    return {"cron": cron, "tz": zone, "offset": later, "exact": window == 0 or None}


def _days(of_month: str, of_week: str) -> tuple[str, str]:
    """To croner either field may match, unless one is a bare * or a + asks for both."""
    both, of_week = of_week.startswith("+"), of_week.lstrip("+").upper().replace("#L", "L")
    if "*" in (of_month, of_week) or (both and {of_month[:1], of_week[:1]} & {"*", "?"}):
        return of_month, of_week
    if not both:
        return re.sub(r"^[*?]", "1-31", of_month), re.sub(r"^[*?]", "0-6", of_week)
    if of_month in _WEEKS and of_week.isalnum():
        return "*", f"{of_week}#{_WEEKS.index(of_month) + 1}"
    raise Unsupported(
        f"it needs both day {of_month} of the month and day {of_week} of the week. Add it with "
        "one of them, and a `when` check for the other"
    )
