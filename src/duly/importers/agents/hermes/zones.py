"""Finds the zone of Hermes Agent's jobs, which name none of their own."""

from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

from duly.importers.agents.installation import Installation


def zone(hermes: Installation, jobs: list[object]) -> tuple[str, str | None]:
    """Return the zone, and a note for each job if it is only assumed."""
    if stated := hermes.variables.get("HERMES_TIMEZONE") or hermes.text("timezone"):
        return stated, None
    stamp = max(_stamps(jobs), default=None)
    if hermes.tz_is_given or not stamp or _is_in(stamp, hermes.tz):
        return hermes.tz, f"It followed its host's zone, which is taken to be {hermes.tz}."
    # Hermes writes its times with its zone's offset, and that is not this host's.
    names = sorted(available_timezones(), key=lambda x: (x != "UTC", "Etc/GMT" not in x, x))
    found = next((name for name in names if _is_in(stamp, name)), hermes.tz)
    return found, (
        f"Its stored times are at UTC{stamp:%z}, unlike this host's, so its zone is set to {found}. "
        "If your clocks change, import with --tz, or set `tz` to your own zone."
    )


def _stamps(jobs: list[object]) -> list[datetime]:
    """Return when the jobs last ran or, if none has, when they are due."""
    for key in ("last_run_at", "next_run_at"):
        found = []
        for job in (job for job in jobs if isinstance(job, dict)):
            with suppress(ValueError):
                found.append(datetime.fromisoformat(str(job.get(key))))
        if aware := [stamp for stamp in found if stamp.tzinfo and 2000 < stamp.year < 3000]:
            return aware
    return []


def _is_in(stamp: datetime, name: str) -> bool:
    return stamp.astimezone(ZoneInfo(name)).utcoffset() == stamp.utcoffset()
