"""What a plug-in can add to jobs. It lists an instance in `JOB_EXTENSIONS`, in `job.py`."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from duly.celery import registry
from duly.celery.flows import Flow, FunctionFlow
from duly.celery.functions.mentions import mentions
from duly.graph import Chain, Graph, Node
from duly.jobs.policy import JobPolicy
from duly.jobs.settings import JobSettings
from duly.plugins import ExtensionPoint


@dataclass(eq=False)
class JobDefinition:
    name: str
    policy: JobPolicy  # its options; `policy.of(...)` gives a plug-in its own
    source: str  # the file that defines it
    settings: JobSettings  # likewise `settings.of(...)`
    root: Path  # what relative paths start from

    def nodes(self) -> Iterator[Node]:
        """Yield the nodes of the steps and flows that it names, and of the flows that those call."""
        sources = self.policy.hydrate.values() if isinstance(self.policy.hydrate, dict) else ()
        waiting, seen = [*sources, *filter(None, [self.policy.flow])], set[str]()
        for name in waiting:
            if name not in seen:
                seen.add(name)
                flow = registry.tasks.get(name)
                nodes = _nodes_of(flow) if isinstance(flow, Flow) else [Node("step", name)]
                waiting += [node.step for node in nodes if node.kind == "child"]
                yield from nodes


@lru_cache(maxsize=1024)
def _nodes_of(flow: Flow) -> list[Node]:
    chains = [flow.chain, *(mentions(flow) if isinstance(flow, FunctionFlow) else ())]
    return [position.node for chain in chains for position in Graph(chain).positions]


@dataclass
class Plan:
    """The stages of a job's run, in their order. An extension appends nodes to any of them."""

    gates: Chain = field(default_factory=list)  # after `when` and `hydrate`; they may skip the run
    setup: Chain = field(default_factory=list)  # a retry of unfinished work starts over here
    work: Chain = field(default_factory=list)  # for a job with neither `command` nor `flow`
    after_work: Chain = field(default_factory=list)  # before `verify` and the report
    delivery: Chain = field(default_factory=list)  # after the report, on any host
    teardown: Chain = field(default_factory=list)
    output_is_data: bool = False  # a program reads it, so a command's output may not be cut short
    has_followers: bool = False  # some jobs run `after` it
    holds_followers: bool = False  # they start at a second milestone, once the output is approved
    urgent: bool = False  # its steps pass any backlog, and its alerts ignore quiet hours
    muted: bool = False  # it raises no alerts

    def check(self) -> None:
        stages = self.gates + self.setup + self.work + self.after_work + self.delivery
        for node in stages + self.teardown:
            if not isinstance(node, Node):
                raise TypeError(f"{node!r} is not a node. Make one with duly.jobs.stages.stage.")


@dataclass(frozen=True)
class Isolation:
    """Describes a job that works in a folder of its own."""

    network: bool = True


class WorkFolder(Protocol):
    """The folder that a job's `setup` stage has made for one run."""

    @property
    def base(self) -> str | None:
        """What its files were copied from."""

    def options(self, env: dict[str, str]) -> dict[str, object]:
        """Return the options of a `Command` that runs inside it. `env` is what its job lists."""

    def is_as_on_base(self, file: Path) -> bool:
        """Whether a file came with the folder, and the work has not changed it."""


class JobExtension:
    """Each method is called for every job, also for those that use none of the plug-in's keys."""

    # The values that name a job, for `duly rename`: keys of a job, and paths in the settings, in
    # which "*" is any key. For what it keeps in the ledger, a plug-in has the callback `job_renamed`.
    job_references: Sequence[str] = ()
    setting_references: Sequence[Sequence[str]] = ()

    def check(self, job: JobDefinition) -> None:
        """Raise `duly.errors.DefinitionError` if the job is wrong."""

    def check_ready(self, job: JobDefinition) -> None:
        """Raise it if the job cannot run yet. A paused job loads all the same."""

    def check_model(self, job: JobDefinition, model: str) -> None:
        """Raise it if `duly trial` cannot try the job on this model."""

    def check_references(
        self, settings: JobSettings, jobs: Mapping[str, JobDefinition], defined: Container[str]
    ) -> dict[str, str]:
        """Return what is wrong with the settings that name jobs, by setting. It is called once.

        `defined` also has the names of faulty jobs, which are reported already.
        """
        return {}

    def plan(self, job: JobDefinition, plan: Plan) -> None:
        """Add this plug-in's nodes to the job's run. `duly.jobs.stages.stage` makes one:

        plan.after_work.append(stage(my_step.name, colour="red"))
        """

    def unset(self, job: JobDefinition) -> list[str]:
        """Return the unset environment variables that keep the job off."""
        return []

    def remarks(self, job: JobDefinition) -> list[str]:
        """Return what a list of jobs should say of it."""
        return []

    def delay(self, job: JobDefinition, now: float) -> str | None:
        """Say so if the output of its coming runs will be held back."""
        return None

    def quiet_hours(self, settings: JobSettings, start: int, end: int) -> list[tuple[float, float]]:
        """Return the spans between two instants in which output is held, for Home's timeline."""
        return []

    def side_effects(self, job: JobDefinition) -> str | None:
        """Say how its work could act in spite of `--sample`, as in "has the tool 'exec'"."""
        return None

    def defaults(self, job: JobDefinition) -> Mapping[str, object]:
        """Return the effective values of the keys whose defaults come from the settings."""
        return {}

    def isolation(self, job: JobDefinition) -> Isolation | None:
        """Return one if this plug-in gives the job a folder of its own."""
        return None

    def current_folder(self) -> WorkFolder | None:
        """Inside a step, return the folder of its run, if this plug-in has made one."""
        return None

    def asks_a_model(self, node: Node) -> bool:
        """Whether a node's output is a model's words, which are read more loosely than a program's."""
        return False


job_extensions = ExtensionPoint[JobExtension]("job", "JOB_EXTENSIONS", JobExtension)


def isolation_of(job: JobDefinition) -> Isolation | None:
    return next(filter(None, (x.isolation(job) for x in job_extensions.items)), None)


def current_folder() -> WorkFolder | None:
    return next(filter(None, (x.current_folder() for x in job_extensions.items)), None)
