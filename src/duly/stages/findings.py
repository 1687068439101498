"""What each stage has to say of itself, for the lines of `show` and `run --follow`.

It imports no stage, since they import Celery and reading a run does not need that.
"""

from pathlib import PurePath

from duly.ledger import Ledger, Record

CAPSULE, VERIFY, REPORT, RELEASE = "duly.capsule", "duly.verify", "duly.report", "duly.release"
RESULTS = "duly.checks"  # the checkpoint of a `verify` that failed


def note(ledger: Ledger, run: str, step: str, record: Record) -> str | None:
    if step not in (CAPSULE, REPORT, RELEASE) or record.get("state") != "succeeded":
        return None
    made = ledger.values.read(run, record["output"])
    if step == CAPSULE:
        if made["branch"] and made["start"]:
            return f"branch {made['branch']}, from {made['base']} at {made['start'][:7]}"
        return str(PurePath(*PurePath(made["path"]).parts[-4:]))
    if step == REPORT:
        if not made:
            return "nothing to report"
        return str(made["path"] or made.get("fault") or "kept in the ledger only")
    return f"its work is on the branch {made}" if made else None


def checks(ledger: Ledger, run: str, address: str, record: Record) -> list[Record]:
    """Return what a run's `verify` step found: for each check its name, passed and detail."""
    if record.get("state") == "succeeded":
        return list(ledger.values.read(run, record["output"]) or ())
    if (ledger.values.read(run, record.get("error")) or {}).get("type") == "CheckFailed":
        return list(ledger.values.checkpoint(run, address, record.get("era", 0), RESULTS))
    return []
