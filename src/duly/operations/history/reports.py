"""A run's report, as any host can read it."""

from duly.ledger import Ledger
from duly.stages import reports
from duly.stages.reports import Report

__all__ = ["Report", "report"]


def report(ledger: Ledger, run: str) -> Report | None:
    """Return None if the run has made none. The text is the work's, and is not to be trusted."""
    return reports.of(ledger, run)
