"""Starting jobs and flows by name, for a person or a caller of the API."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from duly.celery.flows import Flow
from duly.celery.inputs import receivers
from duly.celery.registry import tasks
from duly.errors import Conflict, DulyError, InvalidValue, NotFound, blaming
from duly.jobs import identity
from duly.jobs.current import job_registry
from duly.jobs.registry import JobRegistry
from duly.ledger.runs import Submission
from duly.operations import audit
from duly.operations.deployment import Deployment


@dataclass(frozen=True, slots=True)
class Start:
    name: str
    input: object = None
    key: str | None = None  # the run's id; the same key twice is one run
    tags: dict[str, str] | None = None
    may_override: bool = True  # whether its input may replace an argument that a canvas has set
    by: audit.Actor = field(default_factory=audit.actor)


def start_all(deployment: Deployment, starts: Sequence[Start]) -> list[str | Exception]:
    """Return each run's id, or why it was refused. They share the round trips, and the fsyncs."""
    registry, ledger = job_registry(deployment), deployment.engine.ledger
    prepared = [_prepare(registry, start) for start in starts]
    valid = [x for x in prepared if isinstance(x, Submission)]
    known = ledger.runs.taken([x.id for x in valid if "named" in x.spec])
    submitted = iter(ledger.runs.submit_many(valid))
    results = [next(submitted) if isinstance(x, Submission) else x for x in prepared]
    records, names = [], set[str]()
    for start, result in zip(starts, results, strict=True):
        if isinstance(result, Conflict):
            result.field = "idempotency_key"
        elif isinstance(result, str) and result not in known:
            known.add(result)
            names.add(start.name)
            records.append(audit.describe("run.start", start.name, result, by=start.by))
    if records:
        audit.store(ledger, "run.start", records)
        identity.remember(ledger, registry.files, list(names & registry.jobs.keys()))
    return results


def refuse_overrides(registry: JobRegistry, name: str, given: object) -> None:
    """Refuse input that would replace an argument in the canvas, as `line` in `shell.s(line="ls")`."""
    job = registry.jobs.get(name)
    flow = tasks.get((job.policy.flow or "") if job else name)
    if isinstance(flow, Flow) and isinstance(given, dict):
        for _, (_, fixed) in receivers(flow.chain, [], {}):
            for key in fixed.keys() & given.keys():
                raise InvalidValue(f"{flow.name} sets {key!r} itself. Leave it out.", field=key)


def _prepare(registry: JobRegistry, start: Start) -> Submission | Exception:
    try:
        with blaming("name", NotFound), blaming("input", InvalidValue):
            if not start.may_override:
                refuse_overrides(registry, start.name, start.input)
            new_run = registry.prepare_run(start.name, start.input)
        if start.tags:
            with blaming("tags", DulyError):
                registry.engine.set_tags(new_run, start.tags)
        with blaming("idempotency_key" if start.key else "input", InvalidValue):
            return Submission(new_run, start.key)
    except (
        Exception
    ) as error:  # a validator of the user's may raise anything, and for one start only
        return error
