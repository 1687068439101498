"""Stores schedules as RedBeat entries, and turns their due slots into runs."""

import hashlib
import json
import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import takewhile
from typing import Any

from celery.schedules import schedule as interval
from pydantic_core import from_json
from redbeat.decoder import RedBeatJSONEncoder
from redbeat.schedulers import RedBeatConfig

from duly.config.durations import in_words
from duly.config.schedules import Schedule
from duly.ledger import Ledger, NewRun, values
from duly.ledger.runs import spec_of
from duly.ledger.timetable import Due, Timetable
from duly.schedule.slots import NEVER, CatchUp, due_slots, run_id

logger = logging.getLogger("duly")

_RUNS_PER_SCRIPT = 200
_CLOCK_SLACK = 2  # seconds; a smaller step back is waited out
_schedule = lru_cache(maxsize=4096)(Schedule.model_validate_json)
_due_slots = lru_cache(maxsize=256)(due_slots)  # jobs that are due together often share a schedule


@dataclass(frozen=True)
class Entry:
    """A run to start at each slot of a schedule."""

    run: NewRun
    schedule: Schedule
    task: str  # what RedBeat's own tools show for it
    sources: list[str]  # the jobs and files that it is made from
    catch_up: CatchUp
    max_late: float | None
    paused: bool
    since: float | None = None  # its slots count from then, and not from when it is published


class Entries:
    def __init__(self, ledger: Ledger, redbeat: RedBeatConfig) -> None:
        self._ledger, self._prefix = ledger, redbeat.key_prefix
        self.timetable = Timetable(ledger.connection, redbeat.schedule_key)

    def publish(self, entries: Sequence[Entry] = (), removed: Collection[str] = ()) -> None:
        """Add or replace some entries, and remove others by name."""
        now = self._ledger.history.now()
        self._ledger.graphs.store(*(graph for entry in entries for graph in entry.run.graphs()))
        stored = [self._stored(entry, now) for entry in entries]
        stored += [{"name": name, "key": self._prefix + name, "remove": True} for name in removed]
        # Changing a schedule resets its next slot, so the slots that are due are recorded first.
        clocks = {entry["key"]: entry.get("clock") for entry in stored}
        why = "missed: the job was changed or removed before a scheduler saw it"
        while stale := [
            x
            for x in self.timetable.due_among(list(clocks), now)
            if x.version and x.clock != clocks[x.key]
        ]:
            self.fire(stale, now, why)
        self.timetable.publish(stored, self._prefix)

    def _stored(self, entry: Entry, now: float) -> dict[str, Any]:
        name, schedule, clock = entry.run.name, entry.schedule, json.dumps(entry.schedule.timing())
        details = {"catch_up": entry.catch_up, "max_late": entry.max_late, "paused": entry.paused}
        run = {"run": entry.run.template(), "arguments": entry.run.arguments.decode()}
        # RedBeat can store only Celery's schedules, which lose the zone and misread cron's days.
        # So the entry has a placeholder, and the real schedule is among its options.
        definition = json.dumps(
            {
                "name": name,
                "task": entry.task,
                "schedule": interval(schedule.every or 86_400),
                "options": {"duly": {**details, "clock": clock, **run}},
            },
            cls=RedBeatJSONEncoder,
        )
        return {
            "name": name,
            "key": self._prefix + name,
            "parts": json.dumps(entry.sources),
            "definition": definition,
            "version": hashlib.sha256(definition.encode()).hexdigest()[:16],
            "clock": clock,
            "first": next(
                schedule.slots(0 if schedule.at else min(entry.since or now, now)), NEVER
            ),
        }

    def fire(self, entries: Sequence[Due], now: float, missed: str | None = None) -> None:
        """Record the due slots of these jobs. It is safe for any number of schedulers to try."""
        firings: list[dict[str, Any]] = []
        fields: dict[str, values.Fields] = {}
        runs = 0
        for index, entry in enumerate(entries, 1):
            try:
                firings.append(_firing(entry, now, missed, fields))
                runs += len(firings[-1]["runs"])
            except (ValueError, LookupError, TypeError) as error:
                logger.error("Entry %s cannot be read: %r. Restart beat.", entry.key, error)
                self.timetable.postpone(entry.key, -1)  # RedBeat's mark for "never"
            if runs >= _RUNS_PER_SCRIPT or index == len(entries):
                for run in self.timetable.fire(firings, fields):
                    logger.info("Recorded %s.", run)
                firings, fields, runs = [], {}, 0

    def follow_clock(self, now: float) -> bool:
        """If the clock has gone back, have each job go on from the present. Say whether it had."""
        if (latest := self.timetable.latest_time()) < now + _CLOCK_SLACK:
            return False
        logger.warning("The clock has gone back by %s.", in_words(round(latest - now)))
        names = {self._prefix + name: name for name in self._ledger.jobs.published()}
        for entry in self.timetable.due_among(list(names), math.inf):
            if entry.clock:
                schedule, name = _schedule(entry.clock), names[entry.key]
                if (next_slot := next(schedule.slots(now), NEVER)) < entry.at:
                    cut = self._cut(name, schedule, next_slot)
                    self.timetable.reschedule(name, entry.key, next_slot, cut)
        self.timetable.reset_latest_time(now)
        return True

    def _cut(self, name: str, schedule: Schedule, next_slot: int) -> dict[str, object] | None:
        """Return what is left of a record of several slots that reaches into the future."""
        record = self._ledger.history.range_over(name, next_slot)
        if not record or record["slot"] == next_slot:
            return None
        past = [record["slot"], *takewhile(next_slot.__gt__, schedule.slots(record["slot"]))]
        return {"id": record["id"], "slots": len(past), "last_slot": past[-1]}


def _firing(
    entry: Due, now: float, missed: str | None, fields: dict[str, values.Fields]
) -> dict[str, object]:
    job = from_json(entry.definition or b"")["options"]["duly"]
    template, name, runs = job["run"], job["run"]["name"], []
    slots, next_slot = _due_slots(
        _schedule(job["clock"]), job["catch_up"], job["max_late"], int(entry.at), now
    )
    if (
        job["catch_up"] == "all"
        and (len(slots) > 1 or next_slot <= now)
        and "semaphores" in template
    ):
        # Slots that are caught up together would otherwise skip or replace one another.
        template = template | {
            "semaphores": [semaphore | {"overlap": "queue"} for semaphore in template["semaphores"]]
        }
    for slot in slots:
        run = run_id(name, slot.at)
        spec = spec_of(template, job["arguments"].encode(), run, fields.setdefault(run, {}))
        spec["slot"] = slot.at
        if why := missed or slot.missed:
            spec["missed"] = why
        runs.append(
            spec | ({"slots": slot.count, "last_slot": slot.last} if slot.count > 1 else {})
        )
    meta = {"last_run_at": datetime.fromtimestamp(slots[-1].at, UTC)}
    return {
        "entry": entry.key,
        "version": entry.version,
        "due": entry.at,
        "paused": job["paused"],
        "runs": runs,
        "next": next_slot,
        "meta": json.dumps(meta, cls=RedBeatJSONEncoder),
    }
