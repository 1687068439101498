"""A thread that passes the ledger's feed of events to a reporter. One worker reads a feed at a time."""

import logging
import threading
import time
from contextlib import suppress
from typing import Protocol

from duly.errors import DulyError, Unavailable
from duly.ledger import Ledger
from duly.ledger.feeds import Feed, FeedEvent
from duly.telemetry.subscribers import Subscriber, Subscribers

logger = logging.getLogger("duly")

_BATCH = 50  # Sentry's transport drops what does not fit its queue of 100
_GIVE_UP_SECONDS = 3600  # or a batch that will never be taken would hold up the rest
_POLL_SECONDS, _RETRY_SECONDS, _FINISH_SECONDS = 1, 10, 5


class NotSent(DulyError):
    """The receiver did not take a report, which stays in its feed."""


class Reporter(Protocol):
    subscriber: Subscriber

    def report(self, events: list[FeedEvent]) -> None: ...


class Relay:
    def __init__(self, ledger: Ledger, reporter: Reporter) -> None:
        self._ledger, self._reporter, self._subscribers = (
            ledger,
            reporter,
            Subscribers(ledger.connection),
        )
        self._feed = Feed(ledger.connection, reporter.subscriber)
        self._finishing, self._problem = threading.Event(), ""
        self._thread = threading.Thread(target=self._loop, name=reporter.subscriber, daemon=True)
        with suppress(Unavailable):  # the thread goes on trying
            self._subscribers.keep_on(reporter.subscriber)

    def start(self, **_: object) -> None:
        if not self._thread.ident:
            self._thread.start()

    def finish(self, **_: object) -> None:
        """Send what is pending, since this may be the last worker. Anything unsent stays in the feed."""
        self._finishing.set()
        self.start()
        self._thread.join(_FINISH_SECONDS)

    def drain(self) -> None:
        self._subscribers.keep_on(self._reporter.subscriber)
        while self._feed.read(_BATCH, self._report):
            self._subscribers.keep_on(self._reporter.subscriber)
            time.sleep(0)  # let the worker's heartbeat thread run

    def _report(self, events: list[FeedEvent]) -> None:
        try:
            self._reporter.report(events)
        except Unavailable:
            raise
        except NotSent as error:
            if self._ledger.history.now() - events[-1]["at"] / 1000 < _GIVE_UP_SECONDS:
                raise
            logger.error("Gave up %d reports for %s: %r", len(events), self._thread.name, error)
        except Exception:  # one event is at fault, so send them singly and drop only that one
            if len(events) == 1:
                logger.exception("Gave up a report for %s.", self._thread.name)
                return
            for event in events:
                self._report([event])

    def _loop(self) -> None:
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
            self._finishing.wait(_RETRY_SECONDS if problem else _POLL_SECONDS)
