"""The steps that jobs are built from. Importing them registers them."""

from duly.jobs.command import command, has_data, hydrate, recorded_input, source, when
from duly.jobs.gather import gather
from duly.jobs.remember import remember
from duly.jobs.reports import report
from duly.jobs.seen import seen
from duly.jobs.verify import verify

__all__ = [
    "command",
    "gather",
    "has_data",
    "hydrate",
    "recorded_input",
    "remember",
    "report",
    "seen",
    "source",
    "verify",
    "when",
]
