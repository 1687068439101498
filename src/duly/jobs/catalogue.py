"""The jobs that a deployment defines, in `beat/*.toml` and with `flow(cron=...)`."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from duly import limits
from duly.celery import registry
from duly.celery.engine import Engine
from duly.celery.flows import Flow
from duly.errors import DefinitionError, NotFound, UsageError, suggest
from duly.graph import Graph
from duly.graph.contracts import dump
from duly.jobs.command import command
from duly.ledger import Launch
from duly.policies.files import Settings, read_settings, read_toml
from duly.policies.gates import Admission, Gate, fill
from duly.policies.jobs import JobPolicy, check_name
from duly.workspace import Workspace


def as_arguments(given: Any) -> tuple[list[Any], dict[str, Any]]:
    """Read a job's or the command line's input: a table names arguments, and anything else is one."""
    if isinstance(given, dict):
        return [], given
    return [] if given is None else [given], {}


def find_flow(engine: Engine, name: str, catalogue: "Catalogue | None" = None) -> Flow:
    """Return a flow. With the `catalogue`, the name could as well have been a job's."""
    if isinstance(task := registry.tasks.get(name), Flow):
        return task
    names = {each.name for each in registry.tasks.values() if isinstance(each, Flow)}
    unread = [f"{file} did not load: {why}" for file, why in engine.broken.items()]
    if catalogue:
        names, unread = names | set(catalogue.jobs), catalogue.problems
    kind = "job or flow" if catalogue else "flow"
    raise NotFound("\n".join([f"No {kind} is named {name!r}.{suggest(name, names)}", *unread]))


@dataclass(frozen=True)
class Job:
    name: str
    policy: JobPolicy
    source: str  # the file that defines it

    def launch(self, engine: Engine, given: Any = None) -> Launch:
        """Prepare a run, with the job's own input unless other input is given."""
        policy = self.policy
        if isinstance(given, dict) and isinstance(policy.input, dict):
            given = policy.input | given
        args, kwargs = as_arguments(policy.input if given is None else given)
        gates = Admission(lock=policy.lock).gates(self.name)
        if policy.flow:
            task = find_flow(engine, policy.flow)
            launch = engine.launch(
                task, args, kwargs, queue=policy.queue, time_limit=policy.timeout, gates=gates
            )
        else:
            [node] = engine.bind(command.chain, policy.queue, policy.timeout)
            node.args, node.immutable, node.interrupted = [policy.command, policy.cwd], True, "fail"
            gates = [gate | {"name": fill(gate["name"], kwargs)} for gate in gates]
            launch = Launch("", Graph([node]), dump([args, kwargs], "The input"), gates)
        launch.name = self.name
        if policy.overlap != "allow":
            same = dump([args, sorted(kwargs.items())], "The input")
            name = f"the last run of {self.name} ({hashlib.sha256(same).hexdigest()[:8]})"
            launch.gates = [Gate(name=name, limit=1, skips=policy.overlap == "skip"), *launch.gates]
        return launch


@dataclass
class Catalogue:
    """The jobs that could be read. A fault in one job or file leaves the others as they are."""

    jobs: dict[str, Job] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    # What could not be read. These jobs, and the jobs of these files, go on as last published.
    faulty_jobs: dict[str, str] = field(default_factory=dict)
    faulty_files: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, engine: Engine) -> Self:
        """Read every job. Only a fault in `policies/`, on which all of them depend, is raised."""
        engine.app.loader.import_default_modules()
        workspace, catalogue = engine.workspace, cls(faulty_files=set(engine.broken))
        catalogue.problems += [f"{file} did not load: {why}" for file, why in engine.broken.items()]
        settings = read_settings(workspace) if workspace else Settings(tz=str(engine.app.timezone))
        for task in list(registry.tasks.values()):
            if isinstance(task, Flow) and task.job:
                catalogue._add(
                    engine, settings, task.name, task.job, _relative(task.origin.file, workspace)
                )
        for path in workspace.files("beat", "*.toml") if workspace else ():
            source = _relative(path, workspace)
            try:
                tables = read_toml(path, source)
            except DefinitionError as error:
                catalogue.problems.append(str(error))
                catalogue.faulty_files.add(source)
                continue
            limits.JOBS.check(len(catalogue.jobs) + len(tables), "The workspace")
            for name, table in tables.items():
                catalogue._add(engine, settings, name, table, source)
        return catalogue

    def find(self, name: str) -> Job | None:
        if name in self.faulty_jobs:
            raise DefinitionError(self.faulty_jobs[name])
        return self.jobs.get(name)

    def _add(self, engine: Engine, settings: Settings, name: str, table: Any, source: str) -> None:
        where = f"{source}: job {name!r}"
        try:
            if name in self.jobs:
                raise DefinitionError(
                    f"{self.jobs.pop(name).source} has a job of that name too. Rename one."
                )
            policy = table if isinstance(table, JobPolicy) else _parse(check_name(name), table)
            job = Job(name, policy.model_copy(update={"tz": policy.tz or settings.tz}), source)
            if policy.is_scheduled:
                job.launch(engine)
            elif policy.flow:  # on demand, it may get its input later
                find_flow(engine, policy.flow)
            self.jobs[name] = job
        except UsageError as error:
            self.faulty_jobs[name] = f"{where}: {str(error).removeprefix(': ')}"
            self.problems.append(self.faulty_jobs[name])


def _parse(name: str, table: Any) -> JobPolicy:
    if not isinstance(table, dict):
        raise DefinitionError("this is not a table. Start each job with a line such as [my-job].")
    for key, inner in table.items():
        if (
            isinstance(inner, dict)
            and key not in JobPolicy.model_fields
            and {"flow", "command"} & {*inner}
        ):
            raise DefinitionError(f'TOML reads a dot as nesting. Quote the name: ["{name}.{key}"].')
    return JobPolicy.parse(table, "")


def _relative(path: str | Path, workspace: Workspace | None) -> str:
    inside = workspace and Path(path).is_relative_to(workspace.root)
    return str(Path(path).relative_to(workspace.root) if workspace and inside else path)
