"""`duly trial`: replay a job's recorded inputs on another model, and compare what comes of them.

Each replay is a shadow run that skips the job's gates. It names its model in a tag, which the steps
that call models obey, in its child runs too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from duly.celery.engine import Engine
from duly.errors import NotFound
from duly.graph import Node
from duly.jobs import samples
from duly.jobs.command import recorded_input
from duly.jobs.current import job_registry
from duly.jobs.extensions import job_extensions
from duly.jobs.job import Job
from duly.jobs.stage_names import TRIAL_MODEL, VERIFY
from duly.ledger import Ledger, NewRun, RunRecord, values
from duly.operations import runs
from duly.operations.deployment import Deployment
from duly.operations.views import Check

_MOST_SEARCHED = 10_000  # of a job's latest runs


@dataclass
class Result:
    run: str
    state: str
    models: list[str]
    cost_usd: float | None
    batch_saving_usd: float  # a replay is never deferred, so only a recorded run has any
    checks: list[Check]
    output: Any
    error: str | None

    @property
    def passed(self) -> bool:
        return self.state == "succeeded"


@dataclass
class Comparison:
    recorded: Result
    trial: Result


def start(deployment: Deployment, name: str, model: str, last: int) -> dict[str, str]:
    """Replay the latest runs that paid for their work. Return each one's id, and its replay's."""
    ledger, job = deployment.engine.ledger, job_registry(deployment).job_or_flow(name)
    samples.refuse_side_effects(job, "the trial")
    for extension in job_extensions.items:
        extension.check_model(job, model)
    first = job.first_of_work(deployment.engine)
    if not (found := list(islice(_recorded(ledger, job.name, first), last))):
        raise NotFound(f"{name!r} has no finished run that called a model, to replay.")
    started = {}
    for run, value in found:
        replay = _replay(deployment.engine, job, run, value)
        replay.tags = {TRIAL_MODEL: model}
        started[run["id"]] = samples.submit(deployment, replay)
    return started


def compare(ledger: Ledger, recorded: str, trial: str) -> Comparison:
    return Comparison(_result(ledger, recorded), _result(ledger, trial))


def _recorded(ledger: Ledger, name: str, first: Node) -> Iterator[tuple[RunRecord, str]]:
    """Yield runs, newest first, each with the value that came to the first node of its work."""
    for run in islice(ledger.history.runs(name), _MOST_SEARCHED):
        if "ended" not in run or "spend" not in run or run.get("sample") or run.get("shadow"):
            continue
        graph = ledger.graphs.load(run["graph"])
        nodes = ((str(number), graph.positions[number].node) for number in graph.walk())
        address = next((n for n, x in nodes if (x.kind, x.step) == (first.kind, first.step)), None)
        step = ledger.history.fields(run["id"], "step", [address]).get(address) if address else None
        if step and "input" in step:
            yield run, step["input"]


def _replay(engine: Engine, job: Job, run: RunRecord, value: str) -> NewRun:
    if values.is_arguments(value):
        replay = job.prepare_replay(engine, engine.ledger.values.load(run["id"], value[1:]), [])
    else:  # a worker reads it, since it may refer to secrets that only workers have
        gate = Node("step", recorded_input.name, [run["id"], value], immutable=True)
        replay = job.prepare_replay(engine, b"[[],{}]", [gate])
    replay.slot, replay.retry = run.get("slot") or run["created"] // 1000, None
    return replay


def _result(ledger: Ledger, run: str) -> Result:
    view, _ = runs.show(ledger, run)
    verified = next((x for x in view.steps if x.name == VERIFY and x.checks), None)
    family = [run, *ledger.history.children(run).values()]
    uses = [use for x in family for charge in ledger.spend.charges(x) for use in charge.uses]
    return Result(
        run,
        view.state,
        list(dict.fromkeys(use.model for use in uses)),
        view.cost_usd,
        round(sum(use.batch_saving for use in uses), 9),
        verified.checks if verified else [],
        verified.input if verified else view.output,  # a run that failed its checks has no output
        None if verified and not all(x["passed"] for x in verified.checks) else view.error,
    )
