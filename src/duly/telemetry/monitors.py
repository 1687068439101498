"""A job as a monitor of Sentry Crons, which counts in minutes."""

import math
import re

from duly.config import cron
from duly.config.schedules import Schedule
from duly.telemetry.ids import digest

_SLUG_LENGTH = 50
_MAX_MARGIN, _MAX_RUNTIME = 40_320, 10_080  # Sentry refuses more than 28 and 7 days


def slug(job: str) -> str:
    """Keep a name that is a valid slug. Any other gets a digest, so that no two jobs share a slug."""
    plain = re.sub(r"[^a-z0-9_]+", "-", job.lower()).strip("-_")
    if plain == job and len(job) <= _SLUG_LENGTH and not job.isdigit():
        return job
    return f"{plain[: _SLUG_LENGTH - 7] or 'job'}-{digest(job)[:6]}"


def config(schedule: Schedule, late_after: float) -> dict[str, object] | None:
    """Return None for a schedule that Sentry cannot follow."""
    if schedule.cron:
        fields = cron.normalize(schedule.cron).split()
        seconds = fields.pop(0) if len(fields) == 6 else "0"
        if not seconds.isdigit():
            return None
        timing: dict[str, object] = {"type": "crontab", "value": " ".join(fields)}
        late_after += schedule.offset + int(seconds)
    elif schedule.every and not schedule.every % 60:
        timing = {"type": "interval", "value": int(schedule.every // 60), "unit": "minute"}
    else:
        return None
    return {
        "schedule": timing,
        "timezone": schedule.zone.key,
        "checkin_margin": min(max(1, math.ceil(late_after / 60)), _MAX_MARGIN),
        # Steps have time limits of their own, and a run may rightly wait for days.
        "max_runtime": _MAX_RUNTIME,
    }
