"""`duly clean`: remove the capsules that ended runs have left on this host."""

from collections.abc import Sequence
from dataclasses import dataclass

from duly.capsules import steps
from duly.capsules.capsule import Capsule
from duly.errors import DulyError, NotFound
from duly.jobs.run_info import current_workspace
from duly.ledger import RunRecord
from duly.operations import runs
from duly.operations.deployment import Deployment


@dataclass
class Cleaned:
    run: str
    state: str  # of the run, or "unknown" if the ledger no longer has it
    path: str
    branch: str | None
    removed: bool = False
    branch_kept: bool = False  # it has good work that was never pushed
    in_use: bool = False
    error: str | None = None


def clean(deployment: Deployment, texts: Sequence[str], *, dry_run: bool) -> list[Cleaned]:
    """Each of `texts` is a run, or a job for all of its capsules. With none, take every capsule."""
    found = list(steps.on_this_host(deployment.engine.workspace or current_workspace()))
    chosen = {x.run: x for text in texts for x in _named(deployment, text, found)}
    return [_clean(deployment, x, dry_run) for x in (chosen.values() if texts else found)]


def _named(deployment: Deployment, text: str, found: list[Capsule]) -> list[Capsule]:
    if named := [capsule for capsule in found if text in (capsule.job, capsule.run)]:
        return named
    run = runs.find(deployment.ledger, text)
    if (named := [x for x in found if x.run == run["id"]]) or run["name"] == text:
        return named
    where = f" It worked on {run['host']}." if "host" in run else ""
    raise NotFound(f"Run {run['id']} has no capsule on this host.{where}")


def _is_worth_keeping(run: RunRecord) -> bool:
    """Keep work that passed its checks, even if its delivery failed, but not a rejected draft."""
    state = run["state"]
    return state == "succeeded" or (state == "failed" and "worked" in run)


def _clean(deployment: Deployment, capsule: Capsule, dry_run: bool) -> Cleaned:
    with steps.locked(capsule):  # so that a retry cannot rebuild it while it is removed
        run = deployment.ledger.runs.find(capsule.run)
        result = Cleaned(
            capsule.run, run["state"] if run else "unknown", str(capsule.path), capsule.branch
        )
        if run and ("ended" not in run or run.get("running")):
            result.in_use = True
        elif not dry_run:
            try:
                kept = steps.remove(capsule, keep_work=not run or _is_worth_keeping(run))
                result.removed, result.branch_kept = True, bool(kept)
            except (DulyError, OSError) as error:
                result.error = str(error)
    return result
