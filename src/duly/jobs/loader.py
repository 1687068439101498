"""The one reader of job definitions: `beat/*.toml`, flows that have a schedule, and dynamic jobs."""

import re
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from duly import limits
from duly.celery import registry
from duly.celery.flows import Flow, check_name
from duly.config.files import line_of, parse_toml
from duly.config.snapshot import Snapshot
from duly.errors import DefinitionError, UsageError
from duly.jobs.dynamic import SOURCE, Row
from duly.jobs.policy import JobPolicy

Table = dict[str, object]


@dataclass
class JobFiles:
    """Each job, parsed by itself. A fault in one job or file leaves the others as they are."""

    tz: str  # of the jobs that name none
    policies: dict[str, JobPolicy] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # each job's file, faulty or not
    tables: dict[str, object] = field(default_factory=dict)  # as they are written
    faulty_jobs: dict[str, str] = field(default_factory=dict)
    faulty_files: dict[str, str] = field(default_factory=dict)
    _texts: dict[str, str] = field(default_factory=dict)  # by file
    _parsed: dict[str, Table] = field(default_factory=dict)  # each file's tables, by its text

    @classmethod
    def of(cls, config: Snapshot, before: Self | None = None) -> Self:
        """What has not changed since `before` is not parsed again."""
        tz = config.settings.tz
        self, before = cls(tz), before if before and before.tz == tz else cls(tz)
        for flow in list(registry.tasks.values()):
            if isinstance(flow, Flow) and (policy := declared_job(flow)):
                self.sources[flow.name] = _relative(Path(flow.origin.file), config.root)
                self.policies[flow.name] = policy.model_copy(update={"tz": policy.tz or tz})
        self.faulty_files, self._texts = dict(config.unreadable), config.beat
        for source in config.beat:
            try:
                tables = self._parse(source, before)
            except UsageError as error:
                self.faulty_files[source] = str(error)
                continue
            for name, table in tables.items():
                self._add(name, table, source, before)
        return self

    def with_dynamic(self, names: Collection[str], rows: Mapping[str, Row], before: Self) -> Self:
        """Return a copy in which these dynamic jobs are as `rows` has them, or are gone."""
        copy = replace(self, policies=dict(self.policies), sources=dict(self.sources))
        copy.tables, copy.faulty_jobs = dict(self.tables), dict(self.faulty_jobs)
        for name in names:
            if copy.sources.get(name) == SOURCE:
                for by_name in (copy.policies, copy.sources, copy.tables, copy.faulty_jobs):
                    by_name.pop(name, None)
            if name in rows:
                copy._add(
                    name, rows[name].table(), SOURCE, before if before.tz == self.tz else self
                )
        return copy

    def jobs_with(self, key: str, value: str, among: Container[str]) -> list[str]:
        """Return the jobs that set `key = value`, in any of the files that define their name."""
        tables = (x for file in self._parsed.values() for x in file.items() if x[0] in among)
        return [name for name, x in tables if isinstance(x, dict) and x.get(key) == value]

    def may_set(self, file: str, key: str, value: str) -> bool:
        """Whether a file that cannot be parsed may hold a job with `key = value`."""
        pattern = rf"\b{key}\W*=\W*{re.escape(value)}(?![\w.-])"
        return file not in self._texts or bool(re.search(pattern, self._texts[file]))

    def _parse(self, source: str, before: Self) -> Table:
        text = self._texts[source]
        # Parsing is slow, so a huge file is refused on a rough count, with a wide margin.
        if (headers := len(re.findall(r"(?m)^\[[\w-]+\]", text))) > 2 * limits.JOBS.value:
            limits.JOBS.check(headers, source)
        tables = self._parsed[text] = before._parsed.get(text) or parse_toml(text, source)
        limits.JOBS.check(len(self.policies) + len(tables), f"With {source}, the workspace")
        return tables

    def _add(self, name: str, table: object, source: str, before: Self) -> None:
        other, self.sources[name], self.tables[name] = self.sources.get(name), source, table
        try:
            if other:  # neither is taken: there is no telling which was meant
                self.policies.pop(name, None)
                raise DefinitionError(f"{other} has a job of that name too. Rename one.")
            unchanged = before.tables.get(name) == table and before.policies.get(name)
            self.policies[name] = unchanged or parse_job(name, table, self.tz)
        except UsageError as error:
            self.refuse(name, error, self.faulty_jobs)

    def refuse(self, name: str, error: UsageError, faults: dict[str, str]) -> None:
        """Add a job's error to `faults`, prefixed with its file, line and name."""
        # Finding a line reads the whole file, which thousands of faults must not each do.
        source = self.sources[name]
        text = self._texts.get(source, "") if len(faults) < 100 else ""
        line = line_of(text, name, getattr(error, "option", None))
        faults[name] = f"{source}{f', line {line}' if line else ''}: job {name!r}: {error}"


def parse_job(name: str, table: object, tz: str) -> JobPolicy:
    check_name(name)
    if not isinstance(table, dict):
        raise DefinitionError("this is not a table. Start each job with a line such as [my-job].")
    work = set(JobPolicy.kinds_of_work())
    for key, inner in table.items():
        nested = isinstance(inner, dict) and inner.keys() & work
        if nested and key not in JobPolicy.with_plugins().model_fields:
            raise DefinitionError(
                f'TOML reads a dot as nesting. Write [{key}] or ["{name}.{key}"].'
            )
    return JobPolicy.parse({"tz": tz} | table)


@lru_cache(maxsize=4096)
def declared_job(flow: Flow) -> JobPolicy | None:
    """Return the job of a flow that has `cron` or `every`."""
    options = flow.plugin_options
    scheduled = options.keys() & {"cron", "every"}
    return JobPolicy.parse({"flow": flow.name, **options}) if scheduled else None


def _relative(path: Path, root: Path) -> str:
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


_latest: tuple[Snapshot, JobFiles] | None = None


def job_files(config: Snapshot) -> JobFiles:
    """Return a snapshot's jobs, parsed once. That needs none of the user's code."""
    global _latest
    if not (latest := _latest) or latest[0] is not config:
        latest = _latest = config, JobFiles.of(config, latest and latest[1])
    return latest[1]


@lru_cache(maxsize=1024)
def dynamic_policy(name: str, row: Row, tz: str) -> JobPolicy:
    return parse_job(name, row.table(), tz)


def current_policy(config: Snapshot, name: str) -> JobPolicy | None:
    """Return a job's options for a running step, or None if only a flow or a step has the name."""
    files, task = job_files(config), registry.tasks.get(name)
    if policy := files.policies.get(name) or (isinstance(task, Flow) and declared_job(task)):
        return policy
    # A file that cannot be parsed may hold a job of any name.
    fault = files.faulty_jobs.get(name) or ("" if task else " ".join(files.faulty_files.values()))
    if fault:
        raise DefinitionError(f"The budget and zone of {name!r} are not known: {fault}")
    return None
