"""Says which event started a run."""

from typing import cast

from duly.hooks.records import EventRun
from duly.ledger import RunRecord
from duly.operations.views import RunExtension


class EventRuns(RunExtension):
    def trigger(self, run: RunRecord) -> str | None:
        if "hook" not in (own := cast(EventRun, run)):
            return None
        more = f", one of {own['events']:,}" if own["events"] > 1 else ""
        return f"on event {own['event']} of {own['hook']}{more}"


RUN_EXTENSIONS = [EventRuns()]
