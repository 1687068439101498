"""Keeps the published jobs in sync with the files and the dynamic jobs, from a thread of its own.

Reading thousands of jobs takes seconds, and no slot should wait for that.
"""

import logging
import math
import threading
import time
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace

from duly.celery.engine import Engine
from duly.config.snapshot import REFUSED
from duly.config.watcher import JOBS, POLICIES, Watcher
from duly.config.workspace import host_name
from duly.errors import Unavailable, UsageError
from duly.jobs import dynamic, editing, identity, ownership, watchdog
from duly.jobs.dynamic import DynamicJobs
from duly.jobs.health_records import HealthRecords
from duly.jobs.job import Job
from duly.jobs.needs import off_error
from duly.jobs.pausing import skip_queued_slots
from duly.jobs.registry import JobRegistry
from duly.schedule.entries import Entries, Entry
from duly.schedule.services import SchedulerService
from duly.secrets import redact

logger = logging.getLogger("duly")
_POLL_SECONDS = 0.3
_RELOAD_SECONDS = 15  # time enough for a scheduler with new code to take over
_NOTICE = "configuration"


def check_owner(engine: Engine, registry: JobRegistry) -> None:
    """Refuse to publish over the jobs of another workspace."""
    if not registry.faulty_files:
        jobs = {*registry.jobs, *registry.faulty_jobs}
        ownership.check(engine.ledger.connection, _scheduler_name(engine), jobs)


def _scheduler_name(engine: Engine) -> str:
    return host_name(engine.workspace) if engine.workspace else f"the app {engine.app.main}"


