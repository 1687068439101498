"""The fields that jobs add to the ledger's records."""

from typing import Literal

from duly.ledger import RunRecord
from duly.ledger.records import JobSpec


class JobAlerts(JobSpec, total=False):
    """How lua/lib/health.lua tells the owner of a job's trouble."""

    on_failure: Literal["next", "alert", "review"]  # after its last try
    urgent: bool
    muted: bool


class JobRun(RunRecord, total=False):
    output_key: str  # the key that says it gave its output first; see outputs.py
    alerted: bool  # the alert about a cap or a provider has named this run
