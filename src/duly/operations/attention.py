"""What needs a person now, the worst first."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, get_args

from duly.errors import HistoryUnavailable
from duly.history import Cursor, Search
from duly.ledger import Ledger, RunRecord
from duly.operations import runs, status
from duly.operations.deployment import Deployment
from duly.operations.views import summary
from duly.plugins import ExtensionPoint

Level = Literal["failed", "missed", "waiting"]  # the worst first; each looks like that run state
SHOWN = 5  # problems of one kind
_WEEK = 7 * 86_400
_FAILURES, _NAMES, _DEFINED = 200, 30, 100  # how many failed runs and names are looked at


@dataclass(frozen=True)
class Problem:
    level: Level
    title: str
    detail: str = ""
    link: str | None = None  # a path on the dashboard
    run: str | None = None  # or the id of a run to link to
    at: datetime | None = None


CHECKS = ExtensionPoint[Callable[[Deployment], Iterable[Problem]]]("attention", "CHECKS")
"""Functions that find problems for the top of Home. An open page calls them every two seconds."""

NO_SCHEDULER = Problem(
    "failed",
    "No scheduler is running",
    "No job fires until one does. `duly up` starts one.",
    "/workers",
)


def problems(deployment: Deployment) -> list[Problem]:
    now = status.status(deployment.ledger)
    found = of_workers(now, scheduled=False)
    with deployment.ledger.store.if_reachable():
        found += [problem for check in CHECKS.items for problem in check(deployment)]
    try:
        found += _failures(deployment)
    except HistoryUnavailable as error:
        found.append(Problem("failed", "The history cannot be read", str(error)))
    if now.inbox:
        waits = "1 item waits" if now.inbox == 1 else f"{now.inbox:,} items wait"
        found.append(Problem("waiting", f"{waits} for you in the inbox", link="/inbox"))
    return sorted(found, key=lambda problem: get_args(Level).index(problem.level))


def of_workers(now: status.Status, scheduled: bool) -> list[Problem]:
    found = []
    if not now.workers:
        detail = "Nothing runs until one does. `duly up` starts one."
        found.append(Problem("failed", "No worker is running", detail, "/workers"))
    if scheduled and not now.beat:
        found.append(NO_SCHEDULER)
    for work in now.unserved[:SHOWN] if now.workers else ():
        detail = f"{work.count:,} waiting. Start a worker that has this code and serves this queue."
        found.append(Problem("failed", f"No worker knows {work}", detail, "/workers"))
    return found


def _failures(deployment: Deployment) -> list[Problem]:
    """A flow's failure counts until a later run succeeds, or for a week. Jobs report their own."""
    ledger = deployment.ledger
    history, since = ledger.history, ledger.history.now() - _WEEK
    ids, older = history.page(Search(state="failed", since=since), Cursor(), _FAILURES)
    failures = history.records(ids)
    if older:  # one job that fails every minute must not hide the others
        names = runs.defined_names(deployment)[:_DEFINED]
        failures += [x for x in ledger.history.latest(names).values() if x["state"] == "failed"]
    latest: dict[str, RunRecord] = {}
    for run in failures:
        is_own = not run.keys() & {"parent", "sample", "shadow", "job"}
        if is_own and run.get("ended", 0) >= since * 1000:
            latest.setdefault(run["name"], run)
    found = []
    for name, recent in history.newest(list(latest)[:_NAMES], 10).items():
        run = latest[name]
        if not _has_succeeded_since(ledger, run, recent):
            view = summary(ledger, run, values=False)
            found.append(
                Problem("failed", f"{name} failed", view.error or "", run=view.id, at=view.ended_at)
            )
    if len(found) > 2 * SHOWN:
        found[2 * SHOWN :] = [
            Problem("failed", "More have failed", "See all failed runs.", "/runs?state=failed")
        ]
    return found


def _has_succeeded_since(ledger: Ledger, run: RunRecord, recent: list[RunRecord]) -> bool:
    later = [x["state"] for x in recent if x["created"] > run["created"]]
    if "succeeded" in later or len(later) < len(recent):
        return "succeeded" in later
    # Every recent run is newer than the failure. A success may lie behind many skipped runs.
    since = (run["created"] + 1) / 1000
    return bool(ledger.history.page(Search(run["name"], "succeeded", since), Cursor(), 1)[0])