class Publisher(SchedulerService):
    def __init__(self, engine: Engine, entries: Entries) -> None:
        super().__init__(engine, entries)
        # However long a checkout takes: a job whose file is missing for a moment would be removed.
        self._watcher = Watcher(engine.workspace, JOBS, POLICIES, max_wait=math.inf)
        self._data_lost = threading.Event()
        self._owns, self._started = False, time.time()
        self._problems: list[str] = []
        self._told: list[str] | None = None  # those of them that the inbox has
        self._registry: JobRegistry | None = None
        self._all: JobRegistry | None = None  # that, with the dynamic jobs
        self._published: dict[str, object] = {}  # so that an edit costs only the jobs it changed

    def start(self) -> None:
        """Publish now, since this is a deploy, and from then on whenever a file changes."""
        self._publish_changes()
        threading.Thread(target=self._watch, name="publisher", daemon=True).start()

    def on_data_loss(self) -> None:
        self._data_lost.set()

    def publish(self, registry: JobRegistry) -> None:
        """Make the published jobs those of `registry`. What could not be read is left alone."""
        faulty, files = {*registry.faulty_files, *registry.faulty_jobs}, registry.files
        defined = {k: identity.define(x, files.sources[k]) for k, x in files.policies.items()}
        # A job that has a dynamic job's name is faulty, and must not be taken for a renamed one.
        for name in dynamic.rows_of(self.engine.ledger.connection, defined):
            del defined[name]
            faulty.add(name)
        blank = {file for file, text in registry.config.beat.items() if not text.strip()}
        if (
            identity.follow(self.engine.ledger, defined, faulty, blank)
            and registry.settings.stagger
        ):
            registry = JobRegistry.read(self.engine, registry)  # with the offsets that they had
        self._publish_jobs(self._with_dynamic(registry))

    def publish_dynamic(self) -> None:
        """Publish the dynamic jobs that have been put or removed since it last looked."""
        if not (self._registry and (before := self._all)):
            return
        if (now := self._with_dynamic(self._registry)) is not before:
            names = before.jobs.keys() | now.jobs.keys() | before.faulty_jobs.keys()
            changed = {x for x in names if now.jobs.get(x, x) is not before.jobs.get(x)}
            self._publish_jobs(now, changed)

    def _with_dynamic(self, files: JobRegistry) -> JobRegistry:
        known = self._all.dynamic if self._all else DynamicJobs()
        self._registry = files
        self._all = files.with_dynamic(known.refreshed(self.engine.ledger.connection), self._all)
        return self._all

    def _publish_jobs(self, registry: JobRegistry, only: Collection[str] | None = None) -> None:
        ledger, faulty = self.engine.ledger, {*registry.faulty_files, *registry.faulty_jobs}
        stored = ledger.jobs.published(only)
        # An entry includes the jobs that run `after` it, so an error in any keeps the old entry.
        unread = {name for name, sources in stored.items() if not faulty.isdisjoint(sources)}
        chosen = registry.jobs.values() if only is None else map(registry.jobs.get, only)
        jobs = {x.name: x for x in chosen if x and x.policy.is_scheduled and not x.lacks}
        rows, entries = registry.dynamic.rows, []
        published = {
            name: (_fingerprint(job), rows.get(name))
            for name, job in jobs.items()
            if name not in unread
        }
        unseen = HealthRecords(ledger.connection).unknown(rows.keys() & jobs.keys() - stored.keys())
        for name, fingerprint in published.items():
            if self._published.get(name) != fingerprint or name not in stored:
                try:
                    # A new dynamic job's slots count from when it was put, however late this is.
                    since = rows[name].since / 1000 if name in unseen else None
                    entries.append(replace(self._entry(jobs[name]), since=since))
                except UsageError as error:
                    logger.error("%s: job %r: %s", jobs[name].source, name, error)
        gone = stored.keys() - jobs.keys() - unread
        for off in (x for x in map(registry.jobs.get, gone) if x and x.lacks):
            logger.warning("%s", off_error(off.name, off.lacks))
        self.entries.publish(entries, gone)
        edited = (
            x
            for x, fingerprint in published.items()
            if self._published.get(x, fingerprint) != fingerprint
        )
        skip_queued_slots(ledger, {name for name in edited if jobs[name].policy.paused})
        watchdog.watch(registry, only)
        for name in list(self._published) if only is None else only:
            self._published.pop(name, None)
        self._published |= published

    def _entry(self, job: Job) -> Entry:
        policy, run = job.policy, job.prepare_run(self.engine)
        task, sources = policy.flow or job.name, _sources(job)
        return Entry(run, policy, task, sources, policy.catch_up, policy.max_late, policy.paused)

    def _watch(self) -> None:
        while True:
            self._data_lost.wait(_POLL_SECONDS)
            try:
                self._publish_changes()
            except Unavailable:
                time.sleep(_POLL_SECONDS)
            except Exception:
                logger.exception("The jobs could not be published, and go on as they were.")

    def _publish_changes(self) -> None:
        if self._data_lost.is_set():
            self._data_lost.clear()
            self._watcher.reset()
            self._owns, self._published, self._told = False, {}, None
        if self._watcher.changed():
            workspace = self.engine.workspace
            with editing.locked(workspace.root / "beat") if workspace else nullcontext():
                self._read()
                self._publish()
        else:
            try:
                self.publish_dynamic()
            except Unavailable:
                self._data_lost.set()
                raise
        if (problems := self._all_problems()) != self._told:
            self._tell(problems)

    def _all_problems(self) -> list[str]:
        jobs = self._all
        faulty = jobs.faulty_jobs.items() if jobs else ()
        return self._problems + [why for name, why in faulty if jobs and name in jobs.dynamic.rows]

    def _publish(self) -> None:
        try:
            if self._registry and not self._owns:
                self._take_over(self._registry)
            self.publish(self._registry) if self._registry else self.entries.publish()
        except Unavailable:
            self._data_lost.set()
            raise

    def _tell(self, problems: list[str]) -> None:
        """Raise one alert for as long as the files have a fault, and another when they have none."""
        ledger, workspace, text = self.engine.ledger, self.engine.workspace, ""
        if problems:
            # A job may name a flow that has only just been written, and is not loaded here.
            code = workspace.stamps("flows/**/*.py") if workspace else []
            since = max(self._started, (now := time.time()) - _RELOAD_SECONDS)
            if any(since < at / 1e9 <= now for _, at, _ in code):
                return
            first, *more = problems
            refused = self._registry and self._registry.config.refused
            parts = [
                first,
                f"`duly list` has {len(more):,} more." * bool(more),
                REFUSED * bool(refused),
            ]
            text = redact(" ".join(filter(None, parts)))
        # Kept apart from the inbox, so that an alert which is dismissed stays so.
        if text != ledger.jobs.fault():
            if text:
                ledger.notices.post(_NOTICE, _NOTICE, text)
            else:
                ledger.notices.recover(_NOTICE, _NOTICE, "it is fixed, and all edits are in force")
            ledger.jobs.set_fault(text)
        self._told = problems

    def _read(self) -> None:
        try:
            self._registry = JobRegistry.read(self.engine, self._registry)
            problems = self._registry.problems
        except Unavailable:  # staggering reads the ledger
            self._watcher.reset()
            raise
        except UsageError as error:
            problems = [f"{error} Until that is fixed, the jobs go on as they were."]
        for problem in problems:
            if problem not in self._problems:
                logger.error("%s", problem)
        self._problems = problems
        if problems:
            self._watcher.retry()

    def _take_over(self, registry: JobRegistry) -> None:
        workspace, connection = self.engine.workspace, self.engine.ledger.connection
        try:
            if workspace or any(job.policy.is_scheduled for job in registry.jobs.values()):
                connection.check_for_work()
            if workspace is None or workspace.outside_url():
                check_owner(self.engine, registry)
        except UsageError:
            self._watcher.reset()  # so that another start() tries again
            raise
        ownership.record(connection, _scheduler_name(self.engine))
        self._owns = True


def _sources(job: Job) -> list[str]:
    """Return the jobs and files that an entry is made from."""
    return [job.name, job.source, *(part for other in job.followers for part in _sources(other))]


def _fingerprint(job: Job) -> object:
    return job.policy, job.source, job.settings, list(map(_fingerprint, job.followers))
