"""The jobs that a deployment defines, in `beat/*.toml` and with `flow(cron=...)`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from duly import limits
from duly.agents import check_job
from duly.celery import registry
from duly.celery.engine import Engine
from duly.celery.flows import Flow
from duly.delivery import check_delivery
from duly.errors import DefinitionError, NotFound, UsageError, suggest
from duly.jobs import stagger
from duly.jobs.job import Job, as_arguments, find_flow, flow_names
from duly.jobs.needs import Needs, is_off
from duly.jobs.sources import gathering
from duly.ledger import Launch
from duly.policies.files import line_of, parse_toml, read_text
from duly.policies.jobs import JobPolicy, check_name
from duly.policies.schedules import Schedule
from duly.policies.settings import Settings, read_settings


@dataclass
class Catalogue:
    """The jobs that could be read. A fault in one job or file leaves the others as they are."""

    engine: Engine
    settings: Settings
    jobs: dict[str, Job] = field(default_factory=dict)
    # What could not be read, and why. These go on as they were last published.
    faulty_jobs: dict[str, str] = field(default_factory=dict)
    faulty_files: dict[str, str] = field(default_factory=dict)
    _sources: dict[str, str] = field(default_factory=dict)
    _texts: dict[str, str] = field(default_factory=dict)
    _tables: dict[str, dict[str, Any]] = field(default_factory=dict)  # by a file's text
    _parsed: dict[str, tuple[Any, JobPolicy | None]] = field(default_factory=dict)
    _compiled: set[str] = field(default_factory=set)  # the work that is known to compile

    @classmethod
    def read(cls, engine: Engine, before: Self | None = None) -> Self:
        """Read every job. Only a fault in `policies/`, on which all of them depend, is raised.

        What has not changed since `before` is not worked out again.
        """
        engine.app.loader.import_default_modules()
        workspace = engine.workspace
        settings = read_settings(workspace) if workspace else Settings(tz=str(engine.app.timezone))
        self = cls(engine, settings)
        self.faulty_files |= {
            file: f"{file} did not load: {why}" for file, why in engine.broken.items()
        }
        before = before if before and before.settings == settings else cls(engine, settings)
        needs = Needs(settings)
        for name, table, source in self._definitions(before):
            self._sources[name] = source
            try:
                self._claim_name(name)
                known, policy = before._parsed.get(name, (None, None))
                policy = (
                    policy if policy and known == table else self.parse(name, table, source).policy
                )
                self._parsed[name] = table, policy
                check_job(policy, settings, self.root)  # its prompt's file may have changed
                self.jobs[name] = Job(name, policy, source, settings, lacks=needs.lacks(policy))
            except UsageError as error:
                self._refuse(name, source, error)
        self._link_followers()
        if settings.stagger:
            stagger.spread(list(self.jobs.values()), engine.ledger)
        return self

    @property
    def problems(self) -> list[str]:
        return [*self.faulty_files.values(), *self.faulty_jobs.values()]

    @property
    def root(self) -> Path:
        return self.engine.workspace.root if self.engine.workspace else Path.cwd()

    def parse(self, name: str, table: Any, source: str) -> Job:
        """Return a definition as a job, without adding it. Raise what is wrong with it."""
        if not isinstance(table, JobPolicy):
            table = JobPolicy.parse({"tz": self.settings.tz} | _table(check_name(name), table))
        policy = table if table.tz else table.model_copy(update={"tz": self.settings.tz})
        self.settings.failure_policy(policy.on_failure)
        self.settings.check_hook(policy)
        check_delivery(policy, self.settings)
        check_job(policy, self.settings, self.root)
        job = Job(name, policy, source, self.settings)
        if isinstance(policy.hydrate, dict):
            gathering(policy.hydrate, self.engine.broken)
        if policy.flow and policy.is_scheduled:  # nobody will be there to give it other input
            work = repr([(key, getattr(policy, key)) for key in policy.model_fields_set - _IDLE])
            if work not in self._compiled:
                job.launch(self.engine)
                self._compiled.add(work)
        elif policy.flow:
            find_flow(self.engine, policy.flow)
        return job

    def find(self, name: str) -> Job | None:
        if name in self.faulty_jobs:
            raise DefinitionError(self.faulty_jobs[name])
        return self.jobs.get(name)

    def get(self, name: str) -> Job:
        if not (job := self.find(name)):
            raise self._unknown("job", name, set(self.jobs))
        return job

    def source_of(self, name: str) -> str:
        """Return the file of a job, faulty or not."""
        return self._sources.get(name) or self.get(name).source

    def faults_naming(self, hook: str) -> list[str]:
        """Return the faults that may hide a job which is `on` this hook."""
        named = re.compile(rf"""\bon\W*=\W*{re.escape(hook)}(?![\w.-])""")
        tables = (
            x for file in self._tables.values() for x in file.items() if x[0] in self.faulty_jobs
        )
        jobs = [name for name, x in tables if isinstance(x, dict) and x.get("on") == hook]
        files = [x for x in self.faulty_files if x.endswith(".toml")]
        files = [x for x in files if x not in self._texts or named.search(self._texts[x])]
        return [*(self.faulty_jobs[x] for x in jobs), *(self.faulty_files[x] for x in files)]

    def launch(self, name: str, given: Any = None) -> Launch:
        """Prepare a run of a job, or else of a flow."""
        if job := self.find(name):
            # Input may stand in for a setting, and a missing key or channel fails in plain words.
            if given is None and Needs(self.settings).declared(job.policy):
                raise is_off(name, job.lacks)
            return job.launch(self.engine, given)
        if name not in flow_names():
            raise self._unknown("job or flow", name, {*self.jobs, *flow_names()})
        return self.engine.launch(find_flow(self.engine, name), *as_arguments(given))

    def _unknown(self, kind: str, name: str, names: set[str]) -> NotFound:
        return NotFound(
            "\n".join([f"No {kind} is named {name!r}.{suggest(name, names)}", *self.problems])
        )

    def _definitions(self, before: Self) -> Iterator[tuple[str, Any, str]]:
        workspace = self.engine.workspace
        for task in list(registry.tasks.values()):
            if isinstance(task, Flow) and task.job:
                yield task.name, task.job, self._relative(Path(task.origin.file))
        for path in workspace.files("beat", "*.toml") if workspace else ():
            source = self._relative(path)
            try:
                text = self._texts[source] = read_text(path, source)
                # Parsing is what costs. Only a rough count is quick, so it must be far too high.
                if (headers := len(re.findall(r"(?m)^\[[\w-]+\]", text))) > 2 * limits.JOBS.value:
                    limits.JOBS.check(headers, source)
                tables = self._tables[text] = before._tables.get(text) or parse_toml(text, source)
                limits.JOBS.check(len(self.jobs) + len(tables), f"With {source}, the workspace")
            except UsageError as error:
                self.faulty_files[source] = str(error)
            else:
                yield from ((name, table, source) for name, table in tables.items())

    def _claim_name(self, name: str) -> None:
        """Neither of two jobs of one name is taken: there is no telling which was meant."""
        if name in self.jobs or name in self.faulty_jobs:
            other = self.jobs.pop(name).source if name in self.jobs else "Another file"
            raise DefinitionError(f"{other} has a job of that name too. Rename one.")

    def _link_followers(self) -> None:
        for job in [job for job in self.jobs.values() if job.policy.after]:
            trail = [job.name]
            while (
                (leader := self.jobs.get(trail[-1]))
                and leader.policy.after
                and trail[-1] not in trail[:-1]
            ):
                trail.append(leader.policy.after)
            if trail[-1] in trail[:-1]:
                problem = f"`after` goes round in a circle: {' after '.join(trail)}."
            elif len(trail) > _LONGEST_TRAIL:
                problem = (
                    f"more than {_LONGEST_TRAIL} jobs run one `after` another. Make them a flow."
                )
            elif trail[1] in self.jobs:
                self.jobs[trail[1]].followers += [] if job.lacks else [job]
                continue
            elif trail[1] in self.faulty_jobs:
                continue
            else:
                problem = f"after = {trail[1]!r} names no job.{suggest(trail[1], self.jobs)}"
            self._refuse(job.name, job.source, DefinitionError(problem))
        for name in self.faulty_jobs:
            self.jobs.pop(name, None)

    def _refuse(self, name: str, source: str, error: UsageError) -> None:
        # Finding a line reads the file, which thousands of faults must not each do.
        text = self._texts.get(source, "") if len(self.faulty_jobs) < 100 else ""
        line = line_of(text, name, getattr(error, "option", None))
        self.faulty_jobs[name] = (
            f"{source}{f', line {line}' if line else ''}: job {name!r}: {error}"
        )

    def _relative(self, path: Path) -> str:
        workspace = self.engine.workspace
        inside = workspace and path.is_relative_to(workspace.root)
        return str(path.relative_to(workspace.root) if workspace and inside else path)


_LONGEST_TRAIL = 50
_IDLE = {*Schedule.model_fields, "description"}  # options with no say in whether a job compiles


def _table(name: str, table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise DefinitionError("this is not a table. Start each job with a line such as [my-job].")
    for key, inner in table.items():
        nested = isinstance(inner, dict) and inner.keys() & {"flow", "command", "prompt"}
        if nested and key not in JobPolicy.model_fields:
            raise DefinitionError(
                f'TOML reads a dot as nesting. Write [{key}] or ["{name}.{key}"].'
            )
    return table
