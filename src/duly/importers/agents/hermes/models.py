"""Models of a Hermes Agent job. They also accept the short forms that people write by hand."""

import re
from datetime import datetime
from typing import Any

from pydantic import Field

from duly.importers.agents.records import Lowercase, NonNegative, Record, Words, aliases

_INTERVAL = re.compile(r"(?i)(?:every\s+)?(\d*)\s*(m|mins?|minutes?|h|hrs?|hours?|d|days?)")
_MINUTES = {"m": 1, "h": 60, "d": 1440}


class Timing(Record):
    kind: Lowercase = ""
    expr: str | None = aliases("expr", "cron", "expression")
    minutes: NonNegative | None = None
    run_at: datetime | None = None
    tz: str | None = aliases("tz", "timezone")


class Repeat(Record):
    times: int | None = None
    completed: int = 0


class Origin(Record):
    platform: str | None = None
    chat_id: str | None = None
    thread_id: str | None = None


class Job(Record):
    schedule: Timing
    description: str | None = None
    prompt: str = ""
    skills: Words = []
    model: str | None = None
    provider: Lowercase | None = None
    model_snapshot: str | None = None  # the default when the job was made, which it keeps to
    provider_snapshot: Lowercase | None = None
    base_url: str | None = None
    reasoning_effort: str | None = None
    enabled_toolsets: Words = []
    script: str | None = None
    interpreter: str | None = None
    no_agent: bool = False
    monitor_script: str | None = None
    monitor_url: str | None = None
    context_from: Words = []
    workdir: str | None = None
    repeat: Repeat = Field(default_factory=Repeat)
    deliver: Words | None = None
    failure_deliver: Words | None = None
    origin: Origin | None = None
    tz: str | None = aliases("tz", "timezone")
    next_run_at: datetime | None = None
    last_run_at: datetime | None = None

    @staticmethod
    def upgrade(raw: dict[str, object]) -> dict[str, Any]:
        if "schedule" not in raw and "cron" in raw:
            raw["schedule"] = raw.pop("cron")
        if isinstance(text := raw.get("schedule"), str):
            raw["schedule"] = _timing(text.strip())
        if (skill := raw.pop("skill", None)) and not raw.get("skills"):
            raw["skills"] = [skill]
        if isinstance(pinned := raw.get("model"), dict):
            raw |= {"model": None} | pinned
        for key in ("model", "provider", "base_url"):  # Hermes's agent sometimes quotes its nulls
            if str(raw.get(key)).lower() in ("null", "none"):
                raw.pop(key, None)
        if not isinstance(times := raw.get("repeat", {}), dict):
            raw["repeat"] = {"times": {"forever": None, "once": 1}.get(str(times), times)}
        if not isinstance(raw.get("origin", {}), dict):
            raw["made_by"] = raw.pop("origin")
        return raw


def _timing(text: str) -> dict[str, object]:
    if found := _INTERVAL.fullmatch(text):
        return {"minutes": int(found[1] or 1) * _MINUTES[found[2][0].lower()]}
    return {"run_at": text} if re.match(r"\d{4}-\d\d-\d\d", text) else {"expr": text}
