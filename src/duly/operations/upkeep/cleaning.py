"""`duly clean`: remove the capsules that ended runs have left on this host."""

from collections.abc import Sequence
from dataclasses import dataclass

from duly.errors import DulyError, NotFound
from duly.ledger import Record
from duly.operations.deployment import Deployment
from duly.operations.history import runs
from duly.stages import capsule_lifecycle
from duly.stages.capsules import Capsule
from duly.stages.run_info import here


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
    found = list(capsule_lifecycle.kept(deployment.engine.workspace or here()))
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


def _may_be_good(run: Record) -> bool:
    """Work that passed its checks stands though its delivery failed. A rejected draft does not."""
    state = run["state"]
    return state in ("succeeded", "unknown") or (state == "failed" and "worked" in run)


def _clean(deployment: Deployment, capsule: Capsule, dry_run: bool) -> Cleaned:
    with capsule_lifecycle.locked(capsule):  # a retry that has begun waits here to build its own
        run = deployment.ledger.runs.find(capsule.run) or {"state": "unknown", "ended": 0}
        result = Cleaned(capsule.run, run["state"], str(capsule.path), capsule.branch)
        if "ended" not in run or run.get("running"):
            result.in_use = True
        elif not dry_run:
            try:
                kept = capsule_lifecycle.remove(capsule, keep_work=_may_be_good(run))
                result.removed, result.branch_kept = True, bool(kept)
            except (DulyError, OSError) as error:
                result.error = str(error)
    return result
