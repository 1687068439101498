"""Carries a feed to its reporter, in a thread. Of all the workers, one does so at a time."""

import logging
import threading
import time
from contextlib import suppress
from typing import Protocol

from duly.errors import DulyError, Unavailable
from duly.ledger import Ledger, Record
from duly.ledger.feeds import Feed
from duly.ledger.watchers import Watcher, Watchers

logger = logging.getLogger("duly")

_BATCH = 50  # Sentry's transport drops what does not fit its queue of 100
_GIVE_UP_SECONDS = 3600  # or a batch that will never be taken would hold up the rest
_LOOK_SECONDS, _RETRY_SECONDS, _FINISH_SECONDS = 1, 10, 5


class NotSent(DulyError):
    """The receiver did not take a report, which stays in its feed."""


class Reporter(Protocol):
    watcher: Watcher

    def report(self, events: list[Record]) -> None: ...


class Relay:
    def __init__(self, ledger: Ledger, reporter: Reporter) -> None:
        self._ledger, self._reporter, self._watchers = ledger, reporter, Watchers(ledger.link)
        self._feed = Feed(ledger.link, reporter.watcher)
        self._finishing, self._problem = threading.Event(), ""
        self._thread = threading.Thread(target=self._keep, name=reporter.watcher, daemon=True)
        with suppress(Unavailable):  # the thread goes on trying
            self._watchers.keep_on(reporter.watcher)

    def start(self, **_: object) -> None:
        if not self._thread.ident:
            self._thread.start()

    def finish(self, **_: object) -> None:
        """Report the last steps, since there may be no other worker. What is left waits for one."""
        self._finishing.set()
        self.start()
        self._thread.join(_FINISH_SECONDS)

    def drain(self) -> None:
        self._watchers.keep_on(self._reporter.watcher)
        while self._feed.read(_BATCH, self._report):
            self._watchers.keep_on(self._reporter.watcher)
            time.sleep(0)  # the worker's own threads have heartbeats to send

    def _report(self, events: list[Record]) -> None:
        try:
            self._reporter.report(events)
        except Unavailable:
            raise
        except NotSent as error:
            if self._ledger.history.now() - events[-1]["at"] / 1000 < _GIVE_UP_SECONDS:
                raise
            logger.error("Gave up %d reports for %s: %r", len(events), self._thread.name, error)
        except Exception:  # one of them cannot be made, and waiting would not change that
            if len(events) == 1:
                logger.exception("Gave up a report for %s.", self._thread.name)
                return
            for event in events:
                self._report([event])

    def _keep(self) -> None:
        while True:
            last, problem = self._finishing.is_set(), ""
            try:
                self.drain()
            except Unavailable:
                pass
            except Exception as error:
                if (problem := repr(error)) != self._problem:
                    logger.warning("Reports for %s are waiting: %s", self._thread.name, problem)
            if last:
                return
            self._problem = problem
            self._finishing.wait(_RETRY_SECONDS if problem else _LOOK_SECONDS)
