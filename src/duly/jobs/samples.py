"""`run --sample`: try a job on its first few items, and project what all of them would cost."""

from dataclasses import dataclass
from itertools import takewhile
from math import prod

from duly.errors import UsageError
from duly.jobs.current import job_registry
from duly.jobs.job import Job
from duly.ledger import Ledger, NewRun
from duly.ledger.records import split_address
from duly.ledger.spend import Charge, Total
from duly.operations import audit
from duly.operations.deployment import Deployment
from duly.worker.sampling import DEFERRED, NOTE

_MONTH = 30 * 86_400


@dataclass
class Projection:
    """Each cost is None if it is not known."""

    items: int | None  # None if the run had no list to shorten, and so was a full one
    of_items: int | None
    cost_usd: float | None
    run_usd: float | None
    runs_a_month: int | None  # None with no schedule
    month_usd: float | None


def start(deployment: Deployment, name: str, given: object, size: int | None) -> str:
    """Start a run on the first `size` items, or with no `size` a shadow run on all of them.

    Neither sends any effect, saves state, raises an alert or starts another job.
    """
    registry = job_registry(deployment)
    if job := registry.find(name):
        refuse_side_effects(job, "--sample" if size else "--shadow")
    return submit(deployment, registry.prepare_run(name, given), size)


def submit(deployment: Deployment, new_run: NewRun, size: int | None = None) -> str:
    new_run.sample, new_run.job, new_run.followers = size, None, ()
    new_run.shadow = not size
    new_run.semaphores = [x for x in new_run.semaphores if "overlap" not in x]
    run = deployment.engine.ledger.runs.submit(new_run)
    audit.record(deployment.ledger, "run.start", new_run.name, run, "sample" if size else "shadow")
    return run


def refuse_side_effects(job: Job, option: str) -> None:
    """Refuse a trial of work that could send things by itself, where duly cannot stop it."""
    if not job.policy.harmless and (work := job.side_effects()):
        raise UsageError(
            f"Job {job.name!r} {work}, which could change or send things in spite of {option}. "
            "If it cannot, say so in the job with harmless = true."
        )


def project(deployment: Deployment, run: str) -> Projection:
    ledger = deployment.ledger
    record = ledger.runs.get(run)
    job = job_registry(deployment).find(record["name"])
    cost = Total.of(record.get("spend", {})).cost
    full = None if cost is None else round(cost * _growth(ledger, run), 9)
    runs = None
    if job and job.policy.is_scheduled:
        now = ledger.history.now()
        runs = sum(1 for _ in takewhile((now + _MONTH).__ge__, job.policy.slots(now)))
    cuts = ledger.history.checkpoints_named(run, NOTE).values()
    items, of_items = max(cuts, key=lambda cut: cut[1], default=(None, None))
    month = None if full is None or runs is None else round(full * runs, 9)
    return Projection(items, of_items, cost, full, runs, month)


def _growth(ledger: Ledger, run: str) -> float:
    """Return the factor by which the run's cost would grow with all of its items."""
    cuts = {
        _position(address): (total / taken, _is_each(ledger, run, address))
        for address, (taken, total) in ledger.history.checkpoints_named(run, NOTE).items()
        if taken
    }
    shares = ledger.history.checkpoints_named(run, DEFERRED)
    costs = [
        (charge.address, *_cost_and_share(charge, shares.get(charge.address, {})))
        for charge in ledger.spend.charges(run)
    ]
    for address, child in ledger.history.children(run).items():
        spent = Total.of(ledger.runs.get(child).get("spend", {}))
        costs.append((address, spent.usd, _growth(ledger, child)))

    def scale(address: str) -> float:
        # A shortened output scales every later step. A shortened `each` scales only steps in one.
        in_each = bool(split_address(address)[2])
        earlier = (cut for position, cut in cuts.items() if position < _position(address))
        return prod(ratio for ratio, of_each in earlier if in_each or not of_each)

    sampled = sum(usd for _, usd, _ in costs)
    return sum(usd * own * scale(x) for x, usd, own in costs) / sampled if sampled else 1


def _cost_and_share(charge: Charge, shares: dict[str, float]) -> tuple[float, float]:
    """Return what a call cost, and the share of that which a real run would pay for it."""
    paid = sum(use.usd or 0 for use in charge.uses)
    # A batch is cheaper, but its calls are too far apart to count on a cache.
    real = sum(
        ((use.usd or 0) + use.cache_saving) * shares[use.model]
        if use.model in shares
        else use.usd or 0
        for use in charge.uses
    )
    return paid, real / paid if paid else 1


def _position(address: str) -> tuple[str, int]:
    return split_address(address)[:2]


def _is_each(ledger: Ledger, run: str, address: str) -> bool:
    return "count" in ledger.history.step(run, address)
