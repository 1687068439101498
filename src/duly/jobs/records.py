"""The fields that jobs add to the ledger's records."""

from duly.ledger import RunRecord


class JobRun(RunRecord, total=False):
    output_key: str  # the key that says it gave its output first; see outputs.py
