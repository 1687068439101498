"""Publishes jobs as RedBeat entries, and turns their due slots into runs."""

import hashlib
import json
import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from celery.schedules import schedule as interval
from pydantic_core import from_json
from redbeat.decoder import RedBeatJSONEncoder

from duly.celery.engine import Engine
from duly.errors import UsageError
from duly.jobs.catalogue import Catalogue
from duly.jobs.job import Job
from duly.jobs.needs import is_off
from duly.jobs.slots import NEVER, due_slots, run_id
from duly.ledger import values
from duly.ledger.runs import spec_of
from duly.ledger.timetable import Due, Timetable
from duly.policies.schedules import Schedule

logger = logging.getLogger("duly")

_RUNS_A_SCRIPT = 200
_schedule = lru_cache(maxsize=4096)(Schedule.model_validate_json)
_due_slots = lru_cache(maxsize=256)(due_slots)  # jobs that are due together share their clock


class Clock:
    def __init__(self, engine: Engine, redbeat: Any) -> None:
        """`redbeat` is RedBeat's configuration, which names its keys."""
        self._engine, self._redbeat = engine, redbeat
        self.timetable = Timetable(engine.ledger.link, redbeat.schedule_key)
        self._published: dict[str, object] = {}  # so that an edit costs only the jobs it changed

    def publish(self, catalogue: Catalogue | None, *, afresh: bool = False) -> None:
        """Make the published jobs those of `catalogue`. What could not be read is left alone."""
        if catalogue is None:
            return self.timetable.publish([], self._redbeat.key_prefix)
        ledger, before = self._engine.ledger, {} if afresh else self._published
        now, stored = ledger.history.now(), ledger.jobs.published()
        faulty = {*catalogue.faulty_files, *catalogue.faulty_jobs}
        # An entry holds the jobs that follow it, so a fault in any of them leaves it as it was.
        unread = {name for name, parts in stored.items() if not faulty.isdisjoint(parts)}
        jobs = {x.name: x for x in catalogue.jobs.values() if x.policy.is_scheduled and not x.lacks}
        entries, graphs, published = [], [], {}
        for name, job in jobs.items():
            published[name] = None if name in unread else _fingerprint(job)
            if name not in unread and (before.get(name) != published[name] or name not in stored):
                try:
                    launch = job.launch(self._engine)
                except UsageError as error:
                    logger.error("%s: job %r: %s", job.source, name, error)
                    continue
                graphs += launch.graphs()
                entries.append(self._entry(job, launch.template(), launch.arguments, now))
        gone = stored.keys() - jobs.keys() - unread
        for off in (x for x in map(catalogue.jobs.get, gone) if x and x.lacks):
            logger.warning("%s", why := is_off(off.name, off.lacks))
            ledger.notices.post(f"off:{off.name}", off.name, f"it no longer fires. {why}")
        for name in ledger.notices.names("off:") & jobs.keys():
            ledger.notices.clear(f"off:{name}")
        entries += [{"name": x, "key": self._redbeat.key_prefix + x, "remove": True} for x in gone]
        ledger.graphs.store(*graphs)
        # A job that loses its clock loses its cursor, so the slots that are due are recorded first.
        clocks = {entry["key"]: entry.get("clock") for entry in entries}
        while stale := [
            x
            for x in self.timetable.due_among(list(clocks), now)
            if x.version and x.clock != clocks[x.key]
        ]:
            self.fire(
                stale, now, "missed: the job was changed or removed before a scheduler saw it"
            )
        self.timetable.publish(entries, self._redbeat.key_prefix)
        self._published = published
        return None

    def _entry(
        self, job: Job, template: dict[str, Any], arguments: bytes, now: float
    ) -> dict[str, Any]:
        policy, clock = job.policy, json.dumps(job.policy.clock())
        details = policy.model_dump(include={"catch_up", "max_late", "paused"})
        details |= {"clock": clock, "run": template, "arguments": arguments.decode()}
        # RedBeat can store only Celery's schedules, which lose the zone and misread cron's days.
        # So the entry has a stand-in, and the real one is among its options.
        definition = json.dumps(
            {
                "name": job.name,
                "task": policy.flow or job.name,
                "schedule": interval(policy.every or 86_400),
                "options": {"duly": details},
            },
            cls=RedBeatJSONEncoder,
        )
        return {
            "name": job.name,
            "key": self._redbeat.key_prefix + job.name,
            "parts": json.dumps(_parts(job)),
            "definition": definition,
            "version": hashlib.sha256(definition.encode()).hexdigest()[:16],
            "clock": clock,
            "first": next(policy.slots(0 if policy.at else now), NEVER),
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
            if runs >= _RUNS_A_SCRIPT or index == len(entries):
                for run in self.timetable.fire(firings, fields):
                    logger.info("Recorded %s.", run)
                firings, fields, runs = [], {}, 0


def _parts(job: Job) -> list[str]:
    """Return the jobs and files that an entry is made from."""
    return [job.name, job.source, *(part for other in job.followers for part in _parts(other))]


def _fingerprint(job: Job) -> object:
    return job.policy, job.source, job.settings, list(map(_fingerprint, job.followers))


def _firing(
    entry: Due, now: float, missed: str | None, fields: dict[str, values.Fields]
) -> dict[str, Any]:
    job = from_json(entry.definition or b"")["options"]["duly"]
    template, name, runs = job["run"], job["run"]["name"], []
    slots, following = _due_slots(
        _schedule(job["clock"]), job["catch_up"], job["max_late"], int(entry.at), now
    )
    if job["catch_up"] == "all" and (len(slots) > 1 or following <= now) and "gates" in template:
        # Slots that are caught up together would otherwise skip or replace one another.
        template = template | {"gates": [gate | {"overlap": "queue"} for gate in template["gates"]]}
    for slot in slots:
        run = run_id(name, slot.at)
        spec = spec_of(template, job["arguments"].encode(), run, fields.setdefault(run, {}))
        spec |= {"slot": slot.at} | ({"missed": why} if (why := missed or slot.missed) else {})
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
        "next": following,
        "meta": json.dumps(meta, cls=RedBeatJSONEncoder),
    }
