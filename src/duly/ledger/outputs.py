"""The outputs that a job has given, for the check that it does not repeat itself."""

from duly.ledger.graphs import milliseconds
from duly.ledger.link import Link


def earlier(link: Link, job: str, run: str, digest: str, keep: float | None) -> str | None:
    """Return the run that gave this output before. If none did, remember it for `keep` seconds."""
    request = {"run": run, "output": f"{digest}:{job}"}
    remembering = {"keep": max(1, milliseconds(keep) or 0)} if keep else {}
    found: str | None = link.run("output", request | remembering).get("earlier")
    return found
