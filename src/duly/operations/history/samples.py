"""`run --sample`: try a job on its first few items, and project what all of them would cost."""

from dataclasses import dataclass
from itertools import takewhile
from math import prod

from duly.errors import UsageError
from duly.ledger import Ledger
from duly.ledger.spend import Total
from duly.ledger.work import split_address
from duly.operations.deployment import Deployment
from duly.policies.jobs import JobPolicy
from duly.policies.prompts import READING_TOOLS
from duly.runtime.sampling import NOTE

_MONTH = 30 * 86_400


@dataclass
class Projection:
    """Each cost is None if it is not known."""

    items: int | None  # None if the run had nothing to cut, and so was a full one
    of_items: int | None
    cost_usd: float | None
    run_usd: float | None
    runs_a_month: int | None  # None with no schedule
    month_usd: float | None


def start(deployment: Deployment, name: str, given: object, size: int | None) -> str:
    """Start a sample, or with no `size` a shadow run, which is on all of the items.

    Neither sends any effect, saves state, raises an alert or sets off another job.
    """
    catalogue = deployment.catalogue
    if job := catalogue.find(name):
        refuse_harm(name, job.policy, "--sample" if size else "--shadow")
    launch = catalogue.launch(name, given)
    launch.sample, launch.job, launch.followers = size, None, ()
    launch.shadow = not size
    launch.gates = [gate for gate in launch.gates if "overlap" not in gate]
    return deployment.engine.ledger.runs.submit(launch)


def refuse_harm(name: str, policy: JobPolicy, option: str) -> None:
    """Refuse a trial of work that could send things by itself, where duly cannot stop it."""
    acting = [tool for tool in policy.tool_names if tool not in READING_TOOLS]
    if policy.command:
        work = "runs a command"
    elif policy.runner != "duly":
        work = f"runs {policy.runner}"
    else:
        work = f"has the tool {acting[0]!r}" if acting else ""
    if work and not policy.harmless:
        raise UsageError(
            f"Job {name!r} {work}, which could change or send things in spite of {option}. "
            "If it cannot, say so in the job with harmless = true."
        )


def project(deployment: Deployment, run: str) -> Projection:
    ledger = deployment.ledger
    record = ledger.runs.get(run)
    job = deployment.catalogue.find(record["name"])
    cost = Total.of(record.get("spend", {})).cost
    full = None if cost is None else round(cost * _growth(ledger, run), 9)
    runs = None
    if job and job.policy.is_scheduled:
        now = ledger.history.now()
        runs = sum(1 for _ in takewhile((now + _MONTH).__ge__, job.policy.slots(now)))
    cuts = ledger.spend.checkpoints(run, NOTE).values()
    items, of_items = max(cuts, key=lambda cut: cut[1], default=(None, None))
    month = None if full is None or runs is None else round(full * runs, 9)
    return Projection(items, of_items, cost, full, runs, month)


def _growth(ledger: Ledger, run: str) -> float:
    """Return how many times dearer the run would be with all of its items."""
    cuts = {
        _place(address): (total / taken, _is_each(ledger, run, address))
        for address, (taken, total) in ledger.spend.checkpoints(run, NOTE).items()
        if taken
    }
    costs = [
        (charge.address, sum(use.usd or 0 for use in charge.uses), 1.0)
        for charge in ledger.spend.charges(run)
    ]
    for address, child in ledger.spend.children(run).items():
        spent = Total.of(ledger.runs.get(child).get("spend", {}))
        costs.append((address, spent.usd, _growth(ledger, child)))

    def scale(address: str) -> float:
        # Less data makes all that follows cheaper. Fewer items make only fewer items.
        in_each = bool(split_address(address)[2])
        earlier = (cut for place, cut in cuts.items() if place < _place(address))
        return prod(ratio for ratio, of_each in earlier if in_each or not of_each)

    sampled = sum(usd for _, usd, _ in costs)
    return sum(usd * own * scale(x) for x, usd, own in costs) / sampled if sampled else 1


def _place(address: str) -> tuple[str, int]:
    return split_address(address)[:2]


def _is_each(ledger: Ledger, run: str, address: str) -> bool:
    return "count" in ledger.history.fields(run, "step", [address])[address]
