"""The outputs that a job has given, for the check that it does not repeat itself.

duly:output:DIGEST:JOB   string   the run that gave an output first (expires)
"""

from duly.ledger.connection import Connection
from duly.ledger.graphs import milliseconds
from duly.ledger.replies import Reply
from duly.ledger.scripts import Script


class OutputReply(Reply, total=False):
    earlier: str


def earlier(
    connection: Connection, job: str, run: str, digest: str, keep: float | None
) -> str | None:
    """Return the run that gave this output before. If none did, remember it for `keep` seconds."""
    request = {"run": run, "output": f"{digest}:{job}"}
    remembering = {"keep": max(1, milliseconds(keep) or 0)} if keep else {}
    return connection.run(Script("output", OutputReply), request | remembering).get("earlier")
