"""Publishes jobs as RedBeat entries, and turns their due slots into runs."""

import hashlib
import json
import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from celery.schedules import schedule as interval
from redbeat.decoder import RedBeatJSONEncoder

from duly.celery.engine import Engine
from duly.jobs.catalogue import Catalogue, Job
from duly.jobs.slots import due_slots, run_id
from duly.ledger import Launch, values
from duly.ledger.timetable import Due, Timetable
from duly.policies.schedules import Schedule

logger = logging.getLogger("duly")

_RUNS_A_SCRIPT = 200


class Clock:
    def __init__(self, engine: Engine, redbeat: Any) -> None:
        """`redbeat` is RedBeat's configuration, which names its keys."""
        self._engine, self._redbeat = engine, redbeat
        self.timetable = Timetable(engine.ledger.link, redbeat.schedule_key)

    def publish(self, catalogue: Catalogue) -> None:
        """Make the published jobs those of `catalogue`. What could not be read is left alone."""
        now = self._engine.ledger.history.now()
        jobs = {n: job for n, job in catalogue.jobs.items() if job.policy.is_scheduled}
        removals = [
            {"name": name, "key": self._redbeat.key_prefix + name, "remove": True}
            for name, source in self.timetable.published().items()
            if name not in jobs
            and name not in catalogue.faulty_jobs
            and source not in catalogue.faulty_files
        ]
        entries = [self._entry(job, now) for job in jobs.values()]
        self.timetable.publish([*entries, *removals], self._redbeat.lock_key)

    def _entry(self, job: Job, now: float) -> dict[str, Any]:
        launch, policy = job.launch(self._engine), job.policy
        self._engine.ledger.graphs.store(launch.graph)
        clock = {
            "cron": policy.cron,
            "every": policy.every,
            "tz": policy.tz if policy.cron else None,
        }
        details: dict[str, Any] = {
            "clock": clock,
            "catch_up": policy.catch_up,
            "source": job.source,
        }
        details |= {"graph": launch.graph.hash, "arguments": launch.arguments.decode()}
        details |= {"gates": launch.gates, "priority": launch.priority}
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
            "source": job.source,
            "definition": definition,
            "version": hashlib.sha256(definition.encode()).hexdigest()[:16],
            "clock": json.dumps(clock),
            "first": next(policy.slots(now)),
        }

    def fire(self, entries: Sequence[Due], now: float) -> None:
        """Record the due slots of these jobs. It is safe for any number of schedulers to try."""
        firings: list[dict[str, Any]] = []
        fields: dict[str, values.Fields] = {}
        runs = 0
        for index, entry in enumerate(entries, 1):
            try:
                firings.append(self._firing(entry, now, fields))
                runs += len(firings[-1]["runs"])
            except (ValueError, LookupError, TypeError) as error:
                logger.error(
                    "Entry %s cannot be read: %r. Restart beat to publish it anew.",
                    entry.key,
                    error,
                )
                self.timetable.postpone(entry.key, -1)  # RedBeat's mark for "never"
            if runs >= _RUNS_A_SCRIPT or index == len(entries):
                for run in self.timetable.fire(firings, fields):
                    logger.info("Recorded %s.", run)
                firings, fields, runs = [], {}, 0

    def _firing(self, entry: Due, now: float, fields: dict[str, values.Fields]) -> dict[str, Any]:
        definition = json.loads(entry.definition or b"")
        name, job = definition["name"], definition["options"]["duly"]
        schedule = Schedule.model_construct(**job["clock"])
        slots, following = due_slots(schedule, job["catch_up"], int(entry.at), now)
        gates = job["gates"]
        if job["catch_up"] == "all" and len(slots) > 1:  # they would skip one another
            gates = [gate | {"skips": False} for gate in gates]
        graph = self._engine.ledger.graphs.load(job["graph"])
        launch = Launch(name, graph, job["arguments"].encode(), gates, job["priority"])
        runs = []
        for slot in slots:
            run = run_id(name, slot.at)
            spec = launch.spec(run, fields.setdefault(run, {})) | {"slot": slot.at}
            runs.append(spec | ({"skipped": slot.missed} if slot.missed else {}))
        meta = {"last_run_at": datetime.fromtimestamp(slots[-1].at, UTC)}
        return {
            "entry": entry.key,
            "version": entry.version,
            "due": entry.at,
            "runs": runs,
            "next": following,
            "meta": json.dumps(meta, cls=RedBeatJSONEncoder),
        }
