"""What needs a person now, the worst first."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from duly.errors import UsageError
from duly.ledger import Ledger, Record
from duly.ledger.browse import Cursor
from duly.operations.deployment import Deployment
from duly.operations.history.views import summary
from duly.operations.processes import status
from duly.operations.upkeep import costs
from duly.operations.words import cost_text

_WEEK, _FAILURES, _NAMES, _SHOWN = 7 * 86_400, 200, 30, 5
_JOBS, _NEARLY = 100, 0.8


@dataclass
class Concern:
    level: Literal["failed", "missed", "waiting"]
    about: Literal["workers", "definition", "run", "inbox", "budget"]
    title: str
    detail: str = ""
    run: str | None = None
    at: datetime | None = None


def concerns(deployment: Deployment) -> list[Concern]:
    ledger, now = deployment.ledger, status.status(deployment.ledger)
    try:
        catalogue = deployment.catalogue
    except UsageError as error:
        unread = Concern("failed", "definition", "The policies cannot be read", str(error))
        return [*of_workers(now, scheduled=True), unread]
    found = of_workers(now, any(job.policy.is_scheduled for job in catalogue.jobs.values()))
    problems = catalogue.problems
    found += [
        Concern("failed", "definition", "A definition is faulty", x) for x in problems[:_SHOWN]
    ]
    if more := len(problems[_SHOWN:]):
        found.append(
            Concern("failed", "definition", f"So are {more:,} more", "`duly list` has all.")
        )
    found += _failing(ledger, list(catalogue.jobs)[:_JOBS])
    for budget in costs.budgets(deployment):
        if budget.known_usd and budget.known_usd >= _NEARLY * budget.limit_usd:
            how = "spent" if budget.known_usd >= budget.limit_usd else "nearly spent"
            used = f"{cost_text(budget.known_usd)} of {cost_text(budget.limit_usd)}"
            found.append(
                Concern("missed", "budget", f"The {budget.period}'s budget is {how}", used)
            )
    if now.inbox:
        waits = "1 item waits" if now.inbox == 1 else f"{now.inbox:,} items wait"
        found.append(Concern("waiting", "inbox", f"{waits} for you in the inbox"))
    return found


def of_workers(now: status.Status, scheduled: bool) -> list[Concern]:
    found = []
    if not now.workers:
        detail = "Nothing runs until one does. `duly up` starts one."
        found.append(Concern("failed", "workers", "No worker is running", detail))
    if scheduled and not now.beat:
        detail = "No job fires until one does. `duly up` starts one."
        found.append(Concern("failed", "workers", "No scheduler is running", detail))
    for lack in now.unserved[:_SHOWN] if now.workers else ():
        detail = f"{lack.count:,} waiting. Start a worker that has this code and serves this queue."
        found.append(Concern("failed", "workers", f"No worker knows {lack}", detail))
    return found


def _failing(ledger: Ledger, jobs: list[str]) -> list[Concern]:
    """A failure counts until a later run of its name succeeds, or for a week."""
    browser, since = ledger.browser, ledger.history.now() - _WEEK
    ids, older = browser.runs(None, "failed", since, Cursor(), _FAILURES)
    failures = browser.records(ids)
    if older:  # one job that fails every minute must not hide the others
        failures += [x for x in ledger.history.latest(jobs).values() if x["state"] == "failed"]
    latest: dict[str, Record] = {}
    for run in failures:
        if run.get("ended", 0) >= since * 1000 and not run.keys() & {"parent", "sample"}:
            latest.setdefault(run["name"], run)
    found = []
    for name, recent in browser.newest(list(latest)[:_NAMES], 10).items():
        run = latest[name]
        if not _is_mended(ledger, run, recent):
            view = summary(ledger, run, values=False)
            found.append(
                Concern("failed", "run", f"{name} failed", view.error or "", view.id, view.ended_at)
            )
    if len(found) > 2 * _SHOWN:
        found[2 * _SHOWN :] = [Concern("failed", "run", "More have failed", "See all failed runs.")]
    return found


def _is_mended(ledger: Ledger, run: Record, recent: list[Record]) -> bool:
    later = [x["state"] for x in recent if x["created"] > run["created"]]
    if "succeeded" in later or len(later) < len(recent):
        return "succeeded" in later
    # A job with a gate may have skipped many slots since it last worked.
    since = (run["created"] + 1) / 1000
    return bool(ledger.browser.runs(run["name"], "succeeded", since, Cursor(), 1)[0])
