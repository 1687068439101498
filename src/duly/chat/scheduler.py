"""Has the scheduler run a poller for each bot whose channels have `approvers`, and for no other."""

import threading
from contextlib import suppress

from duly.celery.engine import Engine
from duly.chat.channels import with_approvers
from duly.errors import UsageError
from duly.schedule.entries import Entries
from duly.schedule.services import SchedulerService


class Chats(SchedulerService):
    def __init__(self, engine: Engine, entries: Entries) -> None:
        super().__init__(engine, entries)
        self._thread = threading.Thread()

    def tick(self, now: float) -> None:
        with suppress(UsageError):  # it waits until the policies can be read
            if not self._thread.is_alive() and with_approvers(self.engine.config.settings):
                # In a thread, since no slot should wait while Apprise is imported.
                self._thread = threading.Thread(
                    target=_poll, args=(self.engine,), name="chats", daemon=True
                )
                self._thread.start()


def _poll(engine: Engine) -> None:
    from duly.chat.pollers import Pollers

    Pollers(engine).run()


SERVICES = [Chats]
