"""What each stage has to say of itself, for the lines of `show` and `run --follow`."""

from duly.ledger import Ledger, Record
from duly.stages import capsules, reports, shelf


def note(ledger: Ledger, run: str, step: str, record: Record) -> str | None:
    if step not in (capsules.STEP, reports.STEP, shelf.release.name):
        return None
    if record.get("state") != "succeeded":
        return None
    made = ledger.values.read(run, record["output"])
    if step == capsules.STEP:
        capsule = capsules.Capsule.model_validate(made)
        if capsule.branch and capsule.start:
            return f"branch {capsule.branch}, from {capsule.base} at {capsule.start[:7]}"
        return str(capsule.path.relative_to(capsule.path.parents[3]))
    if step == reports.STEP:
        if not made:
            return "nothing to report"
        return str(made["path"] or made.get("fault") or "kept in the ledger only")
    return f"its work is on the branch {made}" if made else None
