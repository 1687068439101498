"""Receives one bot's updates and keeps its cards up to date, in whichever scheduler has its lease.

The lease only keeps pollers from cutting each other off. A tap that two handle still counts once.
"""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict

from duly.celery.engine import Engine
from duly.chat.answers import Answers
from duly.chat.bots import Bot, Contested, Update
from duly.chat.updater import update_cards
from duly.delivery.extensions import MaybeSent, NotSent
from duly.errors import Full, Unavailable
from duly.graph.retries import RetryPolicy
from duly.ledger.scripts import Script

logger = logging.getLogger("duly")

LEASE_SECONDS, CHECK_SECONDS = 5.0, 2.0
# A poll would cut the other program off again, and take updates that are meant for it.
CONTESTED_SECONDS = 60.0
_ALERT_AFTER = 300  # seconds for which the service cannot be reached
_RETRIES = RetryPolicy(first_delay=0.5, max_delay=30)
NOTICE = "buttons:"


class _Lease(TypedDict):
    mine: bool


_LEASE = Script("poller_lease", _Lease)


class Poller:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ledger = engine, engine.ledger
        self._holder, self._held_until, self._held_since = uuid.uuid4().hex, 0.0, 0.0
        self._stopping, self._changed = threading.Event(), threading.Event()
        self._failures, self._failing_since = 0, 0.0
        self._may_have_notice = True

    def serve(self, bots: dict[str, Bot], approvers: dict[str, list[str]]) -> None:
        """Set its channels, which all have the same bot. It may be running."""
        self._bots, (self._channel, self._bot) = bots, next(iter(bots.items()))
        self._answers = Answers(self._engine, self._bot, approvers)

    def start(self) -> None:
        for work in (self._renew, self._listen, self._update):
            threading.Thread(target=self._repeat, args=(work,), name="chat", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    @property
    def _is_mine(self) -> bool:
        return time.monotonic() < self._held_until and not self._stopping.is_set()

    def _repeat(self, work: Callable[[], float]) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                pause = work()
            except (Unavailable, Full):  # what has not been confirmed comes again
                pause = 1
            except Exception:
                logger.exception("The buttons of channel %s failed, and go on.", self._channel)
                pause = 5

    def _renew(self) -> float:
        asked_at = time.monotonic()
        request = {"bot": self._bot.id, "holder": self._holder, "length": int(LEASE_SECONDS * 1000)}
        if self._ledger.connection.run(_LEASE, request)["mine"]:
            if not self._is_mine:
                self._held_since = time.monotonic()
            self._held_until = asked_at + LEASE_SECONDS
        return LEASE_SECONDS / 5

    def _listen(self) -> float:
        if not self._is_mine:
            return CHECK_SECONDS / 10
        began, bot = time.monotonic(), self._bot
        try:
            for update in bot.updates():
                if not self._is_mine or (update is True and bot is not self._bot):
                    break
                self._failures = 0
                if isinstance(update, Update):
                    self._handle(update)
                elif update:
                    self._recover()
        except Contested as conflict:
            # If the lease has run out meanwhile, the other program is duly on another host.
            if self._is_mine and self._held_since <= began:
                self._report(str(conflict))
                return CONTESTED_SECONDS
        except (NotSent, MaybeSent) as failure:
            self._failing_since = self._failing_since if self._failures else time.monotonic()
            self._failures += 1
            is_final = isinstance(failure, NotSent) and failure.final
            if is_final or time.monotonic() - self._failing_since > _ALERT_AFTER:
                self._report(f"{self._bot.service} does not hand over the taps: {failure}")
            return _RETRIES.delay(self._failures - 1, failure.retry_after)
        return 0

    def _handle(self, update: Update) -> None:
        try:
            said = self._answers.handle(update)
        except (Unavailable, Full):
            raise
        except Exception:  # it is confirmed all the same, or it would hold up all after it
            logger.exception("An answer in channel %s could not be handled.", self._channel)
            said = "That failed, and the scheduler's log says why. `duly inbox` can answer it."
        self._changed.set()
        if said:
            with suppress(NotSent, MaybeSent):  # a tap that has waited long takes no answer
                update.tell(said)

    def _update(self) -> float:
        self._changed.wait(CHECK_SECONDS)
        self._changed.clear()
        try:
            for channel, bot in self._bots.items():
                if self._is_mine:
                    update_cards(self._engine, channel, bot)
        except (NotSent, MaybeSent) as failure:
            return max(CHECK_SECONDS, failure.retry_after)
        return 0

    def _report(self, why: str) -> None:
        self._may_have_notice = True
        report(self._engine, self._channel, f"{why}.")

    def _recover(self) -> None:
        if self._may_have_notice:
            for channel in self._bots:
                if self._ledger.notices.get(NOTICE + channel):
                    self._ledger.notices.recover(
                        NOTICE + channel, channel, "its buttons work again"
                    )
            self._may_have_notice = False


def report(engine: Engine, channel: str, why: str) -> None:
    if engine.ledger.notices.post(NOTICE + channel, channel, f"its buttons do not work: {why}"):
        logger.warning("The buttons of channel %s do not work: %s", channel, why)
