"""Work that plug-ins do in a scheduler. They list subclasses in `SERVICES`, in `scheduler.py`."""

from duly.celery.engine import Engine
from duly.plugins import ExtensionPoint
from duly.schedule.entries import Entries


class SchedulerService:
    def __init__(self, engine: Engine, entries: Entries) -> None:
        self.engine, self.entries = engine, entries

    def start(self) -> None:
        """Called once the ledger answers, in every scheduler, and again for as long as it raises."""

    def on_data_loss(self) -> None:
        """Called when the server has lost the published entries."""

    def tick(self, now: float) -> None:
        """Called about twice a second in the leading scheduler, when no slot is about to be due."""


scheduler_services = ExtensionPoint[type[SchedulerService]](
    "scheduler", "SERVICES", subclass_of=SchedulerService
)
