"""The jobs of a deployment, checked against its flows, its settings and one another."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from duly.celery.engine import Engine
from duly.celery.flows import find_flow, flow_names
from duly.config.schedules import Schedule
from duly.config.snapshot import REFUSED, Faults, Snapshot, as_written
from duly.errors import DefinitionError, NotFound, UsageError, suggest
from duly.jobs import needs, stagger
from duly.jobs.dynamic import SOURCE, DynamicJobs, with_relatives
from duly.jobs.extensions import job_extensions
from duly.jobs.gather import gather_chain
from duly.jobs.job import Job, as_arguments
from duly.jobs.loader import JobFiles, parse_job
from duly.jobs.policy import JobPolicy
from duly.jobs.settings import JobSettings
from duly.ledger import NewRun

_MAX_AFTER_CHAIN, _MAX_COMPILED = 50, 1000
_NOT_COMPILED = {*Schedule.model_fields, "description"}  # keys that cannot stop a job compiling


@dataclass
class JobRegistry:
    """The jobs that are in force.

    An edit that breaks one is refused. So those that are faulty here never worked, or were broken
    from outside, as by a flow that no longer loads. They leave the others as they are.
    """

    engine: Engine
    config: Snapshot
    settings: JobSettings
    files: JobFiles
    jobs: dict[str, Job] = field(default_factory=dict)
    # Why each could not be read. Their jobs keep firing as they were last published.
    faulty_jobs: dict[str, str] = field(default_factory=dict)
    faulty_files: dict[str, str] = field(default_factory=dict)
    dynamic: DynamicJobs = field(default_factory=DynamicJobs)  # those of its jobs that no file has
    _of_files: "JobRegistry | None" = None  # itself without them
    _references: Faults = field(default_factory=dict)  # from policies/ to jobs
    _checked: dict[str, JobPolicy] = field(default_factory=dict)
    _compiled: set[str] = field(default_factory=set)  # the work that is known to compile

    @classmethod
    def read(cls, engine: Engine, before: Self | None = None) -> Self:
        """Read the files' jobs. Raise only a fault in `policies/` that has no last good set behind it.

        What has not changed since `before` is not worked out again.
        """
        self = cls.of(engine, engine.read_config(before.config if before else None), before)
        if self.settings.stagger:
            stagger.assign_offsets(list(self.jobs.values()), engine.ledger)
        return self

    @classmethod
    def of(cls, engine: Engine, config: Snapshot, before: Self | None = None) -> Self:
        """Check the jobs of some files, which need not be in force. It does not use the ledger."""
        engine.app.loader.import_default_modules()
        settings, files = config.settings, JobFiles.of(config, before.files if before else None)
        self = cls(engine, config, settings.of(JobSettings), files, {}, dict(files.faulty_jobs))
        unloaded = {file: f"{file} did not load: {why}" for file, why in engine.broken.items()}
        self.faulty_files = unloaded | files.faulty_files
        checked = before._checked if before and before.settings == settings else {}
        self._add(files.policies, checked)
        for extension in () if files.faulty_files else job_extensions.items:
            self._references |= extension.check_references(self.settings, self.jobs, files.sources)
        return self

    def with_dynamic(
        self, dynamic: DynamicJobs, before: "JobRegistry | None" = None
    ) -> "JobRegistry":
        """Return these jobs of the files, together with some dynamic ones.

        A job that has not changed since `before`, an earlier result, is the same object as there.
        """
        if dynamic == self.dynamic:
            return self
        base, rows, names = self, dynamic.rows, set(dynamic.rows)
        if before and before._of_files is self:
            if before.dynamic is dynamic:
                return before
            changed = {name for name, _ in before.dynamic.rows.items() ^ rows.items()}
            changed = with_relatives(changed, before.dynamic.rows, rows)
            if changed.isdisjoint(self.files.sources):
                base, names = before, changed
        files = base.files.with_dynamic(names, rows, (before or self).files)
        jobs, faulty, checked = dict(base.jobs), dict(base.faulty_jobs), dict(base._checked)
        for name in names:
            for by_name in (jobs, faulty, checked):
                by_name.pop(name, None)
        faulty |= {name: files.faulty_jobs[name] for name in names & files.faulty_jobs.keys()}
        new = replace(base, files=files, jobs=jobs, faulty_jobs=faulty, _checked=checked)
        new.dynamic, new._of_files = dynamic, self
        unchanged = before._checked if before and before.settings == self.settings else {}
        new._add(sorted(names & files.policies.keys()), unchanged)
        return new

    def check_dynamic(self, name: str, family: DynamicJobs) -> Job:
        """Return a job that is to be put, or raise what is wrong with it."""
        try:
            job = self.parse(name, family.rows[name].table(), SOURCE)
        except UsageError as error:
            raise type(error)(f"Job {name!r}: {error}") from None
        if job.policy.after:
            faults = self.with_dynamic(family).faulty_jobs
            if broken := faults.keys() & family.rows.keys():
                raise DefinitionError(
                    f"With {name!r} in {faults[name if name in broken else min(broken)]}"
                )
        return job

    @property
    def faults(self) -> Faults:
        """What is wrong with the files as they are written, whether or not they are in force."""
        return self.config.refused or self.faulty_files | self.faulty_jobs | self._references

    @property
    def problems(self) -> list[str]:
        return list(self.faults.values())

    @property
    def root(self) -> Path:
        return self.config.root

    def as_written(self) -> "JobRegistry":
        """Return the jobs that the files have now, for a command that edits them."""
        workspace = self.config.refused and self.engine.workspace
        if not workspace:
            return self
        return self.of(self.engine, as_written(workspace), self).with_dynamic(self.dynamic, self)

    def parse(self, name: str, table: object, source: str) -> Job:
        """Return a definition as a job, without adding it. Raise what is wrong with it."""
        job = Job(name, parse_job(name, table, self.settings.tz), source, self.settings, self.root)
        self._check(job)
        return job

    def find(self, name: str) -> Job | None:
        if name in self.faulty_jobs:
            raise DefinitionError(self.faulty_jobs[name])
        return self.jobs.get(name)

    def get(self, name: str) -> Job:
        if not (job := self.find(name)):
            raise self._unknown("job", name, set(self.jobs))
        return job

    def job_or_flow(self, name: str) -> Job:
        """Return a job, or else one that only runs the flow of this name."""
        if job := self.find(name):
            return job
        if name not in flow_names():
            raise self._unknown("job or flow", name, {*self.jobs, *flow_names()})
        return Job(name, JobPolicy.parse({"flow": name}), "", self.settings, self.root)

    def source_of(self, name: str) -> str:
        """Return the file of a job, faulty or not."""
        return self.files.sources.get(name) or self.get(name).source

    def faults_with(self, key: str, value: str) -> list[str]:
        """Return the errors of the broken jobs and files that may set `key = value`."""
        jobs = [self.faulty_jobs[x] for x in self.files.jobs_with(key, value, self.faulty_jobs)]
        files = self.files.faulty_files.items()
        return jobs + [why for file, why in files if self.files.may_set(file, key, value)]

    def prepare_run(self, name: str, given: object = None) -> NewRun:
        """Prepare a run of a job, or else of a flow."""
        if job := self.find(name):
            # Whoever has just edited a job, and runs it, means to try the edit.
            if job.source in self.config.held_back:
                raise DefinitionError("\n".join([*self.problems, REFUSED]))
            # Only `needs` blocks a manual run, and input may replace it. A missing API key or
            # channel fails later, with an error of its own.
            if given is None and needs.unmet_needs(job):
                raise needs.off_error(name, job.lacks)
            return job.prepare_run(self.engine, given)
        if name not in flow_names():
            raise self._unknown("job or flow", name, {*self.jobs, *flow_names()})
        return self.engine.prepare_run(find_flow(self.engine, name), *as_arguments(given))

    def _unknown(self, kind: str, name: str, names: set[str]) -> NotFound:
        return NotFound(
            "\n".join([f"No {kind} is named {name!r}.{suggest(name, names)}", *self.problems])
        )

    def _add(self, names: Collection[str], checked: Mapping[str, JobPolicy]) -> None:
        for name in names:
            policy = self.files.policies[name]
            job = Job(name, policy, self.files.sources[name], self.settings, self.root)
            try:
                self._check(job, unchanged=checked.get(name) is policy)
                self.jobs[name], self._checked[name] = job, policy
            except UsageError as error:
                self.files.refuse(name, error, self.faulty_jobs)
        self._link_followers([self.jobs[name] for name in names if name in self.jobs])

    def _check(self, job: Job, *, unchanged: bool = False) -> None:
        policy = job.policy
        if job.source == SOURCE and not unchanged:
            _check_dynamic(policy)
        if not unchanged:
            self.settings.failure_policy(policy.on_failure)
            for extension in job_extensions.items:
                extension.check(job)
        # Even for an unchanged job, since this may depend on other files, such as its prompt's.
        if not policy.paused and (fault := job.fault()):
            raise fault
        if not unchanged:
            self._check_work(job)
            if not policy.paused:
                job.plan()
        job.lacks = needs.lacks(job)

    def _check_work(self, job: Job) -> None:
        policy = job.policy
        if isinstance(policy.hydrate, dict):
            gather_chain(policy.hydrate, self.engine.broken)
        if policy.flow and policy.is_scheduled:  # it gets no other input, so check its own
            keys = policy.model_fields_set - _NOT_COMPILED
            if (work := repr([(key, getattr(policy, key)) for key in keys])) not in self._compiled:
                job.prepare_run(self.engine)
                if len(self._compiled) > _MAX_COMPILED:  # each dynamic job may have other input
                    self._compiled.clear()
                self._compiled.add(work)
        elif policy.flow:
            find_flow(self.engine, policy.flow)

    def _link_followers(self, jobs: list[Job]) -> None:
        """Attach each job to the one that it runs `after`."""
        for job in [job for job in jobs if job.policy.after]:
            chain = [job.name]
            while (
                (previous := self.jobs.get(chain[-1]))
                and previous.policy.after
                and chain[-1] not in chain[:-1]
            ):
                chain.append(previous.policy.after)
            if chain[-1] in chain[:-1]:
                problem = f"`after` goes round in a circle: {' after '.join(chain)}."
            elif len(chain) > _MAX_AFTER_CHAIN:
                problem = (
                    f"more than {_MAX_AFTER_CHAIN} jobs run one `after` another. Make them a flow."
                )
            elif job.source == SOURCE != self.files.sources.get(chain[1], SOURCE):
                problem = (
                    f"after = {chain[1]!r} is a file's job, and it can follow only a dynamic one."
                )
            elif chain[1] in self.jobs:
                self.jobs[chain[1]].followers += [] if job.lacks else [job]
                continue
            elif chain[1] in self.faulty_jobs:
                continue
            else:
                problem = f"after = {chain[1]!r} names no job.{suggest(chain[1], self.jobs)}"
            self.files.refuse(job.name, DefinitionError(problem), self.faulty_jobs)
        for name in self.faulty_jobs:
            self.jobs.pop(name, None)


def _check_dynamic(policy: JobPolicy) -> None:
    if policy.trigger:  # a trigger, such as a hook, looks for its jobs only in the files
        raise DefinitionError(f"{policy.trigger!r} is for a job in a file. Give it a schedule.")
    if not policy.exact:
        raise DefinitionError("it is never staggered, so leave out `exact`. `offset` moves it.")
