"""`duly forget`: which runs go together, and the stores that only the app knows of."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from duly.config.workspace import Workspace
from duly.errors import DulyError
from duly.ledger import Ledger, RunRecord, erasing
from duly.ledger.records import parent_of
from duly.operations import audit
from duly.operations.bulk import Outcome
from duly.operations.deployment import Deployment

_BATCH = 200


def forget(
    deployment: Deployment, chosen: Iterable[RunRecord], *, dry_run: bool = False
) -> Outcome:
    """Forget runs with their children and followers. A refusal of one does not stop the others."""
    ledger, runs, refused = deployment.ledger, dict[str, RunRecord](), dict[str, DulyError]()
    chosen, quoting = sorted(chosen, key=lambda run: "parent" in run), defaultdict(list)
    for extension in erasing.HISTORY_EXTENSIONS.items if chosen else ():
        for quoted, run in extension.quoting(ledger, min(x["created"] for x in chosen) / 1000):
            quoting[quoted].append(run)
    for run in chosen:
        try:
            if run["id"] not in runs:
                _refuse_child(ledger, run)
                runs |= {x["id"]: x for x in _family(ledger, run, quoting)}
        except DulyError as error:
            refused[run["id"]] = error
    outcome, listed = Outcome(list(runs), list(refused.values())), list(runs.values())
    if dry_run or not runs:
        return outcome
    for run in listed:
        if run.keys() & {"delivery_tag", "sender"} or deployment.has_loaded_code:
            _forget_result(deployment, run)
    erase(ledger, deployment.workspace, listed)
    for run in listed:
        audit.record(ledger, "run.forget", run["name"], run["id"])
    erasing.delete_files(ledger, deployment.workspace)
    with suppress(RuntimeError):  # hosted servers refuse it, and one may be under way
        ledger.connection.call("BGREWRITEAOF")  # that file still has every value that was written
    return outcome


def erase(ledger: Ledger, workspace: Workspace, runs: Sequence[RunRecord]) -> None:
    """Erase runs from the ledger and its history. Give each parent before its children."""
    # Children first: after an interruption, the rest of a family is still found through its parent.
    for last in range(len(runs), 0, -_BATCH):
        erasing.forget(ledger, runs[max(0, last - _BATCH) : last][::-1])
    if ids := {run["id"] for run in runs}:
        audit.erase_details(ledger, ids)
        erasing.forget_mentions(ledger, workspace, ids)


def _refuse_child(ledger: Ledger, run: RunRecord) -> None:
    for parent in ledger.history.records([parent_of(run)] if "parent" in run else []):
        if "forgotten" not in parent:
            raise DulyError(
                f"Run {run['id']} is a child of {parent['id']}, which has its input and output too. "
                "Forget that one."
            )


def _family(
    ledger: Ledger, first: RunRecord, quoting: Mapping[str, list[RunRecord]]
) -> Iterator[RunRecord]:
    """Yield a run and those that have got its values."""
    waiting = [first]
    while waiting:
        run = waiting.pop()
        if "ended" not in run or run.keys() & {"running", "parked", "granted"}:
            raise DulyError(f"Run {run['id']} has not ended. Wait for it, or cancel it first.")
        yield run
        origins = {run["id"], run["id"].partition("@")[2]}
        renamed = ledger.renames.renamed() if "job" in run else {}
        names = {y for x in ledger.history.followers(run["id"]) for y in (x, renamed.get(x, x))}
        others = ledger.history.records(
            [f"{name}@{origin}" for name in names for origin in origins]
        )
        waiting += [x for x in others if x.get("after") == run["id"]]
        waiting += ledger.history.records(list(ledger.history.children(run["id"]).values()))
        waiting += quoting.get(run["id"], [])


def _forget_result(deployment: Deployment, run: RunRecord) -> None:
    """Celery's own result backend has a task's result too."""
    backend: Any = deployment.engine.app.backend
    with suppress(NotImplementedError):  # it is one that keeps nothing
        backend.own_class.forget(backend, run["id"])
